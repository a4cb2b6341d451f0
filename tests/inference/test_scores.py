import numpy as np
import pytest
from sklearn import metrics

from hpo.inference.scores import choose_thresholds, class_scores, cross_validated_predictions, score

RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 8, 300)
MULTI_HOT = (RNG.random((300, 4)) < [0.5, 0.3, 0.1, 0.02]).astype(np.float32)


def noisy(truth):
    """Rounded, so that there are many ties."""
    return (0.2 * truth + 0.8 * np.random.default_rng(1).random(truth.shape)).round(1).astype(np.float32)


def test_single_label_scores_equal_scikit_learns():
    one_hot = np.eye(8)[LABELS]
    probabilities = noisy(one_hot)
    predicted = probabilities.argmax(axis=1)
    assert score(probabilities, LABELS, 0.0, None).metrics == pytest.approx(
        {
            "loss": 0,
            "accuracy": metrics.accuracy_score(LABELS, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(LABELS, predicted),
            "f1": metrics.f1_score(LABELS, predicted, average="macro"),
            "auc": metrics.roc_auc_score(one_hot, probabilities),
            "average_precision": metrics.average_precision_score(one_hot, probabilities),
            "top5_accuracy": metrics.top_k_accuracy_score(LABELS, probabilities, k=5),
        }
    )


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_classes_that_are_missing_on_either_side_are_left_out_of_the_means():
    labels, predicted = np.array([0, 0, 0, 1, 1, 4, 4, 5]), np.array([0, 0, 1, 1, 2, 4, 0, 4])
    probabilities, present = np.eye(7, dtype=np.float32)[predicted], [0, 1, 4, 5]
    ours = score(probabilities, labels, 0.0, None).metrics
    assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert ours["f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert ours["auc"] == pytest.approx(metrics.roc_auc_score(np.eye(7)[labels][:, present], probabilities[:, present]))
    assert "auc" not in score(probabilities[:3], labels[:3], 0.0, None).metrics


def test_thresholds_do_not_flatter_the_scores_of_the_images_that_chose_them():
    """The probabilities are noise, so no thresholds can do better on new images than giving every label."""
    rng = np.random.default_rng(0)
    labels, probabilities = (rng.random((60, 200)) < 0.1).astype(np.float32), rng.random((60, 200), np.float32)
    thresholds, honest = choose_thresholds(probabilities, labels), cross_validated_predictions(probabilities, labels)
    of_every_label = metrics.f1_score(labels, np.ones_like(labels), average="macro")
    assert score(probabilities, labels, 0.0, thresholds).metrics["f1"] > 1.4 * of_every_label
    assert score(probabilities, labels, 0.0, thresholds, honest).metrics["f1"] < of_every_label


def test_multi_label_scores_equal_scikit_learns():
    probabilities, thresholds = noisy(MULTI_HOT), [0.45, 0.55, 0.65, 0.75]
    predicted, ours = probabilities >= thresholds, score(probabilities, MULTI_HOT, 0.0, thresholds)
    assert ours.metrics == pytest.approx(
        {
            "loss": 0,
            "accuracy": metrics.accuracy_score(MULTI_HOT, predicted),
            "balanced_accuracy": np.mean(list(map(metrics.balanced_accuracy_score, MULTI_HOT.T, predicted.T))),
            "f1": metrics.f1_score(MULTI_HOT, predicted, average="macro"),
            "auc": metrics.roc_auc_score(MULTI_HOT, probabilities),
            "average_precision": metrics.average_precision_score(MULTI_HOT, probabilities),
        }
    )
    by_class = sorted(class_scores(ours, "abcd"), key=lambda each: each.name)
    expected = np.transpose(metrics.precision_recall_fscore_support(MULTI_HOT, predicted))
    np.testing.assert_allclose([(each.precision, each.recall, each.f1, each.images) for each in by_class], expected)


def test_each_threshold_has_the_best_f1_that_any_has():
    probabilities = noisy(MULTI_HOT)
    for column, has, threshold in zip(
        probabilities.T, MULTI_HOT.T, choose_thresholds(probabilities, MULTI_HOT), strict=True
    ):
        assert metrics.f1_score(has, column >= threshold) == max(
            metrics.f1_score(has, column >= t) for t in set(column)
        )
    apart = np.float32([[0.9, 0.3], [0.7, 0.2], [0.1, 0.9]])
    assert choose_thresholds(apart, np.float32([[1, 0], [1, 0], [0, 0]])) == pytest.approx([0.4, 0.5])
