"""Holds a step to a CUDA graph's rules on the CPU.

A graph repeats the kernels that it saw, on the same memory and with the same Python numbers, and runs no Python. So
does `Graph`. A learning rate, a mixing weight or a batch that was fixed at the capture then shows as other weights.
It cannot show a race between streams, or a library call that CUDA refuses to capture.
"""

import warnings
from contextlib import ExitStack, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hpo.training import cuda_graph
from hpo.training.random_state import get_random_state

aten = torch.ops.aten


def needs_the_host(operation, arguments):
    """Whether it would read a value from a GPU, copy one to it, or have a shape that depends on values."""
    if operation.overloadpacket is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return operation is aten.lift_fresh.default or bool(is_data_dependent)


class SyncWarnings(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if needs_the_host(operation, arguments):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operation(*arguments, **options or {})


class Graph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`. It runs what it captures, and then undoes that."""

    def capture_begin(self, pool, capture_error_mode):
        self._calls, self._before, self._random_state = [], {}, torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if needs_the_host(operation, arguments):
            raise RuntimeError(f"{operation} is not permitted when stream is capturing")
        for storage in (each.untyped_storage() for each in tree_leaves(arguments) if torch.is_tensor(each)):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        result = operation(*arguments, **options or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self._calls.append((operation, arguments, options or {}, tree_leaves(result)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, before in self._before.values():
            storage.copy_(before)
        torch.set_rng_state(self._random_state)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, recorded in self._calls:
            for old, new in zip(recorded, tree_leaves(operation(*arguments, **options)), strict=True):
                if torch.is_tensor(old) and new is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def simulate_cuda_graphs(monkeypatch):
    """Lets `cuda_graphs` run on the CPU, where all code then takes the branches that it takes on a GPU."""
    watching = ExitStack()
    stand_ins = {
        "CUDAGraph": Graph,
        "graph_pool_handle": Mock(),
        "current_stream": Mock(),
        "stream": nullcontext,
        "current_device": lambda: 0,
        "default_generators": [Mock()],
        "set_sync_debug_mode": lambda mode: (
            watching.enter_context(SyncWarnings()) if mode == "warn" else watching.close()
        ),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graph, "_capture_stream", Mock())
    # torch's generator for the CPU plays the part of the GPU's.
    monkeypatch.setattr(cuda_graph, "get_random_state", lambda cpu: get_random_state(cpu) | {"torch": torch.empty(0)})
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # `cpu_kernels` no longer guards against its fault.
