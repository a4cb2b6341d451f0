"""Finds out what a backbone expects of its input, and fetches its pretrained weights from the hub or a local path."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError
from hpo.core.files import sha256_of
from hpo.models.architectures import HF_PREFIX, TIMM_PREFIX
from hpo.models.backbones import hub
from hpo.models.backbones.catalogue import CATALOGUE, IMAGENET_MEAN, IMAGENET_STD
from hpo.models.card import PretrainedWeights

Note = Callable[[str], None]
_PREPROCESSOR = "preprocessor_config.json"


@dataclass(frozen=True)
class Backbone:
    """One model with one set of pretrained weights, which need not have been downloaded yet."""

    model: str
    mean: list[float]
    std: list[float]
    local: Path | None = None
    """The user's file or folder of weights."""
    architecture: dict[str, Any] | None = None
    """The config.json of an `hf/` model."""


def describe(model: str, weights: str | None, folder: Path) -> Backbone:
    """`weights` is the parameter of that name, and `folder` the one from which relative paths start."""
    if model.startswith(HF_PREFIX):
        return _describe_hf(model, folder)
    if model in CATALOGUE and weights is None:
        return Backbone(model, IMAGENET_MEAN, IMAGENET_STD)
    from hpo.models.backbones import timm_models

    mean, std = timm_models.normalisation(model)
    if weights is None:
        return Backbone(model, mean, std)
    if not (local := folder / Path(weights).expanduser()).exists():
        raise InputError(f"There is no {local}. Give the path of the weights, relative to the sweep file.")
    if local.is_dir() and (local / hub.CONFIG).is_file():  # As timm's `save_for_hf` writes it.
        published = _read_json(local / hub.CONFIG).get("pretrained_cfg", {})
        mean, std = published.get("mean", mean), published.get("std", std)
    return Backbone(model, mean, std, local)


def _describe_hf(model: str, folder: Path) -> Backbone:
    name = model.removeprefix(HF_PREFIX)
    local = folder / Path(name).expanduser()
    if not local.is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"There is no folder {local}. Write hf/OWNER/NAME for the hub, or hf/ and a folder's path.")
    if name.startswith(TIMM_PREFIX) and not local.is_dir():
        raise InputError(f"{model} is one of timm's models. Write `model: {name}` with `pretrained: true`.")

    def read(file: str) -> dict[str, Any]:
        return _read_json(local / file if local.is_dir() else hub.fetch(name, file))

    architecture = read(hub.CONFIG)
    if model in CATALOGUE and not local.is_dir():
        return Backbone(model, IMAGENET_MEAN, IMAGENET_STD, architecture=architecture)
    try:
        preprocessor = read(_PREPROCESSOR)
    except InputError as error:
        raise InputError(
            f"{model} needs a {_PREPROCESSOR}, which gives an image model's normalisation. {error}"
        ) from None
    mean, std = [0.0] * 3, [1.0] * 3
    if preprocessor.get("do_normalize", "image_mean" in preprocessor):
        mean, std = preprocessor.get("image_mean", IMAGENET_MEAN), preprocessor.get("image_std", IMAGENET_STD)
    channels = architecture.get("num_channels", 3)
    mean, std = ((values if isinstance(values, list) else [values] * 3)[:channels] for values in (mean, std))
    return Backbone(model, mean, std, local if local.is_dir() else None, architecture)


def fetch(backbone: Backbone, note: Note) -> PretrainedWeights:
    """The weights under the names that hpo's network gives them. `note` is told their source, size and licence."""
    model = backbone.model
    content: bytes | Path
    if model in CATALOGUE and backbone.local is None:
        content, licence = fetch_catalogued(model, note), CATALOGUE[model].licence
        # The hub's cache names a large file after its SHA-256, where the file system has symbolic links.
        blob = content.resolve().name
        digest = blob if re.fullmatch("[0-9a-f]{64}", blob) else str(sha256_of(content))
        size = content.stat().st_size
    else:
        from hpo.models.backbones import hf_models, timm_models

        def announce(size: int) -> None:
            note(_downloading(model, size, _licence(model, may_download=True)))

        content = (timm_models if model.startswith(TIMM_PREFIX) else hf_models).read_weights(backbone, announce)
        licence = "the one that they came with" if backbone.local else _licence(model, may_download=False)
        digest, size = hashlib.sha256(content).hexdigest(), len(content)
    note(f"Weights: {model}, {size / 1e6:,.0f} MB from {backbone.local or 'huggingface.co'}, licence: {licence}")
    return PretrainedWeights(content, digest)


def fetch_catalogued(model: str, note: Note) -> Path:
    """Puts all that a catalogued backbone needs into the hub's cache, and returns the path of its weights."""
    entry = CATALOGUE[model]
    if model.startswith(HF_PREFIX):
        hub.fetch(entry.repository, hub.CONFIG)
    return hub.fetch(entry.repository, hub.WEIGHTS, lambda size: note(_downloading(model, size, entry.licence)))


def _downloading(model: str, size: int, licence: str) -> str:
    return f"Downloading {model} from huggingface.co: {size / 1e6:,.0f} MB, licence: {licence}"


def _licence(model: str, *, may_download: bool) -> str:
    """The licence of a hub model's weights, as timm or the metadata in the repository's README.md gives it."""
    from hpo.models.backbones import timm_models

    is_timm = model.startswith(TIMM_PREFIX)
    if is_timm and (licence := timm_models.licence(model)):
        return licence
    repository = timm_models.repository(model) if is_timm else model.removeprefix(HF_PREFIX)
    with suppress(hub.HubError):
        readme = (hub.fetch if may_download else hub.cached)(repository, "README.md") if repository else None
        if readme and (found := re.search(r"^license: *([\w.+-]+)", readme.read_text(errors="replace"), re.MULTILINE)):
            return found[1]
    return "unknown, so look at the model's page"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
