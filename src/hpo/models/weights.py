"""Turns state dicts into the safetensors format and back."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    # safetensors refuses channels-last and tied tensors, so each is copied to a contiguous one first.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def deserialise(content: bytes | Path) -> dict[str, Tensor]:
    return safetensors.torch.load(content) if isinstance(content, bytes) else safetensors.torch.load_file(content)
