"""Copies tensors to the host as a safetensors file, which another thread can complete and send.

`safetensors.torch.save` holds the GIL for most of its time, and so does Ray when it sends `bytes`. In a background
thread, either would still stop training. So the tensors are copied straight to their places in one buffer, which
is hashed and sent without the GIL.
"""

import json
from collections.abc import Mapping
from functools import cache
from pickle import PickleBuffer

import safetensors.torch
import torch
from torch import Tensor

from hpo.storage.checksum import BLANK_CHECKSUM, fill_in_checksum
from hpo.training.host_memory import HostMemory

_LENGTH_BYTES = 8
"""A file starts with the length of its JSON header. The tensors follow the header, aligned to as many bytes."""


class HostCopy:
    """The tensors as they are now. From a CUDA device, the copy is only queued.

    A file with `metadata` also gets its checksum.
    """

    def __init__(
        self, memory: HostMemory, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> None:
        self._has_checksum = metadata is not None
        header: dict[str, object] = {} if metadata is None else {"__metadata__": {**metadata, **BLANK_CHECKSUM}}
        widest_first, size = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0  # Keeps each aligned.
        for name, tensor in widest_first:
            offsets = [size, size := size + tensor.nbytes]
            header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        start = len(text).to_bytes(_LENGTH_BYTES, "little") + text

        is_from_cuda = any(tensor.is_cuda for tensor in tensors.values())
        content = memory.allocate(len(start) + size, pinned=is_from_cuda)
        self._content = content.numpy().data
        self._content[: len(start)] = start
        places = content[len(start) :].split([tensor.nbytes for _, tensor in widest_first])
        for place, (_, tensor) in zip(places, widest_first, strict=True):
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if is_from_cuda else None

    def content(self) -> PickleBuffer:
        """Waits for the copy, and returns the whole file. It is to be called once."""
        if self._copied is not None:
            self._copied.synchronize()
        if self._has_checksum:
            fill_in_checksum(self._content)
        return PickleBuffer(self._content)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """What safetensors calls this dtype."""
    header = safetensors.torch.save({"empty": torch.empty(0, dtype=dtype)})[_LENGTH_BYTES:]
    return str(json.loads(header)["empty"]["dtype"])
