"""What differs between the sweep file that a sweep last ran with and today's."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpo.domain.errors import InputError
from hpo.domain.hyperparameter import show
from hpo.domain.record import SweepRecord
from hpo.domain.trial import Trial
from hpo.spec.space import Space


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {_show(old)} -> {_show(new)}" for key, old, new in _differences(before, after) if key != "name"]


def require_compatible(before: SweepRecord, after: SweepRecord, space: Space, trials: Sequence[Trial]) -> None:
    """Refuses a change after which the earlier scores would no longer compare with the new ones."""

    def refusal(key: str, change: str) -> InputError:
        return space.document.error(
            tuple(key.split(".")),
            f"{change}, so new trials would not compare with those that sweep '{after.settings['name']}' has. "
            "Either restore it to continue that sweep, or start a new one with --set name=NEW_NAME.",
        )

    trained = [trial for trial in trials if trial.history]
    if not trained:
        return  # There is no score to protect, and the change may be what mends a failing sweep.
    if before.metric != after.metric:
        raise refusal("metric", f"This was {before.metric.name} and is now {after.metric.name}")
    for cost in after.objectives[1:]:
        if any(getattr(trial, cost.name) is None for trial in trained):
            raise refusal("metric", f"The earlier trials' {cost.name} was not measured")
    if before.data.fingerprint != after.data.fingerprint:
        for key, old, new in _differences({"data": before.settings["data"]}, {"data": after.settings["data"]}):
            raise refusal(key, f"This was {_show(old)} and is now {_show(new)}")
        raise refusal("data", f"The images or their labels have changed (they were {before.data.description})")

    parameters = {parameter.name: parameter for parameter in space.parameters}
    for name in {**before.settings["parameters"], **parameters}:
        holders = [trial.config for trial in trained if trial.in_space and name in trial.config]
        if name in before.varied or not holders:
            continue
        cases = parameters[name].cases if name in parameters else ()
        may_default = not cases or cases[-1].when is not None
        if not any(
            any(config[name] in case.domain for case in cases)
            or (
                may_default and space.complete({k: v for k, v in config.items() if k != name}).get(name) == config[name]
            )
            for config in holders
        ):
            now = parameters.get(name, "left to its default")
            raise refusal(f"parameters.{name}", f"This was fixed at {show(holders[0][name])} and is now {now}")


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            names = (name for name in {**old, **new} if old.get(name) != new.get(name))
            yield from ((f"{key}.{name}", old.get(name), new.get(name)) for name in names)
        elif old != new:
            yield key, old, new


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False).replace('"', "")
