"""Warns that a time budget is too small for the search space, and says what to change."""

import math
import random
import time
from itertools import islice
from statistics import median

from hpo.config.building import candidates
from hpo.config.settings import Settings
from hpo.config.space import Space
from hpo.core.formatting import duration
from hpo.core.task import Task
from hpo.core.trial import Trial, full_length
from hpo.search.rungs import full_seconds

_SAMPLED_TRIALS = 7
_LONGEST_ESTIMATE_SECONDS = 1
"""A model that is not built in has to be run to be measured, and that is paid for from the budget."""
_START_UP_SECONDS = 15
_TRAININGS_FOR_A_SEARCH = 4
"""The budget that is recommended, in trainings of a usual trial."""
_CHEAPER = "make trials cheaper, with smaller models or a lower data.image_size"


def advice_from_estimates(settings: Settings, space: Space, task: Task, cpus: float, gpus: float) -> str | None:
    """Before any training, from the task's estimates for a few random points."""
    if (budget := settings.budget.time) is None:
        return None
    if budget <= _START_UP_SECONDS:
        return (
            f"budget.time is {duration(budget)}, and starting Ray and the workers may take all of that. "
            "Raise it to 1m or more."
        )
    valid = (point.config for point in candidates(space, random.Random(0)) if space.rejection(point.config) is None)
    needs, began = [], time.monotonic()
    for config in islice(valid, _SAMPLED_TRIALS):
        if (epoch_seconds := task.estimate_epoch_seconds(config, cpus, gpus)) is not None:
            needs.append(epoch_seconds * (1 if space.has_auto_epochs else full_length(config)))
        if time.monotonic() - began > _LONGEST_ESTIMATE_SECONDS:
            break
    if not needs:
        return None
    return _advice(settings, space, "By a rough estimate, a usual trial needs at least", median(needs))


def advice_from_results(settings: Settings, space: Space, trials: list[Trial]) -> str | None:
    """Once the first few trials have been timed. The estimates know neither this machine nor a user's function."""
    if any(trial.is_single_pass for trial in trials):
        return None  # Such a trial gives a good model from a part of its epoch.
    timed = [trial for trial in trials if trial.history and trial.in_space]
    needs = [t.training_seconds / t.epochs_done if space.has_auto_epochs else full_seconds(t) or 0 for t in timed]
    return _advice(settings, space, "At the pace so far, a usual trial needs", median(needs)) if needs else None


def _advice(settings: Settings, space: Space, subject: str, seconds: float) -> str | None:
    budget = settings.budget.time
    if budget is None or seconds <= budget:
        return None
    enough = f"Raise budget.time to {math.ceil(_TRAININGS_FOR_A_SEARCH * seconds / 60)}m"
    if space.has_auto_epochs:
        work, remedies = "for one epoch", f"{enough}, or {_CHEAPER}"
    elif settings.data is None:
        work, remedies = "for its epochs", f"{enough}, or lower `epochs`"
    else:
        work, remedies = "for its epochs", f"{enough}, set `epochs: auto`, or {_CHEAPER}"
    return (
        f"budget.time ({duration(budget)}) is too small for this space. {subject} {duration(seconds)} {work}, so the "
        f"winner may be only partly trained. {remedies}."
    )
