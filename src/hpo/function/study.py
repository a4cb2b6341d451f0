"""The Optuna study from which an objective's trial draws. It is built in the worker, from the ledger's trials."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import GPSampler, RandomSampler, TPESampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, create_trial
from optuna.trial import TrialState as OptunaState

from hpo.config.domains import Choice, Range, domain_from
from hpo.core.job import CheckpointIO, Job
from hpo.core.metric import Metric
from hpo.core.trial import RESUMABLE, Suggestions, Trial, TrialState
from hpo.function.task import StudySettings

STEP = "step"
"""The metric that holds the step of an intermediate value."""


class SweepStudy:
    def __init__(self, name: str, settings: StudySettings, code_digest: str) -> None:
        self._name, self._settings, self._code_digest = name, settings, code_digest
        self._trials: dict[int, Trial] = {}
        self._revision = 0

    def ask(self, job: Job, checkpoints: CheckpointIO, storage: BaseStorage) -> optuna.Trial:
        """The job's trial, in a study that has all the sweep's other trials under their own numbers."""
        self._revision, changed = checkpoints.trials_since(self._revision)
        self._trials |= {trial.number: trial for trial in changed}
        trials = [self._trials[number] for number in sorted(self._trials)]
        # After an edit to the objective, an earlier value counts only where today's code is known to allow it.
        todays = (t.suggestions for t in trials if t.suggestions and t.code_digest == self._code_digest)
        domains = {name: domain for suggestions in todays for name, domain in suggestions.domains.items()}
        frozen = [
            _frozen(trial, job.objectives, None if trial.code_digest == self._code_digest else domains)
            for trial in trials
        ]
        sampler = {"gp": GPSampler, "random": RandomSampler}.get(self._settings.sampler, TPESampler)
        prunes = self._settings.prunes and not (job.is_replica or trials[job.trial].added)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            study = optuna.create_study(
                study_name=self._name,
                storage=storage,
                sampler=sampler(seed=job.seed),
                pruner=optuna.pruners.MedianPruner() if prunes else optuna.pruners.NopPruner(),
                directions=["maximize" if objective.maximize else "minimize" for objective in job.objectives],
            )
        study.add_trials(frozen[: job.trial])
        study.enqueue_trial(dict(job.params))
        asked = study.ask()
        study.add_trials(frozen[job.trial + 1 :])
        return asked


def fields_of(distribution: Any) -> dict[str, Any]:
    """An Optuna distribution as the ledger stores it."""
    if isinstance(distribution, CategoricalDistribution):
        return {"values": list(distribution.choices)}
    is_whole = isinstance(distribution, IntDistribution)
    return asdict(Range(distribution.low, distribution.high, distribution.log, distribution.step, integer=is_whole))


def _distribution(fields: Mapping[str, Any]) -> BaseDistribution:
    domain = domain_from(fields)
    if isinstance(domain, Choice):
        return CategoricalDistribution(domain.values)
    kind: Any = IntDistribution if domain.integer else FloatDistribution
    distribution: BaseDistribution = kind(domain.low, domain.high, log=domain.log, step=domain.step)
    return distribution


def _allows(fields: Mapping[str, Any], value: Any) -> bool:
    domain = domain_from(fields)
    if isinstance(domain, Range) and domain.step and value in domain:
        return math.isclose(domain.snap(value), value, abs_tol=1e-12)
    return value in domain


def _frozen(trial: Trial, objectives: Sequence[Metric], domains: Mapping[str, Any] | None) -> FrozenTrial:
    """`domains` take the place of those that the trial drew from."""
    drawn = trial.suggestions or Suggestions()
    domains = drawn.domains if domains is None else domains
    params = {name: value for name, value in drawn.params.items() if name in domains and _allows(domains[name], value)}
    if trial.replica_of is not None:
        state = OptunaState.FAIL  # Samplers pass over it.
    elif trial.state in RESUMABLE and not trial.done:
        state = OptunaState.RUNNING
    elif trial.done:
        state = OptunaState.COMPLETE
    else:
        state = OptunaState.PRUNED if trial.state is TrialState.STOPPED else OptunaState.FAIL
    reports = (result.metrics for result in trial.history if result.intermediate)
    return create_trial(
        state=state,
        values=[trial.history[-1].metrics[each.name] for each in objectives] if state is OptunaState.COMPLETE else None,
        params=params,
        distributions={name: _distribution(domains[name]) for name in params},
        intermediate_values={metrics[STEP]: metrics[objectives[0].name] for metrics in reports},
        user_attrs=dict(drawn.user_attrs),
        constraints=dict(drawn.constraints),
    )
