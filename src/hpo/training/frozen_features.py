"""Runs the frozen part of a network once for each image, and serves its output from the feature cache after that."""

import math
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from hpo.core.hashing import digest
from hpo.datasets.feature_cache import FeatureCache
from hpo.devices.setup import autocast
from hpo.models.backbones.splitting import HEAD, NetworkSplit, evaluating
from hpo.training.evaluation import evaluation_order
from hpo.training.inputs import plain_images
from hpo.training.model import Model

CPU_BATCH_SIZE = 16
"""A CPU is no faster on larger batches, and a job can stop only between two."""
_TIMED_IMAGES, _TIMED_BATCHES = 8, 9
_LONGEST_WAIT_SECONDS = 30
"""After this, a worker computes the rows that another one has claimed, since that one may hang."""


class FrozenFeatures:
    """`Inputs` for the rest of a network: the features that `split.frozen` gives for the unaugmented images.

    The input of the head is stored in fp32, and larger feature maps in bf16. A GPU that has the room also keeps them.
    """

    def __init__(self, model: Model, split: NetworkSplit) -> None:
        assert model.pretrained is not None
        self._model, self._split, self.forward = model, split, split.rest
        card, loader, count = model.card, model.loader, len(model.loader.labels)
        self._dtype = dtype = torch.float32 if split.name == HEAD else torch.bfloat16
        part = (card.config["model"], card.architecture, model.pretrained.sha256, split.name, tuple(split.shape))
        reading = (card.image_size, card.mean, card.std, card.bgr, card.classifier_pooling)
        key = digest(loader.images.pixels_digest, *reading, (*part, model.dtype))
        row_bytes = math.prod(split.shape) * dtype.itemsize
        self._cache = FeatureCache(key, count, row_bytes)
        self._resident = loader.cache.get(
            key,
            count * row_bytes,
            lambda: (torch.empty(count, *split.shape, dtype=dtype, device=model.device), np.zeros(count, bool)),
        )
        """All the rows on the device, and which of them have been filled in."""
        self._val_rows = evaluation_order(loader, "val", shuffle=True)
        self._cached_val_images = 0
        self._expected: Sequence[Tensor] = ()
        self._seconds_per_image = {each: deque[float](maxlen=_TIMED_BATCHES) for each in (model.dtype, torch.float32)}
        self.frozen_seconds = 0.0

    @property
    def batch_size(self) -> int:
        """The number of images whose features are computed at once."""
        limit = self._model.inference_batch.size
        return min(limit, CPU_BATCH_SIZE) if self._model.device.type == "cpu" else limit

    def expect(self, batches: Sequence[Tensor]) -> None:
        self._expected = batches
        self._model.loader.expect(torch.cat(list(batches)).split(self.batch_size))

    def take(self, rows: Tensor) -> tuple[Tensor]:
        to_device = self._model.loader.to_device
        if self._resident is None:
            return (to_device(self._read(rows.tolist())),)
        features, is_filled = self._resident
        if not is_filled[rows.numpy()].all():
            # A training batch may be small, so the rows that come next are fetched with it.
            wanted = torch.cat([rows, *self._expected]).numpy()
            missing = wanted[~is_filled[wanted]][: len(rows) + self.batch_size].tolist()
            missing = list(dict.fromkeys(missing))[: max(len(rows), self.batch_size)]
            features.index_copy_(0, to_device(torch.tensor(missing)), to_device(self._read(missing)))
            is_filled[missing] = True
        return (features.index_select(0, to_device(rows)),)

    def prepare(self, *taken: Tensor) -> Tensor:
        return taken[0].float()

    def example(self, images: int) -> Tensor:
        return torch.zeros(images, *self._split.shape, device=self._model.device)

    def count_cached(self, rows: Tensor) -> int:
        """How many of `rows` are in the cache, up to the first that is not."""
        return sum(1 for _ in takewhile(self._cache.has, map(int, rows.numpy())))

    def estimate_frozen_seconds(self, split: str, images: float) -> float:
        dtype = torch.float32 if split == "test" else self._model.dtype  # The test computes as an exported model does.
        if split == "val":
            self._cached_val_images += self.count_cached(self._val_rows[self._cached_val_images :])
            images = max(0, images - self._cached_val_images)
        if not self._seconds_per_image[dtype]:
            # A GPU's first batch is cold, and a small one leaves it idle.
            batches = [_TIMED_IMAGES] if self._model.device.type == "cpu" else [self.batch_size] * 2
            for size in batches:
                self._model.inference_batch.retry(partial(self._time, size, dtype))
        return images * median_low(self._seconds_per_image[dtype])

    def _time(self, images: int, dtype: torch.dtype) -> Tensor:
        return self._run(self._model.loader.rows("train")[: min(images, self.batch_size)], dtype)

    def _read(self, rows: list[int]) -> Tensor:
        """The features of `rows` on the host, from the cache or newly computed.

        While another worker computes some of them, this one computes rows that it expects. Trials that need the same
        features thus divide the work.
        """
        found = {row: values for row in rows if (values := self._cache.read(row))}
        began, waited = time.perf_counter(), 0.0
        while missing := [row for row in rows if row not in found]:
            with self._cache.claim(missing, self.batch_size) as claimed:
                found |= {row: values for row in claimed if (values := self._cache.read(row))}
                if claimed or waited > _LONGEST_WAIT_SECONDS:
                    found |= self._compute([row for row in claimed or missing if row not in found])
                elif not self._compute_ahead():
                    time.sleep(0.05)
                    waited += 0.05
            self._model.heartbeat()
        self.frozen_seconds += time.perf_counter() - began
        stored = torch.frombuffer(bytearray().join(found[row] for row in rows), dtype=self._dtype)
        return stored.view(len(rows), *self._split.shape)

    def _compute_ahead(self) -> bool:
        missing = (row for rows in self._expected for row in rows.tolist() if not self._cache.has(row))
        with self._cache.claim(missing, self.batch_size) as claimed:
            return bool(self._compute([row for row in claimed if not self._cache.has(row)]))

    def _compute(self, rows: list[int]) -> dict[int, bytes]:
        """Computes and stores the features of one batch, from the start of `rows`."""
        if not rows:
            return {}
        model = self._model
        features = model.inference_batch.retry(lambda: self._run(torch.tensor(rows[: self.batch_size]), model.dtype))
        as_bytes = features.contiguous().flatten(1).view(torch.uint8).numpy()
        computed = {row: values.tobytes() for row, values in zip(rows, as_bytes, strict=False)}
        for row, values in computed.items():
            self._cache.write(row, values)
        return computed

    def _run(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        began = time.perf_counter()
        images = plain_images(self._model, rows)
        with torch.no_grad(), evaluating(self._model.network), autocast(self._model.device, dtype):
            features = self._split.frozen(images).to(self._dtype).cpu()
        timed = self._seconds_per_image[dtype]
        if len(rows) >= _TIMED_IMAGES or not timed:
            timed.append((time.perf_counter() - began) / len(rows))
        return features
