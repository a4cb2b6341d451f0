"""The checkpoint files of a sweep, in a folder for each trial: `trials/0007/`.

A trial's folder holds files and folders that are numbered by result, such as `state-0003.safetensors` or
`checkpoint-0003/`, and `progress.json`, which lists the trial's results with the digests of those files. New files
are written into a staging folder and renamed into place, and `progress.json` is replaced last. That rename is the
moment at which a result becomes durable.

Between two results, a trial may also have one snapshot of its state, such as `snapshot-0003-DIGEST` after its third
result. The ledger does not record it: its name says where it belongs, and verifies it.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpo.core.job import FileContent, Progress
from hpo.core.metric import Metric
from hpo.core.trial import RESUMABLE, Result, SavedFile, Trial, TrialState
from hpo.storage.files import PARTIAL_SUFFIX, create_file, read_header, sha256_of, write_atomically
from hpo.storage.folder import FILES, PARENTS
from hpo.storage.records import Json, SweepRecord, decode_progress, encode

PROGRESS = "progress.json"
_SNAPSHOT = "snapshot-"
_NUMBERED = re.compile(r"(?:state|weights|checkpoint)-(\d+)(?:\.safetensors)?")


def trial_folder(sweep_folder: Path, trial: int) -> Path:
    return sweep_folder / "trials" / f"{trial:04d}"


def set_trials_aside(sweep_folder: Path) -> Path | None:
    """Renames the trials of a sweep whose ledger is lost, so that new trials neither use nor delete their files."""
    has_files = any(sweep_folder.glob(f"{FILES}/*"))
    if not (has_files or any(sweep_folder.glob("trials/*"))):
        return None
    (sweep_folder / "trials").mkdir(exist_ok=True)
    if has_files:
        (sweep_folder / FILES).rename(sweep_folder / "trials" / FILES)
    names = (sweep_folder / f"earlier-trials-{number}" for number in itertools.count(1))
    return (sweep_folder / "trials").rename(next(name for name in names if not name.exists()))


class Checkpoints:
    def __init__(self, sweep_folder: Path, sweep: SweepRecord) -> None:
        self.sweep_folder, self._uuid, self._metric = sweep_folder, sweep.uuid, sweep.metric

    def folder(self, trial: int) -> Path:
        return trial_folder(self.sweep_folder, trial)

    def path(self, trial: int, name: str) -> Path:
        """Where one of the trial's saved files is, or its parent's checkpoint."""
        return (self.sweep_folder if name.startswith(f"{PARENTS}/") else self.folder(trial)) / name

    def trials_on_disk(self) -> set[int]:
        return {int(folder.name) for folder in self.sweep_folder.glob("trials/*") if folder.name.isdecimal()}

    def stage_folder(self, trial: int, attempt: int, path: str) -> None:
        """Creates a folder that a later `commit` is to put in place."""
        (self._staging(trial, attempt) / path).mkdir(parents=True, exist_ok=True)

    def stage(
        self, trial: int, attempt: int, path: str, content: FileContent, offset: int = 0, executable: bool = False
    ) -> None:
        """Writes a file, or a part of one, that a later `commit` is to put in place."""
        target = self._staging(trial, attempt) / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("r+b") if offset else create_file(target, executable=executable) as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, trial: int, attempt: int, progress: Progress) -> tuple[Result, ...]:
        """Makes `progress` durable with the staged files of its new results. Returns its history with their digests."""
        folder, staging = self.folder(trial), self._staging(trial, attempt)
        folder.mkdir(parents=True, exist_ok=True)
        # The state is the last result's. If several results share the checkpoint, an earlier one may have the weights.
        last = progress.history[-1] if progress.history else None
        weighted = next((result for result in reversed(progress.history) if result.weights), None)
        files = (last and last.state, weighted and weighted.weights)
        for name in {saved.name for saved in files if saved and saved.sha256 is None}:
            if (folder / name).exists() and not (staging / name).exists():
                continue  # Ray repeats a call whose actor died, and that one had got this far.
            _remove(folder / name)  # Left by an attempt that was killed before it could commit.
            (staging / name).rename(folder / name)
        _remove(staging)
        history = tuple(self._with_digests(trial, r) if r is last or r is weighted else r for r in progress.history)
        record = {"sweep": self._uuid, "trial": trial, "progress": replace(progress, history=history)}
        write_atomically(folder / PROGRESS, encode(record).encode())
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # So that the renames outlive a power cut.
        finally:
            os.close(descriptor)
        self._remove_snapshots(trial)
        return history

    def save_snapshot(self, trial: int, results: int, state: FileContent) -> None:
        """Stores a state from after the trial's first `results` results, in place of any earlier snapshot."""
        self.folder(trial).mkdir(parents=True, exist_ok=True)
        write_atomically(path := self._snapshot_path(trial, results, state), state)
        self._remove_snapshots(trial, keep=path)

    def read_snapshot(self, trial: int, results: int) -> bytes | None:
        """None if the trial has no snapshot at that point, or one that is damaged or another sweep's."""
        for path in self.snapshots(trial):
            if path == self._snapshot_path(trial, results, state := path.read_bytes()):
                return state
        return None

    def snapshots(self, trial: int) -> list[Path]:
        return list(self.folder(trial).glob(f"{_SNAPSHOT}*"))

    def progress(self, trial: int) -> Progress | None:
        """What was last committed for the trial. None if that is missing, damaged, or another sweep's or trial's."""
        fields = self._progress_fields(trial)
        return decode_progress(fields) if fields else None

    def saved_history(self, trial: int) -> list[Json]:
        """The results in `progress`, as they are stored."""
        return list(self._progress_fields(trial).get("history", ()))

    def _progress_fields(self, trial: int) -> Json:
        try:
            record = json.loads((self.folder(trial) / PROGRESS).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        return dict(record["progress"]) if (record["sweep"], record["trial"]) == (self._uuid, trial) else {}

    def forget_progress(self, trial: int) -> None:
        """For a trial that goes back to an earlier result, whose later ones must not be adopted again."""
        (self.folder(trial) / PROGRESS).unlink(missing_ok=True)
        self._remove_snapshots(trial)

    def best_weights(self, trial: Trial, *, verify: bool = True) -> Path | None:
        """The trial's best checkpoint, if it is still there. With `verify` it must also match its digest."""
        saved = self._metric.best_weights(trial.history)
        if saved is None:
            return None
        path = self.folder(trial.number) / saved.name
        return path if (self._is_intact(trial.number, saved) if verify else path.exists()) else None

    def resumable_history(self, trial: Trial) -> tuple[Result, ...]:
        """The trial's history up to the latest result whose state, and whose best weights until then, are intact."""
        for length in range(len(trial.history), 0, -1):
            state = trial.history[length - 1].state
            if state and self._is_intact(trial.number, state):
                weights = self._metric.best_weights(trial.history[:length])
                if weights is None or weights == state or self._is_intact(trial.number, weights):
                    return trial.history[:length]
        return ()

    def add_digests(self, trial: Trial) -> Trial:
        """The trial with a digest for each of its files that is on disk and has none."""
        return replace(trial, history=tuple(self._with_digests(trial.number, result) for result in trial.history))

    def trim(self, trial: Trial, *, keep_weights: bool, keep_state: bool) -> None:
        """Deletes every file that the trial no longer needs.

        A running or paused trial keeps what resuming needs. `keep_weights` and `keep_state` keep the best checkpoint
        and the resumable state of a trial that has ended.
        """
        keep_state = keep_state or trial.state in RESUMABLE
        wanted = _needed_to_resume(trial.history, self._metric) if keep_state else set()
        if (keep_weights or keep_state) and (best := self._metric.best_weights(trial.history)):
            wanted.add(best.name)
        folder, running = self.folder(trial.number), trial.state is TrialState.RUNNING
        if not wanted and not running and not (keep_state and self.snapshots(trial.number)):
            _remove(folder)
            return
        for path in folder.glob("*"):
            if numbered := _NUMBERED.fullmatch(path.name):
                # A running trial may have committed results that the ledger does not have yet.
                keep = path.name in wanted or (running and int(numbered[1]) > len(trial.history))
            elif path.name == PROGRESS or path.name.startswith(_SNAPSHOT):
                keep = keep_state
            else:
                keep = running or not path.name.endswith(PARTIAL_SUFFIX)
            if not keep:
                _remove(path)

    def _snapshot_path(self, trial: int, results: int, state: FileContent) -> Path:
        digest = hashlib.sha256(f"{self._uuid} {trial} ".encode())
        digest.update(state)
        return self.folder(trial) / f"{_SNAPSHOT}{results:04d}-{digest.hexdigest()}"

    def _remove_snapshots(self, trial: int, keep: Path | None = None) -> None:
        for path in self.snapshots(trial):
            if path != keep:
                _remove(path)

    def _staging(self, trial: int, attempt: int) -> Path:
        return self.folder(trial) / f".attempt-{attempt}{PARTIAL_SUFFIX}"

    def _is_intact(self, trial: int, saved: SavedFile) -> bool:
        path = self.folder(trial) / saved.name
        return read_header(path) is not None if saved.sha256 is None else sha256_of(path) == saved.sha256

    def _with_digests(self, trial: int, result: Result) -> Result:
        digested: dict[SavedFile | None, SavedFile] = {}
        for saved in {result.state, result.weights}:
            if saved and saved.sha256 is None:
                path = self.folder(trial) / saved.name
                # A truncated file of format 1 gets no digest, and so still counts as damaged.
                if path.is_dir() or read_header(path) is not None:
                    digested[saved] = replace(saved, sha256=sha256_of(path))
        state, weights = (digested.get(saved, saved) for saved in (result.state, result.weights))
        return replace(result, state=state, weights=weights)


def _needed_to_resume(history: Sequence[Result], metric: Metric) -> set[str]:
    """The last two states, each with the best weights until then. The older is the fallback if the newer is damaged."""
    lengths = [length for length, result in enumerate(history, start=1) if result.state][-2:]
    files = (saved for n in lengths for saved in (history[n - 1].state, metric.best_weights(history[:n])))
    return {saved.name for saved in files if saved}


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
