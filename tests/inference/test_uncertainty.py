import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, roc_auc_score

from hpo.inference.scores import score
from hpo.inference.uncertainty import _areas, intervals


def sample(rng, groups=60, size=1):
    """Three classes. The images of a group share their label and most of their noise."""
    labels = np.repeat(np.arange(groups) % 3, size)
    noise = np.repeat(rng.normal(size=(groups, 3)), size, axis=0) + 0.2 * rng.normal(size=(len(labels), 3))
    return softmax(1.2 * np.eye(3)[labels] + noise, axis=1).astype(np.float32), labels, np.arange(len(labels)) // size


def intervals_of(probabilities, labels, groups):
    return intervals(score(probabilities, labels, 0, None).metrics, probabilities, labels, None, groups)


def test_without_groups_accuracy_and_recall_have_wilsons_intervals():
    probabilities, labels, groups = sample(np.random.default_rng(0))
    found, is_right = intervals_of(probabilities, labels, groups), probabilities.argmax(axis=1) == labels
    for interval, outcomes in ((found["accuracy"], is_right), (found["recall"][1], is_right[labels == 1])):
        assert interval == pytest.approx(binomtest(outcomes.sum(), len(outcomes)).proportion_ci(method="wilson"), 1e-5)


def test_the_intervals_cover_the_truth_although_each_group_has_eight_images():
    rng = np.random.default_rng(0)
    truth = score(*sample(rng, 30_000)[:2], 0, None).metrics
    samples = [sample(rng, size=8) for _ in range(100)]
    found = [intervals_of(*each) for each in samples]
    for name in ("accuracy", "balanced_accuracy", "f1", "auc"):
        assert 88 <= sum(each[name][0] <= truth[name] <= each[name][1] for each in found) < 100, name
    as_independent = (intervals_of(p, labels, np.arange(len(labels)))["accuracy"] for p, labels, _ in samples)
    assert sum(low <= truth["accuracy"] <= high for low, high in as_independent) < 75


def test_a_class_that_is_always_right_is_only_as_sure_as_its_groups_are_many():
    labels = np.repeat([0, 1], 20)
    found = intervals_of(np.eye(3, dtype=np.float32)[labels], labels, np.arange(40) // 10)
    assert found["recall"][0] == pytest.approx(binomtest(2, 2).proportion_ci(method="wilson"), 1e-5)
    assert found["recall"][2] is None


def test_the_areas_of_a_resample_are_scikit_learns_with_its_weights():
    rng = np.random.default_rng(0)
    column, is_positive = rng.integers(9, size=50).astype(np.float32), rng.random(50) < 0.4
    weights = rng.integers(3, size=(4, 50)).astype(np.float32)
    for found, reference in zip(
        _areas(weights, column, is_positive), (roc_auc_score, average_precision_score), strict=True
    ):
        assert found == pytest.approx([reference(is_positive, column, sample_weight=each) for each in weights], 1e-5)
