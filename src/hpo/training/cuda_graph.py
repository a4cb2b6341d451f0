"""Replays a training step as one CUDA graph, which spares the host from sending its hundreds of operations.

A graph repeats the kernels that it saw, on the same memory, and runs no Python. So the step first runs eagerly, which
also chooses its micro-batch and cuDNN's kernels, and is watched for anything that a replay would leave out.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from hpo.host.memory import is_out_of_memory
from hpo.training.model import Model
from hpo.training.out_of_memory import free_memory
from hpo.training.random_state import get_random_state
from hpo.training.step import Step

Shapes = tuple[object, ...]


class GraphedStep:
    """Stands in for a `Step`. Each shape of batch is run once to warm up, watched once, and from then on replayed.

    Args:
        warn: Is told why, if the step cannot be captured. It then runs eagerly.
    """

    def __init__(self, step: Step, model: Model, warn: Callable[[str], None]) -> None:
        self._step, self._model, self._warn = step, model, warn
        self._eager_runs: Counter[Shapes] = Counter()
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        """Each with the arguments that it reads and the loss that it writes."""
        self._pool = torch.cuda.graph_pool_handle()  # The graphs can share memory, since each loss is used at once.
        self._has_given_up = False

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = (self._model.micro_batch.size, *(argument.shape for argument in arguments))
        if shapes not in self._graphs and not self._has_given_up:
            stream, usual_stream = _capture_stream(self._model.device), torch.cuda.current_stream()
            stream.wait_stream(usual_stream)
            try:
                with torch.cuda.stream(stream):
                    if self._eager_runs[shapes] < 2:
                        return self._warm_up(shapes, arguments)
                    self._capture(shapes, arguments)
            except Exception as error:
                if not (self._graphs and is_out_of_memory(error)) or self._step.is_updating:
                    raise
                self._give_up("Its graph leaves too little memory for an epoch's last batch.")
            finally:
                usual_stream.wait_stream(stream)
        if self._has_given_up:
            return self._step(*arguments)
        graph, fixed_arguments, loss = self._graphs[shapes]
        for fixed, argument in zip(fixed_arguments, arguments, strict=True):
            fixed.copy_(argument)
        graph.replay()
        return loss

    def _warm_up(self, shapes: Shapes, arguments: Sequence[Tensor]) -> Tensor:
        is_watched, before = self._eager_runs[shapes] > 0, self._host_state()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._eager_runs[shapes] += 1
        faults = [fault for fault, state in self._host_state().items() if state != before[fault]]
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            faults.append("waits for the GPU, as `.item()`, an `if` on a tensor or a copy from the host does")
        if is_watched and faults:
            self._give_up(f"Its step {' and '.join(faults)}.")
        return loss

    def _host_state(self) -> dict[str, object]:
        """What a replay would leave as it is, under the words for a step that changes it."""
        network, generators = self._model.network, get_random_state(torch.device("cpu"))
        attributes = [*network.buffers(), *(value for module in network.modules() for value in vars(module).values())]
        return {
            "draws random numbers on the host": [state.tolist() for state in generators.values()],
            "changes a module's attribute": [value for value in attributes if isinstance(value, int | float)],
            "replaces a module's tensor": [value.data_ptr() for value in attributes if isinstance(value, Tensor)],
        }

    def _capture(self, shapes: Shapes, arguments: Sequence[Tensor]) -> None:
        """Records the step without running it. `torch.cuda.graph` would also drop the pinned memory of the host."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        graph, generator_state = torch.cuda.CUDAGraph(), generator.clone_state()
        try:
            fixed_arguments = [argument.clone() for argument in arguments]
            torch.cuda.empty_cache()  # A capture cannot reclaim what the eager steps have left in torch's cache.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # Other threads read and save meanwhile.
            try:
                loss = self._step(*fixed_arguments)
            finally:
                graph.capture_end()
            self._graphs[shapes] = graph, fixed_arguments, loss
        except Exception as error:
            generator.graphsafe_set_state(generator_state)  # Its own may be left in the state of capturing.
            reason = str(error.__context__ or error).strip().partition("\n")[0]
            self._give_up(f"The capture failed: {reason}")

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._graphs.clear()
        free_memory()
        self._warn(f"{self._model.config['model']} is trained without `cuda_graphs`. {reason}")


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all jobs, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
