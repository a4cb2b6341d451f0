"""Tells whether two images show the same scene, by laying one over the other and comparing their fine detail.

Two photos of similar things agree in outline at best. Two shots of one thing also agree in every speck and scratch.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from hpo.inference.resizing import resized

_SEARCH_SIDE, _TEMPLATE_SIDE, _SEARCH_MARGIN = 24, 14, 4
_TURNS, _ZOOMS = 32, (0.74, 0.86, 1, 1.16, 1.35)
_REFINING_SIDES, _REFINING_STEPS = (24, 48), 4
_LEAST_OVERLAP = 0.3
_LEAST_OUTLINE_CORRELATION = 0.8
_TOLERANCES = {64: 0.09, 128: 0.21}
"""By image side: how far the fine detail may fall short of a perfect match, relative to how far it does when it is
misplaced. Either is enough. The larger side shows faint texture, and the smaller forgives noise and slight motion."""
_PIXELS_FOR_FULL_TOLERANCE = 1_200
"""Small or nearly blank images agree by chance, so those with fewer pixels of detail get less tolerance."""
_MISPLACEMENTS = ((0, 4), (4, 0), (3, 3), (3, -3))
"""In pixels. Stripes and straight edges still agree after one of these, and so prove little."""


def are_same_scene(first: Tensor, second: Tensor) -> Tensor:
    """A mask of the pairs that are shots of one scene. Both arguments are uint8 (pair, height, width, channel).

    The second image may be mirrored, turned by any angle, zoomed, shifted and lit otherwise.
    """
    size = min(first.shape[1], max(_TOLERANCES))
    first, second = (resized(each, size).float().mean(dim=3)[:, None] for each in (first, second))
    is_same = torch.zeros(len(first), dtype=torch.bool)
    pairs, warp = torch.arange(len(first)), _coarse_warp(first, second)
    for side in _REFINING_SIDES:
        fixed, moving = _outlines(first[pairs], min(side, size)), _outlines(second[pairs], min(side, size))
        for _ in range(_REFINING_STEPS):
            warp = _refined(warp, fixed, moving)
        moved, overlap = _warped(moving, warp)
        fits = _correlation(fixed * overlap, moved * overlap) > _LEAST_OUTLINE_CORRELATION
        fits &= overlap.mean(dim=(1, 2, 3)) >= _LEAST_OVERLAP
        pairs, warp = pairs[fits], warp[fits]
        if not len(pairs):
            return is_same
    for side, tolerance in _TOLERANCES.items():
        fixed, moving = _fine_detail(first[pairs], min(side, size)), _fine_detail(second[pairs], min(side, size))
        warp = _refined(warp, fixed, moving)
        agree = _agree_in_detail(fixed, *_warped(moving, warp), tolerance)
        is_same[pairs] = agree
        pairs, warp = pairs[~agree], warp[~agree]
        if not len(pairs):
            break
    return is_same


def _agree_in_detail(fixed: Tensor, moved: Tensor, overlap: Tensor, tolerance: float) -> Tensor:
    fixed, moved = fixed * overlap, moved * overlap
    misplaced = torch.stack([_correlation(fixed, moved.roll(shift, dims=(2, 3))) for shift in _MISPLACEMENTS])
    chance = misplaced.amax(dim=0).clamp(min=0)
    evidence = (fixed.square().sum(dim=(1, 2, 3)) / _PIXELS_FOR_FULL_TOLERANCE).clamp(max=1)
    return 1 - _correlation(fixed, moved) < tolerance * evidence * (1 - chance)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    return F.cosine_similarity(first.flatten(1), second.flatten(1))


def _outlines(images: Tensor, side: int) -> Tensor:
    """The edges of grey images at `side` px, with their contrast evened out."""
    images = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
    edges = _blurred(images, 0.7) - _blurred(images, 2)
    energy = _blurred(edges.square(), 3)
    return edges / (energy + 0.05 * energy.mean(dim=(2, 3), keepdim=True) + 0.01).sqrt()


def _fine_detail(images: Tensor, side: int) -> Tensor:
    """The finest structure of grey images at `side` px, with a mean square near 1 wherever there is any."""
    images = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
    detail = _blurred(images, 0.6) - _blurred(images, 1.2)
    return detail / (_blurred(detail.square(), 1.5) + 0.2).sqrt()


def _blurred(images: Tensor, sigma: float) -> Tensor:
    places = torch.arange(images.shape[-1])
    weights = (-(((places[:, None] - places) / sigma) ** 2) / 2).softmax(dim=1)
    weights[weights < 1e-6] = 0  # A CPU is very slow on numbers that underflow.
    return weights @ images @ weights.T


@cache
def _poses() -> Tensor:
    """The (pose, 2, 2) matrix of every combination of a turn, a zoom and mirroring."""
    angles, zooms, mirrors = torch.cartesian_prod(
        torch.arange(_TURNS) * 2 * math.pi / _TURNS, torch.tensor(_ZOOMS), torch.tensor([1.0, -1.0])
    ).T
    cos, sin = zooms * angles.cos(), zooms * angles.sin()
    return torch.stack([mirrors * cos, -sin, mirrors * sin, cos], dim=1).view(-1, 2, 2)


def _points(side: int) -> Tensor:
    """The centres of a square's pixels as (pixel, 2), with x and y from -1 to 1."""
    steps = (2 * torch.arange(side) + 1) / side - 1
    return torch.cartesian_prod(steps, steps).flip(1)


def _coarse_warp(first: Tensor, second: Tensor) -> Tensor:
    """Slides the middle of the second image over the first, in every pose, and returns the best fit.

    A warp is a (pair, 2, 3) affine map from a point of the first image to the point of the second that shows the same.
    """
    middle = _points(_TEMPLATE_SIDE) * _TEMPLATE_SIDE / _SEARCH_SIDE
    grid = (middle @ _poses().mT).expand(len(second), -1, -1, -1)
    templates = F.grid_sample(_outlines(second, _SEARCH_SIDE), grid, align_corners=False)[:, 0]
    outlines = _outlines(first, _SEARCH_SIDE)
    windows = F.unfold(outlines, _TEMPLATE_SIDE, padding=_SEARCH_MARGIN)
    energies = F.avg_pool2d(outlines.square(), _TEMPLATE_SIDE, stride=1, padding=_SEARCH_MARGIN).flatten(2)
    fits = F.normalize(templates, dim=2) @ windows.mul_((energies + 1e-9).rsqrt())
    best_pose = fits.amax(dim=2).argmax(dim=1)  # In two steps, since `amax` is several times as fast as `argmax`.
    best_shift = fits[torch.arange(len(fits)), best_pose].argmax(dim=1)
    shifts = math.isqrt(windows.shape[2])
    centres = _points(shifts) * shifts / _SEARCH_SIDE
    pose, centre = _poses()[best_pose], centres[best_shift]
    return torch.cat([pose, -pose @ centre[:, :, None]], dim=2)


def _warped(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns 1 for the pixels that come from inside the image, and 0 for the others."""
    grid = F.affine_grid(warp, list(images.shape), align_corners=False)
    is_inside = grid.abs().amax(dim=3) < 1 - 1 / images.shape[-1]
    return F.grid_sample(images, grid, align_corners=False), is_inside[:, None].float()


def _refined(warp: Tensor, fixed: Tensor, moving: Tensor) -> Tensor:
    """One Gauss-Newton step on the warp's six numbers (Lucas and Kanade, 1981)."""
    side = fixed.shape[-1]
    moved, overlap = _warped(moving, warp)
    down, across = torch.gradient((moved + fixed) / 2, spacing=2 / side, dim=(2, 3))
    slopes = rearrange(torch.cat([across, down], dim=1) * overlap, "b xy h w -> b xy (h w)")
    points = F.pad(_points(side), (0, 1), value=1)
    jacobian = einsum(slopes, points, "b xy pixel, pixel term -> b xy term pixel").flatten(1, 2)
    # Stripes leave some of the six numbers open, and a blank image all of them.
    hessian = jacobian @ jacobian.mT + side**2 * 1e-2 * torch.eye(6)
    step: Tensor = torch.linalg.solve(hessian, jacobian @ (fixed - moved).flatten(1)[:, :, None]).view(-1, 2, 3)
    return warp + warp[:, :, :2] @ step
