"""Carries checkpoints between workers and the sweep folder, so that they need no disk in common."""

import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hpo.core.errors import StorageError
from hpo.core.job import Checkpoint, Job
from hpo.storage.checkpoints import Checkpoints


class CheckpointActor:
    """An actor on the driver's node. It returns a fault as a value, which Ray passes on unwrapped."""

    def __init__(self, folder: Path) -> None:
        self._checkpoints = Checkpoints(folder)
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._superseded: dict[int, int] = {}

    def save(self, trial: int, attempt: int, checkpoint: Checkpoint) -> StorageError | None:
        with self._locks[trial]:
            try:
                if attempt > self._superseded.get(trial, -1):
                    self._checkpoints.save(trial, checkpoint)
            except OSError as error:
                return StorageError.at(self._checkpoints.path(trial, "state", checkpoint.epoch), error.strerror)
        return None

    def read(self, trial: int, kind: str, epoch: int) -> bytes:
        return self._checkpoints.path(trial, kind, epoch).read_bytes()

    def supersede(self, trial: int, attempt: int) -> None:
        """Drops whatever this attempt still sends: a worker given up for dead may only be cut off."""
        with self._locks[trial]:
            self._superseded[trial] = attempt


def start_checkpoint_actor(folder: Path) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 8, "max_restarts": -1, "max_task_retries": 3}
    return ray.remote(CheckpointActor).options(scheduling_strategy=here, **options).remote(folder)


class RemoteCheckpointIO:
    """A worker's side of the depot, for one job. Writes go on while the next epoch trains."""

    def __init__(self, checkpoint_actor: Any, job: Job) -> None:
        self._checkpoint_actor, self._job = checkpoint_actor, job
        self._in_flight: Any = None

    def state(self, epoch: int) -> bytes:
        return bytes(ray.get(self._checkpoint_actor.read.remote(self._job.trial, "state", epoch)))

    def weights(self, epoch: int) -> bytes:
        return bytes(ray.get(self._checkpoint_actor.read.remote(self._job.trial, "weights", epoch)))

    def begin_saving(self, checkpoint: Checkpoint) -> None:
        self._in_flight = self._checkpoint_actor.save.remote(self._job.trial, self._job.attempt, checkpoint)

    def finish_saving(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None and isinstance(fault := ray.get(in_flight), StorageError):
            raise fault
