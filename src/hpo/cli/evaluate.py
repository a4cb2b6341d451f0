"""The `evaluate` command."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hpo.cli.predict import Row, load_classifier
from hpo.cli.tables import console, table
from hpo.core.errors import InputError
from hpo.core.formatting import printable, show_score
from hpo.results.sweep import open_sweep, wilson_interval
from hpo.sweep.reporter import ProgressReporter
from hpo.sweep.starter import names_images
from hpo.vision.scores import class_scores
from hpo.vision.starter.images import settings_for_images


def evaluate_model(
    model: str, path: Path, split: str | None, overrides: Sequence[str], reporter: ProgressReporter
) -> Row:
    """The scores, as `evaluate --json` prints them."""
    data = settings_for_images(path, overrides).data
    assert data is not None
    classifier, warn = load_classifier(model), reporter.warn
    from hpo.vision.inference.scoring import labelled_images, score_images

    manifest, split = labelled_images(classifier, data, split, warn)
    if split != "test" and _was_trained_on(model, path):
        warn("The sweep has seen most of these images, so the scores flatter it. `hpo status` has its test score.")
    found = score_images(classifier, manifest, reporter.track, warn)
    by_class = {each.name: asdict(each) for each in class_scores(found, classifier.classes)}
    return {
        "images": found.samples,
        "split": split,
        **found.metrics,
        "accuracy_interval": wilson_interval(found.metrics["accuracy"], found.samples),
        "classes": {
            name: {key: each[key] for key in ("images", "precision", "recall", "f1")} for name, each in by_class.items()
        },
        "multi_label": classifier.thresholds is not None,
        "warnings": reporter.warnings,
    }


def _was_trained_on(model: str, path: Path) -> bool:
    try:
        record = open_sweep(model)._record
    except InputError:  # An exported model does not say where its images were.
        return False
    return names_images(record.settings.data, Path(record.task.details.get("sweep_file_folder", "")), path)


def print_evaluation(scores: Row) -> None:
    out, (low, high) = console(), scores["accuracy_interval"]
    out.print(
        f"{scores['images']:,} images" + f" of the {scores['split']} split" * (scores["split"] != "all"), style="bold"
    )
    remarks = {"accuracy": f"  (95% interval {low:.3f} to {high:.3f}{'; all labels right' * scores['multi_label']})"}
    for name in ("accuracy", "balanced_accuracy", "f1", "auc", "average_precision", "top5_accuracy", "loss"):
        if name in scores and (name != "top5_accuracy" or len(scores["classes"]) > 5):
            out.print(f"{name:18} {show_score(scores[name])}{remarks.get(name, '')}")
    by_class = table("class", "images", "precision", "recall", "f1", text=["class"])
    for name, each in scores["classes"].items():
        images, *rates = each.values()
        by_class.add_row(printable(name), f"{images:,}", *map(show_score, rates))
    out.print("", by_class, sep="\n")
