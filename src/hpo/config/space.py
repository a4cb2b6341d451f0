"""The search space: which parameters a trial has, what they may be, and which points are valid."""

import json
import math
import random
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpo.config.document import Document
from hpo.config.expressions import Expression
from hpo.config.parameters import NO_START, Case, Parameter
from hpo.core.hyperparameter import Config, Declarations
from hpo.models.architectures import broken_rule
from hpo.vision.hyperparameters import OPTIMIZERS, TRAINING

MEASURED = ("num_parameters", "flops")
Measure = Callable[[Config, str], int]
"""Gives one of the MEASURED quantities of a configuration."""
Defaults = dict[str, dict[str, Any]]
"""By owner: "training", "optimizer adamw", "model vit"."""


@dataclass(frozen=True)
class Point:
    params: dict[str, Any]
    config: dict[str, Any]


def identity(config: Config) -> str:
    return json.dumps(config, sort_keys=True)


@dataclass(frozen=True)
class Space:
    document: Document
    parameters: tuple[Parameter, ...]
    """Each comes after those that its conditions need."""
    constraints: tuple[Expression, ...]
    models: Mapping[str, Declarations]
    defaults: Defaults
    image_size: int
    measure: Measure

    @property
    def varied(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.varies]

    @property
    def size(self) -> float:
        """An upper bound on the number of points."""
        return math.prod(float(sum(c.domain.size for c in parameter.cases)) for parameter in self.parameters)

    @property
    def has_start(self) -> bool:
        return any(case.start is not NO_START for parameter in self.parameters for case in parameter.cases)

    def with_defaults(self, frozen: Defaults) -> "Space":
        """With the defaults that a sweep began with, in place of today's."""
        owners = {**frozen, **self.defaults}
        return replace(self, defaults={o: {**self.defaults.get(o, {}), **frozen.get(o, {})} for o in owners})

    def complete(self, params: Config) -> dict[str, Any]:
        """`params` over the defaults of training, of their optimizer and of their model."""
        config = {**self.defaults["training"], **params}
        owners = (f"optimizer {config['optimizer']}", f"model {config['model']}")
        return {name: value for owner in owners for name, value in self.defaults.get(owner, {}).items()} | config

    def draw(self, choose: Callable[[str, Case], Any]) -> Point:
        """Asks `choose` for each parameter that applies, given the earlier answers."""
        params: dict[str, Any] = {}
        for parameter in self.parameters:
            if case := self._case_for(parameter, params):
                params[parameter.name] = choose(parameter.name, case)
        return Point(params, self.complete(params))

    def sample(self, rng: random.Random, *, start: bool = False) -> Point:
        return self.draw(lambda _, c: c.start if start and c.start is not NO_START else c.domain.sample(rng))

    def points(self) -> Iterator[Point]:
        """Every point of a finite space."""

        def extend(params: dict[str, Any], rest: tuple[Parameter, ...]) -> Iterator[Point]:
            if not rest:
                yield Point(params, self.complete(params))
            elif case := self._case_for(rest[0], params):
                for value in case.domain:
                    yield from extend({**params, rest[0].name: value}, rest[1:])
            else:
                yield from extend(params, rest[1:])

        return extend({}, self.parameters)

    def locate(self, config: Config) -> list[tuple[Case, Any]] | None:
        """The case and value of each parameter, or None if the space cannot draw this configuration."""
        config = self.complete(config)
        found: list[tuple[Case, Any]] = []

        def recall(name: str, case: Case) -> Any:
            if name not in config or config[name] not in case.domain:
                raise LookupError
            found.append((case, config[name]))
            return config[name]

        try:
            redrawn = self.draw(recall).config
        except LookupError:
            return None
        return found if redrawn == config else None

    def contains(self, config: Config) -> bool:
        return self.locate(config) is not None and self.rejection(self.complete(config)) is None

    def rejection(self, config: Config) -> str | None:
        """Why this configuration is not to be trained, or None if it is valid."""
        if rule := broken_rule(config["model"], config, self.image_size):
            return rule
        # Those that need a model built come last, since a cheap one may spare the work.
        for index, constraint in sorted(enumerate(self.constraints), key=lambda c: bool(c[1].names & {*MEASURED})):
            with self.document.blame("constraints", index):
                measured = {name: self.measure(config, name) for name in MEASURED if name in constraint.names}
                if constraint.holds(ChainMap(measured, dict(config), {"image_size": self.image_size})) is False:
                    found = "".join(f" ({name} was {value:,})" for name, value in measured.items())
                    return f"the constraint `{constraint.text}` does not hold{found}"
        return None

    def _case_for(self, parameter: Parameter, params: Config) -> Case | None:
        model, optimizer = (params.get(name, self.defaults["training"][name]) for name in ("model", "optimizer"))
        if not any(parameter.name in owner for owner in (TRAINING, OPTIMIZERS[optimizer], self.models.get(model, {}))):
            return None
        for case in parameter.cases:
            if case.when is None:
                return case
            with self.document.blame(*case.key, "when"):
                if case.when.holds({**self.complete(params), "image_size": self.image_size}):
                    return case
        return None
