"""A tiny model with random weights for each family of transformers, saved with its image processor."""

from functools import cache

import torch
import transformers

from hpo.datasets.cache import cache_folder
from hpo.models.backbones.hf_families import EMBEDDING_FAMILIES

SIZE = 64
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_VIT = {**_LAYERS, "image_size": SIZE, "patch_size": 16}
_TWO_TOWERS = {"vision_config": _VIT, "text_config": {**_LAYERS, "vocab_size": 8}}
_STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "image_size": SIZE}
_PYRAMID = {**_STAGES, "num_attention_heads": [1, 1, 2, 2]}
_SWIN = {"image_size": SIZE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
_SETTINGS = {
    **dict.fromkeys(("chinese_clip", "clip", "siglip", "tipsv2"), _TWO_TOWERS),
    **dict.fromkeys(("convnext", "convnextv2", "dinov3_convnext", "poolformer"), _STAGES),
    **dict.fromkeys(("pvt", "pvt_v2", "segformer"), _PYRAMID),
    **dict.fromkeys(("donut-swin", "swin", "swinv2"), _SWIN),
    **{family: {"depth_multiplier": 0.1} for family in ("mobilenet_v1", "mobilenet_v2")},
    "bit": {**_STAGES, "embedding_size": 8, "num_groups": 2},
    "cvt": {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "focalnet": {**_STAGES, "embed_dim": 4},
    "hgnet_v2": {
        **dict.fromkeys(("hidden_sizes", "stage_in_channels", "stage_mid_channels", "stage_out_channels"), [8] * 4),
        "stem_channels": [3, 8, 8],
        "stage_numb_of_layers": [1] * 4,
    },
    "hiera": {"embed_dim": 4, "image_size": [SIZE, SIZE], "depths": [1, 1, 1, 1]},
    "levit": {"image_size": SIZE, "hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "depths": [1] * 3},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7},
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1]},
    "regnet": {**_STAGES, "embedding_size": 8, "groups_width": 8},
    "resnet": {**_STAGES, "embedding_size": 8},
    "sapiens2": {**_VIT, "num_key_value_attention_heads": 2},
    "swiftformer": {"depths": [1, 1, 1, 1], "embed_dims": [8, 8, 16, 16]},
    "textnet": {"stem_out_channels": 8, "hidden_sizes": [8] * 5},
    "vit_mae": {**_VIT, **{f"decoder_{name}": value for name, value in _LAYERS.items()}},
}
"""The families that are not listed take `_VIT`."""


def processor_of(family):
    """The family's image processor, with EfficientNet's as its published models set it."""
    classes = transformers.IMAGE_PROCESSOR_MAPPING.get(transformers.CONFIG_MAPPING[family], None)
    processor_class = classes["torchvision"] if classes else transformers.CLIPImageProcessor
    return processor_class(**({"rescale_offset": True, "include_top": True} if family == "efficientnet" else {}))


@cache
def saved(family):
    """The model and its folder. It is transformers' image classifier, if the family is not an embedding or ViT-MAE."""
    config = transformers.CONFIG_MAPPING[family].from_dict({**_SETTINGS.get(family, _VIT)})
    config.architectures = []  # DeiT and LeViT have two classifiers each, and the first is then taken.
    auto_class = (
        transformers.AutoModel if family in EMBEDDING_FAMILIES else transformers.AutoModelForImageClassification
    )
    torch.manual_seed(0)
    model = (transformers.AutoModelForPreTraining if family == "vit_mae" else auto_class).from_config(config)
    # transformers' own initial weights are so small that some networks give all images the same features.
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            elif name.endswith("weight"):
                weight.normal_(std=weight[0].numel() ** -0.5)
        norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        if norms:  # They take the statistics of this batch.
            model.train()(torch.randn(8, 3, SIZE, SIZE) + torch.randn(8, 3, 1, 1))
    folder = cache_folder() / "families" / family
    model.save_pretrained(folder)
    processor_of(family).save_pretrained(folder)
    return model.eval(), folder
