"""The driver's knowledge of the models. It loads torch only for what cannot be known without it."""

from dataclasses import replace
from pathlib import Path

from hpo.config.space import Space, identity
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config, Declarations
from hpo.models.architectures import MODELS, TIMM_PREFIX, declarations_of, is_builder
from hpo.models.card import ModelAssets, ModelCard, builder_file
from hpo.models.sizes import size_of
from hpo.vision.data.image_set import ImageSet


class ModelFactory:
    def __init__(self, images: ImageSet, models: list[str], folder: Path) -> None:
        self._images = images
        self._sizes: dict[tuple[str, str], int] = {}
        self._normalisations: dict[str, tuple[list[float], list[float]]] = {}
        files = {folder / Path(file).expanduser() for model in models if (file := builder_file(model))}
        if len({file.name for file in files}) < len(files):
            raise InputError("Two builder files have the same name. Rename one.")
        try:
            sources = {file.name: file.read_bytes() for file in files}
        except OSError as error:
            raise InputError(
                f"{error.filename} cannot be read: {error.strerror}. Give it relative to this file."
            ) from None
        self.assets = ModelAssets(sources, search_path=(*sorted({str(file.parent) for file in files}), str(folder)))

    def describe(self, model: str) -> Declarations:
        if is_builder(model):
            from hpo.vision import builders

            return builders.declarations_of(model, self.assets)
        if model.startswith(TIMM_PREFIX):
            from hpo.models import pretrained

            self._normalisations[model] = pretrained.normalisation(model)
        return declarations_of(model)

    def card(self, config: Config) -> ModelCard:
        images = self._images
        published = self._normalisations.get(config["model"]) if config.get("pretrained") else None
        mean, std = published or (images.mean, images.std)
        return ModelCard(dict(config), images.classes, images.image_size, images.channels, mean, std)

    def measure(self, config: Config, quantity: str) -> int:
        if (model := config["model"]) in MODELS:
            return int(getattr(size_of(self.card(config)), quantity))
        from hpo.vision.network import measure

        key = identity(config), quantity
        if key not in self._sizes:
            try:
                self._sizes[key] = measure(self.card(config), replace(self.assets, pretrained={}), quantity)
            except Exception as error:
                raise InputError(f"{model} could not be built to find its {quantity}: {error!r}") from error
        return self._sizes[key]

    def fetch_pretrained(self, space: Space) -> None:
        """Once, here, so that trials neither race to download nor need the internet."""
        asked = any(True in case.domain for p in space.parameters if p.name == "pretrained" for case in p.cases)
        if asked and self._normalisations:
            from hpo.models.pretrained import fetch

            with space.document.blame("parameters", "pretrained"):
                weights = {model: fetch(model, self._images.image_size) for model in self._normalisations}
            self.assets = replace(self.assets, pretrained=weights)
