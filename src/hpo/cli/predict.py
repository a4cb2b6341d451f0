"""The `predict` command."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpo.core.errors import InputError
from hpo.core.formatting import printable
from hpo.datasets.readers.listing import list_files
from hpo.datasets.source import no_progress
from hpo.display.output import print_csv
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.evaluating import classifier_on_best_device
from hpo.vision.finding import model_at

if TYPE_CHECKING:
    from hpo.inference.classifier import Classifier

Row = dict[str, Any]
_FEWEST_IMAGES_FOR_PROGRESS = 100


def predict_rows(
    model: str, paths: Sequence[str], top: int | None, heat_maps: Path | None, reporter: ProgressReporter
) -> tuple[list[Row], list[str]]:
    """A row for each readable image, and the faults of the files that were named themselves and could not be read.

    An unreadable file that was found in a folder gets only a warning, as in training.
    """
    files = [file for path in paths for file in _images_at(path, reporter)]
    with model_at(model) as stored:
        classifier, named = classifier_on_best_device(stored), set(paths)
    progress = reporter.track if len(files) >= _FEWEST_IMAGES_FOR_PROGRESS else no_progress
    records = classifier.records(files, top=top or 0, progress=progress)
    rows = [{"path": file, **record} for file, record in zip(files, records, strict=True) if "error" not in record]
    faults = []
    for file, record in zip(files, records, strict=True):
        if "error" in record and (file in named or not rows):
            faults.append(record["error"])
        elif "error" in record:
            reporter.warn(f"{record['error']} It is left out.")
    if heat_maps is not None:
        _write_heat_maps(classifier, progress(rows, len(rows), "Drawing heat maps"), heat_maps)
    return rows, faults


def _write_heat_maps(classifier: "Classifier", rows: Iterable[Row], folder: Path) -> None:
    """Draws the map of each row's label, and adds its file to the row."""
    uses = Counter[str]()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for row in rows:
            stem = Path(row["path"]).stem
            uses[stem.casefold()] += 1
            number = uses[stem.casefold()]
            file = folder / f"{stem}.heat{f'-{number}' * (number > 1)}.png"
            classifier.explain(row["path"], row["label"]).save(file)
            row["heat_map"] = str(file)
    except OSError as error:
        raise InputError(f"--explain: {folder} cannot be written: {error.strerror}. Choose another folder.") from None


def _images_at(path: str, reporter: ProgressReporter) -> list[str]:
    if not Path(path).is_dir():
        return [path]
    listing = list_files(Path(path))
    for warning in listing.left_out_warnings(set(listing.images)):
        reporter.warn(warning)
    if not listing.images:
        raise InputError(f"{path} holds no images. Name image files, or a folder that has some.")
    return [str(listing.root / image) for image in listing.images]


def print_predictions(rows: list[Row], form: str) -> None:
    if form == "json":
        print(json.dumps(rows, indent=2))
    elif form == "csv":
        print_csv(map(flat, rows))
    else:
        sys.stdout.writelines(f"{_line(row)}\n" for row in rows)


def flat(row: Row) -> Row:
    """A row's cells for CSV."""
    cells: Row = {}
    for name, value in row.items():
        if name == "top":
            for place, each in enumerate(_ranked(row)[1:], start=2):
                cells |= {f"{key}_{place}": cell for key, cell in each.items()}
        else:
            cells[name] = "|".join(value) if name == "labels" else json.dumps(value) if type(value) is bool else value
    return cells


def _ranked(row: Row) -> list[Row]:
    """The row's own label, which under a decision rule need not be the most probable one, and the rest of its `top`."""
    others = [each for each in row.get("top", ()) if each["label"] != row["label"]]
    return [row, *others][: len(row.get("top", [row]))]


def _line(row: Row) -> str:
    cells = [row["path"], *([", ".join(row["labels"]) or "(no label)"] if "labels" in row else [])]
    for each in () if "labels" in row and "top" not in row else _ranked(row):
        cells += [each["label"], f"{each['probability']:.1%}"]
    return "\t".join(map(printable, cells + [mark for mark in ("unfamiliar", "unsure") if row.get(mark)]))
