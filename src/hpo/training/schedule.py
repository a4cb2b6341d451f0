"""The learning rate over a trial's full length."""

import math
from collections.abc import Callable

from hpo.domain.hyperparameter import Config

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "step": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
    "constant": lambda progress: 1.0,
}


def lr_factor(config: Config, step: int, steps_per_epoch: int) -> float:
    """The share of the peak rate at `step`, counted from 0. It has no state, so a resume needs none."""
    epochs: int = config["epochs"]
    # Warm-up is set in epochs so that searching batch_size leaves its share of training alone.
    warmup_epochs: float = epochs / 10 if config["warmup_epochs"] is None else config["warmup_epochs"]
    warmup = round(min(warmup_epochs, epochs) * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    return _DECAYS[config["schedule"]]((step - warmup) / (epochs * steps_per_epoch - warmup))
