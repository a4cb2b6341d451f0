"""The searcher: suggests the next configuration, from the trials so far and the sweep's seed."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from hpo.config.building import candidates, listed_points, start_candidates
from hpo.config.settings import Settings
from hpo.config.space import Point, Space, identity
from hpo.core.hashing import derive_seed
from hpo.core.trial import Trial
from hpo.search.rungs import Rungs
from hpo.search.samplers.warm_start import nearest_point
from hpo.storage.records import WarmStartTrial

if TYPE_CHECKING:
    from hpo.search.samplers.ask_tell import AskTellStudy
    from hpo.search.samplers.model_based import ModelBasedStudy

_MODEL_BASED = ("auto", "tpe", "gp")
_WITHOUT_A_STUDY = ("random", "grid")
_WARM_START_TRIALS_RUN = 3
"""This many of the earlier sweep's best configurations are run before the sampler is asked."""


class Searcher:
    """Takes the first valid, untried point from these sources.

    They are `points_to_evaluate` or else the `start` values, a warm start's best, the sampler, and random draws.
    """

    def __init__(self, settings: Settings, space: Space, warm_start_trials: Sequence[WarmStartTrial] = ()) -> None:
        self.space, self._sampler, self._seed = space, settings.search.sampler, settings.search.seed
        self._search = settings.search
        rng = random.Random(derive_seed(self._seed, "warm start"))
        self._warm_start = [(nearest_point(each.params, space, rng), each.percentile) for each in warm_start_trials]
        self._listed = [point for point in listed_points(space, settings) if point is not None]
        self._identities: list[str] = []
        self.is_exhausted = False
        """Whether it was asked for a point, and found none."""
        self._ask_tell: AskTellStudy | None = None
        self._entered = 0
        """How many of the sweep's trials the ask-and-tell study has seen."""
        self._suggested: dict[int, Point | None] = {}
        """That study's latest suggestion, under the number of the trial that it is for."""
        if self._sampler not in (*_MODEL_BASED, *_WITHOUT_A_STUDY):
            from hpo.search.samplers import ask_tell

            self._ask_tell = ask_tell.AskTellStudy(settings, space)

    def suggest(self, trials: Sequence[Trial], rungs: Rungs) -> Point | None:
        """A valid point that no trial has had, or None if there is none left."""
        if self.is_exhausted:
            return None
        if self.space.schema.is_define_by_run:  # The trial draws whatever the point leaves open.
            untried = (p for p in self._listed if not any(p.params.items() <= t.params.items() for t in trials))
            return next(untried, Point({}, {}))
        self._note_tried(trials)
        point = self._suggest_in_turn(self._ask_tell, trials, rungs) if self._ask_tell else self._choose(trials, rungs)
        self.is_exhausted = point is None
        return point

    def has_points_to_evaluate(self, trials: Sequence[Trial]) -> bool:
        """Whether one of the sweep file's `points_to_evaluate` has yet to be started."""
        self._note_tried(trials)
        return any(identity(point.config) not in self._identities for point in self._listed)

    def _note_tried(self, trials: Sequence[Trial]) -> None:
        self._identities += [identity(self.space.complete(trial.config)) for trial in trials[len(self._identities) :]]

    def _suggest_in_turn(self, study: "AskTellStudy", trials: Sequence[Trial], rungs: Rungs) -> Point | None:
        """Asks the study exactly once for each trial. After a restart, that repeats the asks of all earlier trials."""

        def ask_once(number: int) -> Point | None:
            if number not in self._suggested:
                study.tell(trials[:number])
                self._suggested = {number: self._choose(trials[:number], rungs)}
            return self._suggested[number]

        for trial in trials[self._entered :]:
            if trial.in_space and trial.uses_budget:
                ask_once(trial.number)
                study.enter(trial)
        self._entered = len(trials)
        return ask_once(len(trials))

    def _choose(self, earlier: Sequence[Trial], rungs: Rungs) -> Point | None:
        tried = set(self._identities[: len(earlier)])
        for point in self._points(earlier, rungs):
            if identity(point.config) not in tried and self.space.rejection(point.config) is None:
                return point
        return None

    def _points(self, earlier: Sequence[Trial], rungs: Rungs) -> Iterator[Point]:
        # A seeded sampler repeats its draws in each new process, so each trial has a seed of its own.
        seed = derive_seed(self._seed, "proposal", len(earlier))
        rng = random.Random(seed)
        yield from self._listed
        if self.space.has_start and not any(trial.uses_budget for trial in earlier):
            yield from start_candidates(self.space, rng)
        given = len(self._listed) or self.space.has_start
        if sum(t.in_space and t.uses_budget for t in earlier) < _WARM_START_TRIALS_RUN + given:
            yield from (point for point, _ in self._warm_start)
        if self._ask_tell:
            yield from self._ask_tell.points()
        elif self._sampler in _MODEL_BASED:
            yield from self._model_based.points(len(earlier), seed, rungs)
        yield from self.space.points() if self._sampler == "grid" else candidates(self.space, rng)

    @cached_property
    def _model_based(self) -> "ModelBasedStudy":
        # Imported on first use, so that a finished sweep and a trial with `start` values do not wait for Optuna.
        from hpo.search.samplers.model_based import ModelBasedStudy

        return ModelBasedStudy(self._search, self.space, self._warm_start)
