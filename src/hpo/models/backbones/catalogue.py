"""The backbones that `hpo init` chooses from. What is listed here saves the driver from importing torch and timm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DINOV2_PATCH_SIZE = 14


@dataclass(frozen=True)
class CatalogueEntry:
    """A backbone's place on the hub, and its costs."""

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
"""These expect ImageNet's normalisation, and their hub files hold fp32 weights under the networks' own names."""

VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MOBILENET_LARGE, MOBILENET_SMALL = "timm/mobilenetv3_large_100.ra_in1k", "timm/mobilenetv3_small_100.lamb_in1k"

STARTER_BACKBONES = CATALOGUE | {
    VIT_TINY: CatalogueEntry(VIT_TINY, 23, "apache-2.0", lambda size: 2.5e9 * (size / 224) ** 2),
    MOBILENET_LARGE: CatalogueEntry(MOBILENET_LARGE, 22, "apache-2.0", lambda size: 4.4e8 * (size / 224) ** 2),
    MOBILENET_SMALL: CatalogueEntry(MOBILENET_SMALL, 10, "apache-2.0", lambda size: 1.2e8 * (size / 224) ** 2),
}
"""With the compact ones that are tried under `limits`. Those are read through timm, as a user's own choice is."""
