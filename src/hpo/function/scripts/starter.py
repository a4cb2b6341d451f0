"""The sweep file that does what a Ray Tune or Optuna script's own launch code does."""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpo.config.document import plain_parameters
from hpo.config.tune_spaces import is_tune_space
from hpo.config.yaml_lines import comment, flow, setting, shortest_form
from hpo.core.errors import InputError
from hpo.function.scripts.reading import Script, UnknownValueError, argument, called

_USUAL = {"cpu": 1, "gpu": 0}
"""A script that asks for no more gets the defaults, which give each trial a GPU where there is one."""
_SHORTEST_SECONDS = 60
"""A sweep's time includes starting Ray, which a script's own limit does not."""
_WRAPPERS = ("with_parameters", "with_resources", "partial")


def starter_for_script(path: Path, warn: Callable[[str], None]) -> str:
    script = Script(path)
    tuners = [
        call for call in script.calls("Tuner", "run") if called(call) == "Tuner" or "tune" in ast.unparse(call.func)
    ]
    if studies := script.calls("optimize") if script.calls("create_study") else []:
        lines = _Converter(script, path, warn).optuna(studies[-1])
    elif tuners:
        lines = _Converter(script, path, warn).tune(tuners[-1])
    else:
        raise InputError(
            f"{path} calls none of tune.Tuner, tune.run and study.optimize, so it does not tell what to search. Name "
            f"the script that does, or write a sweep file with `train: {path.name}:NAME` and `metric`."
        )
    return "\n".join([comment(f"The search of {path.name}. `hpo check` on this file shows its plan."), *lines, ""])


class _Converter:
    def __init__(self, script: Script, path: Path, warn: Callable[[str], None]) -> None:
        self._script, self._path, self._warn = script, path, warn
        self._resources: dict[str, Any] = {}

    def optuna(self, launch: ast.Call) -> Iterator[str]:
        study = self._script.calls("create_study")[-1]
        written = argument(study, "directions") or argument(study, "direction")
        directions = (
            _as_list(self._keyword("directions", study) or self._keyword("direction", study)) if written else ["min"]
        )
        if not directions:
            raise InputError(f"{self._path}:{study.lineno}: write the study's direction as 'minimize' or 'maximize'.")
        names = ["value"] if len(directions) == 1 else [f"value_{index}" for index in range(len(directions))]
        metrics = [{"name": name, "mode": mode[:3]} for name, mode in zip(names, directions, strict=True)]
        yield from self._heading(argument(launch, "func", 0))
        yield setting("metric", shortest_form(metrics), "what the objective returns, under any name that you like")
        yield from _budget(self._keyword("n_trials", launch, position=1), self._keyword("timeout", launch))
        points = [self._keyword("params", call, position=0) for call in self._script.calls("enqueue_trial")]
        if not all(points):
            self._warn(
                f"{self._path} enqueues trials that only running it tells. List them in search.points_to_evaluate."
            )
        if any(points):
            yield setting("search", {"points_to_evaluate": list(filter(None, points))})
        for name in ("sampler", "pruner"):
            if written_as := argument(study, name):
                self._warn(
                    f"{self._path}:{written_as.lineno}: the script's own {name} gives way to the `search` section."
                )

    def tune(self, launch: ast.Call) -> Iterator[str]:
        calls = [launch, *self._script.calls("TuneConfig", "RunConfig")]
        # The metric may also be given to the scheduler or the searcher, and its mode then stands beside it.
        every_call = [*calls, *(node for node in ast.walk(self._script.tree) if isinstance(node, ast.Call))]
        named = [call for call in every_call if argument(call, "metric") and argument(call, "mode")][:1]
        names, modes = _as_list(self._keyword("metric", *named)), _as_list(self._keyword("mode", *named))
        yield from self._heading(argument(launch, "trainable", 0) or argument(launch, "run_or_experiment"))
        if names and len(names) == len(modes):
            yield setting("metric", shortest_form([{"name": n, "mode": m} for n, m in zip(names, modes, strict=True)]))
        else:
            self._warn(f"{self._path} does not name its metric with a mode. Fill in `metric`.")
            yield comment("metric: {name: NAME, mode: min}")
        space = argument(launch, "param_space") or argument(launch, "config")
        stop = self._keyword("stop", *calls)
        for name in stop.keys() - {"training_iteration"} if isinstance(stop, dict) else ():
            self._warn(f"{self._path} ends a trial by its {name}, and a sweep does not. See `budget.target`.")
        for scheduler in self._script.calls("PopulationBasedTraining", "PB2"):
            self._warn(
                f"{self._path}:{scheduler.lineno}: a sweep does not mutate its trials. Give their values ranges."
            )
        by_reports = [call for call in every_call if self._keyword("time_attr", call) in (None, "training_iteration")]
        lengths = [
            self._keyword("max_t", *by_reports),
            stop.get("training_iteration") if isinstance(stop, dict) else None,
        ]
        parameters, combinations = self._parameters(space, min(filter(None, lengths), default=None), launch)
        samples = self._keyword("num_samples", *calls) or 1
        yield from _budget(samples * combinations if samples > 0 else None, self._keyword("time_budget_s", *calls))
        asked = self._resources or self._keyword("resources_per_trial", launch) or {}
        if resources := {
            f"{kind.lower()}s_per_trial": n for kind, n in asked.items() if n > _USUAL.get(kind.lower(), n)
        }:
            yield setting("resources", resources)
        yield from parameters

    def _heading(self, trainable: ast.expr | None) -> Iterator[str]:
        yield setting("name", self._path.stem)
        yield setting("train", f"{self._path.absolute()}:{self._trainable_name(trainable)}")

    def _trainable_name(self, node: ast.expr | None) -> str:
        """Looks through what the launch code wraps the trainable in."""
        while node is not None and not (isinstance(node, ast.Name) and self._script.defines(node.id)):
            inner = self._script.follow(node)
            if isinstance(inner, ast.Call) and called(inner) in _WRAPPERS and inner.args:
                if called(inner) == "with_resources":
                    resources = self._keyword("resources", inner, position=1)
                    self._resources = resources if isinstance(resources, dict) else {}
                elif bound := [str(keyword.arg) for keyword in inner.keywords] + list(map(ast.unparse, inner.args[1:])):
                    self._warn(
                        f"{self._path}:{inner.lineno}: the launch code passes {', '.join(bound)} to the trainable, "
                        "and a sweep does not. Unless their defaults will do, bind them at the top level of the "
                        "script, and give that name as `train`."
                    )
                node = inner.args[0]
            elif inner is node:
                break
            else:
                node = inner
        if isinstance(node, ast.Name) and self._script.defines(node.id):
            return node.id
        raise InputError(
            f"{self._path} searches over `{ast.unparse(node) if node else '?'}`, which has no name at the top level "
            "of the file. Give it one there, such as with functools.partial, so that workers can import it."
        )

    def _parameters(self, space: ast.expr | None, epochs: int | None, launch: ast.Call) -> tuple[list[str], int]:
        """The lines of `parameters`, and the number of points in their grid."""
        written = space and self._script.follow(space)
        if not isinstance(written, ast.Dict):
            if isinstance(space, ast.Name) and self._script.defines(space.id):
                return [setting("parameters", f"{self._path.absolute()}:{space.id}")], 1
            raise InputError(
                f"{self._path}:{launch.lineno}: the search space is not a dict that is written out in the script. "
                f"Put it at the top level of a file, and name it as `parameters: {self._path.name}:NAME`."
            )
        for change in self._script.changes_to(space.id) if isinstance(space, ast.Name) else ():
            self._warn(f"{self._path}:{change.lineno}: this later change to the space is left out. Make it by hand.")
        entries, combinations = dict(self._entries(written, "")), 1
        for entry in entries.values():
            combinations *= len(entry.get("grid_search", [0])) if isinstance(entry, dict) else 1
        lines = ["parameters:", *(setting(f"  {flow(name)}", entry) for name, entry in entries.items())]
        if epochs and "epochs" not in entries:
            lines.append(
                setting("  epochs", epochs, "the reports of a full trial, by which the worst are stopped early")
            )
        elif "epochs" not in entries:
            lines.append(
                f"  {comment('epochs: 10  # give the reports of a full trial, and the worst are stopped early')}"
            )
        return lines if entries or epochs else ["parameters: {}"], combinations

    def _entries(self, space: ast.Dict, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, node in zip(space.keys, space.values, strict=True):
            name, inner = str(getattr(key, "value", "**")), self._script.follow(node)
            if key is not None and isinstance(inner, ast.Dict) and inner.keys:
                yield name, dict(self._entries(inner, f"{prefix}{name}."))
                continue
            try:
                if not isinstance(key, ast.Constant):
                    raise UnknownValueError
                value = self._script.value(node)
                value = (
                    value if is_tune_space({name: value}) or not isinstance(value, list | tuple) else {"value": value}
                )
                yield name, plain_parameters({name: value}, str(self._path), for_a_function=True)[name]
            except (UnknownValueError, InputError):
                self._warn(
                    f"{self._path}:{node.lineno}: `{prefix}{name}` is left out, since `{ast.unparse(node)[:80]}` "
                    "cannot be written in a sweep file. If the trainable reads it, add it by hand."
                )

    def _keyword(self, name: str, *calls: ast.Call, position: int | None = None) -> Any:
        """The first known value that one of the calls gives to this argument."""
        for node in filter(None, (argument(call, name, position) for call in calls)):
            with suppress(UnknownValueError):
                return self._script.value(node)
        return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _budget(trials: int | None, seconds: float | None) -> Iterator[str]:
    seconds = seconds and max(seconds, _SHORTEST_SECONDS)
    if budget := {name: value for name, value in {"trials": trials, "time": seconds}.items() if value}:
        yield setting("budget", budget)
