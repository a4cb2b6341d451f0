from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve

from hpo.inference.calibration import calibrated, fit_temperature, reliability
from tests.support.training import card


def drawn(images, *, multi_label=False):
    """Logits that are calibrated, since the labels are drawn from them."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(images, 4)
    return logits, logits.sigmoid().bernoulli() if multi_label else logits.softmax(dim=1).multinomial(1)[:, 0]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("factor", [0.4, 3])
def test_the_temperature_undoes_a_wrong_scale(factor, multi_label):
    logits, labels = drawn(3000, multi_label=multi_label)
    assert fit_temperature(factor * logits, labels) == pytest.approx(factor, rel=0.08)


def test_a_calibrated_model_is_left_alone_and_a_few_right_answers_do_not_make_one_certain():
    assert fit_temperature(*drawn(300)) == 1
    labels = torch.arange(20) % 2
    logits = torch.eye(2)[labels]
    assert 0.9 < (logits / fit_temperature(logits, labels)).softmax(dim=1).max() < 0.97


def test_a_multi_label_model_gives_the_same_labels_after_calibration():
    logits, before = drawn(500)[0], replace(card(classes=4), thresholds=[0.1, 0.3, 0.5, 0.95])
    after = torch.tensor(calibrated(before, 2.5).thresholds)
    assert torch.equal((logits / 2.5).sigmoid() >= after, logits.sigmoid() >= torch.tensor(before.thresholds))


def test_the_reliability_curve_is_scikit_learns_and_passing_over_keeps_the_surest():
    logits, labels = drawn(2000)
    probabilities = (2 * logits).softmax(dim=1).numpy()
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels.numpy()
    found = reliability(probabilities, labels.numpy())
    accuracies, means = calibration_curve(is_right, confidence, n_bins=10)
    np.testing.assert_allclose(
        [(each["accuracy"], each["probability"]) for each in found["bins"]], np.c_[accuracies, means], 1e-5
    )
    assert found["error"] == pytest.approx(confidence.mean() - is_right.mean(), abs=0.003)
    assert found["selective"][-1]["accuracy"] == is_right[confidence > np.median(confidence)].mean()
