"""Configurations as points of the unit cube, which has an axis for each case that varies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpo.config.domains import Choice
from hpo.config.parameters import Case
from hpo.config.space import Point, Space
from hpo.core.hyperparameter import Config

Array = NDArray[np.float64]
_UNUSED = 0.5
"""The place of a trial on an axis that does not apply to it."""


@dataclass(frozen=True)
class Axis:
    case: Case

    @cached_property
    def name(self) -> str:
        """Each case has a name of its own, since Optuna wants one distribution for a name."""
        return ".".join(map(str, self.case.key[1:]))

    @cached_property
    def levels(self) -> int:
        """How many evenly spaced places it has, or 0 if it is continuous."""
        domain = self.case.domain
        return int(domain.size) if isinstance(domain, Choice) or (domain.step and not domain.log) else 0

    @cached_property
    def ordered(self) -> bool:
        """A list of numbers has an order that a sampler can learn from."""
        domain = self.case.domain
        return not isinstance(domain, Choice) or (self.levels > 2 and all(type(v) in (int, float) for v in domain))

    @cached_property
    def _listed(self) -> list[Any]:
        return sorted(self.case.domain) if self.ordered else list(self.case.domain)

    def place(self, value: Any) -> float:
        domain = self.case.domain
        if isinstance(domain, Choice):
            return self._listed.index(value) / (self.levels - 1)
        if domain.log:
            return math.log(value / domain.low) / math.log(domain.high / domain.low)
        if domain.step:
            return round((domain.snap(value) - domain.low) / domain.step) / (self.levels - 1)
        return float(value - domain.low) / (domain.high - domain.low)

    def value(self, place: float) -> Any:
        domain = self.case.domain
        if isinstance(domain, Choice):
            return self._listed[round(place * (self.levels - 1))]
        if domain.log:
            return domain.snap(domain.low * (domain.high / domain.low) ** place)
        return domain.snap(
            domain.low + place * (domain.step * (self.levels - 1) if domain.step else domain.high - domain.low)
        )


class SearchSpaceTransform:
    def __init__(self, space: Space) -> None:
        cases = (case for parameter in space.parameters for case in parameter.cases)
        self.axes = [Axis(case) for case in cases if case.domain.size > 1]
        self._space = space
        self._indices = {axis.case.key: index for index, axis in enumerate(self.axes)}
        self._levels = np.array([axis.levels for axis in self.axes], dtype=float)
        self._gaps = np.maximum(self._levels - 1, 1)
        self._ordered = np.array([axis.ordered for axis in self.axes], dtype=bool)
        widths = [1 if axis.ordered else axis.levels for axis in self.axes]
        self.owners = np.repeat(np.arange(len(widths)), widths)
        """The axis of each feature."""
        self._level_of = np.array([level for width in widths for level in range(width)])

    def locate(self, config: Config) -> Array:
        """NaN on the axes that do not apply."""
        places = np.full(len(self.axes), np.nan)
        for case, value in self._space.locate(config) or ():
            if (index := self._indices.get(case.key)) is not None:
                places[index] = self.axes[index].place(value)
        return places

    def point(self, places: Sequence[float]) -> Point:
        def choose(_: str, case: Case) -> Any:
            index = self._indices.get(case.key)
            return next(iter(case.domain)) if index is None else self.axes[index].value(places[index])

        return self._space.draw(choose)

    def stack(self, points: Iterable[Array]) -> Array:
        return np.array(rows := list(points)).reshape(len(rows), len(self.axes))

    def features(self, points: Array) -> Array:
        """An ordered axis is one feature. An unordered one has a feature for each of its values."""
        places = points[:, self.owners]
        matches = np.round(places * self._gaps[self.owners]) == self._level_of
        return np.where(self._ordered[self.owners], np.nan_to_num(places, nan=_UNUSED) - 0.5, matches * 0.5)

    def anywhere(self, count: int, rng: np.random.Generator) -> Array:
        places = rng.random((count, len(self.axes)))
        return np.where(self._levels > 0, np.floor(places * self._levels) / self._gaps, places)

    def near(self, points: Array, rng: np.random.Generator) -> Array:
        """Each point moved a little, with a few of its values drawn afresh."""
        moved = np.clip(points + self._ordered * rng.normal(0, 0.15, points.shape), 0, 1)
        moved = np.where(self._levels > 0, np.round(moved * self._gaps) / self._gaps, moved)
        redrawn = np.isnan(points) | (rng.random(points.shape) < np.clip(1 / len(self.axes), 0.2, 0.5))
        return np.where(redrawn, self.anywhere(len(points), rng), moved)
