"""The `evaluate` command."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from hpo.cli.predict import Row, classifier_on_best_device
from hpo.cli.tables import console, table
from hpo.core.formatting import printable, show_score
from hpo.datasets.split_record import SplitRecord
from hpo.inference.model_folder import model_at
from hpo.inference.scores import class_scores
from hpo.results.sweep import wilson_interval
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.starter.images import settings_for_images

_MAY_BE_UNDEFINED = ("balanced_accuracy", "f1", "auc", "average_precision")


def evaluate_model(
    model: str, path: Path, split: str | None, overrides: Sequence[str], reporter: ProgressReporter
) -> Row:
    """The scores, as `evaluate --json` prints them."""
    data = settings_for_images(path, overrides).data
    assert data is not None
    warn = reporter.warn
    with model_at(model) as stored:
        record = SplitRecord.read(stored.split_file) if stored.split_file else None
        classifier, model_warnings = classifier_on_best_device(stored), stored.warnings
    from hpo.inference.scoring import classify, images_to_score, labelled_images

    manifest, split = labelled_images(classifier, stored.card.class_names or {}, data, split, warn)
    classified = classify(classifier, manifest, reporter.track, warn)
    is_scored = images_to_score(classified.keys, record, warn, keep_seen=split == "train" or data.duplicates == "keep")
    if record and record.has_any(classified.keys):
        for warning in model_warnings:
            warn(f"About the sweep's images: {warning}")
    found = classified.score(is_scored)
    by_class = {each.name: asdict(each) for each in class_scores(found, classifier.classes)}
    return {
        "images": found.samples,
        "seen_images": int((~is_scored).sum()),
        "split": split,
        **dict.fromkeys(_MAY_BE_UNDEFINED),
        **found.metrics,
        "accuracy_interval": wilson_interval(found.metrics["accuracy"], found.samples),
        "classes": {
            name: {key: each[key] for key in ("images", "precision", "recall", "f1")} for name, each in by_class.items()
        },
        "multi_label": classifier.thresholds is not None,
        "warnings": reporter.warnings,
    }


def print_evaluation(scores: Row) -> None:
    out, (low, high) = console(), scores["accuracy_interval"]
    title = f"{scores['images']:,} images" + f" of the {scores['split']} split" * (scores["split"] != "all")
    title += f", without {scores['seen_images']:,} that the model has seen" * bool(scores["seen_images"])
    out.print(title, style="bold")
    remarks = {"accuracy": f"  (95% interval {low:.3f} to {high:.3f}{'; all labels right' * scores['multi_label']})"}
    for name in ("accuracy", "balanced_accuracy", "f1", "auc", "average_precision", "top5_accuracy", "loss"):
        if name in scores and (name != "top5_accuracy" or len(scores["classes"]) > 5):
            out.print(f"{name:18} {show_score(scores[name]) or 'undefined on these images'}{remarks.get(name, '')}")
    by_class = table("class", "images", "precision", "recall", "f1", text=["class"])
    for name, each in scores["classes"].items():
        images, *rates = each.values()
        by_class.add_row(printable(name), f"{images:,}", *map(show_score, rates))
    out.print("", by_class, sep="\n")
