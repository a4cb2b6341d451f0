"""Image classification as a sweep's task."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpo.config.building import possible_values
from hpo.config.document import Document
from hpo.config.settings import Settings
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.task import VISION, Cluster, JobRunner, RunnerFactory, TaskRecord, WorkerResources
from hpo.core.trial import Evaluation
from hpo.datasets.arrays import PixelFile
from hpo.datasets.feature_cache import limit_bytes
from hpo.datasets.image_set import ImageSet
from hpo.datasets.source import ProgressCallback
from hpo.inference.model_folder import base_weights_name
from hpo.models.architectures import is_backbone, weights_key
from hpo.models.backbones.catalogue import CATALOGUE
from hpo.models.backbones.digests import has_digest
from hpo.models.card import DEFAULT_THRESHOLD
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.training.hyperparameters import TRAINING
from hpo.vision.backbone_checks import (
    extreme_values,
    pretrained_keys,
    require_pretrained,
    require_same_input,
    require_usable,
)
from hpo.vision.images import load_images
from hpo.vision.limits import Footprints
from hpo.vision.metrics import require_defined
from hpo.vision.model_factory import ModelFactory, read_builders
from hpo.vision.schema import OTHER_MODELS, parameter_schema

_FRACTION_OF_OBJECT_STORE = 0.5
_CORE_FLOPS_PER_SECOND, _GPU_FLOPS_PER_SECOND = 1e11, 3e13
"""What training gets out of a fast device. The estimates should be too low rather than raise a false alarm."""


class VisionTask:
    saves_every_result = True
    trials_keep_their_code = True

    def __init__(
        self,
        document: Document,
        settings: Settings,
        progress: ProgressCallback,
        warn: Callable[[str], None],
        earlier: Ledger | None,
        note: Callable[[str], None],
    ) -> None:
        """Loads the images, and reads the hyperparameters of every model that the sweep may use.

        `earlier` is the ledger of the sweep that is continued, if that has scores.
        """
        assert settings.data is not None
        self._document = document
        self._earlier_inputs = earlier.sweep.task.inputs if earlier else {}
        self._compiles, self._checkpoint_interval = settings.compile, settings.checkpoint_interval
        self._cuda_graphs = settings.cuda_graphs
        limit_bytes()  # Refuses a bad value here, and not in every trial.
        sizes = extreme_values(document, settings, TRAINING["image_size"])
        images = load_images(document, settings, progress, warn, earlier, note=note)
        assert images.inventory is not None
        self.worker_settings = (
            settings.model_dump(include={"data", "compile", "cuda_graphs", "checkpoint_interval"}),
            [settings.parameters.get(name) for name in ("model", "pretrained", "weights", "image_size")],
        )
        self.inventory = images.inventory
        self.images = images = replace(images, inventory=None)  # Every worker gets a copy of the rest.
        require_defined(document, settings.objectives[0], images)
        self.has_test_split = len(images.splits["test"]) > 0
        if settings.objectives[0].name == "val_top5_accuracy" and len(images.classes) <= 5:
            warn(f"With {len(images.classes)} classes, val_top5_accuracy is 1 for every trial. Choose another metric.")
        with document.blame("parameters", "model"):
            models = possible_values(document, settings, TRAINING["model"])
            self._factory = factory = ModelFactory(images, read_builders(models, document.folder), document.folder)
        if earlier:
            factory.fills_patches = earlier.sweep.task.details.get("fills_patches", False)
        elif settings.refit:
            factory.fills_patches = settings.refit.fills_patches
        factory.class_names = settings.data.class_names or None
        if images.multi_label and settings.refit:
            factory.thresholds = [settings.refit.thresholds.get(name, DEFAULT_THRESHOLD) for name in images.classes]
        factory.temperature = settings.refit.temperature if settings.refit else 1.0
        self.code = {_code_input(model): code for model, code in factory.assets.code.items() if code.files}
        self._footprints = footprints = Footprints(settings.limits, factory.assets, note)
        self._has_latency = bool(settings.limits) or "latency_ms" in str([settings.metric, settings.constraints])
        if earlier:
            footprints.recall(earlier, factory.card, models)

        def measure(config: Config, quantity: str) -> float:
            if quantity == "latency_ms":
                return footprints.of(factory.card(config)).latency_ms
            return factory.measure(config, quantity)

        def broken_limit(config: Config) -> str | None:
            return footprints.broken_limit(factory.card(config), partial(factory.measure, config))

        self.parameters = parameter_schema(
            document,
            settings,
            describe=factory.describe,
            image_size=images.image_size,
            measure=measure,
            backbone_fault=factory.backbone_fault,
        )
        if settings.limits:
            self.parameters = replace(self.parameters, broken_limit=broken_limit)
        self._pretrained = pretrained_keys(document, settings, models)
        with document.blame("parameters", "weights"):
            for key in self._pretrained:
                factory.backbone(*key)
        may_default = not sizes or "when" in str(settings.parameters["image_size"])
        for model in filter(is_backbone, models):
            require_usable(document, settings, factory, model, sizes + [images.image_size] * may_default)
        if earlier:
            require_same_input(document, factory, self._pretrained, earlier)
        if unused := self.parameters.conditional["model"].get(OTHER_MODELS):
            warn(f"--set has replaced the file's models, so no trial has {', '.join(unused)}.")
        require_pretrained(document, settings, models)
        details = {
            "classes": images.classes,
            "training_images": len(images.splits["train"]),
            "sweep_file_folder": str(document.folder),
            "test_was_cut": images.test_was_cut,
            "group_pattern": images.group_pattern,
            "shots_unchecked": self.inventory.record.unchecked,
            "fills_patches": factory.fills_patches,
        }
        about_scores = images.score_warnings
        self.record = TaskRecord(VISION, images.describe(), images.fingerprint, details=details, warnings=about_scores)
        for warning in (*images.warnings, *about_scores):
            warn(warning)

    def prepare(self, note: Callable[[str], None]) -> None:
        with self._document.blame("parameters", "model"):
            self._factory.fetch_pretrained(self._pretrained, note)
        pretrained = self._factory.assets.pretrained
        for key, weights in pretrained.items():
            # A sweep goes on knowing its weights by the digest that its checkpoints hold.
            recorded = self._earlier_inputs.get(_weights_input(*key), weights.sha256)
            file = weights.content
            if recorded != weights.sha256 and isinstance(file, Path) and has_digest(file, recorded):
                pretrained[key] = replace(weights, sha256=recorded)
        digests = {_weights_input(*key): each.sha256 for key, each in pretrained.items()}
        inputs = digests | {name: code.digest for name, code in self.code.items()}
        licences = {model: each.licence for (model, _), each in pretrained.items()}
        self.record = replace(self.record, inputs=inputs, details={**self.record.details, "licences": licences})

    def measurements_of(self, config: Config) -> Mapping[str, float]:
        if not self._has_latency:
            return {}
        return {name: float(each) for name, each in vars(self._footprints.of(self._factory.card(config))).items()}

    def inputs_of(self, config: Config) -> list[str]:
        key = weights_key(config)
        return [_weights_input(*key) if key else _code_input(config["model"])]

    def files_to_keep(self) -> Mapping[str, bytes]:
        """Copies of the pretrained weights make the sweep's models loadable wherever it goes."""
        weights = {base_weights_name(each.sha256): each.read() for each in self._factory.assets.pretrained.values()}
        return {**weights, SPLIT: self.inventory.record.to_bytes()}

    def with_paths(self, test: Evaluation) -> Evaluation:
        details = {**test.details, "mistakes": self.inventory.with_paths(test.details["mistakes"])}
        if audit := details.get("audit"):
            details["audit"] = audit | {"suspects": self.inventory.with_paths(audit["suspects"])}
        return replace(test, details=details)

    def estimate_epoch_seconds(self, config: Config, cpus: float, gpus: float) -> float | None:
        if config.get("fit_head"):
            return None  # A fitted head is a good model long before an epoch is over.
        entry = CATALOGUE.get(config["model"])  # Its formula saves importing torch.
        try:
            flops = (
                entry.flops(self._factory.card(config).image_size) if entry else self._factory.measure(config, "flops")
            )
        except InputError:
            return None
        flops_per_second = gpus * _GPU_FLOPS_PER_SECOND if gpus else max(1, int(cpus)) * _CORE_FLOPS_PER_SECOND
        # A backward pass costs twice the forward pass, and does not reach the frozen layers.
        passes: float = 3 - 2 * (config["freeze"] if is_backbone(config["model"]) else 0)
        return (passes * len(self.images.splits["train"]) + len(self.images.splits["val"])) * flops / flops_per_second

    def runner_factory(self, cluster: Cluster | None) -> RunnerFactory:
        factory = self._factory
        if cluster is not None:
            sent = {key: replace(each, content=each.read()) for key, each in factory.assets.pretrained.items()}
            images, assets = _for_cluster(self.images, cluster), replace(factory.assets, pretrained=sent)
            factory = replace(factory, images=images, assets=assets)
        return partial(
            _create_runner,
            factory,
            cluster is None,
            compiles=self._compiles,
            cuda_graphs=self._cuda_graphs,
            checkpoint_interval=self._checkpoint_interval,
        )


def _code_input(model: str) -> str:
    return f"code of {model}"


def _weights_input(model: str, weights: str | None) -> str:
    return f"pretrained weights of {model}" + (f" in {weights}" if weights else "")


def _create_runner(factory: ModelFactory, is_local: bool, resources: WorkerResources, **options: Any) -> JobRunner:
    # Imported here, in the worker, so that the driver does without torch.
    from hpo.vision.runner import VisionRunner

    return VisionRunner(factory, resources, is_local, **options)


def _for_cluster(images: ImageSet, cluster: Cluster) -> ImageSet:
    """Pixels that fit travel in Ray's object store. Larger ones must be at the same path on every node."""
    if not isinstance(pixels := images.pixels, PixelFile):
        return images
    size = pixels.versions * pixels.nbytes
    if size <= _FRACTION_OF_OBJECT_STORE * cluster.object_store_bytes():
        rows = np.arange(pixels.shape[0])
        uncropped = images.uncropped and replace(images.uncropped, pixels=images.uncropped.pixels[rows])
        return replace(images, pixels=pixels[rows], uncropped=uncropped)
    if node := cluster.node_without(pixels.path):
        raise InputError(
            f"The node {node} has no {pixels.path}. At {size / 1e6:,.0f} MB the images do not fit Ray's "
            "object store, so set HPO_CACHE to a folder that all nodes share, or start the nodes with more "
            "--object-store-memory."
        )
    return images
