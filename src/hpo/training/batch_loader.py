"""Serves batches of an `ImageSet` as tensors on the training device."""

import copy
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hpo.datasets.arrays import PixelFile, Pixels
from hpo.datasets.image_set import ImageSet
from hpo.training.device_cache import DeviceCache
from hpo.training.read_ahead import ReadAhead

_MAX_GPU_MEMORY_FRACTION = 0.25
"""The part of a trial's GPU memory that may hold the dataset, and then backbones and their features."""
_UPLOAD_CHUNK_BYTES = 2**28


class BatchLoader:
    """Fetches batches by row index, in place of a torch `DataLoader`. Row indices are tensors on the host.

    A dataset that fits is copied to the GPU once. Otherwise batches are read from the array or the file that all
    trials share. `memory_fraction` is the fraction of the GPU's memory that this trial may use.
    """

    def __init__(self, images: ImageSet, device: torch.device, memory_fraction: float = 1.0) -> None:
        self.images = images
        self.device = device
        self.labels = torch.tensor(images.labels, device=device)
        self._spare_gpu_bytes = 0.0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            self._spare_gpu_bytes = _MAX_GPU_MEMORY_FRACTION * min(free, total * memory_fraction)
        self._pixels = self._open(images.pixels)
        self._uncropped = self._open(images.uncropped.pixels) if images.uncropped else self._pixels
        self.cache = DeviceCache(self._spare_gpu_bytes)

    def validating_on(self, fold: int) -> "BatchLoader":
        """A loader that shares this one's pixels and cache, and has the splits of one fold of a cross-validation."""
        loader = copy.copy(self)
        loader.images = self.images.validated_on(fold)
        return loader

    def rows(self, split: str, *, shuffle: bool = False) -> Tensor:
        """The row indices of a split, to be cut into batches and passed to `batch`."""
        rows = torch.tensor(self.images.splits[split])
        return rows[torch.randperm(len(rows))] if shuffle else rows

    def expect(self, batches: Iterable[Tensor], *, uncropped: bool = False) -> None:
        """Names the rows of the next calls of `batch`, or of `uncropped_batch`, so that they can be read ahead."""
        if isinstance(source := self._uncropped if uncropped else self._pixels, ReadAhead):
            source.expect(batches)

    def batch(self, rows: Tensor) -> Tensor:
        """The images at `rows` as uint8 (batch, height, width, channel)."""
        return self._take(self._pixels, rows)

    def uncropped_batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The whole pictures at `rows`, each squashed to a square, and their true widths over their heights."""
        uncropped = self.images.uncropped
        aspect_ratios = torch.from_numpy(uncropped.aspect_ratios[rows.numpy()]) if uncropped else torch.ones(len(rows))
        return self._take(self._uncropped, rows), self.to_device(aspect_ratios)

    def labels_of(self, rows: Tensor) -> Tensor:
        return self._take(self.labels, rows)

    def groups_of(self, rows: Tensor) -> Tensor:
        """A number for each image, which it shares with its copies and the rest of its group."""
        related = self.images.related
        return (rows if related is None else torch.from_numpy(related[rows.numpy()])).to(self.device)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copies from the host without waiting for the work that a CUDA device has queued."""
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        # MPS does not keep the source alive during a copy that is not waited for.
        return tensor.to(self.device, non_blocking=self.device.type != "mps")

    def _take(self, source: Tensor | ReadAhead, rows: Tensor) -> Tensor:
        if isinstance(source, ReadAhead):
            return self.to_device(source.take(rows))
        return source.index_select(0, self.to_device(rows))

    def _open(self, pixels: Pixels | PixelFile) -> Tensor | ReadAhead:
        if self.device.type == "cpu" and isinstance(pixels, np.ndarray):
            with warnings.catch_warnings(action="ignore"):  # Torch warns that Ray's array is read-only. We only read.
                return torch.from_numpy(pixels)
        if pixels.nbytes > self._spare_gpu_bytes:
            return ReadAhead(pixels, pinned=self.device.type == "cuda")
        self._spare_gpu_bytes -= pixels.nbytes
        resident = torch.empty(pixels.shape, dtype=torch.uint8, device=self.device)
        for rows in np.array_split(np.arange(len(resident)), 1 + pixels.nbytes // _UPLOAD_CHUNK_BYTES):
            resident[rows[0] : rows[-1] + 1] = torch.from_numpy(pixels[rows])
        return resident
