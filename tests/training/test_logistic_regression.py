import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from hpo.training.logistic_regression import fit_head, minimise

PIXELS, DIGITS = (torch.tensor(array) for array in load_digits(return_X_y=True))


def test_it_minimises_what_scikit_learn_does():
    inputs, labels, class_weights = PIXELS[:300] / 16, DIGITS[:300], torch.linspace(0.5, 2, 10).double()
    found = minimise(F.pad(inputs, (0, 1), value=1.0), labels, class_weights, 32.0, torch.zeros(10, 65), 500)
    reference = LogisticRegression(
        C=32 / 64, class_weight=dict(enumerate(class_weights.tolist())), tol=1e-8, max_iter=500
    )
    expected = reference.fit(inputs, labels).predict_proba(inputs)
    np.testing.assert_allclose((inputs @ found[:, :-1].T + found[:, -1]).softmax(dim=1), expected, atol=0.02)


@pytest.mark.parametrize(("images", "accuracy"), [(8, 0.4), (1000, 0.9)])
def test_the_head_takes_raw_features_of_any_scale_even_with_classes_yet_unseen(images, accuracy):
    features = 1000 * PIXELS.float() + 500
    head = fit_head(features[:images], DIGITS[:images], torch.ones(10))
    assert (F.linear(features[1000:], head.weight, head.bias).argmax(dim=1) == DIGITS[1000:]).float().mean() > accuracy


def test_with_several_labels_it_minimises_what_scikit_learn_does_for_each():
    inputs, weights = PIXELS[:300] / 16, torch.tensor([1.0, 3.0]).double()
    labels = torch.stack([DIGITS[:300] % 2 == 0, DIGITS[:300] > 6], dim=1).double()
    found = minimise(F.pad(inputs, (0, 1), value=1.0), labels, weights, 32.0, torch.zeros(2, 65), 500)
    for coefficients, has, weight in zip(found, labels.T, weights.tolist(), strict=True):
        reference = LogisticRegression(C=32 / 64, class_weight={0: 1, 1: weight}, tol=1e-8).fit(inputs, has)
        ours = (inputs @ coefficients[:-1] + coefficients[-1]).sigmoid()
        np.testing.assert_allclose(ours, reference.predict_proba(inputs)[:, 1], atol=0.02)
