"""The `Learner` protocol, and what can be done with any learner: advancing it and validating it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from hpo.core.trial import Evaluation, Result
from hpo.training.evaluation import IsEnough, Outputs, compute_outputs, validation_result, validation_rows
from hpo.training.fitted_head import FittedHead, Refit
from hpo.training.gradient_descent import GradientDescent
from hpo.training.hyperparameters import is_linear_probe
from hpo.training.inputs import Inputs
from hpo.training.model import Model


class DivergedError(Exception):
    pass


class Learner(Protocol):
    """A way to improve a model, a step at a time. It knows nothing of deadlines and rungs."""

    model: Model
    inputs: Inputs
    """What the model is validated on."""
    step: int
    """The steps taken so far, over all epochs."""
    steps_per_epoch: int
    milestones: Sequence[int]
    """The steps that call for a result, of which the last completes the trial. Empty if it can go on for ever."""
    images: int
    """The images learned from since the last result."""
    recent_loss: float | None
    """The training loss as of a recent step. Reading it waits for nothing."""

    def set_up(self) -> Iterator[None]:
        """Does what has to precede a job's first step. It yields wherever the job may give up."""

    def advance(self, cooldown: float = 1.0) -> None:
        """Takes a step, with any learning rate multiplied by `cooldown`."""

    def fit(self) -> float:
        """Completes the work of the steps so far, and returns the training loss for their result."""

    def predicting(self) -> AbstractContextManager[None]:
        """Gives the network the weights to be scored. Afterwards, the learner goes on towards its next result."""

    def refit(self, val: Outputs) -> Refit | None:
        """While `predicting`, learns from the images that it was just validated on, if the config asks for that."""

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on from this step."""

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


def create_learner(model: Model, **options: Any) -> Learner:
    """The learner that the model's config asks for. The `options` are those of `GradientDescent`."""
    if model.pretrained and is_linear_probe(model.config):
        return FittedHead(model)
    return GradientDescent(model, **options)


def epochs_done(learner: Learner) -> float:
    """The epochs trained so far. Between two epochs it is an int."""
    whole, steps = divmod(learner.step, learner.steps_per_epoch)
    return learner.step / learner.steps_per_epoch if steps else whole


def require_finite(learner: Learner, loss: float, kind: str = "training") -> float:
    if not math.isfinite(loss):
        epoch, lr = math.ceil(epochs_done(learner)), learner.model.config["lr"]
        raise DivergedError(f"The {kind} loss was {loss} in epoch {epoch}, with lr={lr:g}.")
    return loss


def train_epoch(learner: Learner) -> float:
    """Advances to the end of an epoch, and returns the training loss since the last result."""
    while True:
        learner.advance()
        require_finite(learner, learner.recent_loss or 0)
        if learner.step % learner.steps_per_epoch == 0:
            return learner.fit()


def validate(
    learner: Learner, is_enough: IsEnough | None = None, shuffle: bool = False
) -> tuple[Result, Outputs | None]:
    """Scores a learner that is `predicting`, and puts the thresholds that this chooses into its model's card.

    Also returns the outputs that were scored, unless there is no validation split.
    """
    model, val, outputs = learner.model, Evaluation({}, samples=0), None
    if len(rows := validation_rows(model, shuffle=shuffle)):
        outputs = compute_outputs(model, learner.inputs, rows, model.dtype, is_enough)
        val = outputs.score()
        require_finite(learner, val.metrics["loss"], "validation")
        model.card = replace(model.card, thresholds=val.details.get("thresholds"))
    result = validation_result(val, len(model.loader.rows("val")))
    return replace(result, epoch=epochs_done(learner), single_pass=bool(learner.milestones)), outputs
