"""The Optuna study from which an objective's trial draws. It is built in the worker, from the ledger's trials."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, create_trial
from optuna.trial import TrialState as OptunaState

from hpo.config.domains import Range, domain_from
from hpo.core.job import CheckpointIO, Job
from hpo.core.metric import Metric
from hpo.core.trial import BROKEN, RESUMABLE, Suggestions, Trial, TrialState
from hpo.function.reports import label_of
from hpo.function.settings import StudySettings
from hpo.search.samplers.study import create_study, distribution_of, stateless_sampler

STEP = "step"
"""The metric that holds the step of an intermediate value."""


class SweepStudy:
    def __init__(self, name: str, settings: StudySettings, code_digest: str) -> None:
        self._name, self._settings, self._code_digest = name, settings, code_digest
        self._trials: dict[int, Trial] = {}
        self._frozen: dict[int, FrozenTrial] = {}
        """The trials of today's code, converted once."""
        self._domains: dict[str, Any] = {}
        self._always_drawn: set[str] | None = None
        self._revision = 0

    def ask(self, job: Job, checkpoints: CheckpointIO, storage: "SharingStorage") -> optuna.Trial:
        """The job's trial, in a study that has all the sweep's other trials under their own numbers."""
        self._revision, changed = checkpoints.trials_since(self._revision)
        self._trials |= {trial.number: trial for trial in changed}
        trials = [self._trials[number] for number in sorted(self._trials)]
        for trial in changed:
            self._frozen.pop(trial.number, None)
            if trial.code_digest == self._code_digest:
                self._frozen[trial.number] = _frozen(trial, job.objectives, None)
                if trial.done:
                    drawn = set(self._frozen[trial.number].params)
                    self._always_drawn = drawn if self._always_drawn is None else self._always_drawn & drawn
                self._domains |= trial.suggestions.domains if trial.suggestions else {}
        self._fill_in_failed(trials, job.objectives)
        # After an edit to the objective, an earlier value counts only where today's code is known to allow it.
        frozen = [self._frozen.get(trial.number) or _frozen(trial, job.objectives, self._domains) for trial in trials]
        prunes = self._settings.prunes and not (job.is_replica or trials[job.trial].added)
        study = create_study(
            job.objectives,
            study_name=self._name,
            storage=storage,
            sampler=stateless_sampler(self._settings.sampler, job.trial, job.seed, ranks_early=False),
            pruner=optuna.pruners.MedianPruner() if prunes else optuna.pruners.NopPruner(),
        )
        storage.share(frozen[: job.trial])
        study.enqueue_trial(dict(job.params))
        asked = study.ask()
        storage.share(frozen[job.trial + 1 :])
        return asked

    def _fill_in_failed(self, trials: Sequence[Trial], objectives: Sequence[Metric]) -> None:
        """Gives a trial that failed early a random value for each parameter that it did not get to.

        A sampler models together only the parameters that all complete trials have.
        """
        common = self._always_drawn or set()
        for trial in (trial for trial in trials if trial.state in BROKEN and trial.number in self._frozen):
            if missing := sorted(common - self._frozen[trial.number].params.keys()):
                rng, own = random.Random(trial.number), trial.suggestions or Suggestions()
                params = {**own.params, **{name: domain_from(self._domains[name]).sample(rng) for name in missing}}
                filled = replace(trial, suggestions=replace(own, params=params))
                self._frozen[trial.number] = _frozen(filled, objectives, {**self._domains, **own.domains})


class SharingStorage(InMemoryStorage):
    """The storage of one study. `study.add_trials` would check and copy every earlier trial for each new one."""

    def share(self, trials: Sequence[FrozenTrial]) -> None:
        """Appends the trials as they are. Optuna never changes a stored trial in place."""
        ((study_id, study),) = self._studies.items()
        for trial in trials:
            self._max_trial_id = trial._trial_id = trial.number = len(study.trials)
            self._trial_id_to_study_id_and_number[trial.number] = study_id, trial.number
            study.trials.append(trial)
        complete = [trial for trial in trials if trial.state is OptunaState.COMPLETE]
        for extreme in (min, max) if complete else ():  # The storage keeps track of the best trial.
            self._update_cache(extreme(complete, key=lambda trial: trial.values).number, study_id)


def constraints_of(trial: optuna.Trial | FrozenTrial) -> dict[str, float]:
    """With a huge number in place of an infinite one, as the ledger stores them."""
    return {name: min(max(value, -1e300), 1e300) for name, value in trial.constraints.items()}


def fields_of(distribution: Any) -> dict[str, Any]:
    """An Optuna distribution as the ledger stores it."""
    if isinstance(distribution, CategoricalDistribution):
        return {"values": list(map(label_of, distribution.choices))}
    is_whole = isinstance(distribution, IntDistribution)
    return asdict(Range(distribution.low, distribution.high, distribution.log, distribution.step, integer=is_whole))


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
    elif trial.done or trial.state in BROKEN:  # A sampler would pass over a failed trial, and draw its like again.
        state = OptunaState.COMPLETE
    else:
        state = OptunaState.PRUNED if trial.state is TrialState.STOPPED else OptunaState.FAIL
    reports = (result.metrics for result in trial.history if result.intermediate and trial.state not in BROKEN)
    values = None
    if state is OptunaState.COMPLETE and trial.state in BROKEN:
        values = [each.loss(math.inf) for each in objectives]
    elif state is OptunaState.COMPLETE:
        values = [trial.history[-1].metrics[each.name] for each in objectives]
    return create_trial(
        state=state,
        values=values,
        params=params,
        distributions={name: distribution_of(domain_from(domains[name])) for name in params},
        intermediate_values={metrics[STEP]: metrics[objectives[0].name] for metrics in reports},
        user_attrs=dict(drawn.user_attrs),
        constraints=dict(drawn.constraints),
    )
