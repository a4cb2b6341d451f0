"""The report's sections on the winning classifier: its confusion matrix, scores by class and worst mistakes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hpo.core.trial import Evaluation, Trial
from hpo.results.report.page import template_environment

_LARGEST_MATRIX = 20


@dataclass(frozen=True)
class ClassScore:
    index: int
    name: str
    images: int
    recall: float | None
    precision: float | None
    f1: float


def render_sections(classes: Sequence[str], winner: Trial | None) -> str:
    if winner is None or winner.test is None:
        return ""
    scores = class_scores(winner.test, classes)
    template = template_environment(__package__).get_template("winner.html")
    return template.render(
        number=winner.number,
        test=winner.test,
        classes=classes,
        scores=scores,
        confusion=confusion_rows(winner.test, scores),
    )


def class_scores(test: Evaluation, classes: Sequence[str]) -> list[ClassScore]:
    """The scores of each class, worst first. A class that is neither in the test split nor predicted has no score."""
    actual, claimed, right = Counter[int](), Counter[int](), Counter[int]()
    for label, predicted, images in test.details["confusion"]:
        actual[label] += images
        claimed[predicted] += images
        right[label] += images * (label == predicted)
    scores = [
        ClassScore(
            index,
            classes[index],
            actual[index],
            recall=right[index] / actual[index] if actual[index] else None,
            precision=right[index] / claimed[index] if claimed[index] else None,
            f1=2 * right[index] / (actual[index] + claimed[index]),
        )
        for index in actual.keys() | claimed.keys()
    ]
    return sorted(scores, key=lambda score: (score.f1, score.index))


def confusion_rows(test: Evaluation, scores: Sequence[ClassScore]) -> list[tuple[ClassScore, list[int]]]:
    """Each true class with its counts by predicted class. Of many classes, those most often mixed up are kept."""
    counts = {(label, predicted): images for label, predicted, images in test.details["confusion"]}
    mixed = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda pair: -counts[pair])
    candidates = [*(index for pair in mixed for index in pair), *(score.index for score in scores)]
    kept = sorted(list(dict.fromkeys(candidates))[:_LARGEST_MATRIX])
    by_index = {score.index: score for score in scores}
    return [(by_index[label], [counts.get((label, predicted), 0) for predicted in kept]) for label in kept]
