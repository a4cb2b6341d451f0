"""Gives a user's trainable what it expects of Tune: a session for a function, and a life cycle for a class.

Both rest on Ray's internals.
"""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.air.constants import TRAINING_ITERATION
from ray.train._internal import session
from ray.train._internal.storage import StorageContext
from ray.tune.result import TRIAL_INFO
from ray.tune.trainable import trainable as trainable_module


def is_class_trainable(trainable: object) -> bool:
    return inspect.isclass(trainable) and issubclass(trainable, tune.Trainable)


def has_tune_resources(trainable: Any) -> bool:
    """Whether `tune.with_resources` has been applied to the function or the class."""
    if is_class_trainable(trainable):
        return _overrides(trainable, "default_resource_request")
    return getattr(trainable, "_resources", None) is not None


def tune_distribution(name: str) -> Callable[..., Any] | None:
    """`tune.uniform` or another function that a search space is written with, by its name."""
    function = getattr(tune, name, None)
    return function if inspect.isfunction(function) and function.__module__.startswith("ray.tune.search") else None


def _overrides(trainable: type, method: str) -> bool:
    return inspect.getattr_static(trainable, method) is not inspect.getattr_static(tune.Trainable, method)


@dataclass
class TuneSession:
    """Serves `tune.report`, `tune.get_checkpoint` and `tune.get_context` for a function that a job is running.

    It has the attributes of Ray's own session that those read. Ray's would store checkpoints in Tune's folder.
    """

    on_report: Callable[[Any, Path | None], None]
    """Takes the reported metrics, and the folder of the checkpoint that came with them."""
    find_checkpoint: Callable[[], Path | None]
    trial_id: str
    trial_name: str
    experiment_name: str
    trial_dir: str
    resources: Mapping[str, float]
    world_rank = local_rank = node_rank = world_size = local_world_size = None  # Ray knows a Tune session by these.

    def report(self, metrics: Any, checkpoint: Any = None) -> None:
        if checkpoint is None:
            self.on_report(metrics, None)
        elif not hasattr(checkpoint, "as_directory"):
            raise TypeError(f"The checkpoint is {checkpoint!r}. Pass tune.Checkpoint.from_directory(FOLDER).")
        else:
            with checkpoint.as_directory() as folder:
                self.on_report(metrics, Path(folder))

    @property
    def loaded_checkpoint(self) -> Any:
        folder = self.find_checkpoint()
        return None if folder is None else tune.Checkpoint.from_directory(os.fspath(folder))

    @property
    def trial_resources(self) -> Any:
        return tune.PlacementGroupFactory([dict(self.resources)])

    @cached_property
    def storage(self) -> StorageContext:
        """Serves `get_storage`. Its paths lead to the trial's temporary folder."""
        folder = Path(self.trial_dir)
        storage_class = type("TrialStorage", (StorageContext,), {"trial_working_directory": self.trial_dir})
        storage: StorageContext = storage_class(str(folder.parents[1]), folder.parent.name, trial_dir_name=folder.name)
        return storage

    @contextmanager
    def active(self) -> Iterator[None]:
        with patch.object(session, "_session", self):
            yield

    def run_class(self, kind: Any, config: dict[str, Any], done: int, last: float) -> None:
        """Takes a class trainable from iteration `done` to `last`, and reports each step with its checkpoint."""
        with patch.object(trainable_module, "DEFAULT_STORAGE_PATH", self.trial_dir):
            config[TRIAL_INFO] = self  # It has the trial's id, name and resources.
            trainable = kind(config)
        try:
            saves = _overrides(kind, "save_checkpoint")
            if saves and _overrides(kind, "load_checkpoint") and (checkpoint := self.loaded_checkpoint):
                trainable.restore(session._TrainingResult(checkpoint, {TRAINING_ITERATION: done}))
            tunes_own = {TRAINING_ITERATION, *trainable.get_auto_filled_metrics()}
            while trainable.iteration < last:
                metrics = {name: value for name, value in trainable.train().items() if name not in tunes_own}
                if metrics.pop("done"):
                    metrics["done"] = True
                with tempfile.TemporaryDirectory(dir=self.trial_dir) as folder:
                    if saves:
                        trainable.save(folder)
                    self.on_report(metrics, Path(folder) if saves else None)
        finally:
            trainable.stop()
