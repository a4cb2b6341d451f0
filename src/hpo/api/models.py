"""`hpo.audit`, `hpo.evaluate`, `hpo.compare` and `hpo.export`."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from hpo.api.inputs import as_path, assignments
from hpo.core.errors import InputError, suggest
from hpo.core.intervals import score_intervals
from hpo.core.task import ExportOptions
from hpo.datasets.containers.records import TABLE, write_records
from hpo.datasets.in_memory import records_of
from hpo.display.notebook import python_reporter
from hpo.inference.scores import class_scores
from hpo.storage.folder import StrPath

if TYPE_CHECKING:
    from hpo.inference.comparison import Comparison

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
    from hpo.workflows.audit import COLUMNS
    from hpo.workflows.audit import audit as run_audit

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
    from hpo.vision.evaluating import classify_at, classify_own

    if split not in (None, *_SPLITS):
        raise InputError(f"There is no split {split!r}. {suggest(split, _SPLITS)}")
    if settings and data is None:
        raise InputError("`settings` describes the images in `data`. Give those, or leave it out.")
    place = _place(model, "The model")
    with python_reporter() as reporter:
        if data is None:
            classified = classify_own(place, split, reporter.track, reporter.warn)
            predictions = pandas.DataFrame(classified.rows())
        else:
            with _on_disk(data) as path:
                classified = classify_at(place, path, split, assignments(settings), reporter.track, reporter.warn)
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


def compare(
    old: StrPath, new: StrPath, data: Any = None, *, split: str | None = None, settings: Mapping[str, Any] | None = None
) -> "Comparison":
    """Scores two models on the same images that neither has seen.

    Args:
        old, new: Each an export, a `Sweep` or its folder, a checkpoint or an MLflow URI.
        data: Any images that `run` takes. The default is the test split of the one that is a sweep, `new` first.
        split, settings: As for `evaluate`.

    Example:
        >>> found = hpo.compare("model/", "candidate/", "this-week/")
        >>> found.difference, found.interval, found.verdict
    """
    from hpo.vision.evaluating import compare_models

    places = _place(old, "The old model"), _place(new, "The new model")
    with python_reporter() as reporter, nullcontext() if data is None else _on_disk(data) as path:
        found = compare_models(*places, path, split, assignments(settings), reporter.track, reporter.warn)
    if path is None:
        return found
    return replace(
        found, disagreements=_with_positions(pandas.DataFrame(found.disagreements), data, path).to_dict("records")
    )


def export(
    sweep: StrPath,
    destination: StrPath,
    *,
    format: str | None = None,
    trial: int | None = None,
    int8: bool | None = None,
    recall: tuple[str | list[str], float] | None = None,
    accuracy: float | None = None,
) -> Path:
    """Writes a sweep's winner as a self-contained folder, and returns that folder.

    Args:
        sweep: A `Sweep`, its folder or name, or an MLflow URI.
        destination: A new or empty folder, or an earlier export.
        format: `onnx` and `pt2` each add a file that loads without hpo. A sweep with limits gets `onnx` by default.
        trial: Another trial than the winner.
        int8: Quantises the ONNX file, and tests it. By default, that is done if the sweep's limits need it.
        recall: One or more classes, and the share of their images that the model is to catch.
        accuracy: The model marks as `unsure` as many images as it must to be this accurate on the rest.

    Example:
        >>> hpo.export(sweep, "model/", format="onnx", recall=(["Crack", "Break"], 0.98))
    """
    from hpo.workflows.export import export as write

    if recall is not None and not (isinstance(recall, tuple | list) and len(recall) == 2 and recall[0]):
        raise InputError("`recall` is a pair of the classes and their share, such as (['Crack', 'Break'], 0.98).")
    classes, rate = recall or ([], None)
    options = ExportOptions(format, int8, rate, (classes,) if isinstance(classes, str) else tuple(classes), accuracy)
    folder = as_path(destination, "The destination")
    with python_reporter() as reporter:
        summary = write(_place(sweep, "The sweep"), folder, trial=trial, options=options, reporter=reporter)
        for line in summary[1:-1]:  # The first and the last are for the command line.
            reporter.note(line)
    return folder


def _place(model: StrPath, what: str) -> str:
    """An MLflow URI stays as it is."""
    return model if isinstance(model, str) else str(as_path(model, what))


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
