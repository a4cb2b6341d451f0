"""The samplers that keep state between trials: `cmaes`, `qmc`, `nsga2` and the user's own.

Each gets one study for the whole run, with the sweep's objectives in their own units and directions, and is driven by
ask and tell. Its state is not stored, since CMA-ES keeps that as a pickle. A restarted sweep repeats the asks instead.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from pathlib import Path

import optuna
from optuna.samplers import BaseSampler, CmaEsSampler, NSGAIISampler, QMCSampler, TPESampler
from optuna.storages import InMemoryStorage
from optuna.trial import TrialState as OptunaState
from optuna.trial import create_trial

from hpo.config.settings import SAMPLERS, Settings
from hpo.config.space import Point, Space
from hpo.core.errors import InputError
from hpo.core.metric import objective_values
from hpo.core.trial import BROKEN, Trial, TrialState
from hpo.search.rungs import policy_for
from hpo.search.samplers.study import OptunaSpace, create_study
from hpo.user_code.loading import file_of, load_callable, read_source

_TRIES = 100
_POPULATION = 10
"""NSGA-II's generation. Its first is random, and Optuna's default of 50 is more than most sweeps have trials."""


class AskTellStudy:
    """Holds every trial of the sweep that `enter` has been given.

    A trial is told once it has reached its first rung, with its values there, so all are compared at equal training.
    For the user's own sampler, the values then follow the trial's best result as it trains on.
    """

    def __init__(self, settings: Settings, space: Space) -> None:
        self._name, self._objectives = settings.search.sampler, settings.objectives
        self._policy = policy_for(settings, space)
        self._space, self._document = OptunaSpace(space), space.document
        self._storage = InMemoryStorage()
        with self._calling_sampler():
            self._study = self._create_study(_create_sampler(settings, space.document.folder))
        self._asked: tuple[optuna.Trial, Point] | None = None
        self._study_numbers: dict[int, int] = {}
        """The study's number for each trial. They differ, because the study also has the refused suggestions."""
        self._told: dict[int, list[float]] = {}

    def points(self) -> Iterator[Point]:
        """Suggestions for the next trial. Taking another one means that the one before was invalid or a repeat."""
        for _ in range(_TRIES):
            self._discard_suggestion()
            with self._calling_sampler():
                asked = self._study.ask()
                self._asked = asked, self._space.draw(asked, rounded=False)
            yield self._asked[1]

    def enter(self, trial: Trial) -> None:
        """Adds the sweep's next trial to the study. It is usually the latest suggestion."""
        if self._asked is None or self._asked[1].params != trial.params:
            # The trial takes over the sampler's notes on the suggestion, such as the generation that it belongs to.
            notes = self._study.get_trials(deepcopy=False)[-1].system_attrs if self._asked else {}
            self._discard_suggestion()
            params = self._space.describe(trial.config)
            self._study.add_trial(create_trial(state=OptunaState.RUNNING, system_attrs=notes, **params))
        self._study_numbers[trial.number], self._asked = len(self._study.get_trials(deepcopy=False)) - 1, None

    def tell(self, trials: Sequence[Trial]) -> None:
        """Brings the study up to date with the results of those `trials` that have been entered."""
        follows_results = self._name not in SAMPLERS
        changed = {}
        for trial in trials:
            told = self._told.get(trial.number)
            if trial.number not in self._study_numbers or (told and not follows_results):
                continue
            values = self._values(trial, at_first_rung=not follows_results)
            if values is None or values == told:
                continue
            self._told[trial.number] = values
            if told:
                changed[self._study_numbers[trial.number]] = values
            else:
                with self._calling_sampler():
                    self._study.tell(self._study_numbers[trial.number], values)
        if changed:
            self._rebuild(changed)

    def _values(self, trial: Trial, *, at_first_rung: bool) -> list[float] | None:
        first_rung = self._policy.first_rung_epoch(trial)
        if trial.epochs_done < first_rung and trial.state not in (*BROKEN, TrialState.COMPLETED, TrialState.STOPPED):
            return None
        if at_first_rung and trial.epochs_done >= first_rung:
            trial = replace(trial, state=TrialState.PAUSED)  # A later failure must not change what a restart tells.
        values = objective_values(trial, self._objectives, first_rung if at_first_rung else math.inf)
        worst = [-math.inf if objective.maximize else math.inf for objective in self._objectives]
        return [bad if value is None else value for value, bad in zip(values, worst, strict=True)]

    def _rebuild(self, changed: dict[int, list[float]]) -> None:
        """Optuna does not let a finished trial change, so the study is copied with the new values."""
        trials = self._study.get_trials()
        for number, values in changed.items():
            trials[number].values = values
        notes = self._storage.get_study_system_attrs(self._storage.get_study_id_from_name(self._study.study_name))
        self._storage = InMemoryStorage()
        self._study = self._create_study(self._study.sampler)
        self._study.add_trials(trials)
        for key, note in notes.items():
            self._storage.set_study_system_attr(self._storage.get_study_id_from_name(self._study.study_name), key, note)

    def _create_study(self, sampler: BaseSampler) -> optuna.Study:
        study = create_study(self._objectives, sampler=sampler, storage=self._storage)
        # A sampler that has covered its space calls this, which raises outside `optimize`.
        study.stop = lambda: None  # type: ignore[method-assign]
        return study

    def _discard_suggestion(self) -> None:
        if self._asked is not None:
            with self._calling_sampler():
                self._study.tell(self._asked[0].number, state=OptunaState.FAIL)
        self._asked = None

    @contextmanager
    def _calling_sampler(self) -> Iterator[None]:
        with self._document.blame("search", "sampler"), warnings.catch_warnings(action="ignore"):
            try:
                yield
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"{self._name} failed with {type(error).__name__}: {error}\n"
                    "Fix the sampler or choose another, and run the same command again."
                ) from error


def _create_sampler(settings: Settings, folder: Path) -> BaseSampler:
    name, seed = settings.search.sampler, settings.search.seed
    if name == "cmaes":
        # CMA-ES handles only the ranges that every trial has. TPE draws the lists and the conditional parameters.
        return CmaEsSampler(seed=seed, independent_sampler=TPESampler(seed=seed), warn_independent_sampling=False)
    if name == "qmc":
        return QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
    if name == "nsga2":
        return NSGAIISampler(seed=seed, population_size=_POPULATION)

    file = file_of(name)
    path = folder / Path(file).expanduser() if file else None
    search_path = [str(path.parent), str(folder)] if path else [str(folder)]
    factory = load_callable(name, search_path, path, read_source(path) if path else None)
    sampler = factory(seed=seed) if "seed" in signature(factory).parameters else factory()
    if not isinstance(sampler, BaseSampler):
        raise InputError(f"{name} returned {type(sampler).__name__}. It must return an optuna.samplers.BaseSampler.")
    return sampler
