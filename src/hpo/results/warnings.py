"""What a user should know before relying on a trial's weights."""

import math
from collections import Counter
from collections.abc import Iterator

from hpo.core.metric import Metric
from hpo.core.trial import Evaluation, Trial
from hpo.storage.records import SweepRecord

_STANDARD_ERRORS_OVER_CHANCE, _STANDARD_ERRORS_OF_A_GAP = 2, 3
_LARGE_GAP = 0.1
_GUESSING_YES_OR_NO = 0.55


def score_warnings(sweep: SweepRecord, trial: Trial | None) -> list[str]:
    """The warnings about all of a sweep's scores, and those about one trial's."""
    return [*sweep.task.warnings, *(_test_warnings(trial, sweep.metric) if trial else ())]


def _test_warnings(trial: Trial, metric: Metric) -> Iterator[str]:
    """Whether the trial's test met other shots, or its score is that of guessing or far under its validation score."""
    if (test := trial.test) is None:
        return
    if shots := test.details.get("other_shots"):
        yield _about_other_shots(trial.number, test.samples, **shots)
    if chance := _chance_within_reach(test):
        yield (
            f"Trial {trial.number} cannot be told from guessing: its balanced accuracy on {test.samples:,} test images "
            f"is {test.metrics['balanced_accuracy']:.1%}, and chance is {chance:.1%}. Check the labels and "
            "data.image_size, or try more time, other learning rates or pretrained weights."
        )
    kept, accuracy = metric.best_checkpoint(trial.history), test.metrics["accuracy"]
    validated = kept.metrics.get("val_accuracy", 0) if kept else 0
    # Of the accuracy that the test would have shown if the validation score were true, kept off 0 and 1.
    expected = min(max(validated, 0.05), 0.95)
    error = math.sqrt(expected * (1 - expected) / test.samples)
    if validated - accuracy >= max(_LARGE_GAP, _STANDARD_ERRORS_OF_A_GAP * error):
        yield (
            f"Trial {trial.number} scores {accuracy:.1%} on the test split, far under its {validated:.1%} in "
            "validation. The test images may differ from the others, or the validation split may be small or resemble "
            "the training images too closely."
        )


def _about_other_shots(number: int, scored: int, rows: list[int], left_out: bool, is_complete: bool) -> str:
    if not left_out:
        return f"The test score is too high: trial {number} has seen another shot of each of the {scored:,} images."
    if not rows and is_complete:
        return f"By its own features, trial {number} has seen no other shot of a test image."
    return (
        f"The test score of trial {number} leaves out {len(rows):,} of {len(rows) + scored:,} images, for which its "
        "own features found another shot among those that trained or chose it."
        + " The time ran out before all were compared, so there may be more."
        * (not is_complete)
    )


def _chance_within_reach(test: Evaluation) -> float | None:
    """The balanced accuracy of guessing, if the test's is not clearly above it."""
    if "thresholds" in test.details:  # Each label of a multi-label model is a yes or a no.
        return 0.5 if test.metrics.get("balanced_accuracy", 1) <= _GUESSING_YES_OR_NO else None
    images = Counter[int]()
    for label, _, count in test.details.get("confusion", ()):
        images[label] += count
    if len(images) < 2:
        return None
    chance = 1 / len(images)
    error = math.sqrt(sum(chance * (1 - chance) / count for count in images.values())) / len(images)
    # A handful of test images proves little, but a score nearer to perfect than to chance is no cause for alarm.
    limit = min(chance + _STANDARD_ERRORS_OVER_CHANCE * error, (1 + chance) / 2)
    return chance if test.metrics["balanced_accuracy"] <= limit else None
