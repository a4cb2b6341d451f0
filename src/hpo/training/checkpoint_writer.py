"""Decides when a training job's results and snapshots are written."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from hpo.core.job import CheckpointIO, Progress
from hpo.core.trial import SavedFile
from hpo.training.host_copy import HostCopy
from hpo.training.host_memory import HostMemory

SNAPSHOT_SECONDS = 120.0
"""The most training that goes unsaved by default. With a step and the write in flight, a kill costs under 5 minutes."""


class CheckpointWriter:
    """Writes results no more often than every `interval` seconds.

    In between, it keeps the latest state and the best weights in memory. One checkpoint then carries all the results
    since the one before.
    """

    def __init__(self, checkpoints: CheckpointIO, state: Callable[[], Mapping[str, Tensor]], interval: float) -> None:
        """`state` gives the tensors that resuming needs."""
        self._checkpoints, self._state, self._interval = checkpoints, state, interval
        self._state_memory, self._weights_memory = HostMemory(), HostMemory()
        self._unwritten: Progress | None = None
        self._copies: dict[str, tuple[int, HostCopy]] = {}
        """The unwritten `state` and `weights`, each with the number of its result."""
        self._copied_at = self._written_at = time.monotonic()

    def copy_weights(self, weights: Mapping[str, Tensor], metadata: Mapping[str, str]) -> HostCopy:
        return HostCopy(self._weights_memory, weights, metadata)

    def add_result(self, progress: Progress, weights: HostCopy | None) -> None:
        """Takes the last result of `progress`, with the state as it is now. `weights` are given if it is the best."""
        number = len(progress.history)
        self._copies["state"] = number, self._copy_state()
        if weights is not None:
            self._copies["weights"] = number, weights
        self._unwritten = progress

    def write_if_due(self) -> None:
        """Called between steps."""
        if self._unwritten is not None:
            if time.monotonic() - self._written_at >= self._interval:
                self.write()
        elif time.monotonic() - self._copied_at >= max(SNAPSHOT_SECONDS, self._interval):
            self._checkpoints.begin_snapshot(self._copy_state().content)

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

    def _copy_state(self) -> HostCopy:
        self._copied_at = time.monotonic()
        return HostCopy(self._state_memory, self._state())
