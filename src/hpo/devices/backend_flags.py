"""Sets torch's global choices of kernels for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import backends


def cudnn_tuning(enabled: bool) -> AbstractContextManager[None]:
    """Makes cuDNN time its algorithms on each new shape and keep the fastest, which pays only if the shape recurs."""
    return _setting([backends.cudnn], "benchmark", enabled)


def true_fp32() -> AbstractContextManager[None]:
    """Forbids TF32 and bf16 inside fp32 operations. cuDNN uses TF32 by default, and a builder may allow more."""
    cudnn: Any = backends.cudnn
    mkldnn: Any = backends.mkldnn
    operations = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    return _setting(operations, "fp32_precision", "ieee")


@contextmanager
def _setting(owners: Sequence[object], name: str, value: object) -> Iterator[None]:
    originals = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, value)
        yield
    finally:
        for owner, original in zip(owners, originals, strict=True):
            setattr(owner, name, original)
