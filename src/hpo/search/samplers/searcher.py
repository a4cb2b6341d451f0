"""Proposes the next configuration, as a function of the ledger and the seed alone."""

import random
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

import numpy as np
from threadpoolctl import ThreadpoolController

from hpo.config.building import candidates, start_candidates
from hpo.config.space import Point, Space, identity
from hpo.core.hashing import derive_seed
from hpo.core.trial import Trial
from hpo.search.samplers.observations import gather
from hpo.search.samplers.surrogate import Guide, rank_candidates
from hpo.search.samplers.transform import Array, SearchSpaceTransform
from hpo.search.samplers.warm_start import translate
from hpo.search.schedulers.rungs import Rungs
from hpo.storage.records import WarmStartTrial

_RESULTS_BEFORE_LEARNING = 6
_LESSONS_TRIED = 3
_RANDOM_EVERY = 2
"""Early ranks can mislead, and a model that only ever follows them never finds that out."""

_thread_pools = cache(ThreadpoolController)


class Searcher:
    def __init__(self, space: Space, sampler: str, seed: int, lessons: Sequence[WarmStartTrial] = ()) -> None:
        self.space, self.sampler, self.seed = space, sampler, seed
        self._cube, self._lessons = SearchSpaceTransform(space), lessons
        self._identities: dict[int, str] = {}
        self._located: dict[int, Array] = {}
        self._exhausted = False

    def suggest(self, trials: Sequence[Trial], ladder: Rungs) -> Point | None:
        """A valid point that no trial has had, or None if there is none left."""
        if self._exhausted:
            return None
        for trial in trials:
            if trial.number not in self._identities:
                self._identities[trial.number] = identity(self.space.complete(trial.config))
        tried = set(self._identities.values())
        for point in self._points(trials, ladder):
            if identity(point.config) not in tried and self.space.rejection(point.config) is None:
                return point
        self._exhausted = True
        return None

    def _points(self, trials: Sequence[Trial], ladder: Rungs) -> Iterator[Point]:
        # A seeded sampler repeats its draws in each new process, so each trial has a seed of its own.
        seed = derive_seed(self.seed, "proposal", len(trials))
        rng = random.Random(seed)
        if self.space.has_start and not any(trial.uses_budget for trial in trials):
            yield from start_candidates(self.space, rng)
        if len(ladder.trials) < _LESSONS_TRIED + self.space.has_start:
            yield from self._translated
        wanders = self.sampler == "auto" and len(trials) % _RANDOM_EVERY == _RANDOM_EVERY - 1
        if self.sampler not in ("random", "grid") and self._cube.axes and not wanders:
            for places in self._learned(ladder, seed):
                yield self._cube.point(places)
        yield from self.space.points() if self.sampler == "grid" else candidates(self.space, rng)

    def _learned(self, ladder: Rungs, seed: int) -> Iterator[list[float]]:
        rng = np.random.default_rng(seed)
        evidence = gather(ladder, rng)
        if evidence.judged < (1 if self._lessons and self.sampler == "auto" else _RESULTS_BEFORE_LEARNING):
            return iter(())
        from hpo.search.samplers import study as samplers

        for trial in evidence.trials:
            if trial.number not in self._located:
                self._located[trial.number] = self._cube.locate(trial.config)
        points = self._cube.stack(self._located[trial.number] for trial in evidence.trials)
        if self.sampler != "auto":
            return samplers.ask_stock(self.sampler, seed, self._cube, points, evidence)
        costs = (
            np.array([ladder.cost_seconds.get(trial.number, 0) for trial in evidence.trials])
            if ladder.cost_seconds
            else None
        )

        def rank() -> Array:
            # The matrices are small: more threads would only spin, on the cores that are training.
            with _thread_pools().limit(limits=1, user_api="blas"):
                return rank_candidates(self._cube, points, evidence, costs, self._guide, rng)

        return samplers.ask_surrogate(self._cube, rank)

    @cached_property
    def _translated(self) -> list[Point]:
        rng = random.Random(derive_seed(self.seed, "lessons", 0))
        return [translate(lesson, self.space, rng) for lesson in self._lessons]

    @cached_property
    def _guide(self) -> Guide | None:
        if not self._lessons:
            return None
        points = self._cube.stack(self._cube.locate(point.config) for point in self._translated)
        return Guide(self._cube, points, [lesson.share_ahead for lesson in self._lessons])
