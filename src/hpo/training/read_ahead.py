"""Reads batches of images in the background, while the training thread works on earlier ones."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
from torch import Tensor

from hpo.datasets.arrays import PixelFile, Pixels
from hpo.training.host_memory import HostMemory

_BATCHES_AHEAD = 3
_SMALLEST_BATCH_BYTES = 2**18
"""A smaller batch is read in less time than handing it to another thread takes."""


class ReadAhead:
    """Gives the images at any rows. The batches that it was told to expect are read ahead of their use."""

    def __init__(self, pixels: Pixels | PixelFile, *, pinned: bool) -> None:
        self._pixels, self._pinned, self._memory = pixels, pinned, HostMemory()
        self._reader = ThreadPoolExecutor(_BATCHES_AHEAD, "hpo-read-ahead")
        self._expected: deque[Tensor] = deque()
        self._reads: deque[Future[Tensor]] = deque()
        """Those of the first expected batches."""

    def expect(self, batches: Iterable[Tensor]) -> None:
        """Replaces the expected batches. Nothing is read until the first of them is taken."""
        while self._reads:
            self._reads.pop().cancel()
        image_bytes = math.prod(self._pixels.shape[1:])
        self._expected = deque(rows for rows in batches if len(rows) * image_bytes >= _SMALLEST_BATCH_BYTES)

    def take(self, rows: Tensor) -> Tensor:
        if not (self._expected and self._expected[0].equal(rows)):
            return self._read(rows)
        for batch in islice(self._expected, len(self._reads), 1 + _BATCHES_AHEAD):
            self._reads.append(self._reader.submit(self._read, batch))
        self._expected.popleft()
        return self._reads.popleft().result()

    def _read(self, rows: Tensor) -> Tensor:
        shape = len(rows), *self._pixels.shape[1:]
        images = self._memory.allocate(math.prod(shape), pinned=self._pinned).view(shape)
        if isinstance(self._pixels, PixelFile):
            self._pixels.read_into(images.numpy(), rows.numpy())
        else:
            np.take(self._pixels, rows.numpy(), axis=0, out=images.numpy(), mode="clip")  # "raise" copies twice.
        return images
