"""The `predict` command."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpo.cli.output import print_csv
from hpo.core.errors import InputError
from hpo.core.formatting import printable
from hpo.datasets.readers.listing import list_files
from hpo.datasets.source import no_progress
from hpo.inference.model_folder import StoredModel, model_at
from hpo.sweep.reporter import ProgressReporter

if TYPE_CHECKING:
    from hpo.inference.classifier import Classifier

Row = dict[str, Any]
_FEWEST_IMAGES_FOR_PROGRESS = 100


def classifier_on_best_device(stored: StoredModel, *, as_validated: bool = False) -> "Classifier":
    from hpo.devices.setup import best_device
    from hpo.inference.classifier import Classifier  # Only now, so that a wrong path is refused at once.

    classifier = Classifier(stored, as_validated=as_validated)
    classifier.module.to(best_device())
    return classifier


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
    outputs, unreadable = classifier._outputs_of_files(files, progress)
    logits = outputs.logits
    faults = [reason for position, reason in unreadable.items() if files[position] in named or not len(logits)]
    for position, reason in unreadable.items():
        if files[position] not in named and len(logits):
            reporter.warn(f"{reason} It is left out.")
    probabilities = classifier._probabilities(logits)
    read = (file for position, file in enumerate(files) if position not in unreadable)
    rows = [
        {"path": "", **vars(replace(each, path=file))}
        for file, each in zip(read, classifier._predictions(outputs), strict=True)
    ]
    if top is not None:
        values, indices = (each.tolist() for each in probabilities.topk(min(top, len(classifier.classes))))
        for row, own_values, own_indices in zip(rows, values, indices, strict=True):
            pairs = zip(own_indices, own_values, strict=True)
            row["top"] = [{"label": classifier.classes[index], "probability": value} for index, value in pairs]
    for row in rows:
        row["unfamiliar"] = row.pop("unfamiliar")  # After the columns that scripts may read by their position.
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
        print_csv(map(_flat, rows))
    else:
        sys.stdout.writelines(f"{_line(row)}\n" for row in rows)


def _flat(row: Row) -> Row:
    flat: Row = {}
    for name, value in row.items():
        if name == "top":
            for place, each in enumerate(value[1:], start=2):
                flat |= {f"{key}_{place}": cell for key, cell in each.items()}
        else:
            flat[name] = "|".join(value) if name == "labels" else json.dumps(value) if type(value) is bool else value
    return flat


def _line(row: Row) -> str:
    cells = [row["path"], *([", ".join(row["labels"]) or "(no label)"] if "labels" in row else [])]
    for each in row.get("top", [] if "labels" in row else [row]):
        cells += [each["label"], f"{each['probability']:.1%}"]
    return "\t".join(map(printable, cells + ["unfamiliar"] * bool(row["unfamiliar"])))
