"""Finds out what a backbone expects of its input, and fetches its pretrained weights from the hub or a local path."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo.core.errors import InputError
from hpo.models.architectures import HF_PREFIX, TIMM_PREFIX
from hpo.models.backbones import hf_families, hub
from hpo.models.backbones.backbone import Backbone
from hpo.models.backbones.catalogue import CATALOGUE, IMAGENET_MEAN, IMAGENET_STD, STARTER_BACKBONES
from hpo.models.card import PretrainedWeights
from hpo.storage.files import sha256_of

Note = Callable[[str], None]
_PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"


def describe(model: str, weights: str | None, folder: Path) -> Backbone:
    """Finds a backbone's input and pooling, without downloading its weights.

    Args:
        weights: The parameter of that name.
        folder: The one from which relative paths start.
    """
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
    saved: dict[str, Any] = {}  # The config.json that timm's `save_for_hf` writes beside the weights.
    if (local / hub.CONFIG).is_file():
        saved = _read_json(local / hub.CONFIG)
    elif local.is_file():
        with suppress(InputError):  # The file's folder may have no config.json, or one of something else.
            beside = _read_json(local.with_name(hub.CONFIG))
            saved = beside if beside.get("architecture") == model.removeprefix(TIMM_PREFIX).partition(".")[0] else {}
    published = saved.get("pretrained_cfg", {})
    return Backbone(model, published.get("mean", mean), published.get("std", std), local)


def _describe_hf(model: str, folder: Path) -> Backbone:
    name = model.removeprefix(HF_PREFIX)
    path = folder / Path(name).expanduser()
    local = path if path.is_dir() else None
    if not local and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(f"There is no folder {path}. Write hf/OWNER/NAME for the hub, or hf/ and a folder's path.")
    if not local and name.startswith(TIMM_PREFIX):
        raise InputError(f"{model} is one of timm's models. Write `model: {name}` with `pretrained: true`.")
    architecture = _read_json(local / hub.CONFIG if local else hub.fetch(name, hub.CONFIG))
    if not local and model in CATALOGUE:
        return Backbone(model, IMAGENET_MEAN, IMAGENET_STD, architecture=architecture)

    architecture = hf_families.for_classification(model, architecture)
    processor_folder = local or _download_processor(name)
    channels = architecture.get("num_channels", 3)
    if not any((processor_folder / file).is_file() for file in (_PREPROCESSOR, _PROCESSOR)):
        raise InputError(f"{model} needs a {_PREPROCESSOR} or a {_PROCESSOR}, which says what pixels it expects.")
    from hpo.models.backbones import hf_models

    mean, std, bgr = hf_models.measure_pixels(model, processor_folder, architecture)
    classifier_pooling = architecture["model_type"] in hf_families.CLASSIFIER_FAMILIES
    return Backbone(model, mean[:channels], std[:channels], local, architecture, bgr, classifier_pooling)


def _download_processor(repository: str) -> Path:
    """The folder in the hub's cache that holds the settings of the image processor."""
    was_cached = any(hub.cached(repository, file) for file in (_PREPROCESSOR, _PROCESSOR))
    path = hub.fetch_first(repository, (_PREPROCESSOR, _PROCESSOR))
    if not was_cached:
        with suppress(hub.HubError):  # Few repositories have both files. In those, transformers prefers this one.
            hub.fetch(repository, _PROCESSOR)
    return path.parent


def fetch(backbone: Backbone, note: Note) -> PretrainedWeights:
    """The weights under the names that hpo's network gives them. `note` is told their source, size and licence."""
    model = backbone.model
    content: bytes | Path
    if model in CATALOGUE and backbone.local is None:
        content, licence = fetch_catalogued(model, note), CATALOGUE[model].licence
        digest = str(sha256_of(content))
        size = content.stat().st_size
    else:
        from hpo.models.backbones import hf_models, timm_models

        def announce(size: int) -> None:
            note(_downloading(model, size, _licence(model, may_download=True)))

        content = (timm_models if model.startswith(TIMM_PREFIX) else hf_models).read_weights(backbone, announce)
        licence = "the one that they came with" if backbone.local else _licence(model, may_download=False)
        digest, size = hashlib.sha256(content).hexdigest(), len(content)
    note(f"Weights: {model}, {size / 1e6:,.0f} MB from {backbone.local or 'huggingface.co'}, licence: {licence}")
    return PretrainedWeights(content, digest, licence)


def fetch_catalogued(model: str, note: Note) -> Path:
    """Puts all that a catalogued backbone needs into the hub's cache, and returns the path of its weights."""
    entry = STARTER_BACKBONES[model]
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
