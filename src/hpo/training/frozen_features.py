"""Runs the frozen part of a network once for each image, and serves its output from the feature cache after that."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import median_low

import torch
from torch import Tensor, nn

from hpo.core.hashing import digest
from hpo.datasets.feature_cache import FeatureCache
from hpo.devices.setup import autocast
from hpo.models.backbones.splitting import HEAD, NetworkSplit, evaluating
from hpo.models.card import ModelCard
from hpo.training.batch_loader import BatchLoader

CPU_BATCH_SIZE = 16
"""A CPU is no faster on larger batches, and a job can stop only between two."""
_TIMED_IMAGES, _TIMED_BATCHES = 8, 9
_LONGEST_WAIT_SECONDS = 30
"""After this, a worker computes the rows that another one has claimed, since that one may hang."""


class FrozenFeatures:
    """The features that `split.frozen` gives for the unaugmented images.

    Args:
        inputs: Maps rows to the network's input.
        dtype: That of the arithmetic. The input of the head is stored in fp32, and larger feature maps in bf16.
    """

    def __init__(
        self,
        network: nn.Module,
        split: NetworkSplit,
        card: ModelCard,
        weights_digest: str,
        loader: BatchLoader,
        inputs: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.split, self._network, self._loader, self._inputs, self._dtype = split, network, loader, inputs, dtype
        self._stored_dtype = torch.float32 if split.name == HEAD else torch.bfloat16
        model = (card.config["model"], card.architecture, weights_digest, split.name, tuple(split.shape), dtype)
        key = digest(
            loader.images.pixels_digest, card.image_size, card.mean, card.std, card.bgr, card.classifier_pooling, model
        )
        self._cache = FeatureCache(key, len(loader.labels), math.prod(split.shape) * self._stored_dtype.itemsize)
        self._seconds_per_image = {each: deque[float](maxlen=_TIMED_BATCHES) for each in (dtype, torch.float32)}
        self.seconds = 0.0
        """The time that has gone into computing features, and into waiting for them."""

    def get(self, rows: Tensor, batch_size: int, upcoming: Sequence[int], heartbeat: Callable[[], None]) -> Tensor:
        """The features of `rows`, on the training device.

        While another worker computes some of them, this one computes rows of `upcoming`. Trials that need the same
        features thus divide the work.
        """
        wanted = rows.tolist()
        batch_size = min(batch_size, CPU_BATCH_SIZE) if self._loader.device.type == "cpu" else batch_size
        found = {row: values for row in wanted if (values := self._cache.read(row))}
        began, waited = time.perf_counter(), 0.0
        while missing := [row for row in wanted if row not in found]:
            with self._cache.claim(missing, batch_size) as claimed:
                found |= {row: values for row in claimed if (values := self._cache.read(row))}
                if claimed or waited > _LONGEST_WAIT_SECONDS:
                    found |= self._compute([row for row in claimed or missing[:batch_size] if row not in found])
                elif not self._compute_ahead(upcoming, batch_size):
                    time.sleep(0.05)
                    waited += 0.05
            heartbeat()
        self.seconds += time.perf_counter() - began
        stored = torch.frombuffer(bytearray().join(found[row] for row in wanted), dtype=self._stored_dtype)
        return self._loader.to_device(stored.view(len(wanted), *self.split.shape)).float()

    def count_cached(self, rows: Sequence[int]) -> int:
        """How many of `rows` are in the cache, up to the first that is not."""
        return sum(1 for _ in takewhile(self._cache.has, rows))

    def seconds_per_image(self, dtype: torch.dtype) -> float:
        """The time that the frozen part takes. If no features have been computed in `dtype`, a few are timed."""
        if not self._seconds_per_image[dtype]:
            self._run(self._loader.rows("train")[:_TIMED_IMAGES], dtype)
        return median_low(self._seconds_per_image[dtype])

    def _compute_ahead(self, upcoming: Sequence[int], batch_size: int) -> bool:
        with self._cache.claim((row for row in upcoming if not self._cache.has(row)), batch_size) as claimed:
            return bool(self._compute([row for row in claimed if not self._cache.has(row)]))

    def _compute(self, rows: list[int]) -> dict[int, bytes]:
        if not rows:
            return {}
        features = self._run(self._loader.as_rows(rows), self._dtype)
        as_bytes = features.to(self._stored_dtype).contiguous().flatten(1).view(torch.uint8).numpy()
        computed = {row: values.tobytes() for row, values in zip(rows, as_bytes, strict=True)}
        for row, values in computed.items():
            self._cache.write(row, values)
        return computed

    def _run(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        began = time.perf_counter()
        with torch.no_grad(), evaluating(self._network), autocast(self._loader.device, dtype):
            features = self.split.frozen(self._inputs(rows)).cpu()
        timed = self._seconds_per_image[dtype]
        if len(rows) >= _TIMED_IMAGES or not timed:
            timed.append((time.perf_counter() - began) / len(rows))
        return features
