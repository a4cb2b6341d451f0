"""Turns `parameters` and `constraints` into a space, and refuses one that cannot be searched."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any

from hpo.config.document import Document
from hpo.config.domains import Choice
from hpo.config.expressions import Expression
from hpo.config.parameters import NO_START, Case, Parameter, ParameterReader
from hpo.config.settings import Settings
from hpo.config.space import COMMON, Point, Space
from hpo.core.errors import suggest
from hpo.core.hyperparameter import REQUIRED, Config, Hyperparameter, as_number, declare, defaults_of
from hpo.core.task import ParameterSchema

ENUMERABLE = 50_000
"""A space up to this size is searched point by point where random draws find nothing."""
DRAWS, DRAWS_IN_A_LARGER_SPACE = 2_000, 50_000
_SECONDS_TO_FIND_A_VALID_POINT = 8
_DRAWS_FOR_A_LISTED_POINT, _DRAWS_FOR_THE_SMALLEST = 20, 200


def possible_values(document: Document, settings: Settings, declared: Hyperparameter) -> list[Any]:
    """The values that a parameter with listed values, such as `model`, can take in this sweep."""
    if declared.name not in settings.parameters:
        return [declared.default]
    entry = settings.parameters[declared.name]
    cases = ParameterReader(document, [declared], None).read(declared.name, entry).cases
    last = entry.get("cases", [entry])[-1] if isinstance(entry, dict) else None
    fallback = [declared.default] if isinstance(last, dict) and "when" in last else []
    return list(dict.fromkeys([*(value for case in cases for value in case.domain), *fallback]))


def build_space(document: Document, settings: Settings, schema: ParameterSchema) -> Space:
    """Reads `parameters` and `constraints` against the hyperparameters that the task declares."""
    groups = {COMMON: schema.common}
    for selector, by_value in schema.conditional.items():
        groups |= {f"{selector} {value}": declarations for value, declarations in by_value.items()}
    declared: dict[str, list[Hyperparameter]] = defaultdict(list)
    for group, declarations in groups.items():
        for name, hyperparameter in declarations.items():
            declared[name].append(hyperparameter)
            if hyperparameter.default is REQUIRED and name not in settings.parameters:
                raise document.error(("parameters",), f"The {group} needs '{name}', which has no default. Add it.")
    known = {name: each[0] for name, each in declared.items()} | _integers(schema.constants)
    known |= {name: replace(known[name], choices=values) for name, values in schema.choices.items()}

    parameters = {}
    for name, entry in settings.parameters.items():
        if name not in declared:
            message = schema.explain_unknown(name) or f"unknown parameter. {suggest(name, declared)}"
            raise document.error(("parameters", name), message)
        parameters[name] = ParameterReader(document, declared[name], known).read(name, entry)
    for name, other in schema.replaces.items():
        if all(each in parameters and not parameters[each].needs for each in (name, other)):
            raise document.error(("parameters", name), f"This takes the place of {other}. Remove one of the two.")

    constraints = []
    for index, text in enumerate(settings.constraints):
        with document.blame("constraints", index):
            constraints.append(Expression(text, known | _integers(schema.measures)))

    defaults = {group: defaults_of(declarations) for group, declarations in groups.items()}
    space = Space(document, _in_drawing_order(document, parameters, schema), tuple(constraints), schema, defaults)
    if space.has_auto_epochs:
        _require_auto_epochs_possible(document, settings, parameters)
    _require_searchable(space, settings)
    return space


def candidates(space: Space, rng: random.Random) -> Iterator[Point]:
    """Random points and then, if there are few enough, all of them."""
    is_enumerable = space.size <= ENUMERABLE
    draws = int(min(DRAWS, 4 * space.size)) if is_enumerable else DRAWS_IN_A_LARGER_SPACE
    yield from (space.sample(rng) for _ in range(draws))
    if is_enumerable:
        yield from space.points()


def start_candidates(space: Space, rng: random.Random) -> Iterator[Point]:
    """Points with every `start` value, and random values for the other parameters."""
    return (space.sample(rng, start=True) for _ in range(int(min(DRAWS, 20 * space.size))))


def listed_points(space: Space, settings: Settings) -> list[Point | None]:
    """The points of `search.points_to_evaluate`, with None for each that is not in the space.

    A parameter that a point leaves out has its `start` value, or else a random one that is the same in every run.
    """

    def complete(written: dict[str, Any], rng: random.Random) -> Point | None:
        if space.schema.is_define_by_run:
            return Point(written, {})
        points = points_with(written, space, rng)
        return next((p for p in points if written.keys() <= p.params.keys() and space.contains(p.config)), None)

    return [complete(written, random.Random(index)) for index, written in enumerate(settings.search.points_to_evaluate)]


def points_with(written: Config, space: Space, rng: random.Random) -> Iterator[Point]:
    """A few points that have these values wherever they apply, and else `start` values or random ones."""

    def choose(name: str, case: Case) -> Any:
        if name not in written:
            return case.domain.sample(rng) if case.start is NO_START else case.start
        if isinstance(case.domain, Choice):
            return next((value for value in case.domain if value == written[name]), written[name])
        value = as_number(written[name])
        return (int if case.domain.integer else float)(value) if value in case.domain else value

    return (space.draw(choose) for _ in range(_DRAWS_FOR_A_LISTED_POINT))


def _integers(names: Iterable[str]) -> dict[str, Hyperparameter]:
    return declare(*(Hyperparameter(name, int, 0) for name in names))


def _in_drawing_order(
    document: Document, parameters: dict[str, Parameter], schema: ParameterSchema
) -> tuple[Parameter, ...]:
    everywhere, places = {*schema.common, *schema.constants}, {name: index for index, name in enumerate(parameters)}

    def needs(parameter: Parameter) -> list[str]:
        is_conditional = not {parameter.name, *parameter.needs} <= everywhere
        wanted = parameter.needs | ({*schema.conditional} - {parameter.name} if is_conditional else set())
        return sorted((name for name in wanted if name in places), key=places.__getitem__)

    try:
        TopologicalSorter({name: needs(parameter) for name, parameter in parameters.items()}).prepare()
    except CycleError as error:
        circle = error.args[1]
        message = f"The conditions go in a circle: {' -> '.join(circle)}. Remove one of them."
        raise document.error(("parameters", circle[0]), message) from None

    ordered: dict[str, Parameter] = {}

    def place(name: str) -> None:  # Keeps the file's order wherever the conditions allow.
        if name not in ordered:
            for needed in needs(parameters[name]):
                place(needed)
            ordered[name] = parameters[name]

    for name in parameters:
        place(name)
    return tuple(ordered.values())


def _require_auto_epochs_possible(document: Document, settings: Settings, parameters: dict[str, Parameter]) -> None:
    key, epochs = ("parameters", "epochs"), parameters["epochs"]
    if epochs.varies or epochs.needs:
        raise document.error(key, "`auto` holds for all trials or for none. Write `epochs: auto`, or only numbers.")
    if settings.budget.time is None:
        raise document.error(key, "`auto` divides a time budget among the trials. Add one: `budget: {time: 10m}`.")
    if "schedule" in parameters and any(case.domain != Choice(("constant",)) for case in parameters["schedule"].cases):
        raise document.error(
            ("parameters", "schedule"),
            "With `epochs: auto` a trial has no fixed end, so its learning rate stays constant and its weights are "
            "averaged. Remove this, or give `epochs` a number.",
        )


def _require_searchable(space: Space, settings: Settings) -> None:
    if settings.search.sampler == "grid":
        for case in (case for parameter in space.parameters for case in parameter.cases):
            if case.domain.size == math.inf:
                raise space.document.error(case.key, "A grid cannot cover a continuous range. Add `q`, or list values.")
    _require_valid(space, candidates(space, random.Random(0)), "The space has no valid point")
    if space.has_start:
        _require_valid(space, start_candidates(space, random.Random(0)), "The `start` values are not valid together")
    if settings.limits:
        _require_within_limits(space, settings)


def _require_within_limits(space: Space, settings: Settings) -> None:
    """Refuses limits that no listed point meets, nor the smallest or the cheapest of some random ones."""
    if any(listed_points(space, settings)):
        return
    valid = (point.config for point in candidates(space, random.Random(0)) if space.fault(point.config) is None)
    configs = list(islice(valid, _DRAWS_FOR_THE_SMALLEST))
    smallest = (min(configs, key=space.schema.measures[quantity]) for quantity in ("num_parameters", "flops"))
    reasons = []
    for config in smallest:
        if (reason := space.schema.broken_limit(config)) is None:
            return
        reasons.append(reason)
    message = (
        f"Even the smallest of {len(configs)} points is over them: {reasons[0]}. Raise them, or add smaller models."
    )
    raise space.document.error(("limits",), message)


def _require_valid(space: Space, points: Iterator[Point], complaint: str) -> None:
    first, give_up_at = None, math.inf
    for tried, point in enumerate(points, start=1):
        reason = space.fault(point.config)
        if reason is None:
            return
        if first is None:  # The clock starts after this point, which may have had to import torch.
            first, give_up_at = reason, time.monotonic() + _SECONDS_TO_FIND_A_VALID_POINT
        if time.monotonic() > give_up_at:
            complaint += f", as far as {tried:,} tries in {_SECONDS_TO_FIND_A_VALID_POINT} s can tell"
            break
    assert first is not None
    culprit = first.split()[0]
    if first.startswith("the constraint"):
        key: tuple[str, ...] = ("constraints",)
    else:
        key = ("parameters", culprit) if ("parameters", culprit) in space.document.places else ("parameters",)
    raise space.document.error(key, f"{complaint}: for example, {first}. Change the ranges or the constraints.")
