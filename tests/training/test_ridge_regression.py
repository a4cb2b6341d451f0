import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from hpo.models.kernel_head import KernelHead
from hpo.training.linear_head import feature_scales
from hpo.training.ridge_regression import KERNEL_GAMMA, fit_kernel_ridge, fit_ridge, held_out_errors

PIXELS, DIGITS = (torch.tensor(array) for array in load_digits(return_X_y=True))


def logits(head, features):
    return F.linear(features, head.weight, head.bias)


@pytest.mark.parametrize("images", [40, 300], ids=["fewer images than features", "more"])
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_its_logits_are_the_scores_of_scikit_learn_times_one_factor(images, is_multi_label, monkeypatch):
    monkeypatch.setattr("hpo.training.ridge_regression.PENALTIES", (0.5,))
    features, labels, class_weights = PIXELS[:images], DIGITS[:images], torch.linspace(0.5, 2, 10).double()
    targets = F.one_hot(labels).double()
    head = fit_ridge(features, targets if is_multi_label else labels, class_weights, torch.arange(images))
    scales, weights = feature_scales(features), None if is_multi_label else class_weights[labels]
    reference = Ridge(alpha=0.5 * 64).fit(features / scales, targets, weights)
    expected, found = reference.predict(PIXELS[-50:] / scales) - 0.5, logits(head, PIXELS[-50:]).numpy()
    np.testing.assert_allclose(found, expected * np.median(found / expected), atol=1e-6)


@pytest.mark.parametrize("size", [4, 70], ids=["small groups", "more images in a group than features"])
def test_held_out_errors_are_those_of_fits_without_each_group(size):
    inputs, targets = PIXELS[:90] / 16, F.one_hot(DIGITS[:90]).double()
    groups = torch.cat([torch.arange(70) // size, torch.arange(20, 40)])
    eigenvalues, directions = torch.linalg.eigh(inputs.T @ inputs)
    coordinates = inputs @ directions
    errors = held_out_errors(coordinates, 1 / (eigenvalues + 3), coordinates.T @ targets, targets, groups)
    for is_out in (groups == group for group in groups.unique()):
        reference = Ridge(alpha=3, fit_intercept=False).fit(inputs[~is_out], targets[~is_out])
        np.testing.assert_allclose(
            errors[is_out], targets[is_out].numpy() - reference.predict(inputs[is_out]), atol=1e-8
        )


def test_copies_do_not_make_it_sure_of_labels_that_are_random():
    generator, groups = torch.Generator().manual_seed(0), torch.arange(180) // 3
    features, labels = torch.randn(160, 200, generator=generator), torch.arange(60) % 2

    def confidence(groups_known):
        head = fit_ridge(features[groups], labels[groups], torch.ones(2), groups_known)
        return logits(head, features[60:]).softmax(dim=1).amax(dim=1).mean()

    assert confidence(groups) < 0.65 < 0.9 < confidence(torch.arange(180))


@pytest.mark.parametrize(("images", "accuracy"), [(1, 0.05), (8, 0.4), (1000, 0.85)])
def test_the_head_takes_raw_features_of_any_scale_even_with_classes_yet_unseen(images, accuracy):
    features = 1000 * PIXELS.float() + 500
    found = logits(fit_ridge(features[:images], DIGITS[:images], torch.ones(10), torch.arange(images)), features[1000:])
    assert found.isfinite().all() and (found.argmax(dim=1) == DIGITS[1000:]).float().mean() > accuracy


def kernel_head(features, labels, centres, groups=None):
    groups = torch.arange(len(labels)) if groups is None else groups
    fitted = fit_kernel_ridge(features, labels, torch.ones(10).to(features), groups, centres)
    head = KernelHead(64, centres, 10).to(features).requires_grad_(False)
    head.load_state_dict({"weight": fitted.weight, "bias": fitted.bias, **fitted.kernel})
    return head


@pytest.mark.parametrize("centres", [100, 300, 350], ids=["some images", "all", "room for more"])
def test_a_kernel_head_is_scikit_learns_ridge_on_its_nystroem_features(centres, monkeypatch):
    monkeypatch.setattr("hpo.training.ridge_regression.PENALTIES", (0.5,))
    monkeypatch.setattr("hpo.training.ridge_regression._JITTER", 1e-10)
    features, labels = PIXELS[:300], DIGITS[:300]
    scales, known = feature_scales(features), features[:centres]
    embed = Nystroem(gamma=KERNEL_GAMMA / 64, n_components=len(known)).fit(known / scales).transform
    reference = Ridge(alpha=0.5 * KERNEL_GAMMA).fit(embed(features / scales), F.one_hot(labels))
    expected = reference.predict(embed(PIXELS[-50:] / scales)) - 0.5
    found = kernel_head(features, labels, centres)(PIXELS[-50:]).numpy()
    np.testing.assert_allclose(found, expected * np.median(found / expected), atol=1e-3)


@pytest.mark.parametrize("images", [1, 2, 8])
def test_a_kernel_head_can_be_fitted_to_very_few_images(images):
    assert kernel_head(PIXELS.float()[:images], DIGITS[:images], 8)(PIXELS.float()[-50:]).isfinite().all()


def test_a_kernel_head_beats_the_linear_one_on_digits_despite_copies_and_mixed_precision():
    groups = torch.arange(1200) % 1000
    features, labels, unseen = PIXELS.float()[groups], DIGITS[groups], PIXELS.float()[1000:]
    head, linear = kernel_head(features, labels, 1200, groups), fit_ridge(features, labels, torch.ones(10), groups)
    with torch.autocast("cpu", torch.bfloat16):
        found = head(unseen)
    assert torch.equal(found, head(unseen))
    right = [(each.argmax(dim=1) == DIGITS[1000:]).float().mean() for each in (logits(linear, unseen), found)]
    assert right[0] < 0.91 and right[1] > 0.95
