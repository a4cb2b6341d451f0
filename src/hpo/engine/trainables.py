"""Gives a user's trainable what it expects of Tune: a session for a function, and a life cycle for a class.

Both rest on Ray's internals.
"""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.air.constants import TRAINING_ITERATION
from ray.train._internal import session
from ray.train._internal.storage import StorageContext, _upload_to_fs_path
from ray.tune.result import TRIAL_INFO
from ray.tune.trainable import trainable as trainable_module
from ray.tune.trainable.function_trainable import FunctionTrainable

from hpo.storage.folder import LEDGER


def is_class_trainable(trainable: object) -> bool:
    return inspect.isclass(trainable) and issubclass(trainable, tune.Trainable)


def has_tune_resources(trainable: Any) -> bool:
    """Whether `tune.with_resources` has been applied to the function or the class."""
    if is_class_trainable(trainable):
        return _overrides(trainable, "default_resource_request")
    return getattr(trainable, "_resources", None) is not None


RESUMES = "hpo_resumes"
"""The key under which a script's trainable adds to each result whether it can go on from a checkpoint."""


def as_script_trainable(kind: Any, folder: str) -> Any:
    """A subclass of a trainable that starts in `folder`, where its node has that, and adds `RESUMES` to its results.

    Tune counts on from a checkpoint's iteration even if the function never asks for that checkpoint, and starts over.
    """

    class Watched(kind):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            with suppress(OSError):
                os.chdir(folder)
            super().__init__(*arguments, **keywords)

        def train(self) -> dict[str, Any]:
            current = session.get_session() if isinstance(self, FunctionTrainable) else None
            if current is not None:
                current.__class__ = _WatchedSession
            result = super().train()
            return {**result, RESUMES: current is None or _WatchedSession.was_asked_for_checkpoint}

    Watched.__name__, Watched.__qualname__ = kind.__name__, kind.__qualname__
    return Watched


class _WatchedSession(session._TrainSession):
    was_asked_for_checkpoint = False

    def __getattribute__(self, name: str) -> Any:
        _WatchedSession.was_asked_for_checkpoint |= name == "loaded_checkpoint"
        return super().__getattribute__(name)


class _StorageInSweep(StorageContext):
    files_folder: Path

    @property
    def trial_working_directory(self) -> str:
        is_shared = os.access(self.files_folder.parents[1] / LEDGER, os.W_OK)
        return str(self.files_folder if is_shared else super().trial_working_directory)


def work_in(tune_trial: Any, folder: Path) -> None:
    """Has a trial work in its folder of the sweep, on any node that shares that. Tune's own is a temporary one."""
    tune_trial.storage.__class__, tune_trial.storage.files_folder = _StorageInSweep, folder


def store_logs(tune_trial: Any) -> None:
    """Copies a trial's results and errors to Tune's storage now. Tune would do that within the next seconds."""
    storage = tune_trial.storage
    _upload_to_fs_path(tune_trial.local_path, storage.storage_filesystem, tune_trial.path)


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
    scratch: str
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
        """Serves `get_storage`. Its paths lead to the trial's working folder."""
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
                with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                    if saves:
                        trainable.save(folder)
                    self.on_report(metrics, Path(folder) if saves else None)
        finally:
            trainable.stop()
