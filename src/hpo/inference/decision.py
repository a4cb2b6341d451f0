"""Decision rules that keep a promise on new images with 95% confidence: a recall, or an accuracy on the sure images.

Each threshold is set on held-out probabilities, by exact binomial bounds. The bounds take the images as independent,
so of each group only one image counts.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hpo.core.errors import InputError
from hpo.datasets.arrays import Rows
from hpo.inference.scores import Probabilities
from hpo.models.card import Decision

_RISK = 0.05
_UNSURE_SHARES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)
"""The shares of the images that `promise_accuracy` tries to pass over. The risk is divided among them."""
_ROUNDING = 1e-6
"""A threshold lies this fraction under the image that set it, so that every runtime decides that image alike."""


class Decide(nn.Module):
    """Maps logits to themselves, each image's class, and whether it is unsure. Every form of a model decides by it."""

    is_wanted: Tensor

    def __init__(self, decision: Decision | None, classes: Sequence[str]) -> None:
        super().__init__()
        wanted = decision.classes if decision else []
        self.register_buffer("is_wanted", torch.tensor([name in wanted for name in classes]))
        self.alarm_from = decision.threshold if decision and wanted else 2.0
        self.sure_from = decision.threshold if decision and not wanted else 0.0

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probabilities = logits.softmax(dim=1)
        is_alarm = (probabilities * self.is_wanted).sum(dim=1, keepdim=True) >= self.alarm_from
        labels = probabilities.masked_fill(is_alarm & ~self.is_wanted, -1).argmax(dim=1)
        return logits, labels, probabilities.amax(dim=1) < self.sure_from


def promise_recall(
    probabilities: Probabilities, labels: Rows, groups: Rows, classes: Sequence[str], wanted: list[str], recall: float
) -> Decision:
    """The rule with the fewest false alarms that gives one of the `wanted` classes to that share of their images."""
    from scipy.stats import binom

    numbers = [classes.index(name) for name in wanted]
    positives = np.flatnonzero(np.isin(labels, numbers))
    positives = positives[_one_of_each(groups[positives])]
    scores = np.sort(probabilities[positives][:, numbers].sum(axis=1))
    # The k-th lowest score is too high a threshold only if fewer than k lie among the lowest 1 - recall of all.
    risks = binom.cdf(np.arange(len(scores)), len(scores), 1 - recall)
    if not (risks <= _RISK).any():
        possible = f" Those can promise {_rounded_down(_RISK ** (1 / len(scores)))}." if len(scores) else ""
        raise InputError(
            f"A recall of {recall:g} needs {_images_needed(recall, _RISK):,} held-out images of {' or '.join(wanted)}, "
            f"from different groups, and there are {len(scores):,}.{possible} Ask for less, or label more images."
        )
    # Where the images allow it, half of the risk is kept in reserve, since they have also helped to choose the model.
    rank = max(1, int(np.count_nonzero(risks <= _RISK / 2)))
    return Decision(float(scores[rank - 1]) * (1 - _ROUNDING), recall, wanted)


def promise_accuracy(probabilities: Probabilities, labels: Rows, groups: Rows, accuracy: float) -> Decision:
    """The rule that marks the fewest images as unsure, and is that accurate on the rest."""
    from scipy.stats import beta

    counted, risk = _one_of_each(groups), _RISK / len(_UNSURE_SHARES)
    confidence, is_right = probabilities[counted].max(axis=1), (probabilities.argmax(axis=1) == labels)[counted]
    best = 0.0
    for share in _UNSURE_SHARES:
        threshold = float(np.quantile(confidence, share, method="lower")) * (1 - _ROUNDING) if share else 0.0
        kept = is_right[confidence >= threshold]
        # Clopper and Pearson's lower bound
        lowest = float(beta.ppf(risk, kept.sum(), len(kept) - kept.sum() + 1)) if kept.any() else 0.0
        if lowest >= accuracy:
            return Decision(threshold, accuracy, [])
        best = max(best, lowest)
    raise InputError(
        f"An accuracy of {accuracy:g} needs {_images_needed(accuracy, risk):,} held-out images that the model is sure "
        f"of and gets right, and more for each that it gets wrong. The {len(counted):,} that there are, from different "
        f"groups, can promise {_rounded_down(best)}. Ask for less, or label more images."
    )


def outcome(
    decision: Decision, classes: Sequence[str], labels: Rows, predicted: Rows, is_unsure: NDArray[np.bool_]
) -> dict[str, Any]:
    """What a rule did on some labelled images, in counts and as a sentence in `summary`."""
    if not decision.classes:
        unsure, sure = int(is_unsure.sum()), int((~is_unsure).sum())
        right = int((predicted == labels)[~is_unsure].sum())
        summary = f"{_share(unsure, len(labels))} are unsure, and of the others {_share(right, sure)} are right"
        return {"unsure": unsure, "sure": sure, "right": right, "summary": summary}
    has, is_given = (np.isin(each, [classes.index(name) for name in decision.classes]) for each in (labels, predicted))
    positives, negatives = int(has.sum()), int((~has).sum())
    caught, false_alarms = int((has & is_given).sum()), int((~has & is_given).sum())
    summary = f"{_share(caught, positives)} are caught, with false alarms on {_share(false_alarms, negatives)} others"
    counts = {"positives": positives, "caught": caught, "negatives": negatives, "false_alarms": false_alarms}
    return counts | {"summary": summary}


def _one_of_each(groups: Rows) -> Rows:
    """The position of one image of each group, drawn at random."""
    order = np.random.RandomState(0).permutation(len(groups))
    return order[np.unique(groups[order], return_index=True)[1]]


def _images_needed(rate: float, risk: float) -> int:
    return math.ceil(math.log(risk) / math.log(rate))


def _rounded_down(rate: float) -> str:
    return f"{math.floor(1000 * rate) / 1000:g}"


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.1%})" if whole else "")
