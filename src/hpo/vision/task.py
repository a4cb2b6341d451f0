"""Image classification as a sweep's task."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.settings import Data, Settings
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.task import VISION, Cluster, JobRunner, RunnerFactory, TaskRecord, WorkerResources
from hpo.models.architectures import TIMM, TIMM_PREFIX
from hpo.storage.folder import BUILDERS
from hpo.vision.data.image_set import ImageSet, MappedPixels
from hpo.vision.data.loading import load
from hpo.vision.data.source import ProgressCallback, Source
from hpo.vision.hyperparameters import TRAINING
from hpo.vision.model_factory import ModelFactory, read_builders
from hpo.vision.schema import parameter_schema

_FRACTION_OF_OBJECT_STORE = 0.5
_CORE_FLOPS_PER_SECOND, _GPU_FLOPS_PER_SECOND = 1e11, 3e13
"""What training gets out of a fast device. The estimates should be too low rather than raise a false alarm."""


class VisionTask:
    has_test_split = True
    saves_every_result = True

    def __init__(
        self, document: Document, settings: Settings, progress: ProgressCallback, warn: Callable[[str], None]
    ) -> None:
        """Loads the images, and reads the hyperparameters of every model that the sweep may use."""
        assert settings.data is not None
        self._document, self._settings = document, settings
        source = _source(settings.data, document.folder)
        with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
            self.images = images = load(source, progress)
        with document.blame("parameters", "model"):
            self._models = possible_values(document, settings, TRAINING["model"])
            self._factory = factory = ModelFactory(images, read_builders(self._models, document.folder))
        self.parameters = parameter_schema(
            document, settings, describe=factory.describe, image_size=images.image_size, measure=factory.measure
        )
        self.record = TaskRecord(VISION, images.describe(), images.fingerprint, details={"classes": images.classes})
        for warning in images.warnings:
            warn(warning)

    def prepare(self) -> None:
        uses_timm = any(model.startswith(TIMM_PREFIX) for model in self._models)
        if uses_timm and True in possible_values(self._document, self._settings, TIMM["pretrained"]):
            with self._document.blame("parameters", "pretrained"):
                self._factory.fetch_pretrained()

    def files_to_keep(self) -> Mapping[str, bytes]:
        """A copy of the user's builder files makes the sweep's models loadable wherever its folder goes."""
        return {f"{BUILDERS}/{name}": source for name, source in self._factory.assets.sources.items()}

    def estimate_epoch_seconds(self, config: Config, cpus: float, gpus: float) -> float | None:
        try:
            flops = self._factory.measure(config, "flops")
        except InputError:
            return None
        flops_per_second = gpus * _GPU_FLOPS_PER_SECOND if gpus else max(1, int(cpus)) * _CORE_FLOPS_PER_SECOND
        # A backward pass costs twice the forward pass.
        return (3 * len(self.images.splits["train"]) + len(self.images.splits["val"])) * flops / flops_per_second

    def runner_factory(self, cluster: Cluster | None) -> RunnerFactory:
        images = self.images if cluster is None else _for_cluster(self.images, cluster)
        return partial(_create_runner, replace(self._factory, images=images))


def _create_runner(factory: ModelFactory, resources: WorkerResources) -> JobRunner:
    # Imported here, in the worker, so that the driver does without torch.
    from hpo.vision.training.jobs import VisionRunner

    return VisionRunner(factory, resources)


def _source(data: Data, folder: Path) -> Source:
    paths = {key: folder / Path(text).expanduser() for key in ("root", "path") if (text := getattr(data, key))}
    return Source(**{**data.model_dump(), **paths, "columns": data.columns.model_dump(exclude_none=True)})


def _for_cluster(images: ImageSet, cluster: Cluster) -> ImageSet:
    """Pixels that fit travel in Ray's object store. Larger ones must be at the same path on every node."""
    if not isinstance(pixels := images.pixels, MappedPixels):
        return images
    if pixels.nbytes <= _FRACTION_OF_OBJECT_STORE * cluster.object_store_bytes():
        return replace(images, pixels=pixels[np.arange(pixels.shape[0])])
    if node := cluster.node_without(pixels.path):
        raise InputError(
            f"The node {node} has no {pixels.path}. At {pixels.nbytes / 1e6:,.0f} MB the images do not fit Ray's "
            "object store, so set HPO_CACHE to a folder that all nodes share, or start the nodes with more "
            "--object-store-memory."
        )
    return images
