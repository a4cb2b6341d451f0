"""A sweep as an Optuna study, with its parameters' real values."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState as OptunaState

from hpo.core.metric import objective_values
from hpo.core.trial import BROKEN, Suggestions, Trial
from hpo.search.samplers.study import as_choice, create_study
from hpo.storage.records import SweepRecord


def to_study(sweep: SweepRecord, trials: Sequence[Trial]) -> optuna.Study:
    """A Pareto search gives a study with several objectives, whose `best_trials` are the front."""
    metric = sweep.metric
    verbosity = optuna.logging.get_verbosity()
    study = create_study(sweep.objectives, study_name=sweep.settings.name)
    optuna.logging.set_verbosity(verbosity)  # This is the user's own process.
    params = [{name: as_choice(value) for name, value in t.params.items() if name in sweep.varied} for t in trials]
    distributions = {
        name: _spanning(values) for name in sweep.varied if (values := [each[name] for each in params if name in each])
    }
    ranking = sweep.rank(trials)
    finished = {trial.number for trial in (*ranking.completed, *ranking.front, ranking.winner) if trial}
    for trial, own in zip(trials, params, strict=True):
        if trial.state in BROKEN:
            state = OptunaState.FAIL
        else:
            state = OptunaState.COMPLETE if trial.number in finished else OptunaState.PRUNED
        drawn = trial.suggestions or Suggestions()
        scores = [value for value in objective_values(trial, sweep.objectives) if value is not None]
        study.add_trial(
            optuna.trial.create_trial(
                state=state,
                values=scores if len(scores) == len(sweep.objectives) else None,
                params=own,
                distributions={name: distributions[name] for name in own},
                intermediate_values={step: r.metrics[metric.name] for step, r in enumerate(trial.history, start=1)},
                user_attrs={"number": trial.number, "state": str(trial.state), **drawn.user_attrs},
                constraints=dict(drawn.constraints),
            )
        )
    return study


def is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def spans_decades(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) >= 10


def _spanning(values: list[Any]) -> BaseDistribution:
    """A distribution that covers the values that occurred, since the space may have changed while the sweep ran."""
    if not is_numeric(values):
        return CategoricalDistribution(list(dict.fromkeys(values)))
    if all(isinstance(value, int) for value in values):
        return IntDistribution(min(values), max(values))
    return FloatDistribution(min(values), max(values), log=spans_decades(values))
