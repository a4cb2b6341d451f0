"""The model types of transformers that hpo accepts. A test holds the features of each to transformers' own."""

from typing import Any

from hpo.core.errors import InputError

BASE_MODEL_FAMILIES = frozenset(
    {
        *("bit", "convnext", "convnextv2", "deit", "donut-swin", "efficientnet", "focalnet", "ijepa", "levit"),
        *("mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2", "pvt", "pvt_v2", "regnet", "resnet"),
        *("segformer", "swin", "swinv2", "vit", "vit_mae", "vit_msn"),
    }
)
"""The base model gives what the head of transformers' image classifier reads."""

CLASSIFIER_FAMILIES = frozenset(
    {"beit", "cvt", "data2vec-vision", "hgnet_v2", "hiera", "poolformer", "swiftformer", "textnet"}
)
"""transformers' image classifier has a norm or pooling of its own before its head, so hpo builds that classifier."""

EMBEDDING_FAMILIES = frozenset(
    {
        *("aimv2_vision_model", "chinese_clip", "chinese_clip_vision_model", "clip", "clip_vision_model"),
        *("dinov2", "dinov2_with_registers", "dinov3_convnext", "dinov3_vit", "mlcd", "mlcd_vision_model", "pixio"),
        *("sapiens2", "siglip", "siglip_vision_model", "tipsv2", "tipsv2_vision_model"),
    }
)
"""They were pretrained to give an embedding of the image, which is their pooled output."""

FAMILIES = BASE_MODEL_FAMILIES | CLASSIFIER_FAMILIES | EMBEDDING_FAMILIES


def for_classification(model: str, architecture: dict[str, Any]) -> dict[str, Any]:
    """The config.json from which to build `model`, given the published one. Refuses a family that is not listed."""
    family = architecture.get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"{model} is of the type {family!r}, for which hpo knows no features to classify an image by. "
            f"Choose another model, or wrap this one in a builder. The types are: {', '.join(sorted(FAMILIES))}."
        )
    # ViT-MAE's own class hides most patches, even in eval mode. transformers fine-tunes its weights as a plain ViT.
    return architecture | {"model_type": "vit"} if family == "vit_mae" else architecture
