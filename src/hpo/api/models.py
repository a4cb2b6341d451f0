"""`hpo.audit`, `hpo.evaluate` and `hpo.export`."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas

from hpo.api.inputs import as_path, assignments
from hpo.api.progress import python_reporter
from hpo.core.errors import InputError, suggest
from hpo.core.intervals import score_intervals
from hpo.datasets.containers.in_memory import records_of
from hpo.datasets.containers.records import TABLE, write_records
from hpo.inference.scores import class_scores
from hpo.storage.folder import StrPath

_FORMATS = ("safetensors", "onnx", "pt2")
_SPLITS = ("train", "val", "test", "all")


@dataclass(frozen=True)
class Scores:
    """How a model did on some labelled images."""

    metrics: dict[str, float]
    """By the names of a sweep's metrics less their `val_`, and `calibration_error`."""
    intervals: dict[str, tuple[float, float]]
    """The 95% intervals of the headline metrics."""
    warnings: list[str]
    classes: pandas.DataFrame = field(repr=False)
    """Each class's images, precision, recall with its interval, and F1, worst first."""
    confusion: pandas.DataFrame = field(repr=False)
    """The number of images, by label in the rows and by prediction in the columns."""
    predictions: pandas.DataFrame = field(repr=False)
    """Each image's path, split, label, predicted class and probability."""


def audit(
    data: Any,
    output: StrPath | None = None,
    *,
    time: str | float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> pandas.DataFrame:
    """Lists likely wrong labels, outliers and copies, worst first, and writes a page of their pictures.

    Args:
        data: Any images that `run` takes, a sweep file, or a sweep.
        output: The folder for the page.
        time: Uses the features of a run this long, so that it finds them cached.
        settings: As for `run`.

    Returns:
        The columns `path`, `label`, `problem`, `suggestion`, `score` and `copy_of`. An image that was given in memory
        has its position in place of a path.

    Example:
        >>> hpo.audit("photos/").query("problem == 'label'").head()
    """
    from hpo.sweep.audit import COLUMNS
    from hpo.sweep.audit import audit as run_audit

    with python_reporter() as reporter, _on_disk(data) as path:
        found = run_audit(path, output, [*assignments({"budget.time": time}), *assignments(settings)], reporter)
        reporter.note(f"Pictures: {found.page}")
    return _with_positions(pandas.DataFrame(found.suspects, columns=COLUMNS), data, path)


def evaluate(
    model: StrPath, data: Any = None, *, split: str | None = None, settings: Mapping[str, Any] | None = None
) -> Scores:
    """Scores a trained model on labelled images, without those that it was trained on.

    Args:
        model: An export, a `Sweep` or its folder, a checkpoint or an MLflow URI.
        data: Any images that `run` takes. The default is a sweep's own.
        split: `train`, `val`, `test` or `all`. The default is test, else val, else all.
        settings: Keys of `data`, as for `run`.

    Example:
        >>> scores = hpo.evaluate(sweep)
        >>> scores.metrics["accuracy"], scores.predictions.query("label != predicted")
    """
    from hpo.cli.evaluate import classify_at, classify_own

    if split not in (None, *_SPLITS):
        raise InputError(f"There is no split {split!r}. {suggest(split, _SPLITS)}")
    if settings and data is None:
        raise InputError("`settings` describes the images in `data`. Give those, or leave it out.")
    place = model if isinstance(model, str) else str(as_path(model, "The model"))
    with python_reporter() as reporter:
        if data is None:
            classified = classify_own(place, split, "table", reporter)
            predictions = pandas.DataFrame(classified.rows())
        else:
            with _on_disk(data) as path:
                classified = classify_at(place, path, split, assignments(settings), reporter)
            predictions = _with_positions(pandas.DataFrame(classified.rows()), data, path)
    found = classified.score()
    by_class = pandas.DataFrame(map(vars, class_scores(found, classified.classes)))
    return Scores(
        {**found.metrics, "calibration_error": float(found.details["calibration"]["error"])},
        score_intervals(found),
        reporter.warnings,
        by_class.set_index("name")[["images", "precision", "recall", "recall_interval", "f1"]],
        pandas.crosstab(predictions["label"], predictions["predicted"]),
        predictions,
    )


def export(sweep: StrPath, destination: StrPath, *, format: str = "safetensors", trial: int | None = None) -> Path:
    """Writes a sweep's winner as a self-contained folder, and returns that folder.

    Args:
        sweep: A `Sweep`, its folder or name, or an MLflow URI.
        destination: A new or empty folder, or an earlier export.
        format: `onnx` and `pt2` each add a file that loads without hpo.
        trial: Another trial than the winner.

    Example:
        >>> hpo.export(sweep, "model/", format="pt2")
    """
    from hpo.sweep.tasks import export as write

    if format not in _FORMATS:
        raise InputError(f"There is no format {format!r}. {suggest(format, _FORMATS)}")
    folder = as_path(destination, "The destination")
    place = sweep if isinstance(sweep, str) else str(as_path(sweep, "The sweep"))
    write(place, folder.absolute(), trial=trial, format=format)
    return folder


@contextmanager
def _on_disk(data: Any) -> Iterator[Path]:
    if isinstance(data, str | os.PathLike):
        yield Path(data).expanduser()
        return
    with tempfile.TemporaryDirectory() as folder:
        write_records(records_of(data), Path(folder))
        yield Path(folder, TABLE)


def _with_positions(table: pandas.DataFrame, data: Any, path: Path) -> pandas.DataFrame:
    """Replaces the paths of the files that `_on_disk` wrote, which are gone by now, by the images' positions."""
    if isinstance(data, str | os.PathLike):
        return table

    def position(file: str) -> int | str:
        return int(Path(file).stem) if file and Path(file).is_relative_to(path.parent) else file

    return table.assign(**{name: table[name].map(position) for name in ("path", "copy_of") if name in table})
