"""Each resampling draws held-out images from a real set, and that whole set stands for the new images."""

import numpy as np
import pytest
import torch

from hpo.core.errors import InputError
from hpo.inference.decision import Decide, outcome, promise_accuracy, promise_recall
from hpo.models.card import Decision
from tests.support.held_out import SETS, held_out

CLASSES = list("abcdef")


def outcome_on(decision, probabilities, labels):
    classes = CLASSES[: probabilities.shape[1]]
    _, predicted, is_unsure = Decide(decision, classes)(torch.from_numpy(probabilities).log())
    return outcome(decision, classes, labels, predicted.numpy(), is_unsure.numpy())


def draws(labels, images, count=200):
    return np.random.RandomState(0).randint(len(labels), size=(count, images))


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize(("wanted", "recall"), [(["c"], 0.95), (["b", "c"], 0.98)])
def test_the_promised_recall_holds_in_95_percent_of_resamplings_and_is_not_overdone(name, wanted, recall):
    (probabilities, _), labels = held_out(name)
    found = []
    for rows in draws(labels, 800):
        decision = promise_recall(probabilities[rows], labels[rows], np.arange(800), CLASSES, wanted, recall)
        found.append(outcome_on(decision, probabilities, labels))
    recalls = np.array([each["caught"] / each["positives"] for each in found])
    assert (recalls >= recall).mean() >= 0.95
    assert np.median([each["false_alarms"] / each["negatives"] for each in found]) < 0.5


@pytest.mark.parametrize(("name", "accuracy"), [("flowers", 0.95), ("trash", 0.9)])
def test_the_promised_accuracy_holds_in_95_percent_of_resamplings(name, accuracy):
    (probabilities, _), labels = held_out(name)
    decisions = (
        promise_accuracy(probabilities[rows], labels[rows], np.arange(800), accuracy) for rows in draws(labels, 800)
    )
    found = [outcome_on(decision, probabilities, labels) for decision in decisions]
    assert np.mean([each["right"] / each["sure"] >= accuracy for each in found]) >= 0.95
    assert 0 < np.median([each["unsure"] / len(labels) for each in found]) < 0.5


def test_too_few_images_or_groups_are_told_what_they_need_and_what_they_can_promise():
    probabilities, labels = np.tile(np.float32([0.9, 0.1]), (148, 1)), np.zeros(148, int)
    with pytest.raises(
        InputError, match=r"needs 149 held-out images of a, .* there are 148\. Those can promise 0\.979"
    ):
        promise_recall(probabilities, labels, np.arange(148), CLASSES, ["a"], 0.98)
    with pytest.raises(InputError, match=r"there are 37\. Those can promise 0\.922"):
        promise_recall(probabilities, labels, np.arange(148) // 4, CLASSES, ["a"], 0.98)
    assert promise_recall(probabilities, labels, np.arange(148) // 4, CLASSES, ["a"], 0.922).rate == 0.922
    with pytest.raises(InputError, match=r"needs 528 held-out images .* can promise 0\.964"):
        promise_accuracy(probabilities, labels, np.arange(148), 0.99)
    assert promise_accuracy(probabilities, labels, np.arange(148), 0.964).threshold == 0


def test_an_alarm_takes_the_likeliest_wanted_class_and_a_rule_never_loses_a_catch():
    logits = torch.tensor([[0.7, 0.1, 0.2], [0.9, 0.06, 0.04], [0.35, 0.4, 0.25]]).log()
    assert Decide(Decision(0.25, 0.9, ["b", "c"]), CLASSES[:3])(logits)[1].tolist() == [2, 0, 1]
    assert Decide(Decision(0.99, 0.5, ["b", "c"]), CLASSES[:3])(logits)[1].tolist() == [0, 0, 1]
    assert Decide(Decision(0.8, 0.9, []), CLASSES[:3])(logits)[2].tolist() == [True, False, True]
