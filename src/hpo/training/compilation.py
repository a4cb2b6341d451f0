"""Runs a trial's forward and backward passes through `torch.compile`, once they have been checked against eager mode.

Augmentation, the loss and the update stay eager, so none of their settings, such as the learning rate, is part of what
is compiled.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpo.devices.setup import autocast
from hpo.host.memory import is_out_of_memory
from hpo.training.out_of_memory import free_memory

Forward = Callable[[Tensor], Tensor]
Compile = Callable[[nn.Module, Iterable[Tensor], torch.dtype], Forward]
"""`Compiler.compile`, with its other arguments given."""
_JOBS_PER_RESET = 100
"""Each job's weights need a CUDA graph of their own, and torch 2.11 stops recording them after 128."""
_NOISE_FACTOR, _RELATIVE_TOLERANCE, _SMALLEST_PERTURBATION = 2, 0.01, 1e-3
_DRAWS = 3
"""A network with dropout may differ from itself by chance, so a comparison that fails is repeated."""


class NotCompiledError(Exception):
    """Says why a network is trained in eager mode."""


class Compiler:
    """Compiles networks for one worker. torch reuses its code for any network of the same structure and shapes."""

    def __init__(self, backend: str | Callable[..., Any] = "inductor") -> None:
        self._backend, self._jobs = backend, 0
        self._faults: dict[str, str] = {}
        """Why a model could not be compiled. It is not tried again."""

    def compile(
        self, model: str, network: nn.Module, batches: Iterable[Tensor], dtype: torch.dtype, *, reuse_only: bool = False
    ) -> Forward:
        """Returns the network's forward pass for training, or raises a NotCompiledError. The network is not changed.

        Args:
            model: The name under which a fault is remembered.
            batches: The inputs to check on, all of one shape. Inputs of any other shape will run in eager mode.
            reuse_only: Whether there is only time to use what has been compiled before.
        """
        if model in self._faults:
            raise NotCompiledError(self._faults[model])
        # Inductor would start a process for each of the machine's cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(torch.get_num_threads()))
        torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit
        self._jobs += 1
        if self._jobs % _JOBS_PER_RESET == 0 and not reuse_only:
            torch.compiler.reset()
        try:
            return self._checked_forward(network, list(batches), dtype, reuse_only)
        except NotCompiledError as error:
            if reuse_only:
                raise NotCompiledError("Too little of the time budget is left to compile it.") from None
            self._faults[model] = str(error)
            raise
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        torch.compiler.reset()  # CUDA graphs hold on to their memory.
        free_memory()
        raise NotCompiledError("A whole batch does not fit in memory.")

    def _checked_forward(
        self, network: nn.Module, batches: list[Tensor], dtype: torch.dtype, reuse_only: bool
    ) -> Forward:
        mode = "reduce-overhead" if batches[0].is_cuda and self._backend == "inductor" else None  # CUDA graphs.
        compiled = torch.compile(_forward, backend=self._backend, mode=mode, fullgraph=True, dynamic=False)
        for index, batch in enumerate(batches):
            # A network that keeps changing its own Python attributes would be compiled anew at every step.
            forward = partial(
                _run_compiled, compiled, "fail_on_recompile" if reuse_only or index else "default", network, batch
            )
            if not any(_agrees_with_eager(forward, network, batch, dtype) for _ in range(_DRAWS)):
                raise NotCompiledError("Its logits or gradients differ from those of eager mode.")
        return partial(_run_compiled, compiled, "eager_on_recompile", network, batches[0])


def _forward(network: nn.Module, inputs: Tensor) -> Tensor:
    logits: Tensor = network(inputs)
    return logits


def _run_compiled(
    compiled: Callable[..., Tensor], stance: Any, network: nn.Module, example: Tensor, inputs: Tensor
) -> Tensor:
    """`stance` says what torch does if it has no code that fits."""
    if inputs.shape != example.shape:
        return _forward(network, inputs)
    if inputs.stride() != example.stride():  # Some augmentations change the memory layout.
        inputs = inputs.new_empty_strided(example.shape, example.stride()).copy_(inputs)
    torch.compiler.cudagraph_mark_step_begin()
    with torch.compiler.set_stance(stance):
        return compiled(network, inputs)


def _agrees_with_eager(compiled: Forward, network: nn.Module, batch: Tensor, dtype: torch.dtype) -> bool:
    """Whether the compiled logits and gradients are about as close to eager mode's as that is to itself.

    Compiled code rounds differently, and draws other dropout masks. A second eager pass, with new masks and slightly
    perturbed inputs, shows how much that can change.
    """
    run = partial(_logits_and_gradient, network, dtype)
    perturbation = max(torch.finfo(dtype).eps, _SMALLEST_PERTURBATION)
    expected, varied = run(network, batch), run(network, batch * (1 + perturbation * torch.randn_like(batch)))
    try:
        found = run(compiled, batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).strip().splitlines()[:2]).strip()  # The rest is advice on debugging torch.
        raise NotCompiledError(f"torch.compile raised {type(error).__name__}: {reason}") from None
    for eager, eager_again, compiled_result in zip(expected, varied, found, strict=True):
        allowed = _NOISE_FACTOR * eager.dist(eager_again) + _RELATIVE_TOLERANCE * eager.norm()
        if allowed.isfinite() and not eager.dist(compiled_result) <= allowed:
            return False
    return True


def _logits_and_gradient(network: nn.Module, dtype: torch.dtype, forward: Forward, batch: Tensor) -> list[Tensor]:
    """One forward and backward pass, after which BatchNorm's statistics are put back."""
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        with autocast(batch.device, dtype):
            logits = forward(batch).to(torch.float32, copy=True)  # A CUDA graph's next run overwrites its outputs.
        direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits) / len(batch)
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(logits, weights, direction, materialize_grads=True)
        return [logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
    finally:
        for buffer, original in buffers:
            buffer.copy_(original)
