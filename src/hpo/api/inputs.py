"""Turns what a Python program passes into what the commands take: paths, and assignments for `--set`."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpo.config.document import document_of
from hpo.config.settings import Data, parse_settings
from hpo.core.errors import InputError, StorageError
from hpo.datasets.containers.records import TABLE, write_records
from hpo.datasets.in_memory import is_by_split, records_of
from hpo.datasets.sources import detect_and_list
from hpo.storage.files import write_atomically
from hpo.storage.folder import STARTER, StrPath, hold, output_folder
from hpo.storage.ledger import Ledger
from hpo.sweep.reporter import ProgressReporter
from hpo.user_code.notebook_code import is_from_notebook, source_of

_DATA, _DIGEST = "data", ".digest"


def assignments(settings: Mapping[str, Any] | None) -> list[str]:
    """Those that are not None, as `--set` takes them."""
    if not isinstance(settings or {}, Mapping):
        raise InputError(f"`settings` is a {type(settings).__name__}. Give a dict, such as {{'budget.trials': 40}}.")
    plain = document_of(settings or {}).data
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in plain.items() if value is not None]


def as_path(value: Any, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} is a {type(value).__name__}. Give a path.")
    return Path(value).expanduser()


def sweep_folder(name: Any, output: StrPath | None) -> Path:
    settings = parse_settings(document_of({"name": name, "train": "unused:unused", "parameters": {}}))
    return output_folder(output) / settings.name


def kept_in(folder: Path, data: Any, reporter: ProgressReporter) -> Path:
    """Writes data that is in memory into a sweep's folder, and returns its table.

    A sweep that has scores keeps the data that it has, and refuses any other.
    """
    reporter.phase("Writing the images")
    kept = folder / _DATA
    try:
        with hold(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".data-") as scratch:
            (new := Path(scratch, _DATA)).mkdir()
            digest = write_records(records_of(data), new)
            if not ((kept / _DIGEST).is_file() and (kept / _DIGEST).read_text() == digest):
                _require_no_scores(folder)
                (new / _DIGEST).write_text(digest)
                if (kept / _DIGEST).is_file():  # The starter file was written for the earlier data.
                    shutil.rmtree(kept)
                    (folder / STARTER).unlink(missing_ok=True)
                new.rename(kept)
    except OSError as error:
        raise StorageError.at(error.filename or folder, error.strerror) from None
    return kept / TABLE


def _require_no_scores(folder: Path) -> None:
    if any(trial.history for trial in Ledger(folder).trials):
        raise InputError(
            f"The sweep '{folder.name}' began with other images, labels or splits. Give it the same again, in the same "
            "order and without random transforms, or start a new one with name=NEW_NAME."
        )


def _names_paths(value: Any) -> bool:
    """Whether `data.path` is a path or a list of them, and not the images themselves."""
    return isinstance(value[0] if isinstance(value, list) and value else value, str | os.PathLike)


def plain_sweep(sweep: Mapping[str, Any], folder: Path, reporter: ProgressReporter) -> dict[str, Any]:
    """A sweep's dict, with its notebook's functions and its data in memory written into the sweep's `folder`."""

    def with_files(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: with_files(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(with_files, value))
        if not is_from_notebook(value):
            return value
        source, file = source_of(value), folder / f"notebook_{value.__name__}.py"
        with hold(folder):
            write_atomically(file, source.encode())
        return f"{file}:{value.__name__}"

    plain = {key: value if key == "data" else with_files(value) for key, value in sweep.items()}
    data = plain.get("data")
    keys = dict(data) if isinstance(data, Mapping) and not is_by_split(data) else {"path": data}
    if keys.get("path") is None or (isinstance(data, Mapping) and _names_paths(keys["path"])):
        return plain
    given = keys["path"]
    keys["path"] = (
        Path(given).expanduser().absolute()
        if isinstance(given, str | os.PathLike)
        else kept_in(folder, given, reporter)
    )
    section: Data | None = parse_settings(document_of({"data": keys, "parameters": {}})).data
    assert section is not None
    return plain | {"data": detect_and_list(section, reporter.warn)[0].model_dump(exclude_unset=True)}
