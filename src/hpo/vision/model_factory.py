"""The driver's knowledge of a sweep's models. It loads torch only for what cannot be known without it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config, Declarations, defaults_of
from hpo.datasets.image_set import ImageSet
from hpo.models.architectures import (
    DINOV2,
    HF_PREFIX,
    MODELS,
    MOST_KERNEL_CENTRES,
    TIMM_PREFIX,
    declarations_of,
    is_backbone,
    is_builder,
    is_plain_dinov2,
    weights_key,
)
from hpo.models.backbones import published
from hpo.models.backbones.backbone import Backbone
from hpo.models.backbones.catalogue import CATALOGUE, DINOV2_PATCH_SIZE
from hpo.models.card import DEFAULT_THRESHOLD, ModelAssets, ModelCard
from hpo.models.sizes import size_of
from hpo.user_code.source_code import SourceCode
from hpo.vision.limits import architecture_of


@dataclass
class ModelFactory:
    """Makes the card of any configuration, and holds the code and weights that its network is built from."""

    images: ImageSet
    assets: ModelAssets
    folder: Path = Path()
    """The sweep file's, from which the paths of local weights start."""
    thresholds: list[float] | None = None
    """Those of a multi-label model that has no validation split to choose its own on."""
    temperature: float = 1.0
    """Likewise, for any model."""
    class_names: dict[str, str] | None = None
    fills_patches: bool = True
    """Whether a backbone's image size is rounded to whole patches. Otherwise it drops the right and bottom edge."""
    _backbones: dict[tuple[str, str | None], Backbone] = field(default_factory=dict)
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict)
    _faults: dict[tuple[str, int, bool], str | None] = field(default_factory=dict)

    def describe(self, model: str) -> Declarations:
        """The hyperparameters of a model of any kind."""
        if is_builder(model):
            from hpo.vision import builder_parameters

            return builder_parameters.declarations_of(model, self.assets)
        if is_backbone(model):
            if is_plain_dinov2(self.backbone(model).architecture or {}):
                return {**declarations_of(model), **DINOV2}
        elif model not in MODELS:
            from hpo.models.backbones import timm_models

            if timm_models.is_model(name := model.lower()):
                raise InputError(f"'{model}' is one of timm's models. Write `model: timm/{name}`.")
            if "/" in model:
                raise InputError(f"There is no model '{model}'. For one on the Hugging Face hub, write `hf/{model}`.")
        return declarations_of(model)

    def backbone(self, model: str, weights: str | None = None) -> Backbone:
        if (model, weights) not in self._backbones:
            self._backbones[model, weights] = published.describe(model, weights, self.folder)
        return self._backbones[model, weights]

    def card(self, config: Config) -> ModelCard:
        images, model = self.images, config["model"]
        size = config.get("image_size", images.image_size)
        if self.fills_patches and is_backbone(model):
            patch_size = self._patch_size(model, config.get("weights"))
            size = patch_size * round(size / patch_size) if size > patch_size else size
        card = ModelCard(dict(config), images.classes, size, images.channels, images.mean, images.std, images.resize)
        decoded_size = None if size == images.image_size else images.image_size
        card = replace(card, decoded_size=decoded_size, levels=images.levels, class_names=self.class_names)
        card = replace(card, temperature=self.temperature, bands=images.bands)
        if images.multi_label:
            card = replace(card, thresholds=self.thresholds or [DEFAULT_THRESHOLD] * len(images.classes))
        if (code := self.assets.code.get(model)) and code.files:
            return replace(card, code_digest=code.digest, code_files=sorted(code.files))
        if not is_backbone(model):
            return card
        key, backbone = weights_key(config), self.backbone(model, config.get("weights"))
        if key or backbone.architecture:
            card = replace(card, mean=backbone.mean, std=backbone.std, architecture=backbone.architecture)
            card = replace(card, bgr=backbone.bgr, classifier_pooling=backbone.classifier_pooling)
        if config.get("head") == "kernel":
            fitted = len(images.splits["train"]) + config["refit_head"] * len(images.splits["val"])
            card = replace(card, kernel_centres=min(fitted, MOST_KERNEL_CENTRES))
        # Other timm trials save all their tensors, so their files can be used anywhere.
        if key in self.assets.pretrained and (config["fit_head"] or model.startswith(HF_PREFIX)):
            card = replace(card, base_weights=self.assets.pretrained[key].sha256)
        return card

    def _patch_size(self, model: str, weights: str | None) -> int:
        """A transformer's, from its config.json or from its name in timm. 1 for any other backbone."""
        in_name = re.search(r"_patch(\d+)_", model) if model.startswith(TIMM_PREFIX) else None
        size = int(in_name[1]) if in_name else (self.backbone(model, weights).architecture or {}).get("patch_size")
        return size if isinstance(size, int) else 1

    def with_code(self, model: str, code: SourceCode) -> "ModelFactory":
        """This factory with another version of one builder."""
        return replace(self, assets=replace(self.assets, code={**self.assets.code, model: code}), _sizes={})

    def measure(self, config: Config, quantity: str) -> int:
        """The network's `num_parameters` or `flops`."""
        if (model := config["model"]) in MODELS:
            return int(getattr(size_of(self.card(config)), quantity))
        from hpo.models.network import measure

        key = architecture_of(self.card(config)), quantity
        if key not in self._sizes:
            try:
                self._sizes[key] = measure(self.card(config), replace(self.assets, pretrained={}), quantity)
            except Exception as error:
                raise InputError(f"{model} could not be built to find its {quantity}: {error!r}") from error
        return self._sizes[key]

    def backbone_fault(self, model: str, image_size: int, *, drop_path: bool = False) -> str | None:
        """Why an outside backbone cannot be built, or cannot take images of this size. None if it can."""
        if model in CATALOGUE and image_size >= DINOV2_PATCH_SIZE:
            return None
        from hpo.models.network import input_error

        key = model, image_size, drop_path
        if key not in self._faults:
            changes = {"model": model, "image_size": image_size, "pretrained": True, "drop_path": 0.1 * drop_path}
            error = input_error(self.card(defaults_of(declarations_of(model)) | changes))
            self._faults[key] = None if error is None else " ".join(str(error).split()).rstrip(".")[:200] or repr(error)
        return self._faults[key]

    def fetch_pretrained(self, keys: Iterable[tuple[str, str | None]], note: published.Note) -> None:
        """Downloads the weights once, so that trials neither race to download nor need the internet."""
        self.assets = replace(self.assets, pretrained={key: published.fetch(self.backbone(*key), note) for key in keys})


def read_builders(models: Iterable[str], folder: Path) -> ModelAssets:
    """Reads the builders that `models` name, with their imports. `folder` is the sweep file's."""
    return ModelAssets({model: SourceCode.read(model, folder) for model in models if is_builder(model)})
