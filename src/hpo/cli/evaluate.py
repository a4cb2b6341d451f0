"""The `evaluate` command."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

from hpo.cli.predict import Row, flat
from hpo.core.formatting import printable, show_score
from hpo.core.intervals import score_intervals
from hpo.core.trial import Evaluation
from hpo.display.output import print_csv
from hpo.display.tables import console, table
from hpo.inference.scores import class_scores, confusion_rows

if TYPE_CHECKING:
    from hpo.inference.scoring import Classified

_MAY_BE_UNDEFINED = ("balanced_accuracy", "f1", "auc", "average_precision")


def print_classified(classified: "Classified", form: str, warnings: list[str]) -> None:
    if form == "csv":
        print_csv(map(flat, classified.rows()))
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
        "decision": classified.decision and {**vars(classified.decision), **classified.outcome()},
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
    if classified.decision:
        out.print(f"{'promise':18} {classified.decision}. Here {classified.outcome()['summary']}.", soft_wrap=True)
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
