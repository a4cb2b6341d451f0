from hpo.training.evaluation import evaluate
from hpo.training.inputs import Pixels
from tests.support.training import built


def test_the_details_agree_with_the_accuracy():
    result = evaluate(model := built(), Pixels(model), "test", detailed=True)
    assert sum(count for label, predicted, count in result.details["confusion"] if label == predicted) == round(
        result.metrics["accuracy"] * result.samples
    )
    confidences = [
        mistake["probability"] for mistake in result.details["mistakes"] if mistake["label"] != mistake["predicted"]
    ]
    assert confidences == sorted(confidences, reverse=True) and len(confidences) == 24
