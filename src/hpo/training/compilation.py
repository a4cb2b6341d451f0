"""Runs a trial's forward and backward passes through `torch.compile`.

Augmentation, the loss and the update are left out, so none of their settings is part of what is compiled.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpo.devices.backend_flags import cudnn_tuning
from hpo.devices.setup import autocast
from hpo.host.memory import is_out_of_memory
from hpo.training.inputs import Forward, plain_images
from hpo.training.model import Model
from hpo.training.out_of_memory import chunks

Compile = Callable[[Model], Forward]
"""`Compiler.compile`, with its other arguments given."""


class Compiler:
    """Compiles networks for one worker. torch reuses its code for any network of the same structure and shapes."""

    def __init__(self, backend: str | Callable[..., Any] = "inductor") -> None:
        self._backend = backend
        self._faults: dict[str, str] = {}
        """Why a model could not be compiled. It is not tried again."""

    def compile(self, model: Model, *, warn: Callable[[str], None], reuse_only: bool = False) -> Forward:
        """Returns the network's compiled forward pass for training, or warns and returns the network, unchanged.

        Only whole batches run compiled. `reuse_only` says that there is no time to compile anything new.
        """
        name = model.config["model"]
        reason = self._faults.get(name)
        try:
            if reason is None:
                return self._warmed_up(model, reuse_only)
        except Exception as error:
            if is_out_of_memory(error):
                reason = "A whole batch does not fit in memory."
            elif reuse_only:
                reason = "Too little of the time budget is left to compile it."
            else:
                start = " ".join(str(error).strip().splitlines()[:2]).strip()  # The rest is advice on debugging torch.
                reason = self._faults[name] = f"torch.compile raised {type(error).__name__}: {start}"
        warn(f"{name} is trained without `compile`. {reason}")
        return model.network

    def _warmed_up(self, model: Model, reuse_only: bool) -> Forward:
        # Inductor would start a process for each of the machine's cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(torch.get_num_threads()))
        torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit
        compiled = torch.compile(_forward, backend=self._backend, fullgraph=True, dynamic=False)
        batch = plain_images(model, chunks(model.loader.rows("train"), model.config["batch_size"])[0])
        run = partial(_run_compiled, compiled, model.network, batch)
        buffers = [(buffer, buffer.clone()) for buffer in model.network.buffers()]
        try:
            # The second pass refuses a network that changes its own attributes, and so would compile at every step.
            for stance in ("fail_on_recompile" if reuse_only else "default", "fail_on_recompile"):
                with cudnn_tuning(True):
                    with autocast(model.device, model.dtype):
                        logits = run(stance, batch)
                    logits.sum().backward()
        finally:
            model.network.zero_grad()
            for buffer, original in buffers:
                buffer.copy_(original)
        return partial(run, "eager_on_recompile")


def _forward(network: nn.Module, inputs: Tensor) -> Tensor:
    logits: Tensor = network(inputs)
    return logits


def _run_compiled(
    compiled: Callable[..., Tensor], network: nn.Module, example: Tensor, stance: Any, inputs: Tensor
) -> Tensor:
    """`stance` says what torch does if it has no code that fits."""
    if inputs.shape != example.shape:
        return _forward(network, inputs)
    if inputs.stride() != example.stride():  # Some augmentations change the memory layout.
        inputs = inputs.new_empty_strided(example.shape, example.stride()).copy_(inputs)
    with torch.compiler.set_stance(stance):
        return compiled(network, inputs)
