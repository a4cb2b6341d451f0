"""Builds classifiers on the backbones of the Hugging Face hub, and reads their pretrained weights."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config, defaults_of
from hpo.models.architectures import DINOV2, HF_PREFIX, is_plain_dinov2
from hpo.models.backbones import dinov2, hub
from hpo.models.backbones.backbone import Backbone
from hpo.models.weights import serialise

_INDEX_SUFFIX = ".index.json"
_NORM_BEFORE_HEAD = re.compile(r"(^|\.pooler\.)(layer)?norm\.")


class HubClassifier(nn.Module):
    """A backbone that gives (batch, width) features, under a linear head. With `bgr`, it reverses the channels first.

    The state dict calls the backbone's tensors as the published files do. transformers renames its modules between
    releases, and stored weights have to outlive that.
    """

    def __init__(
        self, backbone: nn.Module, published_names: Mapping[str, str], head: nn.Linear, *, dropout: float, bgr: bool
    ) -> None:
        super().__init__()
        self.backbone, self.dropout, self.head, self.bgr = backbone, nn.Dropout(dropout), head, bgr
        self._published_names = {f"backbone.{own}": published for own, published in published_names.items()}

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(self.backbone(images.flip(1) if self.bgr else images)))
        return logits

    def get_classifier(self) -> nn.Linear:
        """As timm's models have it."""
        return self.head

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        stored_names = self._stored_names()
        return {stored_names[name]: tensor for name, tensor in super().state_dict().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        own = {name: state_dict[stored] for name, stored in self._stored_names().items() if stored in state_dict}
        return super().load_state_dict(own, strict, assign)

    def _stored_names(self) -> dict[str, str]:
        return self._published_names | {f"head.{name}": f"hpo_head.{name}" for name in self.head.state_dict()}


class PooledFeatures(nn.Module):
    """One vector for each image from a transformers model.

    That is the output of an image classifier without a head. Of a base model, it is the pooled output, else the class
    token, else the mean.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if takes_any_size else {}
        self._has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self._arguments)
        features: Tensor | None = output.get("logits", output.get("pooler_output"))
        if features is not None:
            return features.flatten(1)
        hidden: Tensor = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(dim=1)


def _transformers() -> ModuleType:
    hub.client()
    import transformers

    transformers.logging.set_verbosity_error()  # It would report the published head, which is left out on purpose.
    transformers.logging.disable_progress_bar()
    module: ModuleType = transformers
    return module


def _configuration(
    model: str, architecture: Mapping[str, Any], *, classifier_pooling: bool
) -> tuple[Any, Any, dict[str, Any]]:
    """transformers' class for the backbone, its config, and the class's other arguments."""
    transformers = _transformers()
    try:
        config = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(dict(architecture))
        if classifier_pooling:
            config.num_labels = 0  # The head is then the identity.
            return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)], config, {}
        config = getattr(config, "vision_config", config)  # Of a model such as CLIP, the image tower.
        model_class = transformers.MODEL_MAPPING[type(config)]
    except KeyError:
        kind = architecture.get("model_type")
        raise InputError(f"transformers has no backbone of the type {kind!r}, which {model} has.") from None
    # The optional pooler of a ViT is a layer that its published classifiers neither use nor have weights for.
    has_optional_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
    return model_class, config, {"add_pooling_layer": False} if has_optional_pooler else {}


def _published_names(model: nn.Module) -> dict[str, str]:
    """The name in the published files of each tensor, or its present name if those files hold it in another shape."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    published = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(state)).items()}
    return {name: published.get(id(tensor), name) for name, tensor in state.items()}


def measure_pixels(model: str, folder: Path, architecture: Mapping[str, Any]) -> tuple[list[float], list[float], bool]:
    """Finds what the image processor in `folder` does to pixels, by giving it images of one colour each.

    Returns:
        The `mean` and `std` of each RGB channel for which `(pixel / 255 - mean) / std` is the processor's result, and
        whether it then reverses the channels.

    Raises:
        InputError: The processor cannot be run, or does something else to pixels.
    """
    transformers = _transformers()
    colours = torch.tensor([(0, 0, 0), (255, 255, 255), (40, 130, 220), (170, 20, 90)])
    images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in colours.tolist()]
    try:
        config = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(dict(architecture))
        processor = transformers.AutoImageProcessor.from_pretrained(folder, config=config, trust_remote_code=False)
        if architecture.get("num_channels") == 1 and np.size(processor.image_mean) == 1:
            images, colours = [image.getchannel(0) for image in images], colours[:, :1]
        processed = processor(images, return_tensors="pt")["pixel_values"].double()
        _, _, height, width = processed.shape
    except Exception as error:
        raise InputError(f"The image processor of {model} cannot be run: {' '.join(str(error).split())}") from error
    centres = processed[:, :, height // 2, width // 2]  # The edges may be padding.
    for bgr in (False, True):
        found = centres.flip(1) if bgr else centres
        std = 1 / (found[1] - found[0])
        mean = -found[0] * std
        if torch.allclose(found * std + mean, colours.double() / 255, rtol=0, atol=1e-4):
            # Rounding removes the error of fp32, so that a published 0.485 stays 0.485.
            return [round(each, 6) + 0.0 for each in mean.tolist()], [float(f"{each:.6g}") for each in std], bgr
    raise InputError(
        f"The image processor of {model} does more to colours than scale, shift and reverse the channels, which is "
        "all that hpo can repeat. Choose another model, or wrap this one in a builder."
    )


def _download_weights(repository: str, announce: Callable[[int], None]) -> Path:
    """The folder in the hub's cache that holds the weights, which may be in one file or in shards."""
    names = [name + suffix for name in (hub.WEIGHTS, hub.PICKLED_WEIGHTS) for suffix in ("", _INDEX_SUFFIX)]
    path = hub.fetch_first(repository, names, announce)
    if path.name.endswith(_INDEX_SUFFIX):
        for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
            hub.fetch(repository, shard, announce)
    return path.parent


def read_weights(backbone: Backbone, announce: Callable[[int], None]) -> bytes:
    """The backbone's weights as fp32 safetensors, under the names in a `HubClassifier`'s state dict.

    `announce` is given the size in bytes of each file that has to be downloaded.
    """
    assert backbone.architecture is not None
    model_class, config, arguments = _configuration(
        backbone.model, backbone.architecture, classifier_pooling=backbone.classifier_pooling
    )
    # transformers gets a folder. Given a name, it would ask the hub, and send that name to a conversion service.
    source = backbone.local or _download_weights(backbone.model.removeprefix(HF_PREFIX), announce)
    try:
        loaded, report = model_class.from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **arguments
        )
    except Exception as error:
        raise InputError(f"The weights in {source} cannot be read: {error}") from error
    missing = sorted(name for name in report["missing_keys"] if "mask_token" not in name)
    if backbone.classifier_pooling:  # Weights from pretraining lack the norm before the head, which starts as neutral.
        missing = [name for name in missing if not _NORM_BEFORE_HEAD.search(name)]
    if missing:
        raise InputError(f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    names = _published_names(model_class(config, **arguments))
    return serialise({names[name]: tensor for name, tensor in loaded.state_dict().items()})


def build(
    config: Config,
    architecture: Mapping[str, Any],
    *,
    image_size: int,
    channels: int,
    num_classes: int,
    weights: Mapping[str, Tensor] | None,
    bgr: bool,
    classifier_pooling: bool,
) -> nn.Module:
    backbone: nn.Module
    is_native = is_plain_dinov2(architecture)
    if is_native:
        config = defaults_of(DINOV2) | dict(config)  # A stored card may be older than these.
        # Random numbers for weights that are replaced at once would take seconds, at every job.
        with torch.device("meta" if weights is not None else torch.get_default_device()):
            backbone = dinov2.DinoV2(
                architecture,
                config["drop_path"],
                patch_dropout=config["patch_dropout"],
                features=config["features"],
            )
        names, width = {name: dinov2.published_name(name) for name in backbone.state_dict()}, backbone.width
    else:
        model_class, settings, arguments = _configuration(
            config["model"], architecture, classifier_pooling=classifier_pooling
        )
        if isinstance(getattr(settings, "drop_path_rate", None), float):
            settings.drop_path_rate = config["drop_path"]  # Also 0, in place of the published rate.
        elif config["drop_path"]:
            raise InputError(f"{config['model']} has no stochastic depth that hpo can set. Remove `drop_path`.")
        backbone = PooledFeatures(model_class(settings, **arguments).float()).eval()
        names = {f"model.{own}": published for own, published in _published_names(backbone.model).items()}
        with torch.no_grad():
            width = backbone(torch.zeros(1, channels, image_size, image_size)).shape[1]
    network = HubClassifier(backbone, names, nn.Linear(width, num_classes), dropout=config["dropout"], bgr=bgr).train()
    if weights is not None:
        missing = network.load_state_dict(weights, strict=False, assign=is_native).missing_keys
        assert all(name.startswith("head.") for name in missing), f"The pretrained weights lack {missing}."
        for weight in network.head.parameters():  # The gradients of a random head would undo the pretraining.
            weight.detach().mul_(1e-3)
    return network
