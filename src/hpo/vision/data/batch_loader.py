"""Hands out an image set's pixels as tensors on a device."""

import warnings

import numpy as np
import torch
from torch import Tensor

from hpo.vision.data.image_set import ImageSet

_SHARE_OF_GPU_MEMORY = 0.25


class BatchLoader:
    """Keeps the pixels on a GPU where they fit. A CPU reads the shared array or file in place."""

    def __init__(self, images: ImageSet, device: torch.device, memory_fraction: float = 1.0) -> None:
        self.images = images
        self.device = device
        self.labels = torch.tensor(images.labels, device=device)
        self._resident: Tensor | None = None
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            if images.pixels.nbytes <= _SHARE_OF_GPU_MEMORY * min(free, total * memory_fraction):
                self._resident = self._upload()
        elif device.type == "cpu" and isinstance(images.pixels, np.ndarray):
            with warnings.catch_warnings(action="ignore"):  # Ray's arrays are read-only, and stay unwritten.
                self._resident = torch.from_numpy(images.pixels)

    def rows(self, split: str, *, shuffle: bool = False) -> Tensor:
        rows = torch.tensor(self.images.splits[split])
        if shuffle:
            rows = rows[torch.randperm(len(rows))]
        return rows if self._resident is None else rows.to(self.device)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 pixels as (batch, height, width, channel), and their labels."""
        if self._resident is not None:
            return self._resident.index_select(0, rows), self.labels[rows]
        pixels = torch.from_numpy(self.images.pixels[rows.numpy()])
        return pixels.to(self.device, non_blocking=True), self.labels[rows.to(self.device, non_blocking=True)]

    def _upload(self) -> Tensor:
        pixels = self.images.pixels
        resident = torch.empty(pixels.shape, dtype=torch.uint8, device=self.device)
        for rows in np.array_split(np.arange(len(resident)), 1 + pixels.nbytes // 2**28):
            resident[rows[0] : rows[-1] + 1] = torch.from_numpy(pixels[rows])
        return resident
