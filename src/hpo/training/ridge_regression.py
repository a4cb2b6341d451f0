"""Fits a head to a backbone's features by ridge regression on the labels, in closed form, with or without a kernel.

One eigendecomposition gives the fit for every penalty, and also what each fit would predict for an image that it had
not seen. Those predictions choose the penalty, and the temperature that turns scores into logits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpo.models.kernel_head import gaussian_kernel
from hpo.models.losses import image_losses
from hpo.training.linear_head import LinearHead, feature_scales

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
"""The values of scikit-learn's `alpha` that are tried, each times the number of features or else `KERNEL_GAMMA`."""
KERNEL_GAMMA = 0.3
"""scikit-learn's `gamma` on standardised features, times their number."""
_JITTER = 1e-3
"""Added to the diagonal of the centres' kernel matrix, which copies of an image would leave singular."""
_INVERSE_TEMPERATURES = tuple(2 ** (exponent / 2) for exponent in range(15))
_HELD_OUT_IMAGES = 2_000


def fit_ridge(
    features: Tensor, labels: Tensor, class_weights: Tensor, groups: Tensor, *, hold_out_all: bool = False
) -> LinearHead:
    """Standardises the features, and fits them with the penalty that is best on held-out groups.

    Args:
        labels: Class numbers, or a multi-label matrix. `class_weights` apply only to the former.
        groups: A number for each image, which it shares with its copies and the rest of its group.
        hold_out_all: Gives held-out logits for every image, and not only for those that choose the penalty.
    """
    if features.is_mps:  # torch 2.11 has no `eigh` there.
        on_cpu = fit_ridge(features.cpu(), labels.cpu(), class_weights.cpu(), groups.cpu(), hold_out_all=hold_out_all)
        return on_cpu.to(features.device)
    penalties = [penalty * features.shape[1] for penalty in PENALTIES]
    return _fit(features, feature_scales(features), labels, class_weights, groups, penalties, hold_out_all)


def fit_kernel_ridge(
    features: Tensor, labels: Tensor, class_weights: Tensor, groups: Tensor, centres: int
) -> LinearHead:
    """As `fit_ridge`, for a `KernelHead` that has room for the first so many images as its `centres`.

    With room for all, this is kernel ridge regression. Otherwise it is Nyström's approximation of it.
    """
    if features.is_mps:
        on_cpu = fit_kernel_ridge(features.cpu(), labels.cpu(), class_weights.cpu(), groups.cpu(), centres)
        return on_cpu.to(features.device)
    mean, scale = features.mean(dim=0), math.sqrt(KERNEL_GAMMA / features.shape[1]) / feature_scales(features)
    points = (features - mean).mul_(scale)
    similarities = gaussian_kernel(points, points[:centres])
    among_centres = similarities[:centres].to(torch.float64, copy=True)
    among_centres.diagonal().add_(_JITTER)
    root = torch.linalg.cholesky(among_centres, upper=True).to(features.dtype)
    # The dot products of these are the kernel's values, so a linear fit to them is a fit with the kernel.
    embedded = torch.linalg.solve_triangular(root, similarities, upper=True, left=False)
    penalties = [penalty * KERNEL_GAMMA for penalty in PENALTIES]
    fitted = _fit(embedded, features.new_ones(()), labels, class_weights, groups, penalties, hold_out_all=False)
    weight, unused = torch.linalg.solve_triangular(root, fitted.weight.T, upper=True).T, centres - len(root)
    kernel = {"mean": mean, "scale": scale, "centres": F.pad(points[:centres], (0, 0, 0, unused))}
    return replace(fitted, weight=F.pad(weight, (0, unused)), kernel=kernel)


def _fit(
    features: Tensor,
    std: Tensor,
    labels: Tensor,
    class_weights: Tensor,
    groups: Tensor,
    penalties: Sequence[float],
    hold_out_all: bool,
) -> LinearHead:
    """The features are divided by `std` for the fit."""
    classes = len(class_weights)
    weights = class_weights[labels] if labels.ndim == 1 else features.new_ones(len(labels))
    mean, roots = weights @ features / weights.sum(), weights.sqrt()[:, None]
    inputs = (features - mean).mul_(roots).div_(std)
    eigenvalues, components, to_features = _principal_components(inputs)
    # The last coordinate is the intercept's. It has no penalty, and is orthogonal to the centred features.
    coordinates = torch.cat([components, roots], dim=1)
    if labels.ndim == 1:  # A one-hot matrix would be too large with thousands of classes.
        moments = features.new_zeros(classes, coordinates.shape[1]).index_add_(0, labels, coordinates * roots).T
    else:
        moments = coordinates.T @ labels

    order = _by_group(groups)
    first = order[:_HELD_OUT_IMAGES]

    def targets(positions: Tensor) -> Tensor:
        return F.one_hot(labels[positions], classes).to(features) if labels.ndim == 1 else labels[positions]

    def inverse_gram(penalty: float) -> Tensor:
        return torch.cat([eigenvalues + penalty, weights.sum()[None]]).reciprocal()

    def errors(penalty: float, at: Tensor) -> Tensor:
        return held_out_errors(coordinates[at], inverse_gram(penalty), moments, targets(at) * roots[at], groups[at])

    penalty = min(penalties, key=lambda penalty: float(errors(penalty, first).square().sum()))
    held = order if hold_out_all else first
    # A score estimates a label of 0 or 1, so one half is the logit 0.
    held_out = targets(held) - errors(penalty, held) / roots[held] - 0.5
    losses = {scale: float(image_losses(scale * held_out, labels[held]).mean()) for scale in _INVERSE_TEMPERATURES}
    scale = min(losses, key=losses.__getitem__)

    coefficients = inverse_gram(penalty)[:, None] * moments
    weight = scale * to_features(coefficients[:-1]).T / std
    bias = scale * (coefficients[-1] - 0.5) - weight @ mean
    loss = float(image_losses(F.linear(features[first], weight, bias), labels[first]).mean())
    return LinearHead(weight, bias, loss, (held, scale * held_out))


def _by_group(groups: Tensor) -> Tensor:
    """The images' positions, with each group's together, and the groups in the order in which they first appear."""
    _, first_positions, inverse = np.unique(groups.cpu().numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first_positions[inverse].argsort(stable=True)).to(groups.device)


def _principal_components(inputs: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """The eigenvalues of `inputs.T @ inputs` that are not 0, and each input's coordinates along their eigenvectors.

    Also returns a function that turns weights on those coordinates into weights on the features.
    """
    has_few_images = len(inputs) < inputs.shape[1]
    eigenvalues, vectors = torch.linalg.eigh(inputs @ inputs.T if has_few_images else inputs.T @ inputs)
    is_kept = eigenvalues > 1e-6 * eigenvalues[-1].clamp(min=1)
    eigenvalues, vectors = eigenvalues[is_kept], vectors[:, is_kept]
    if has_few_images:
        roots = eigenvalues.sqrt()
        return eigenvalues, vectors * roots, lambda weights: inputs.T @ (vectors / roots @ weights)
    return eigenvalues, inputs @ vectors, lambda weights: vectors @ weights


def held_out_errors(
    coordinates: Tensor, inverse_gram: Tensor, moments: Tensor, targets: Tensor, groups: Tensor
) -> Tensor:
    """Each image's target less its prediction by the fit to all other groups.

    That is `(I - H)⁻¹` times the group's ordinary residuals, where H is the group's block of the hat matrix.
    """
    scaled = coordinates * inverse_gram
    residuals = targets - scaled @ moments
    errors = residuals / (1 - (scaled * coordinates).sum(dim=1, keepdim=True)).clamp(min=1e-4)
    numbers, sizes = groups.unique(return_counts=True)
    for number in numbers[sizes > 1].tolist() if len(numbers) > 1 else ():
        members = (groups == number).nonzero().flatten()
        left, right = scaled[members], coordinates[members].T
        identity = torch.eye(min(left.shape), device=left.device)
        if len(members) <= len(right):
            errors[members] = torch.linalg.solve(identity - left @ right, residuals[members])
        else:  # By Woodbury's identity, so that the cost is not cubic in a large group's size.
            spread = left @ torch.linalg.solve(identity - right @ left, right @ residuals[members])
            errors[members] = residuals[members] + spread
    return errors
