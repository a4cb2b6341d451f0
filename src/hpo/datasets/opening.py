"""Turns a sweep file's `data` section into a `Source`."""

import os
from pathlib import Path
from typing import Any

from hpo.config.settings import Data
from hpo.datasets.containers.archives import is_archive
from hpo.datasets.containers.records import TABLE
from hpo.datasets.containers.unpacking import unpacked
from hpo.datasets.source import Source


def open_source(data: Data, folder: Path) -> Source:
    """`folder` is the one from which relative paths start.

    An archive, or another file with images inside, is unpacked into the cache. `path` is then the folder there.
    """
    keys: dict[str, Any] = data.model_dump(exclude={"folds"})
    keys |= {
        "path": data.first_path,
        "further": [
            each.model_copy(update={"path": os.path.normpath(folder / Path(str(each.path)).expanduser())})
            for each in data.further_sources()
        ],
        "splits": data.splits.model_dump(exclude_defaults=True),
        "split_values": data.split_values.model_dump(exclude_defaults=True),
        "images": list(map(os.path.normpath, data.images)),
        "columns": data.columns.model_dump(exclude_none=True, exclude={"label"}),
        "label_columns": data.columns.label,
        "multi_label": data.is_multi_label,
        "is_single_label": data.multi_label is False,
        "resize": data.resize or Source.resize,
        "duplicates": data.duplicates or Source.duplicates,
    }
    for key in ("root", "path", "leave_out", "relabel"):
        keys[key] = folder / Path(keys[key]).expanduser() if keys[key] else None
    given, keys["path"] = keys["path"], keys["path"] and unpacked(keys["path"])
    if keys["path"] != given and not keys["splits"] and not is_archive(given):
        keys |= {"splits": {"train": [TABLE]}, "skip_unlabelled": True}  # The table that unpacking has written.
    return Source(**keys)
