"""The hyperparameters of each model family, the named presets, and the checks that a config can be built.

Nothing here imports torch, so a sweep file can be validated quickly.
"""

from dataclasses import dataclass, replace
from typing import Any

from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import Config, Declarations, declare
from hpo.core.hyperparameter import Hyperparameter as H

ImageSize = int | tuple[int, int]
TIMM_PREFIX, HF_PREFIX = "timm/", "hf/"
VIT_STEM_CHANNELS = 16
MOST_PARAMETERS = 20 * 10**9
"""Training more would take over 300 GB on one device."""
_MOST_STAGES, _MOST_LAYERS = 16, 2_000
VGG_LISTED_WIDTH = 64
"""A VGG's `layers` lists its channel counts at this `width`. Other widths scale them in proportion."""


def _rate(name: str, default: float | None, doc: str) -> H:
    return H(name, float, default, doc, low=0, high=0.99)


_WIDTH = H("width", int, 64, "Channels of the first stage; the other layers scale with it.", low=1)
_HEAD_DROPOUT = _rate("dropout", 0.0, "Dropout in the classifier head.")
_LAYOUT = H(
    "layout",
    str,
    "auto",
    "Stem and head: `small` keeps the resolution early on, and `auto` picks it up to 64 px.",
    choices=("auto", "small", "imagenet"),
)

FAMILIES: dict[str, Declarations] = {
    "vit": declare(
        H("dim", int, 128, "Width of a token.", low=1),
        H("depth", int, 4, "Number of blocks.", low=1, high=1000),
        H("heads", int, 4, "Attention heads; must divide `dim` unless `dim_head` is set.", low=1),
        H("dim_head", int, None, "Width of a head; `dim / heads` if unset.", low=1),
        H("patch_size", int, None, "Side of a patch; if unset, near a seventh of the image, up to 16.", low=1),
        H("mlp_ratio", float, 4.0, "Width of the MLP, as a multiple of `dim`.", low=0.1),
        H("mlp_dim", int, None, "Width of the MLP, in place of `mlp_ratio`.", low=1),
        H("qkv_bias", bool, True, "Whether queries, keys and values have a bias."),
        _rate("dropout", 0.0, "Dropout in the MLP."),
        _rate("attention_dropout", 0.0, "Dropout on the attention weights."),
        _rate("projection_dropout", None, "Dropout after attention's projection; `dropout` if unset."),
        _rate("embedding_dropout", None, "Dropout on the embedded patches; `dropout` if unset."),
        _rate("drop_path", 0.0, "Stochastic depth of the last block; earlier blocks get less."),
        H("norm", str, "pre", "LayerNorm before each sublayer, or after its sum.", choices=("pre", "post")),
        H("pool", str, "cls", "Classify a class token, or the patches' mean.", choices=("cls", "mean")),
        H("conv_stem", bool, False, "Run a small convolution before cutting patches."),
    ),
    "resnet": declare(
        H("layers", list, [2, 2, 2, 2], "Blocks in each stage."),
        H("block", str, "basic", "The residual block.", choices=("basic", "bottleneck")),
        _WIDTH,
        _HEAD_DROPOUT,
        _LAYOUT,
    ),
    "vgg": declare(
        H("layers", list, [64, "M", 128, "M", 256, "M"], 'Channels of each convolution, and "M" to pool.'),
        H("batch_norm", bool, True, "BatchNorm after each convolution."),
        _WIDTH,
        _HEAD_DROPOUT,
        _LAYOUT,
    ),
}

MOST_KERNEL_CENTRES = 5_000
"""Fitting `head: kernel` takes time with the cube of this, and the model holds the features of so many images."""

_PRETRAINED = H("pretrained", bool, False, "Start from published weights, with their own normalisation.")
_FINE_TUNING = (
    H("freeze", float, 0.0, "Fraction of the backbone's layers left untrained, from the input on.", low=0, high=1),
    H("backbone_lr", float, None, "Peak learning rate of all but the head; `lr` if unset.", low=0),
    H("layer_decay", float, 1.0, "Each block's learning rate over that of the block after it.", low=0, high=1),
    H("fit_head", bool, False, "First fit the head to the backbone's features."),
    H("head", str, "logistic", "The regression that `fit_head` uses.", choices=("logistic", "ridge", "kernel")),
    H("refit_head", bool, False, "Once a linear probe is validated, fit its head to the validation images too."),
    _rate("drop_path", 0.0, "Stochastic depth of the last block; earlier blocks get less."),
    _HEAD_DROPOUT,
)
TIMM = declare(
    _PRETRAINED, H("weights", str, None, "A local file or folder of weights to start from instead."), *_FINE_TUNING
)
HF = declare(replace(_PRETRAINED, default=True), *_FINE_TUNING)
DINOV2 = declare(
    H(
        "features",
        str,
        "class_token",
        "What the head reads; `multi_layer` adds an earlier class token and the mean patch of two blocks; `pooled` is "
        "the class token, the mean patch and the maximum of four blocks.",
        choices=("class_token", "multi_layer", "pooled"),
    ),
    _rate("patch_dropout", 0.0, "Fraction of each image's patches that a training step leaves out."),
)
"""What a DINOv2 has besides `HF`."""
NEED_PRETRAINED = {"freeze": "would keep layers as they were drawn at random", "fit_head": "would have no effect"}
"""The hyperparameters that need pretrained weights, each with what it would do without them."""


@dataclass(frozen=True)
class Preset:
    """A named model, such as `resnet50`: a family, and the defaults that differ from the family's."""

    family: str
    defaults: Config


def _vgg(*convolutions: int) -> Preset:
    """A VGG preset, given the number of convolutions in each of its five stages."""
    layers: list[int | str] = []
    for width, count in zip((64, 128, 256, 512, 512), convolutions, strict=True):
        layers += [width] * count
        layers.append("M")
    return Preset("vgg", {"layers": layers})


MODELS: dict[str, Preset] = {
    **{family: Preset(family, {}) for family in FAMILIES},
    "vit_tiny": Preset("vit", {"dim": 192, "depth": 12, "heads": 3}),
    "vit_small": Preset("vit", {"dim": 384, "depth": 12, "heads": 6}),
    "vit_base": Preset("vit", {"dim": 768, "depth": 12, "heads": 12}),
    "resnet18": Preset("resnet", {"layers": [2, 2, 2, 2]}),
    "resnet34": Preset("resnet", {"layers": [3, 4, 6, 3]}),
    "resnet50": Preset("resnet", {"layers": [3, 4, 6, 3], "block": "bottleneck"}),
    "resnet101": Preset("resnet", {"layers": [3, 4, 23, 3], "block": "bottleneck"}),
    "resnet152": Preset("resnet", {"layers": [3, 8, 36, 3], "block": "bottleneck"}),
    "vgg11": _vgg(1, 1, 2, 2, 2),
    "vgg13": _vgg(2, 2, 2, 2, 2),
    "vgg16": _vgg(2, 2, 3, 3, 3),
    "vgg19": _vgg(2, 2, 4, 4, 4),
}


def is_builder(model: str) -> bool:
    """Whether `model` names a builder: a user's function that returns a network, such as `nets.py:build`."""
    return ":" in model and not is_backbone(model)


def is_backbone(model: str) -> bool:
    """Whether `model` is one of timm's or of the Hugging Face hub's."""
    return model.startswith((TIMM_PREFIX, HF_PREFIX))


def is_plain_dinov2(architecture: Config) -> bool:
    """Whether hpo builds this `hf/` model itself. DINOv2's variants, such as those with SwiGLU, need transformers."""
    usual = {"use_swiglu_ffn": False, "hidden_act": "gelu", "qkv_bias": True, "num_channels": 3}
    is_usual = all(architecture.get(key, value) == value for key, value in usual.items())
    return architecture.get("model_type") == "dinov2" and is_usual


def leaves_the_network_as_it_is(name: str) -> bool:
    """Whether this parameter of a model changes only how it is trained, and not what its weights mean."""
    return name in ("backbone_lr", "layer_decay", "freeze", "fit_head", "drop_path") or name.endswith("dropout")


def weights_key(config: Config) -> tuple[str, str | None] | None:
    """The `model` and `weights` that identify a trial's pretrained weights. None if it starts from scratch."""
    if is_backbone(config["model"]) and (config["pretrained"] or config.get("weights")):
        return config["model"], config.get("weights")
    return None


def random_weights_fault(config: Config) -> str | None:
    """A message that names a backbone's setting which needs the pretrained weights that it lacks, or None."""
    if is_backbone(config["model"]) and weights_key(config) is None:
        for name, consequence in NEED_PRETRAINED.items():
            if config.get(name):
                return f"{config['model']} starts from random weights, so `{name}` {consequence}"
    return None


def declarations_of(model: str) -> Declarations:
    """The hyperparameters of a built-in model or an outside backbone, with that model's defaults."""
    if is_backbone(model):
        return TIMM if model.startswith(TIMM_PREFIX) else HF
    if model not in MODELS:
        raise InputError(f"There is no model '{model}'. {suggest(model, MODELS)}")
    preset = MODELS[model]
    return {
        name: replace(declared, default=preset.defaults.get(name, declared.default))
        for name, declared in FAMILIES[preset.family].items()
    }


def published_model(model: str) -> str | None:
    """The timm model that has pretrained weights for the same architecture, or None for a bare family like `vit`."""
    if model.startswith(TIMM_PREFIX):
        return model
    if model in FAMILIES:
        return None
    ending = {"vit": "_patch16_224", "vgg": "_bn", "resnet": ""}[MODELS[model].family]
    return f"{TIMM_PREFIX}{model}{ending}"


def sides(image_size: ImageSize) -> tuple[int, int]:
    """The image's (height, width)."""
    return (image_size, image_size) if isinstance(image_size, int) else (image_size[0], image_size[1])


def is_small(layout: str, image_size: ImageSize) -> bool:
    """Whether a ResNet or VGG gets the CIFAR-style stem and head, and not those for ImageNet."""
    return layout == "small" or (layout == "auto" and min(sides(image_size)) <= 64)


def fitting_patch_sizes(image_size: ImageSize) -> list[int]:
    """The patch sizes that divide both sides of the image."""
    height, width = sides(image_size)
    return [size for size in range(1, min(height, width) + 1) if height % size == width % size == 0]


def default_patch_size(image_size: ImageSize) -> int:
    """The largest patch size, up to 16, that divides the image into at least 7 patches a side. At least 1."""
    largest = min(16, max(1, min(sides(image_size)) // 7))
    return max(size for size in fitting_patch_sizes(image_size) if size <= largest)


def mlp_width(dim: int, mlp_ratio: float, mlp_dim: int | None) -> int:
    return mlp_dim or max(1, round(dim * mlp_ratio))


def broken_rule(model: str, config: Config, image_size: ImageSize) -> str | None:
    """A message that says why `model` cannot be built with `config`, or None if it can be built."""
    if is_backbone(model):
        return random_weights_fault(config)
    family = MODELS[model].family if model in MODELS else None
    if family == "vit":
        if config["dim_head"] is None and config["dim"] % config["heads"]:
            return f"heads ({config['heads']}) must divide dim ({config['dim']}), unless dim_head is set"
        fitting = fitting_patch_sizes(image_size)
        if config["patch_size"] not in (None, *fitting):
            return f"patch_size ({config['patch_size']}) must tile the {image_size} px image, as {fitting} do"
    if family in ("resnet", "vgg") and len(config["layers"]) > (
        most := _MOST_STAGES if family == "resnet" else _MOST_LAYERS
    ):
        return f"layers has {len(config['layers']):,} entries, and a {family} may have {most:,}"
    if family == "resnet" and not _are_counts(config["layers"]):
        return f"layers ({config['layers']}) must list the blocks of each stage, such as [3, 4, 6, 3]"
    if family == "resnet" and sum(config["layers"]) > _MOST_LAYERS:
        return f"layers adds up to {sum(config['layers']):,} blocks, and a resnet may have {_MOST_LAYERS:,}"
    if family == "vgg" and not _are_counts([layer for layer in config["layers"] if layer != "M"]):
        return f'layers ({config["layers"]}) must list channels and "M", such as [64, "M", 128]'
    return None


def _are_counts(layers: list[Any]) -> bool:
    return bool(layers) and all(type(count) is int and count > 0 for count in layers)
