"""Turns `parameters` and `constraints` into a space, and refuses one that cannot be searched."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from hpo.config.document import Document
from hpo.config.expressions import Expression
from hpo.config.parameters import Parameter, ParameterReader
from hpo.config.settings import Settings
from hpo.config.space import MEASURED, Measure, Point, Space
from hpo.core.errors import suggest
from hpo.core.hyperparameter import REQUIRED, Declarations, Hyperparameter, declare, defaults_of
from hpo.models.architectures import FAMILIES, TIMM
from hpo.vision.hyperparameters import OPTIMIZERS, TRAINING

ENUMERABLE = 50_000
"""A space up to this size is searched point by point where random draws find nothing."""
DRAWS = 2_000


def possible_values(document: Document, settings: Settings, name: str) -> list[Any]:
    """What `model` or `optimizer` can be. All other parameters depend on these two."""
    declared = TRAINING[name]
    if name not in settings.parameters:
        return [declared.default]
    entry = settings.parameters[name]
    cases = ParameterReader(document, [declared], None).read(name, entry).cases
    last = entry.get("cases", [entry])[-1] if isinstance(entry, dict) else None
    fallback = [declared.default] if isinstance(last, dict) and "when" in last else []
    return list(dict.fromkeys([*(value for case in cases for value in case.domain), *fallback]))


def build_space(
    document: Document,
    settings: Settings,
    *,
    describe: Callable[[str], Declarations],
    image_size: int,
    measure: Measure,
) -> Space:
    """`describe` gives a model's hyperparameters."""
    with document.blame("parameters", "model"):
        models = {model: describe(model) for model in possible_values(document, settings, "model")}
    optimizers = {name: OPTIMIZERS[name] for name in possible_values(document, settings, "optimizer")}
    owners = {
        "training": TRAINING,
        **{f"optimizer {name}": declarations for name, declarations in optimizers.items()},
        **{f"model {name}": declarations for name, declarations in models.items()},
    }
    declared: dict[str, list[Hyperparameter]] = defaultdict(list)
    for owner, declarations in owners.items():
        for name, hyperparameter in declarations.items():
            declared[name].append(hyperparameter)
            if hyperparameter.default is REQUIRED and name not in settings.parameters:
                raise document.error(("parameters",), f"The {owner} needs '{name}', which has no default. Add it.")
    known = {name: each[0] for name, each in declared.items()}
    known |= declare(replace(TRAINING["model"], choices=tuple(models)), Hyperparameter("image_size", int, 0))

    parameters = {}
    for name, entry in settings.parameters.items():
        if name not in declared:
            raise document.error(("parameters", name), _unknown(name, declared, [*models, *optimizers]))
        parameters[name] = ParameterReader(document, declared[name], known).read(name, entry)
    sized_twice = [parameters.get(name) for name in ("mlp_dim", "mlp_ratio")]
    if all(parameter and not parameter.needs for parameter in sized_twice):
        raise document.error(("parameters", "mlp_dim"), "This takes the place of mlp_ratio. Remove one of the two.")

    constraints = []
    for index, text in enumerate(settings.constraints):
        with document.blame("constraints", index):
            constraints.append(Expression(text, known | declare(*(Hyperparameter(n, int, 0) for n in MEASURED))))

    defaults = {owner: defaults_of(declarations) for owner, declarations in owners.items()}
    space = Space(document, _in_order(document, parameters), tuple(constraints), models, defaults, image_size, measure)
    _require_searchable(space, settings)
    return space


def candidates(space: Space, rng: random.Random) -> Iterator[Point]:
    """Random points and then, if there are few enough, all of them."""
    yield from (space.sample(rng) for _ in range(int(min(DRAWS, 4 * space.size))))
    if space.size <= ENUMERABLE:
        yield from space.points()


def start_candidates(space: Space, rng: random.Random) -> Iterator[Point]:
    return (space.sample(rng, start=True) for _ in range(int(min(DRAWS, 20 * space.size))))


def _unknown(name: str, declared: Iterable[str], in_use: list[str]) -> str:
    if owners := [owner for owner, own in {**FAMILIES, "timm models": TIMM, **OPTIMIZERS}.items() if name in own]:
        return f"This is a setting of {', '.join(owners)}, and the sweep uses only {', '.join(in_use)}. Remove it."
    if name in ("image_size", "channels"):
        return "This is the same for all trials. Move it to `data`."
    return f"unknown parameter. {suggest({'learning_rate': 'lr'}.get(name, name), declared)}"


def _in_order(document: Document, parameters: dict[str, Parameter]) -> tuple[Parameter, ...]:
    def needs(parameter: Parameter) -> list[str]:
        owned = not {parameter.name, *parameter.needs} <= {*TRAINING, "image_size"}
        wanted = parameter.needs | ({"model", "optimizer"} - {parameter.name} if owned else set())
        return [name for name in parameters if name in wanted]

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


def _require_searchable(space: Space, settings: Settings) -> None:
    if settings.search.sampler == "grid":
        for case in (case for parameter in space.parameters for case in parameter.cases):
            if case.domain.size == math.inf:
                raise space.document.error(case.key, "A grid cannot cover a continuous range. Add `q`, or list values.")
    _require_valid(space, candidates(space, random.Random(0)), "The space has no valid point")
    if space.has_start:
        _require_valid(space, start_candidates(space, random.Random(0)), "The `start` values are not valid together")


def _require_valid(space: Space, points: Iterator[Point], complaint: str) -> None:
    first = None
    for point in points:
        reason = space.rejection(point.config)
        if reason is None:
            return
        first = first or reason
    assert first is not None
    culprit = first.split()[0]
    if first.startswith("the constraint"):
        key: tuple[str, ...] = ("constraints",)
    else:
        key = ("parameters", culprit) if ("parameters", culprit) in space.document.places else ("parameters",)
    raise space.document.error(key, f"{complaint}: for example, {first}. Change the ranges or the constraints.")
