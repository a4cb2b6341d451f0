"""Decides when a training job's results and snapshots are written."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from hpo.core.job import CheckpointIO, Progress
from hpo.core.trial import SavedFile
from hpo.vision.training.host_copy import HostCopy

SNAPSHOT_SECONDS = 120.0
"""The most training that goes unsaved by default. With a step and the write in flight, a kill costs under 5 minutes."""


class CheckpointWriter:
    """Writes results no more often than every `interval` seconds.

    In between, it keeps the latest state and the best weights in memory. One checkpoint then carries all the results
    since the one before.
    """

    def __init__(self, checkpoints: CheckpointIO, interval: float) -> None:
        self._checkpoints, self._interval = checkpoints, interval
        self._unwritten: Progress | None = None
        self._copies: dict[str, tuple[int, HostCopy]] = {}
        """The unwritten `state` and `weights`, each with the number of its result."""
        self._copied_at = self._written_at = time.monotonic()

    def add_result(self, progress: Progress, copies: Mapping[str, HostCopy]) -> None:
        """`copies` has the `state` at the last result of `progress`, and the `weights` if that result is the best."""
        self._unwritten, self._copied_at = progress, time.monotonic()
        self._copies |= {kind: (len(progress.history), copy) for kind, copy in copies.items()}

    def write_if_due(self, state: Callable[[], Mapping[str, Tensor]]) -> None:
        """Called between steps. `state` gives the tensors of a snapshot."""
        if self._unwritten is not None:
            if time.monotonic() - self._written_at >= self._interval:
                self.write()
        elif time.monotonic() - self._copied_at >= max(SNAPSHOT_SECONDS, self._interval):
            self._checkpoints.begin_snapshot(HostCopy(state()).content)
            self._copied_at = time.monotonic()

    def write(self) -> None:
        """Starts to write the unwritten results, if there are any, once the write before has ended."""
        progress, copies = self._unwritten, self._copies
        if progress is None:
            return
        self._unwritten, self._copies = None, {}
        stored = self._checkpoints.finish_saving()
        history, files = [*stored, *progress.history[len(stored) :]], {}
        for kind, (number, copy) in copies.items():
            name = f"{kind}-{number:04d}.safetensors"
            history[number - 1] = replace(history[number - 1], **{kind: SavedFile(name)})  # type: ignore[arg-type]
            files[name] = copy.content
        self._checkpoints.begin_saving(replace(progress, history=tuple(history)), files)
        self._written_at = time.monotonic()
