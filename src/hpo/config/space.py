"""The search space: which parameters a trial has, what they may be, and which points are valid."""

import json
import math
import random
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from hpo.config.document import Document
from hpo.config.expressions import Expression
from hpo.config.parameters import NO_START, Case, Parameter
from hpo.core.hyperparameter import Config
from hpo.core.task import ParameterSchema
from hpo.core.trial import AUTO

COMMON = "training"
Defaults = dict[str, dict[str, Any]]
"""Default values by group. The groups are COMMON, and those that a value brings: "optimizer adamw", "model vit"."""


@dataclass(frozen=True)
class Point:
    """One configuration: the values drawn for the sweep file's parameters, and the same over the defaults."""

    params: dict[str, Any]
    config: dict[str, Any]


def identity(config: Config) -> str:
    """A hashable key that equal configurations share."""
    return json.dumps(config, sort_keys=True)


@dataclass(frozen=True)
class Space:
    document: Document
    parameters: tuple[Parameter, ...]
    """In drawing order: each parameter comes after those that its conditions use."""
    constraints: tuple[Expression, ...]
    schema: ParameterSchema
    defaults: Defaults

    @property
    def varied(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.varies]

    @property
    def size(self) -> float:
        """An upper bound on the number of points."""
        return math.prod(float(sum(c.domain.size for c in parameter.cases)) for parameter in self.parameters)

    @property
    def has_auto_epochs(self) -> bool:
        return any(p.name == "epochs" and AUTO in case.domain for p in self.parameters for case in p.cases)

    @property
    def has_start(self) -> bool:
        return any(case.start is not NO_START for parameter in self.parameters for case in parameter.cases)

    def with_defaults(self, frozen: Defaults) -> "Space":
        """This space with the defaults that a sweep began with, in place of today's."""
        groups = {**frozen, **self.defaults}
        return replace(self, defaults={g: {**self.defaults.get(g, {}), **frozen.get(g, {})} for g in groups})

    def complete(self, params: Config) -> dict[str, Any]:
        """`params` over the common defaults, and over those that its model and optimizer bring."""
        config = {**self.defaults[COMMON], **params}
        return {name: value for group in self._brought_defaults(config) for name, value in group.items()} | config

    def _brought_defaults(self, config: Config) -> list[dict[str, Any]]:
        return [self.defaults.get(f"{selector} {config[selector]}", {}) for selector in self.schema.conditional]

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
        return self.fault(config) or self.schema.broken_limit(config)

    def fault(self, config: Config) -> str | None:
        """Why this configuration is invalid, whatever the sweep's `limits`."""
        if rule := self.schema.broken_rule(config):
            return rule
        measures = self.schema.measures
        # Constraints that need a measurement come last, since a cheap one may spare that work.
        for index, constraint in sorted(enumerate(self.constraints), key=lambda c: bool(c[1].names & {*measures})):
            with self.document.blame("constraints", index):
                measured = {name: measure(config) for name, measure in measures.items() if name in constraint.names}
                if constraint.holds({**self.schema.constants, **config, **measured}) is False:
                    found = "".join(f" ({name} was {value:,})" for name, value in measured.items())
                    return f"the constraint `{constraint.text}` does not hold{found}"
        return None

    def _case_for(self, parameter: Parameter, params: dict[str, Any]) -> Case | None:
        """The first case that applies, given the parameters drawn so far. None if the trial lacks the parameter."""
        common = ChainMap(params, self.defaults[COMMON])
        brought = [by_value.get(common[selector], {}) for selector, by_value in self.schema.conditional.items()]
        if not any(parameter.name in declarations for declarations in (self.schema.common, *brought)):
            return None
        for case in parameter.cases:
            if case.when is None:
                return case
            with self.document.blame(*case.key, "when"):
                values = ChainMap(common, *self._brought_defaults(common), dict(self.schema.constants))
                if case.when.holds(values):
                    return case
        return None
