"""The size and cost of a built-in model, by arithmetic, so that the driver need not load torch to know them."""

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
    """Of the matrix products and convolutions in one image's forward pass, at two for each multiply-add."""


def size_of(card: ModelCard) -> Size:
    layers = {"vit": _vit, "resnet": _resnet, "vgg": _vgg}[MODELS[card.config["model"]].family]
    return Size(*map(sum, zip(*layers(card.image_size, len(card.mean), len(card.classes), card.config), strict=True)))


def _dense(inputs: int, outputs: int, places: int = 1, *, extras: int = 1) -> Size:
    """A matrix applied at `places`, with `extras` more parameters per output: 1 for a bias, 2 for a norm."""
    return Size((inputs + extras) * outputs, 2 * inputs * outputs * places)


def _vit(side: int, channels: int, classes: int, config: Any) -> Iterator[Size]:
    dim, patch = config["dim"], config["patch_size"] or default_patch_size(side)
    inner = config["heads"] * (config["dim_head"] or dim // config["heads"])
    hidden, has_token = mlp_width(dim, config["mlp_ratio"], config["mlp_dim"]), config["pool"] == "cls"
    patches = (side // patch) ** 2
    tokens = patches + has_token
    if config["conv_stem"]:
        yield _dense(9 * channels, channels := VIT_STEM_CHANNELS, side**2, extras=2)
    yield _dense(channels * patch**2, dim, patches)
    norms = 2 * config["depth"] + (config["norm"] == "pre")
    yield Size(dim * (has_token + tokens + 2 * norms))
    for blocks_left in reversed(range(config["depth"])):
        queries = tokens if blocks_left or not has_token else 1
        yield _dense(dim, 3 * inner, tokens, extras=config["qkv_bias"])
        yield Size(0, 4 * queries * tokens * inner)
        yield from (_dense(a, b, queries) for a, b in ((inner, dim), (dim, hidden), (hidden, dim)))
    yield _dense(dim, classes)


def _resnet(side: int, channels: int, classes: int, config: Any) -> Iterator[Size]:
    def normed(inputs: int, outputs: int) -> Size:
        return _dense(inputs, outputs, side**2, extras=2)

    features = config["width"]
    if is_small(config["layout"], side):
        yield normed(9 * channels, features)
    else:
        side = (side + 1) // 2
        yield normed(49 * channels, features)
        side = (side + 1) // 2
    bottleneck = config["block"] == "bottleneck"
    for stage, count in enumerate(config["layers"]):
        width = config["width"] * 2**stage
        outputs = 4 * width if bottleneck else width
        for index in range(count):
            if bottleneck:
                yield normed(features, width)
            if halves := stage > 0 and index == 0:
                side = (side + 1) // 2
            yield normed(9 * width, width)
            yield normed(width, outputs) if bottleneck else normed(9 * features, width)
            if halves or features != outputs:
                yield normed(features, outputs)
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
