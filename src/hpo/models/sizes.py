"""Parameter counts and FLOPs of the built-in models, computed from their configs so that torch need not be loaded.

`_vit`, `_resnet` and `_vgg` mirror the model definitions, and yield a `Size` for each layer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hpo.models.architectures import (
    MODELS,
    VGG_LISTED_WIDTH,
    VIT_STEM_CHANNELS,
    default_patch_size,
    is_small,
    mlp_width,
)
from hpo.models.card import ModelCard


class Size(NamedTuple):
    num_parameters: int
    flops: int = 0
    """FLOPs of the matrix products and convolutions in one image's forward pass. A multiply-add counts as two."""


def size_of(card: ModelCard) -> Size:
    """The parameter count and FLOPs of the built-in model that `card` describes."""
    family = MODELS[card.config["model"]].family
    layer_sizes = {"vit": _vit, "resnet": _resnet, "vgg": _vgg}[family]
    layers = list(layer_sizes(card.image_size, len(card.mean), len(card.classes), card.config))
    return Size(sum(layer.num_parameters for layer in layers), sum(layer.flops for layer in layers))


def _dense(inputs: int, outputs: int, positions: int = 1, *, extras: int = 1) -> Size:
    """The size of a linear layer or convolution that is applied at `positions` tokens or pixels.

    `extras` is the number of further parameters per output: 1 for a bias, 2 for a BatchNorm.
    """
    return Size((inputs + extras) * outputs, 2 * inputs * outputs * positions)


def _vit(side: int, channels: int, classes: int, config: Any) -> Iterator[Size]:
    dim = config["dim"]
    patch = config["patch_size"] or default_patch_size(side)
    inner = config["heads"] * (config["dim_head"] or dim // config["heads"])
    hidden = mlp_width(dim, config["mlp_ratio"], config["mlp_dim"])
    has_class_token = config["pool"] == "cls"
    patches = (side // patch) ** 2
    tokens = patches + has_class_token
    if config["conv_stem"]:
        yield _dense(9 * channels, VIT_STEM_CHANNELS, side**2, extras=2)
        channels = VIT_STEM_CHANNELS
    yield _dense(channels * patch**2, dim, patches)
    norms = 2 * config["depth"] + (config["norm"] == "pre")
    yield Size(dim * (has_class_token + tokens + 2 * norms))  # The class token, position embeddings and LayerNorms.
    for block in range(config["depth"]):
        is_last = block == config["depth"] - 1
        queries = 1 if is_last and has_class_token else tokens
        yield _dense(dim, 3 * inner, tokens, extras=config["qkv_bias"])
        yield Size(0, 4 * queries * tokens * inner)  # Attention's two matrix products.
        yield _dense(inner, dim, queries)
        yield _dense(dim, hidden, queries)
        yield _dense(hidden, dim, queries)
    yield _dense(dim, classes)


def _resnet(side: int, channels: int, classes: int, config: Any) -> Iterator[Size]:
    def conv_bn(inputs: int, outputs: int) -> Size:
        return _dense(inputs, outputs, side**2, extras=2)

    features = config["width"]
    if is_small(config["layout"], side):
        yield conv_bn(9 * channels, features)
    else:
        side = (side + 1) // 2
        yield conv_bn(49 * channels, features)
        side = (side + 1) // 2
    bottleneck = config["block"] == "bottleneck"
    for stage, count in enumerate(config["layers"]):
        width = config["width"] * 2**stage
        outputs = 4 * width if bottleneck else width
        for index in range(count):
            if bottleneck:
                yield conv_bn(features, width)
            downsamples = stage > 0 and index == 0
            if downsamples:
                side = (side + 1) // 2
            yield conv_bn(9 * width, width)
            yield conv_bn(width, outputs) if bottleneck else conv_bn(9 * features, width)
            if downsamples or features != outputs:
                yield conv_bn(features, outputs)
            features = outputs
    yield _dense(features, classes)


def _vgg(side: int, channels: int, classes: int, config: Any) -> Iterator[Size]:
    small = is_small(config["layout"], side)
    for layer in config["layers"]:
        if layer == "M":
            side = max(1, side // 2)
        else:
            inputs, channels = channels, max(1, layer * config["width"] // VGG_LISTED_WIDTH)
            yield _dense(9 * inputs, channels, side**2, extras=1 + 2 * config["batch_norm"])
    if not small:
        hidden = 4096 * config["width"] // VGG_LISTED_WIDTH
        yield from (_dense(49 * channels, hidden), _dense(hidden, hidden))
        channels = hidden
    yield _dense(channels, classes)
