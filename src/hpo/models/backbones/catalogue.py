"""The backbones that `hpo init` chooses from. What is listed here saves the driver from importing torch and timm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DINOV2_PATCH_SIZE = 14


@dataclass(frozen=True)
class CatalogueEntry:
    """A backbone that expects ImageNet's normalisation, and whose hub file holds fp32 weights under their own names."""

    repository: str
    megabytes: int
    licence: str
    flops: Callable[[int], float]
    """Roughly those of one image's forward pass, given the image size."""


def _dinov2_flops(dim: int, depth: int, image_size: int) -> float:
    tokens = (image_size // DINOV2_PATCH_SIZE) ** 2 + 1
    full_blocks = depth - 0.8  # The last block computes only the class token.
    return full_blocks * (24 * tokens * dim**2 + 4 * tokens**2 * dim) + 6 * tokens * dim * DINOV2_PATCH_SIZE**2


RESNET18 = "timm/resnet18.a1_in1k"
DINOV2_SMALL, DINOV2_BASE, DINOV2_LARGE = (f"hf/facebook/dinov2-{size}" for size in ("small", "base", "large"))

CATALOGUE = {
    RESNET18: CatalogueEntry("timm/resnet18.a1_in1k", 47, "apache-2.0", lambda size: 3.63e9 * (size / 224) ** 2),
    DINOV2_SMALL: CatalogueEntry("facebook/dinov2-small", 88, "apache-2.0", partial(_dinov2_flops, 384, 12)),
    DINOV2_BASE: CatalogueEntry("facebook/dinov2-base", 346, "apache-2.0", partial(_dinov2_flops, 768, 12)),
    DINOV2_LARGE: CatalogueEntry("facebook/dinov2-large", 1218, "apache-2.0", partial(_dinov2_flops, 1024, 24)),
}
