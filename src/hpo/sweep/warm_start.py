"""Reads what `search.warm_start` names."""

from pathlib import Path

from hpo.domain.errors import InputError
from hpo.domain.record import Lesson
from hpo.search.lessons import lessons_of
from hpo.spec.document import Document
from hpo.spec.schema import Settings
from hpo.spec.space import Space
from hpo.store.folder import LEDGER, StrPath, find_sweep, output_folder
from hpo.store.ledger import Ledger


def read_lessons(document: Document, settings: Settings, space: Space, output: StrPath | None) -> list[Lesson]:
    """A sweep keeps the lessons that it began with, whatever becomes of the earlier sweep's folder."""
    if (named := settings.search.warm_start) is None:
        return []
    own = Ledger(output_folder(output) / settings.name)
    if own.exists and own.sweep.settings["search"]["warm_start"] == named:
        return own.sweep.lessons
    with document.blame("search", "warm_start"):
        beside = document.folder / Path(named).expanduser()
        earlier = Ledger(find_sweep(beside if (beside / LEDGER).is_file() else named, output))
        if own.exists and earlier.sweep.uuid == own.sweep.uuid:
            raise InputError("This is the sweep itself. Give the new one another name, with --set name=NEW_NAME.")
        if not (lessons := lessons_of(earlier.trials, earlier.sweep.metric, space.varied)):
            raise InputError(
                f"{earlier.folder} has no trained trial with any of the parameters that are searched here "
                f"({', '.join(space.varied)}). Name another sweep, or remove this line."
            )
    return lessons
