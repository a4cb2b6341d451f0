"""One trial's ingredients, with none of Ray, Optuna or MLflow."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from hpo.config.datasets import SAMPLE
from hpo.core.hyperparameter import defaults_of
from hpo.datasets.loading import load
from hpo.datasets.source import Source
from hpo.models.architectures import declarations_of, is_builder
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.weights import deserialise, serialise
from hpo.training.batch_loader import BatchLoader
from hpo.training.hyperparameters import OPTIMIZERS, TRAINING
from hpo.training.learner import create_learner, train_epoch, validate
from hpo.training.model import Model
from hpo.user_code.source_code import SourceCode

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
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


def built(model="vit", *, device="cpu", images=None, source=None, seed=0, **settings):
    """`source` is the text of `nets.py`, for a model such as `nets.py:build`."""
    assets = ModelAssets(
        {model: SourceCode({"nets.py": source.encode()} if source else {})} if is_builder(model) else {}
    )
    return Model(card(model, **settings), assets, BatchLoader(images or sample(), torch.device(device)), seed)


def learner_of(model="vit", **settings):
    return create_learner(built(model, **settings))


def scored(learner):
    """The metrics of a result at this step."""
    train_loss = learner.fit()
    with learner.predicting():
        return {"train_loss": train_loss, **validate(learner)[0].metrics}


def after_steps(learner, steps):
    list(learner.set_up())
    for _ in range(steps):
        learner.advance()
    return scored(learner)


def after_epoch(learner):
    train_epoch(learner)
    return scored(learner)


def losses(learner, epochs):
    """The training and the validation loss of each of the next so many epochs."""
    return [(metrics["train_loss"], metrics["val_loss"]) for metrics in map(after_epoch, [learner] * epochs)]


def saved_state(learner):
    """The learner's state as it comes back from a checkpoint."""
    return deserialise(serialise(learner.state()))
