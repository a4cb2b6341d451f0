"""Builds timm's models, and reads their pretrained weights and input normalisation."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from hpo.core.errors import InputError, suggest
from hpo.core.hyperparameter import Config
from hpo.models.architectures import TIMM_PREFIX
from hpo.models.backbones import hub
from hpo.models.backbones.backbone import Backbone
from hpo.models.weights import serialise

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")


def _timm() -> ModuleType:
    hub.client()
    import timm

    return timm


def is_model(name: str) -> bool:
    return bool(_timm().is_model(name))


def _pretrained_cfg(model: str) -> Any:
    timm, name = _timm(), model.removeprefix(TIMM_PREFIX)
    if not timm.is_model(name):
        raise InputError(f"timm has no model '{name}'. {suggest(name, timm.list_models(f'{name[:2]}*')[:200])}")
    try:
        # Some of timm's models have no pretrained config.
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"{model}: {error} Try one of {timm.list_pretrained(name.split('.')[0] + '.*')}.") from None


def normalisation(model: str) -> tuple[list[float], list[float]]:
    """The mean and standard deviation per channel that the pretrained weights expect of their input."""
    published = _pretrained_cfg(model)
    return list(published.mean), list(published.std)


def repository(model: str) -> str | None:
    return _pretrained_cfg(model).hf_hub_id or None


def licence(model: str) -> str | None:
    return _pretrained_cfg(model).license or None


def read_weights(backbone: Backbone, announce: Callable[[int], None]) -> bytes:
    """The weights as safetensors, at the image size that they were published for, and without a head.

    `announce` is given the size in bytes of a file that has to be downloaded.
    """
    name = backbone.model.removeprefix(TIMM_PREFIX)
    if backbone.local is not None:
        return _read_local_weights(name, backbone.local)
    published = _pretrained_cfg(backbone.model)
    if not published.has_weights:
        raise InputError(f"timm has no published weights for '{name}'. Choose another model, or remove `pretrained`.")
    overlay = {}
    if published.hf_hub_id:  # timm would ask the hub even for a file that is cached, so it is given the file.
        names = [published.hf_hub_filename] if published.hf_hub_filename else [hub.WEIGHTS, hub.PICKLED_WEIGHTS]
        overlay = {"file": str(hub.fetch_first(published.hf_hub_id, names, announce)), "custom_load": False}
    try:
        return serialise(_timm().create_model(name, True, num_classes=0, pretrained_cfg_overlay=overlay).state_dict())
    except Exception as error:
        raise hub.HubError(backbone.model, error) from error


def _read_local_weights(name: str, path: Path) -> bytes:
    if path.is_dir():
        files = next(filter(None, (sorted(path.glob(f"*{suffix}")) for suffix in _WEIGHTS_SUFFIXES)), [])
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} files of weights. Name the file that is meant.")
        path = files[0]
    timm, refusal = _timm(), f"{path} does not hold the weights of timm's {name}"

    def load() -> dict[str, Tensor]:
        overlay = {"state_dict": timm.models.load_state_dict(str(path), use_ema=False, weights_only=True)}
        return dict(timm.create_model(name, True, num_classes=0, pretrained_cfg_overlay=overlay).state_dict())

    try:
        first, second = load(), load()
    except Exception as error:
        raise InputError(f"{refusal}: {' '.join(str(error).split())[:300]}") from error
    # timm converts the names of other layouts, and leaves random what it cannot find. Those tensors differ here.
    if missing := [key for key, tensor in first.items() if not tensor.equal(second[key])]:
        raise InputError(f"{refusal}: it lacks {len(missing)} tensors, such as {missing[0]}. Check `model`.")
    return serialise(first)


def build(
    config: Config, *, image_size: int, channels: int, num_classes: int, weights: Mapping[str, Tensor] | None
) -> nn.Module:
    timm, published = _timm(), _pretrained_cfg(config["model"])
    arguments = {"in_chans": channels, "drop_rate": config["dropout"]}
    # Models with position embeddings need `img_size`. Others reject it, and some reject `drop_path_rate`.
    arguments |= {"img_size": image_size} if published.fixed_input_size else {}
    arguments |= {"drop_path_rate": config["drop_path"]} if config["drop_path"] else {}
    name = config["model"].removeprefix(TIMM_PREFIX)
    network: nn.Module = timm.create_model(name, num_classes=num_classes, **arguments)
    if weights is not None:
        heads = published.classifier if isinstance(published.classifier, tuple) else (published.classifier,)
        weights = {key: tensor for key, tensor in weights.items() if key.rpartition(".")[0] not in heads}
        if published.fixed_input_size:  # timm's own loader fits position embeddings to the image size.
            overlay = {"state_dict": weights}
            fitted = timm.create_model(name, True, num_classes=0, pretrained_cfg_overlay=overlay, **arguments)
            weights = fitted.state_dict()
        network.load_state_dict(weights, strict=False)
    return network
