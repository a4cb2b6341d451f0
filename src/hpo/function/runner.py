"""Carries out a sweep's jobs in a worker, with a user's function, class trainable or Optuna objective."""

import copy
import gc
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from hpo.config.nesting import DottedConfig, nested_config
from hpo.core.errors import DeviceError, InputError
from hpo.core.job import CheckpointIO, Job, JobResult, JobStatus
from hpo.core.task import WorkerResources
from hpo.core.trial import full_length
from hpo.engine.trainables import TuneSession, is_class_trainable
from hpo.function.call import FunctionCall
from hpo.function.settings import WorkerSettings
from hpo.tracking.own_runs import create_local_store_once
from hpo.user_code.captured_state import CapturedState

if TYPE_CHECKING:
    from hpo.function.study import SweepStudy


class FunctionRunner:
    def __init__(self, settings: WorkerSettings, changes_folder: bool, resources: WorkerResources) -> None:
        """With `changes_folder`, each trial works in a folder of its own, as a Tune trial does."""
        self._settings, self._changes_folder, self._resources = settings, changes_folder, resources
        self._function: Callable[..., Any] | None = None
        self._state: CapturedState | None = None
        self._study: SweepStudy | None = None
        os.environ["TUNE_ORIG_WORKING_DIR"] = str(Path.cwd())

    def run(self, job: Job, checkpoints: CheckpointIO, should_continue: Callable[[], bool]) -> JobResult:
        try:
            self._function = self._function or self._load()
        except InputError as error:
            return JobResult(JobStatus.BAD_DEVICE if isinstance(error, DeviceError) else JobStatus.FAILED, str(error))
        with tempfile.TemporaryDirectory(dir=self._resources.scratch, ignore_cleanup_errors=True) as folder:
            arguments = job, checkpoints, should_continue, self._settings.source.name, Path(folder)
            with _mlflow_runs_ended(), _standard_streams_kept():
                if self._study is None:
                    with checkpoints.working_folder(Path(folder)) as trial_dir:
                        result = self._run_trainable(self._function, FunctionCall(*arguments), job, trial_dir, folder)
                else:
                    from hpo.function.objective import ObjectiveCall

                    _seed_global_generators(job.seed)
                    result = ObjectiveCall(self._study, *arguments).run_objective(self._function)
        if self._state is not None and (self._state.update(thorough=True) or self._state.unreadable):
            self._unload()
        _free_gpu_memory()
        return result

    def _run_trainable(
        self, trainable: Callable[..., Any], call: FunctionCall, job: Job, trial_dir: Path, scratch: str
    ) -> JobResult:
        sweep_name = self._settings.sweep_name
        session = TuneSession(
            call.report,
            call.get_checkpoint,
            # Ray's integrations take this for the id of an MLflow experiment or of a W&B run. So it must not read as a
            # number, nor be that of another sweep's trial.
            trial_id=f"hpo{job.sweep_uuid[:8]}_{job.trial:04d}",
            trial_name=f"{sweep_name}-{job.trial:03d}",
            experiment_name=sweep_name,
            trial_dir=str(trial_dir),
            scratch=scratch,
            resources={"CPU": self._resources.cpus, "GPU": self._resources.gpus},
        )
        config = nested_config(copy.deepcopy(dict(job.config)), self._settings.nested)
        _seed_global_generators(job.seed)
        with session.active(), chdir(trial_dir if self._changes_folder else Path.cwd()):
            if is_class_trainable(trainable):
                return call.run(
                    partial(session.run_class, trainable, config, call.epochs_done, full_length(job.config))
                )
            return call.run(partial(trainable, _WatchedConfig.of(config, call) if "epochs" in config else config))

    def _load(self) -> Callable[..., Any]:
        source = self._settings.source
        function = source.load(self._resources.scratch / "code")
        if self._resources.gpus and "torch" in sys.modules:  # Other libraries may work where torch does not.
            from hpo.devices.check import trial_device

            trial_device(self._resources.gpus)
        if self._settings.study is not None:
            from hpo.function.study import SweepStudy

            self._study = SweepStudy(self._settings.sweep_name, self._settings.study, source.code.digest)
            create_local_store_once()
        else:
            self._state = CapturedState({source.name: function}, source.modules)
        return function

    def _unload(self) -> None:
        """Has the next job import the user's files again, since in Tune no trial sees what another has changed."""
        own = self._settings.source.modules
        for name in [name for name in sys.modules if name.partition(".")[0] in own]:
            del sys.modules[name]
        self._function = self._state = None


class _WatchedConfig(DottedConfig):
    """A config that tells the call when the function reads `epochs`. A copy or a dump of it is a plain dict."""

    _call: FunctionCall

    @classmethod
    def of(cls, config: dict[str, Any], call: FunctionCall) -> "_WatchedConfig":
        for dumper in (yaml.SafeDumper, yaml.Dumper):
            dumper.add_representer(cls, dumper.represent_dict)
        watched = cls(config)
        watched._call = call
        return watched

    def __getitem__(self, name: str) -> Any:
        self._call.has_read_epochs |= name == "epochs"
        return super().__getitem__(name)

    def pop(self, name: str, *default: Any) -> Any:
        self._call.has_read_epochs |= name == "epochs"
        return super().pop(name, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@contextmanager
def _standard_streams_kept() -> Iterator[None]:
    """A trial that closes or replaces `sys.stdout` or `sys.stderr` does so for itself alone."""
    streams = {"stdout": (sys.stdout, 1), "stderr": (sys.stderr, 2)}
    try:
        yield
    finally:
        for name, (stream, descriptor) in streams.items():
            setattr(sys, name, stream)  # A wrapper that the trial had put there may close the stream as it goes.
            if stream.closed:
                setattr(sys, name, os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False))


@contextmanager
def _mlflow_runs_ended() -> Iterator[None]:
    """Ends the MLflow runs that the block leaves open, as `setup_mlflow` does. The next trial would log into them."""

    def active_run() -> Any:
        mlflow = sys.modules.get("mlflow")
        return mlflow.active_run() if mlflow else None

    earlier = active_run()
    try:
        yield
    finally:
        while active_run() not in (None, earlier):
            with suppress(Exception):  # MLflow forgets the run before it tells the server, which may be down.
                sys.modules["mlflow"].end_run()


def _seed_global_generators(seed: int) -> None:
    """Every job of a trial gets the same seed, so a random split that the function makes is the same after a pause."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _free_gpu_memory() -> None:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
