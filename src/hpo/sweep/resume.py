"""Continues a stored sweep: brings its ledger in line with today's sweep file and with the files on disk."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from hpo.config.secrets import redact
from hpo.config.settings import UNLEARNING_SAMPLERS
from hpo.config.space import Space
from hpo.config.yaml_lines import flow
from hpo.core.errors import InputError
from hpo.core.formatting import show
from hpo.core.task import Task
from hpo.core.trial import BROKEN, RESUMABLE, Trial, TrialState
from hpo.storage.checkpoints import set_trials_aside
from hpo.storage.folder import output_folder
from hpo.storage.ledger import Ledger
from hpo.storage.records import SweepRecord, SweepState
from hpo.sweep.checkpoint_manager import CheckpointManager
from hpo.sweep.code_versions import CodeVersions
from hpo.sweep.plan import Plan
from hpo.sweep.reporter import ProgressReporter


def open_ledger(
    checkpoints: CheckpointManager, plan: Plan, code: CodeVersions, reporter: ProgressReporter
) -> tuple[Space, int]:
    """Returns the space with the sweep's own defaults, and how many failed trials get another go."""
    ledger, wanted, space = checkpoints.ledger, plan.record(), plan.space
    if not ledger.exists:
        if moved := set_trials_aside(ledger.folder):
            reporter.warn(
                f"The ledger is missing or empty, so the sweep starts anew. The old checkpoints are in {moved}."
            )
        code.keep_copies()
        ledger.write(sweep=wanted)
        return space, 0

    before = ledger.sweep
    space = space.with_defaults(before.defaults)
    trials = [
        checkpoints.with_saved_results(t).paused_or_completed() if t.state in RESUMABLE else t for t in ledger.trials
    ]
    edited = require_continuable(ledger, plan, code, trials)
    code.keep_copies()
    trials = [_placed_in(space, plan.task, code.with_code_digest(trial)) for trial in trials]
    trials = [replace(trial, test=None) if trial.test and trial.test.cut_short else trial for trial in trials]
    retried = [] if before.state is SweepState.FINISHED else before.failing
    trials = [_without_failure(trial) if trial.number in retried else trial for trial in trials]
    for trial in trials:
        if code.is_outdated(trial) and trial.replica_of is None and (trial.number in retried or not trial.history):
            # It has no score to keep, and the edit may be what mends it.
            ledger.checkpoints.forget_progress(trial.number)
            anew = replace(trial, history=(), done=False, measurements={}, code_digest=code.todays_digest(trial.config))
            anew = _placed_in(space, plan.task, anew)
            trials[trial.number] = anew.paused_or_completed() if anew.state not in BROKEN else anew

    reporter.note(f"Continuing with {len(trials)} trials and {sum(t.epochs_done for t in trials):.0f} finished epochs.")
    _announce_changes(before, wanted, trials, reporter)
    if edited:
        reporter.note(f"Changed the code in {', '.join(edited)}, as accept_code allows")

    kept = {name: getattr(before, name) for name in ("uuid", "created_at", "seconds", "mlflow_run_id", "state")}
    changed = [trial for trial, old in zip(trials, ledger.trials, strict=True) if trial != old]
    task = replace(wanted.task, inputs={**before.task.inputs, **wanted.task.inputs})
    ledger.write(*changed, sweep=replace(wanted, task=task, defaults=space.defaults, **kept).with_domains_of(trials))
    checkpoints.trim(ledger.checkpoints.trials_on_disk())
    return space, len(retried)


def require_continuable(ledger: Ledger, plan: Plan, code: CodeVersions, trials: Sequence[Trial]) -> list[str]:
    """Raises unless the sweep can go on under this plan. Returns the files of code whose edits it accepts."""
    before, space = ledger.sweep, plan.space.with_defaults(ledger.sweep.defaults)
    require_compatible(before, plan.record(), space, trials, ledger.folder)
    _require_same_inputs(before, plan, trials)
    return code.review(before, trials, space.document, plan.settings.accept_code)


def record_edit(ledger: Ledger, plan: Plan, reporter: ProgressReporter) -> Space:
    """Enters an edit that leaves the task as it is in a running sweep's ledger, and returns the new space."""
    before, wanted, space = ledger.sweep, plan.record(), plan.space.with_defaults(ledger.sweep.defaults)
    trials = [_placed_in(space, plan.task, trial) for trial in ledger.trials]
    _announce_changes(before, wanted, trials, reporter)
    taken = {
        name: getattr(wanted, name) for name in ("settings", "search_space", "warm_start_trials", "unfinished_can_win")
    }
    changed = [trial for trial, old in zip(trials, ledger.trials, strict=True) if trial != old]
    ledger.write(*changed, sweep=replace(before, defaults=space.defaults, **taken).with_domains_of(trials))
    return space


def _placed_in(space: Space, task: Task, trial: Trial) -> Trial:
    if not space.contains(trial.config):
        return replace(trial, in_space=trial.added)
    measurements = {**trial.measurements, **task.measurements_of(space.complete(trial.config))}
    return replace(trial, in_space=True, measurements=measurements)


def _announce_changes(
    before: SweepRecord, after: SweepRecord, trials: Sequence[Trial], reporter: ProgressReporter
) -> None:
    for change in describe_changes(before.settings.resolved(), after.settings.resolved()):
        reporter.note(f"Changed {change}")
    if outside := [str(trial.number) for trial in trials if not trial.in_space]:
        listed = ", ".join(outside[:20]) + ", ..." * (len(outside) > 20)
        reporter.note(f"{len(outside)} trial(s) are outside the space now, and cannot win: {listed}")


def _without_failure(trial: Trial) -> Trial:
    """A failure that halted the sweep uses no budget: the trial is tried again, or else not counted."""
    if trial.in_space:
        return replace(trial, state=TrialState.PAUSED, error=None).paused_or_completed()
    return replace(trial, exclude_from_budget=True)


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [f"{key}: {_show(old)} -> {_show(new)}" for key, old, new in _differences(before, after) if key != "name"]


def require_compatible(
    before: SweepRecord, after: SweepRecord, space: Space, trials: Sequence[Trial], folder: Path
) -> None:
    """Refuses a change after which the earlier scores would no longer compare with the new ones."""

    def refusal(key: str, change: str, more: str = "") -> InputError:
        return space.document.error(
            tuple(key.split(".")),
            f"{change}, so new trials would not compare with those that sweep '{after.settings.name}' has. "
            "Either restore it to continue that sweep, or start a new one with --set name=NEW_NAME." + more,
        )

    trained = [trial for trial in trials if trial.history or trial.state is TrialState.RUNNING]
    if not trained:
        return  # There is no score to protect, and the change may be what mends a failing sweep.
    old_settings, new_settings = before.settings.resolved(), after.settings.resolved()
    if before.task.fingerprint != after.task.fingerprint:
        task_keys = [
            {key: each.get(key) for key in ("train", "command", "data")} for each in (old_settings, new_settings)
        ]
        offer = _warm_start_offer(before, after, space, folder)
        for key, old, new in _differences(*task_keys):
            raise refusal(key, f"This was {_show(old)} and is now {_show(new)}", offer)
        raise refusal("data", f"The images or their labels have changed (they were {before.task.description})", offer)
    if before.metric.name != after.metric.name:
        raise refusal("metric", f"This was {before.metric.name} and is now {after.metric.name}")
    if before.metric != after.metric:
        raise refusal("metric", f"The mode of {after.metric.name} has changed")
    for name in (objective.name for objective in after.objectives[1:]):
        values = (r.metrics.get(name, trial.measurements.get(name)) for trial in trained for r in trial.history)
        if not all(isinstance(value, int | float) for value in values):
            raise refusal("metric", f"The earlier trials' {name} was not measured")

    parameters = {parameter.name: parameter for parameter in space.parameters}
    for name in {**before.settings.parameters, **parameters}:
        holders = [trial.config for trial in trained if trial.in_space and not trial.added and name in trial.config]
        if name in before.search_space or not holders:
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


def _warm_start_offer(before: SweepRecord, after: SweepRecord, space: Space, folder: Path) -> str:
    """The line that starts a new sweep which learns from the one in `folder`. Empty if it could learn nothing."""
    if not set(before.varied) & set(space.varied):
        return ""
    name = next(name for number in count(2) if not (folder.parent / (name := f"{folder.name}-{number}")).exists())
    changes = {"name": name, "search.warm_start": folder.name}
    changes |= {"search.sampler": "auto"} if after.settings.search.sampler in UNLEARNING_SAMPLERS else {}
    assignments = [f"{key}={flow(value)}" for key, value in changes.items()]
    offer = "\nThe new one can learn from this one's trials"
    if not Path(space.document.origin).is_file():
        return f"{offer}, with {' and '.join(assignments)}."
    kept = [each for each in space.document.overrides if each.partition("=")[0].strip() not in changes]
    output = [] if folder.parent == output_folder() else ["--output", str(folder.parent)]
    options = (word for each in (*kept, *assignments) for word in ("--set", redact(each)))
    return f"{offer}:\n  {shlex.join(['hpo', 'run', space.document.origin, *output, *options])}"


def _require_same_inputs(before: SweepRecord, plan: Plan, trials: Sequence[Trial]) -> None:
    """Refuses pretrained weights that have changed since a trial started from them."""
    used = {name for trial in trials if trial.history for name in plan.task.inputs_of(trial.config)}
    for name, digest in plan.task.record.inputs.items():
        if name in used - plan.task.code.keys() and before.task.inputs.get(name, digest) != digest:
            raise plan.space.document.error(
                ("parameters", "model"),
                f"The {name} have changed since they produced the scores of sweep '{before.settings.name}'. Either "
                "restore them, or start a new sweep with --set name=NEW_NAME. To go on with both, restore them and "
                "list the new ones too, under another path.",
            )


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
