"""Fits a linear head to a backbone's features, by logistic regression with L-BFGS: multinomial, or one for each label.

scipy's L-BFGS drives it, because `torch.optim.LBFGS` takes seconds to import. The arithmetic is torch's, on the
features' device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from hpo.datasets.arrays import strata_of
from hpo.models.losses import cell_weights, image_losses
from hpo.training.linear_head import LinearHead, feature_scales

INVERSE_STRENGTHS = (3.0, 30.0, 300.0)
"""The values of scikit-learn's `C` that are tried, each times the number of features."""
_FOLDS, _IMAGES_FOR_ONE_FOLD = 4, 250
"""Cross-validation uses as many of the folds as it takes to score this many images."""
_ITERATIONS = 40
"""The same in the folds and in the final fit, since stopping early regularises too."""


def fit_head(features: Tensor, labels: Tensor, class_weights: Tensor) -> LinearHead:
    """Standardises the features, and fits them with the L2 penalty that cross-validation prefers."""
    mean, std = features.mean(dim=0), feature_scales(features)
    inputs = F.pad((features - mean) / std, (0, 1), value=1.0)
    with threadpool_limits(1, "blas"):  # scipy's threads would spin on the cores that torch's need.
        inverse_strength, start = _cross_validate(inputs, labels, class_weights)
        fitted = minimise(inputs, labels, class_weights, inverse_strength, start, _ITERATIONS)
    weight = fitted[:, :-1] / std
    return LinearHead(weight, fitted[:, -1] - weight @ mean, float(image_losses(inputs @ fitted.T, labels).mean()))


def _cross_validate(inputs: Tensor, labels: Tensor, class_weights: Tensor) -> tuple[float, Tensor]:
    """The best inverse strength, and coefficients to start the final fit from."""
    strata = torch.from_numpy(strata_of(labels.cpu().numpy())).to(labels.device)
    folds = torch.empty_like(strata)
    folds[strata.argsort(stable=True)] = torch.arange(len(labels), device=labels.device) % _FOLDS
    # A class's only image is never held out, since no strength could get it right.
    folds[strata.bincount()[strata] == 1] = -1
    losses, starts, scored = dict.fromkeys(INVERSE_STRENGTHS, 0.0), {}, 0
    for fold in range(_FOLDS):
        held, coefficients = folds == fold, inputs.new_zeros(len(class_weights), inputs.shape[1])
        for strength in INVERSE_STRENGTHS:
            coefficients = minimise(inputs[~held], labels[~held], class_weights, strength, coefficients, _ITERATIONS)
            starts[strength] = coefficients
            logits = inputs[held] @ coefficients.T
            losses[strength] += float(image_losses(logits, labels[held], class_weights=class_weights).sum())
        scored += int(held.sum())
        if scored >= _IMAGES_FOR_ONE_FOLD:
            break
    best = min(INVERSE_STRENGTHS, key=losses.__getitem__)
    return best, starts[best]


def minimise(
    inputs: Tensor, labels: Tensor, class_weights: Tensor, inverse_strength: float, start: Tensor, iterations: int
) -> Tensor:
    """The (class, input) coefficients with the least penalised cross-entropy. The last input is the constant 1."""
    weights = (class_weights[labels, None] if labels.ndim == 1 else cell_weights(labels, class_weights)) / len(labels)
    targets = F.one_hot(labels, len(class_weights)).to(inputs) if labels.ndim == 1 else labels
    penalty = (inputs.shape[1] - 1) / inverse_strength / len(labels)

    def loss_and_gradient(flat: Any) -> tuple[float, Any]:
        coefficients = torch.from_numpy(flat).to(inputs).view_as(start)
        penalised = F.pad(coefficients[:, :-1], (0, 1))
        logits = inputs @ coefficients.T
        if labels.ndim == 1:
            log_probabilities = logits.log_softmax(dim=1)
            losses, probabilities = -log_probabilities.gather(1, labels[:, None]), log_probabilities.exp()
        else:
            losses, probabilities = (
                F.binary_cross_entropy_with_logits(logits, labels, reduction="none"),
                logits.sigmoid(),
            )
        loss = penalty / 2 * penalised.square().sum() + (losses * weights).sum()
        gradient = probabilities.sub_(targets).mul_(weights).T @ inputs + penalty * penalised
        return float(loss), gradient.flatten().cpu().double().numpy()

    options = {"maxiter": iterations, "ftol": 1e-5, "gtol": 1e-5}
    found = minimize(loss_and_gradient, start.flatten().cpu().numpy(), jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(found.x).to(inputs).view_as(start)
