"""One trial's ingredients, with none of Ray, Optuna or MLflow."""

from dataclasses import replace
from functools import cache

import torch

from hpo.config.datasets import SAMPLE
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.models.architectures import declarations_of, is_builder
from hpo.models.card import ModelAssets, ModelCard
from hpo.training.batch_loader import BatchLoader
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.training.trainer import Trainer
from hpo.user_code.source_code import SourceCode

SMALLEST = {
    "vit": {"dim": 16, "depth": 2, "heads": 2, "mlp_ratio": 2.0},
    "resnet": {"width": 4, "layers": [1, 1]},
    "vgg": {"width": 8, "layers": [64, "M", 128, "M"]},
}


@cache
def sample(train=192):
    """The bundled sample, with `train` training images and 100 in each other split."""
    images = load(Source(dataset=SAMPLE))
    sizes = {"train": train, "val": 100, "test": 100}
    thinned = {name: rows[:: len(rows) // sizes[name]][: sizes[name]] for name, rows in images.splits.items()}
    return replace(images, splits=thinned)


def card(model="vit", *, image_size=28, channels=1, classes=10, **settings):
    config = {**defaults_of(TRAINING), "model": model, "batch_size": 32, "epochs": 3, **settings}
    own = {} if is_builder(model) else defaults_of(declarations_of(model)) | SMALLEST.get(model, {})
    config = defaults_of(OPTIMIZERS[config["optimizer"]]) | own | config
    return ModelCard(config, list(map(str, range(classes))), image_size, channels, [0.3] * channels, [0.35] * channels)


def trainer(model="vit", *, device="cpu", images=None, source=None, seed=0, **settings):
    """`source` is the text of `nets.py`, for a model such as `nets.py:build`."""
    assets = ModelAssets(
        {model: SourceCode({"nets.py": source.encode()} if source else {})} if is_builder(model) else {}
    )
    return Trainer(card(model, **settings), assets, BatchLoader(images or sample(), torch.device(device)), seed)


def losses(trained, epochs):
    return [(result.metrics["train_loss"], result.metrics["val_loss"]) for result in map(trained.run_epoch, epochs)]
