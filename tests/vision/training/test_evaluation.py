import pytest
import torch
from sklearn import metrics

from hpo.vision.training.evaluation import score
from tests.support.training import trainer


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_equal_scikit_learns_when_classes_are_missing_on_either_side():
    labels, predicted = torch.tensor([0, 0, 0, 1, 1, 4, 4, 5]), torch.tensor([0, 0, 1, 1, 2, 4, 0, 4])
    ours = score(labels, predicted, 0.0)
    assert ours.metrics["accuracy"] == metrics.accuracy_score(labels, predicted)
    assert ours.metrics["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert ours.metrics["f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))


def test_the_details_agree_with_the_accuracy():
    result = trainer().evaluate("test", torch.float32, detailed=True)
    assert sum(count for label, predicted, count in result.details["confusion"] if label == predicted) == round(
        result.metrics["accuracy"] * result.samples
    )
    confidences = [
        mistake["probability"] for mistake in result.details["mistakes"] if mistake["label"] != mistake["predicted"]
    ]
    assert confidences == sorted(confidences, reverse=True) and len(confidences) == 24
