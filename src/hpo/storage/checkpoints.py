"""The checkpoint files: `trials/0007/state-0003.safetensors` and `weights-0002.safetensors`."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hpo.core.files import PARTIAL_SUFFIX, write_atomically
from hpo.core.job import Checkpoint, Progress
from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import RESUMABLE, Trial, TrialState

_NAME = re.compile(r"(state|weights)-(\d+)\.safetensors")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.root = folder / "trials"

    def path(self, trial: int, kind: str, epoch: int) -> Path:
        return self._folder(trial) / f"{kind}-{epoch:04d}.safetensors"

    def best_weights(self, trial: Trial, metric: Metric) -> Path | None:
        """The weights of the trial's best epoch, if they are still there and whole."""
        if not trial.history:
            return None
        path = self.path(trial.number, "weights", metric.best_epoch(trial.history).epoch)
        return path if read_header(path) is not None else None

    def save(self, trial: int, checkpoint: Checkpoint) -> None:
        """The epoch is finished at the moment that its state, which comes last, is renamed into place."""
        folder = self._folder(trial)
        folder.mkdir(parents=True, exist_ok=True)
        if checkpoint.weights is not None:
            write_atomically(self.path(trial, "weights", checkpoint.epoch), checkpoint.weights)
        write_atomically(self.path(trial, "state", checkpoint.epoch), checkpoint.state)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # So that the renames outlive a power cut.
        finally:
            os.close(descriptor)

    def newest(self, trial: int, metric: Metric, *, after: int = 0) -> Progress | None:
        """The latest epoch that training can continue from: its state and its best weights are whole."""
        for epoch in sorted(self.epochs(trial, "state"), reverse=True):
            if epoch > after and (header := read_header(self.path(trial, "state", epoch))):
                progress = Progress.from_header(header)
                if read_header(self.path(trial, "weights", metric.best_epoch(progress.history).epoch)):
                    return progress
        return None

    def epochs(self, trial: int, kind: str) -> list[int]:
        matches = (_NAME.fullmatch(name) for name in self._names(trial))
        return [int(match[2]) for match in matches if match and match[1] == kind]

    def trials_on_disk(self) -> set[int]:
        return {int(folder.name) for folder in self.root.glob("*") if folder.name.isdecimal()}

    def keep_only(self, trial: int, *, states: Collection[int], weights: Collection[int], up_to: int | None) -> None:
        """Deletes the trial's other files. With `up_to`, spares later epochs and writes in flight."""
        if not states and not weights and up_to is None:
            shutil.rmtree(self._folder(trial), ignore_errors=True)
            return
        for name in self._names(trial):
            if match := _NAME.fullmatch(name):
                epoch = int(match[2])
                wanted = epoch in (states if match[1] == "state" else weights) or (up_to is not None and epoch > up_to)
            else:
                wanted = up_to is not None or not name.endswith(PARTIAL_SUFFIX)
            if not wanted:
                (self._folder(trial) / name).unlink(missing_ok=True)

    def _folder(self, trial: int) -> Path:
        return self.root / f"{trial:04d}"

    def _names(self, trial: int) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return [entry.name for entry in os.scandir(self._folder(trial))]
        return []


def read_header(path: Path) -> dict[str, str] | None:
    """None if the file is missing or is not as long as its header says."""
    try:
        with safe_open(path, framework="numpy") as file:
            header: dict[str, str] = file.metadata()
    except (FileNotFoundError, SafetensorError):
        return None
    return header


def wanted_weights(ranking: Ranking, keep_checkpoints: int) -> set[int]:
    """The trials whose best weights stay after they end: the best, and those awaiting confirmation."""
    wanted = {trial.number for trial in (*ranking.best_to_keep(keep_checkpoints), *ranking.finalists)}
    for finalist in ranking.finalists:
        if not ranking.confirmed or finalist is ranking.winner:
            wanted |= {replica.number for replica in ranking.replicas(finalist) if replica.test is None}
    return wanted


def trim(checkpoints: Checkpoints, trial: Trial, metric: Metric, *, weights: bool, state: bool) -> None:
    """Deletes all that the trial does not need. `weights` and `state` keep those of one that has ended."""
    # The epoch before the last stays too, to fall back on if the last one's file is damaged.
    resumable = state or trial.state in RESUMABLE
    states = [epoch for epoch in (trial.epochs_done - 1, trial.epochs_done) if epoch > 0 and resumable]
    spans = [*states, *([trial.epochs_done] if weights and trial.history else [])]
    checkpoints.keep_only(
        trial.number,
        states=states,
        weights={metric.best_epoch(trial.history[:epoch]).epoch for epoch in spans},
        up_to=trial.epochs_done if trial.state is TrialState.RUNNING else None,
    )
