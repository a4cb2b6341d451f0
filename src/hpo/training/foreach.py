"""Applies one tensor method to a whole list of tensors. Only this module uses torch's private `_foreach_` functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def foreach(method: str, tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> Sequence[Tensor]:
    """Calls `Tensor.<method>` on each tensor. An argument that is a list or a tuple has one entry for each.

    torch's function does so with a few GPU kernels in all. If it is missing, or refuses the arguments, a loop does.
    """
    try:
        results: Sequence[Tensor] = getattr(torch, f"_foreach_{method}")(tensors, *arguments, **options)
    except (AttributeError, TypeError):
        columns = (each if isinstance(each, list | tuple) else [each] * len(tensors) for each in arguments)
        results = [getattr(tensor, method)(*row, **options) for tensor, *row in zip(tensors, *columns, strict=True)]
    return results
