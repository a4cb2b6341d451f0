"""The `evaluate` command."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

from hpo.cli.output import print_csv
from hpo.cli.predict import Row, classifier_on_best_device
from hpo.cli.tables import console, table
from hpo.core.errors import InputError
from hpo.core.formatting import printable, show_score
from hpo.core.intervals import score_intervals
from hpo.core.trial import Evaluation
from hpo.inference.model_folder import StoredModel, model_at
from hpo.inference.scores import class_scores, confusion_rows
from hpo.inference.seen_images import images_to_score, overlap_with
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.images import load_images, stored_document
from hpo.vision.starter.images import settings_for_images

if TYPE_CHECKING:
    from hpo.inference.scoring import Classified

_MAY_BE_UNDEFINED = ("balanced_accuracy", "f1", "auc", "average_precision")


def classify_at(
    model: str, path: Path, split: str | None, overrides: Sequence[str], reporter: ProgressReporter
) -> "Classified":
    """Classifies the labelled images at `path`, but for those that the model has seen."""
    data = settings_for_images(path, overrides).data
    assert data is not None
    warn = reporter.warn
    with model_at(model) as stored:
        record = stored.split_record()
        classifier, model_warnings = classifier_on_best_device(stored), stored.warnings
    from hpo.inference.scoring import classify_files, labelled_images

    images = labelled_images(classifier, stored.card.class_names or {}, data, split, warn)
    classified, entries, keys = classify_files(classifier, images.manifest, images.split, reporter.track, warn)
    if record is None:
        warn(
            f"This model has no {SPLIT}, so any images that it was trained on are scored too, and flatter it. "
            "Running its sweep again writes that file, and a new export then has it."
        )
        return classified
    if images.has_guessed_groups:
        entries = [replace(entry, group=None) for entry in entries]
    overlap, keep_seen = overlap_with(record, entries, keys, warn), images.split == "train" or data.duplicates == "keep"
    is_scored = images_to_score(overlap, warn, keep_seen=keep_seen, has_seen_val=stored.has_seen_val)
    if record.has_any(keys):
        for warning in model_warnings:
            warn(f"About the sweep's images: {warning}")
    return classified.without_seen(is_scored)


def classify_own(model: str, split: str | None, form: str, reporter: ProgressReporter) -> "Classified":
    """Classifies a sweep's own images: the test split by default, and for CSV the validation split too."""
    with model_at(model) as stored:
        if stored.sweep_folder is None:
            raise InputError(f"{model} is not a sweep, so it has no images of its own. Name labelled images after it.")
        ledger = Ledger(stored.sweep_folder)
        images = load_images(stored_document(ledger), ledger.sweep.settings, reporter.track, reporter.warn, ledger)
        if images.fingerprint != ledger.sweep.task.fingerprint:
            raise InputError(
                f"The images or labels of {model} have changed since it ran, so its splits cannot be told any more. "
                "Name the images after it, which scores all that the model has not seen."
            )
        held_out = [name for name in ("val", "test") if len(images.splits[name])]
        splits = [split] if split not in (None, "all") else held_out if split or form == "csv" else held_out[-1:]
        if not splits or not len(images.splits[str(splits[0])]):
            raise InputError(f"{model} has no {split or 'held-out'} images. Name labelled images after it.")
        for warning in stored.warnings:
            reporter.warn(warning)
        if "train" in splits or (form != "csv" and "val" in splits):
            reporter.warn("These images trained or chose the model, so their scores flatter it.")
        from hpo.inference.scoring import Classified, classify_split

        def classify(stored: StoredModel, split: str) -> Classified:
            classifier = classifier_on_best_device(stored, as_validated=split == "val")
            classified = classify_split(classifier, images, split, reporter.track)
            return classified.without_seen(~np.isin(images.splits[split], stored.seen_test_rows()))

        return Classified.joined([classify(stored, str(split)) for split in splits])


def print_classified(classified: "Classified", form: str, warnings: list[str]) -> None:
    if form == "csv":
        print_csv(classified.rows())
    elif form == "json":
        print(json.dumps(_as_json(classified, classified.score()) | {"warnings": warnings}, indent=2))
    else:
        _print_scores(classified, classified.score())


def _as_json(classified: "Classified", found: Evaluation) -> Row:
    keys = ("images", "precision", "recall", "recall_interval", "f1")
    intervals, classes = score_intervals(found), classified.classes
    return {
        "images": found.samples,
        "seen_images": classified.seen_images,
        "split": classified.split,
        **dict.fromkeys(_MAY_BE_UNDEFINED),
        **found.metrics,
        "accuracy_interval": intervals["accuracy"],
        "intervals": intervals,
        "calibration_error": found.details["calibration"]["error"],
        "calibration": found.details["calibration"],
        "classes": {each.name: {key: getattr(each, key) for key in keys} for each in class_scores(found, classes)},
        "confusion": [
            {"label": classes[label], "predicted": classes[predicted], "images": images}
            for label, predicted, images in found.details.get("confusion", ())
        ],
        "multi_label": classified.thresholds is not None,
    }


def _print_scores(classified: "Classified", found: Evaluation) -> None:
    out, is_multi_label = console(), classified.thresholds is not None
    title = f"{found.samples:,} images" + f" of the {classified.split} split" * (classified.split != "all")
    title += f", without {classified.seen_images:,} that the model has seen" * bool(classified.seen_images)
    out.print(title, style="bold")
    remarks = {name: f"95% interval {_span(interval)}" for name, interval in score_intervals(found).items()}
    remarks["accuracy"] += "; all labels right" * is_multi_label
    has_top5 = len(classified.classes) > 5 and not is_multi_label
    for name in ("accuracy", *_MAY_BE_UNDEFINED, *["top5_accuracy"] * has_top5, "loss"):
        value = show_score(found.metrics.get(name)) or "undefined on these images"
        out.print(f"{name:18} {value}{f'  ({remarks[name]})' if name in remarks else ''}")
    calibration = found.details["calibration"]
    out.print(
        f"{'calibration_error':18} {calibration['error']:.4f}  (mean probability {calibration['mean_probability']:.3f})"
    )
    if unfamiliar := np.count_nonzero(classified.unfamiliar):
        out.print(f"{'unfamiliar':18} {unfamiliar:,} of the images")

    selective = table("least sure passed over", "probability from", "accuracy of the rest")
    for each in calibration["selective"]:
        selective.add_row(f"{each['passed_over']:.0%}", show_score(each["probability"]), show_score(each["accuracy"]))
    by_class = table("class", "images", "precision", "recall", "95% interval", "f1", text=["class"])
    for each in class_scores(found, classified.classes):
        rates = show_score(each.precision), show_score(each.recall), _span(each.recall_interval), show_score(each.f1)
        by_class.add_row(printable(each.name), f"{each.images:,}", *rates)
    out.print("", selective, "", by_class, sep="\n")
    if not is_multi_label:
        matrix = _confusion_matrix(found, classified.classes)
        some = f", of the {matrix.row_count} classes most often mixed up" * (matrix.row_count < by_class.row_count)
        out.print(f"\nConfusion matrix{some}. Rows are labels, and columns are predictions.", matrix, sep="\n")


def _confusion_matrix(found: Evaluation, classes: Sequence[str]) -> Table:
    rows = confusion_rows(found, class_scores(found, classes))
    matrix = table("label", *(str(number) for number in range(1, len(rows) + 1)), text=["label"])
    for number, (score, counts) in enumerate(rows, start=1):
        matrix.add_row(f"{number:>2} {printable(score.name)}", *(str(images or ".") for images in counts))
    return matrix


def _span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else ""
