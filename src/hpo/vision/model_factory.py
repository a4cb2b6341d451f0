"""The driver's knowledge of a sweep's models. It loads torch only for what cannot be known without it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpo.config.space import identity
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config, Declarations
from hpo.core.user_code import read_source
from hpo.models.architectures import MODELS, TIMM_PREFIX, declarations_of, is_builder
from hpo.models.card import ModelAssets, ModelCard, builder_file
from hpo.models.sizes import size_of
from hpo.vision.data.image_set import ImageSet


@dataclass
class ModelFactory:
    """Makes the card of any configuration, and holds the code and weights that its network is built from."""

    images: ImageSet
    assets: ModelAssets
    _normalisations: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict)
    """The mean and standard deviation that each timm model's published weights expect."""
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict)

    def describe(self, model: str) -> Declarations:
        """The hyperparameters of a model of any kind."""
        if is_builder(model):
            from hpo.vision import builders

            return builders.declarations_of(model, self.assets)
        if model.startswith(TIMM_PREFIX):
            from hpo.models import pretrained

            self._normalisations[model] = pretrained.normalisation(model)
        return declarations_of(model)

    def card(self, config: Config) -> ModelCard:
        images = self.images
        published = self._normalisations.get(config["model"]) if config.get("pretrained") else None
        mean, std = published or (images.mean, images.std)
        return ModelCard(dict(config), images.classes, images.image_size, images.channels, mean, std)

    def measure(self, config: Config, quantity: str) -> int:
        """The network's `num_parameters` or `flops`."""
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

    def fetch_pretrained(self) -> None:
        """Downloads the timm models' weights once, so that trials neither race to download nor need the internet."""
        if self._normalisations:
            from hpo.models.pretrained import fetch

            weights = {model: fetch(model, self.images.image_size) for model in self._normalisations}
            self.assets = replace(self.assets, pretrained=weights)


def read_builders(models: Iterable[str], folder: Path) -> ModelAssets:
    """Reads the builder files that `models` name. `folder` is the sweep file's."""
    files = {folder / Path(file).expanduser() for model in models if (file := builder_file(model))}
    if len({file.name for file in files}) < len(files):
        raise InputError("Two builder files have the same name. Rename one.")
    sources = {file.name: read_source(file) for file in files}
    return ModelAssets(sources, search_path=(*sorted({str(file.parent) for file in files}), str(folder)))
