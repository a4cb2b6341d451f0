"""The values that one parameter may take."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hpo.core.formatting import show


@dataclass(frozen=True)
class Choice:
    """A constant is a choice of one."""

    values: tuple[Any, ...]

    @property
    def size(self) -> float:
        return len(self.values)

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __str__(self) -> str:
        return " | ".join(map(show, self.values))

    def sample(self, rng: random.Random) -> Any:
        return rng.choice(self.values)


@dataclass(frozen=True)
class Range:
    """Both bounds are included. With a `step`, the values are low, low + step, and so on."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    @property
    def size(self) -> float:
        return math.floor((self.high - self.low) / self.step + 1e-9) + 1 if self.step else math.inf

    def __contains__(self, value: Any) -> bool:
        # Values between steps count, so that a range with a new step keeps its earlier trials.
        is_inside = isinstance(value, int | float) and self.low <= value <= self.high
        return is_inside and not (self.integer and value % 1)

    def __iter__(self) -> Iterator[float]:
        assert self.step is not None
        return (self.snap(self.low + index * self.step) for index in range(int(self.size)))

    def __str__(self) -> str:
        step = f" by {show(self.step)}" if self.step and not (self.integer and self.step == 1) else ""
        return f"{show(self.low)} to {show(self.high)}{step}{', log' if self.log else ''}"

    def snap(self, value: float) -> float:
        """The nearest permitted value, short enough to type."""
        if self.step:
            index = min(max(round((value - self.low) / self.step), 0), self.size - 1)
            value = self.low + index * self.step
            return round(value) if self.integer else min(float(f"{value:.12g}"), self.high)
        scale = value if self.log else self.high - self.low
        return min(max(round(value, 3 - math.floor(math.log10(min(scale, self.high - self.low)))), self.low), self.high)

    def sample(self, rng: random.Random) -> float:
        if self.log:
            return self.snap(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))
        if self.step:
            return self.snap(self.low + rng.randrange(int(self.size)) * self.step)
        return self.snap(rng.uniform(self.low, self.high))


Domain = Choice | Range


def domain_from(fields: Mapping[str, Any]) -> Domain:
    """A domain from its fields as JSON holds them."""
    return Choice(tuple(fields["values"])) if "values" in fields else Range(**fields)
