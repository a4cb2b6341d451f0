"""Finds the best checkpoint of a stored sweep, or of one that is still running."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpo.core.errors import InputError, NoResultError
from hpo.storage.folder import (
    BACKBONES,
    BUILDERS,
    LEDGER,
    SPLIT,
    StrPath,
    files_folder,
    find_sweep,
    is_held,
    output_folder,
)
from hpo.storage.ledger import Ledger
from hpo.user_code.source_code import CODE

_COPY_TRIES = 5


def is_sweep(place: StrPath) -> bool:
    """Whether `place` is a sweep's folder, or else names nothing on disk but a sweep in the output folder."""
    path = Path(place).expanduser()
    return ((path if path.exists() else output_folder() / place) / LEDGER).is_file()


@contextmanager
def found_checkpoint(place: StrPath, number: int | None) -> Iterator[tuple[str, Path]]:
    """Yields the kind of a sweep's task, and the verified best checkpoint of its leader, or else of trial `number`.

    A running sweep deletes weights as soon as better ones arrive, so the checkpoint of such a sweep is a copy that
    lasts until the block ends.
    """
    folder = find_sweep(place)
    if not is_held(folder):
        yield find_checkpoint(place, number)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for tries_left in reversed(range(_COPY_TRIES)):
            try:
                kind, checkpoint = find_checkpoint(place, number)
                copy = Path(scratch, str(tries_left), checkpoint.relative_to(folder))
                copy.parent.mkdir(parents=True)
                (shutil.copytree if checkpoint.is_dir() else shutil.copyfile)(checkpoint, copy)
                for shared in (CODE, BUILDERS, BACKBONES, SPLIT, LEDGER):
                    Path(scratch, str(tries_left), shared).symlink_to(folder / shared)
                break
            except (FileNotFoundError, shutil.Error, NoResultError):
                if not tries_left:
                    raise
        yield kind, copy


def find_checkpoint(place: StrPath, number: int | None) -> tuple[str, Path]:
    """What `found_checkpoint` yields, in the sweep's own folder."""
    ledger = Ledger(find_sweep(place))
    if number is not None and not 0 <= number < len(ledger.trials):
        raise InputError(f"There is no trial {number}. `hpo status {place}` lists them.")
    chosen = ledger.sweep.rank(ledger.trials).leader if number is None else ledger.trials[number]
    if chosen is None:
        advice = "Try again once one has." if is_held(ledger.folder) else "`hpo run` continues it."
        raise NoResultError(f"{place} has no model yet, since no trial has a score. {advice}")
    if chosen.history and ledger.sweep.metric.best_weights(chosen.history) is None:
        files = files_folder(ledger.folder, chosen.number)
        advice = f"The files that it wrote are in {files}." if files.exists() else "Pass one to tune.report to keep it."
        raise NoResultError(f"Trial {chosen.number} saved no checkpoint. {advice}")
    if (found := ledger.checkpoints.best_weights(chosen)) is None:
        advice = (
            "`hpo run` trains the winner again." if number is None else "Only the best `keep_checkpoints` are kept."
        )
        raise NoResultError(f"The weights of trial {chosen.number} are gone or damaged. {advice}")
    return ledger.sweep.task.kind, found
