"""Serves batches of an `ImageSet` as tensors on the training device."""

import warnings

import numpy as np
import torch
from torch import Tensor

from hpo.vision.data.image_set import ImageSet

_MAX_GPU_MEMORY_FRACTION = 0.25
"""A dataset is kept on the GPU if it needs at most this fraction of the memory available to the trial."""
_UPLOAD_CHUNK_BYTES = 2**28


class BatchLoader:
    """Fetches batches by row index, in place of a torch `DataLoader`.

    A dataset that fits is copied to the GPU once. Otherwise batches are read from the array or memory-mapped file
    that all trials share. `memory_fraction` is the fraction of the GPU's memory that this trial may use.
    """

    def __init__(self, images: ImageSet, device: torch.device, memory_fraction: float = 1.0) -> None:
        self.images = images
        self.device = device
        self.labels = torch.tensor(images.labels, device=device)
        self._resident: Tensor | None = None
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            if images.pixels.nbytes <= _MAX_GPU_MEMORY_FRACTION * min(free, total * memory_fraction):
                self._resident = self._upload()
        elif device.type == "cpu" and isinstance(images.pixels, np.ndarray):
            with warnings.catch_warnings(action="ignore"):  # Torch warns that Ray's array is read-only. We only read.
                self._resident = torch.from_numpy(images.pixels)

    def rows(self, split: str, *, shuffle: bool = False) -> Tensor:
        """The row indices of a split, to be cut into batches and passed to `batch`."""
        rows = torch.tensor(self.images.splits[split])
        if shuffle:
            rows = rows[torch.randperm(len(rows))]
        return rows if self._resident is None else rows.to(self.device)

    def as_rows(self, indices: list[int]) -> Tensor:
        return torch.tensor(indices, device=None if self._resident is None else self.device)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The images at `rows` as uint8 (batch, height, width, channel), and their labels."""
        if self._resident is not None:
            return self._resident.index_select(0, rows), self.labels[rows]
        pixels = torch.from_numpy(self.images.pixels[rows.numpy()])
        return pixels.to(self.device, non_blocking=True), self.labels_of(rows)

    def uncropped_batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The whole pictures at `rows`, each squashed to a square, and their true widths over their heights."""
        if (uncropped := self.images.uncropped) is None:
            return self.batch(rows)[0], torch.ones(len(rows), device=self.device)
        indices = rows.cpu().numpy()
        pixels, aspect_ratios = map(torch.from_numpy, (uncropped.pixels[indices], uncropped.aspect_ratios[indices]))
        return pixels.to(self.device, non_blocking=True), aspect_ratios.to(self.device, non_blocking=True)

    def labels_of(self, rows: Tensor) -> Tensor:
        return self.labels[rows.to(self.device, non_blocking=True)]

    def _upload(self) -> Tensor:
        pixels = self.images.pixels
        resident = torch.empty(pixels.shape, dtype=torch.uint8, device=self.device)
        for rows in np.array_split(np.arange(len(resident)), 1 + pixels.nbytes // _UPLOAD_CHUNK_BYTES):
            resident[rows[0] : rows[-1] + 1] = torch.from_numpy(pixels[rows])
        return resident
