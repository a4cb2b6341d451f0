"""The plan of a run: every input read and checked, before anything is written."""

import os
import platform
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hpo.config.building import build_space, listed_points
from hpo.config.document import Document, document_of, read_document
from hpo.config.nesting import flatten_parameters
from hpo.config.secrets import redact
from hpo.config.settings import Data, Settings, parse_reference, parse_settings
from hpo.config.space import Point, Space
from hpo.config.tune_spaces import is_grid
from hpo.core.errors import InputError
from hpo.core.hyperparameter import Config
from hpo.core.task import Task
from hpo.core.trial import Trial, TrialState, full_length
from hpo.search.samplers.searcher import Searcher
from hpo.search.samplers.warm_start import select_warm_start_trials
from hpo.search.schedulers.decisions import Start
from hpo.search.schedulers.scheduler import create_scheduler
from hpo.storage.folder import LEDGER, StrPath, find_sweep, output_folder
from hpo.storage.ledger import Ledger
from hpo.storage.records import CaseRecord, SweepRecord, WarmStartTrial
from hpo.sweep.budget_advice import advice_from_estimates
from hpo.sweep.reporter import ProgressReporter, Track
from hpo.sweep.tasks import check_metrics, create_task
from hpo.tracking import databricks

_LIBRARIES = ("vision-hpo", "torch", "ray", "optuna", "mlflow")
_PREVIEWED_TRIALS = 5


@dataclass(frozen=True)
class Plan:
    settings: Settings
    space: Space
    task: Task
    warm_start_trials: list[WarmStartTrial]
    data_defaults: dict[str, Any]

    @property
    def tracking_uri(self) -> str | None:
        """The tracking server, with its credentials. None is the store in the output folder."""
        return tracking_uri_of(self.settings)

    def has_workers_for(self, edited: "Plan") -> bool:
        """Whether the workers and the mirror that were started for this plan can carry out the other."""

        def started_with(plan: Plan) -> tuple[object, ...]:
            task, settings = plan.task, plan.settings
            code = {name: each.digest for name, each in task.code.items()}
            return (
                task.worker_settings,
                task.record.fingerprint,
                code,
                settings.metric,
                settings.resources,
                settings.tracking,
            )

        return started_with(self) == started_with(edited)

    def describe_task(self) -> str:
        return f"{'Data' if self.settings.data else self.task.record.kind.capitalize()} {self.task.record.description}"

    def record(self) -> SweepRecord:
        """The record of a sweep that starts now."""
        tracking = self.settings.tracking.model_copy(update={"uri": self.tracking_uri and redact(self.tracking_uri)})
        return SweepRecord(
            uuid=uuid.uuid4().hex,
            settings=self.settings.model_copy(update={"tracking": tracking}),
            search_space={
                parameter.name: [
                    CaseRecord(case.domain, case.when.text if case.when else None) for case in parameter.cases
                ]
                for parameter in self.space.parameters
                if parameter.varies
            },
            defaults=self.space.defaults,
            task=self.task.record,
            versions=library_versions(),
            created_at=time.time(),
            warm_start_trials=self.warm_start_trials,
            unfinished_can_win=self.settings.budget.time is not None,
            data_defaults=self.data_defaults,
        )


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}


def tracking_uri_of(settings: Settings) -> str | None:
    return settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


def read_sweep(sweep: StrPath | Mapping[str, Any] | Document, overrides: Iterable[str]) -> tuple[Document, Settings]:
    """Reads a sweep file or a dict, as far as that is possible without its data or its code."""
    if isinstance(sweep, Mapping):
        sweep = document_of(sweep)
    document = sweep if isinstance(sweep, Document) else read_document(Path(sweep))
    for assignment in overrides:
        if assignment.lstrip().startswith("parameters."):
            _import_parameters(document)
        document.override(assignment)
    _import_parameters(document)
    if document.data.get("train") or document.data.get("command"):
        flatten_parameters(document)
    if is_grid(document.data.get("parameters")) and isinstance(search := document.data.get("search") or {}, dict):
        document.data["search"] = {"sampler": "grid", **search}
    return document, check_metrics(document, parse_settings(document))


def _import_parameters(document: Document) -> None:
    """Puts the dict that `parameters: file.py:name` names in its place."""
    if isinstance(named := document.data.get("parameters"), str):
        from hpo.function.source import FunctionSource

        with document.blame("parameters"):
            document.parameters_from = parse_reference(named)
            document.data["parameters"] = FunctionSource.read(document.parameters_from, document.folder).search_space()


def make_plan(
    document: Document,
    settings: Settings,
    reporter: ProgressReporter,
    output: StrPath | None = None,
    *,
    track: Track | None = None,
) -> Plan:
    """`track` takes the place of the reporter's."""
    databricks.require_usable(document, settings.tracking, tracking_uri_of(settings) or "")
    own = Ledger(output_folder(output) / settings.name)
    earlier = own if any(trial.history for trial in own.trials) else None
    settings, data_defaults = _with_data_defaults(settings, earlier)
    task = create_task(document, settings, track or reporter.track, reporter, earlier)
    space = build_space(document, settings, task.parameters)
    for index, point in enumerate(listed_points(space, settings)):
        if point is None:  # No error, so that `--set` can narrow the space of a file that lists points.
            message = "This is not a valid point of `parameters`, so it is skipped."
            reporter.warn(str(document.error(("search", "points_to_evaluate", index), message)))
    Searcher(settings, space)  # Refuses a sampler of the user's that cannot be loaded.
    return Plan(settings, space, task, _read_warm_start(document, settings, space, own), data_defaults)


def _with_data_defaults(settings: Settings, earlier: Ledger | None) -> tuple[Settings, dict[str, Any]]:
    """Fills in the keys of `data` by which a sweep that has scores began to read its images. Also returns those."""
    if settings.data is None:
        return settings, {}
    defaults = {"resize": "squash", **({"duplicates": "group"} if settings.data.path else {})}
    defaults |= earlier.sweep.data_defaults if earlier else {}
    keys = defaults | settings.data.model_dump(exclude_unset=True, exclude_none=True)
    return settings.model_copy(update={"data": Data.model_validate(keys)}), {name: keys[name] for name in defaults}


def _read_warm_start(document: Document, settings: Settings, space: Space, own: Ledger) -> list[WarmStartTrial]:
    """A sweep keeps the warm start that it began with, whatever becomes of the earlier sweep's folder."""
    if (named := settings.search.warm_start) is None:
        return []
    if own.exists and own.sweep.settings.search.warm_start == named:
        return own.sweep.warm_start_trials
    with document.blame("search", "warm_start"):
        beside = document.folder / Path(named).expanduser()
        earlier = Ledger(find_sweep(beside if (beside / LEDGER).is_file() else named, own.folder.parent))
        if own.exists and earlier.sweep.uuid == own.sweep.uuid:
            raise InputError("This is the sweep itself. Give the new one another name, with --set name=NEW_NAME.")
        if not (selected := select_warm_start_trials(earlier.trials, earlier.sweep.metric, space.varied)):
            raise InputError(
                f"{earlier.folder} has no trained trial with any of the parameters that are searched here "
                f"({', '.join(space.varied)}). Name another sweep, or remove this line."
            )
    return selected


@dataclass(frozen=True)
class Preview:
    """What `check` shows beyond the plan itself."""

    samples: list[tuple[Point, dict[str, float | None]]]
    """The first trials, each with the task's measures. One that cannot be found without training is None."""
    early_stopping: str
    resources: str
    budget_advice: str | None


def preview(plan: Plan) -> Preview:
    from hpo.engine.resources import resolve_resources, this_machine

    nodes = this_machine()
    resources = resolve_resources(plan.settings.resources, nodes, plan.space.document)
    scheduler = create_scheduler(plan.settings, plan.space, plan.warm_start_trials)
    trials, samples = list[Trial](), []
    while len(trials) < _PREVIEWED_TRIALS:
        if not isinstance(decision := scheduler.decide(trials, seconds_left=plan.settings.budget.time), Start):
            break
        point = decision.point
        trials.append(Trial(len(trials), point.params, point.config, seed=0, state=TrialState.RUNNING))
        measures = {name: each for name, each in plan.task.parameters.measures.items() if name != "latency_ms"}
        samples.append((point, {name: _try_measure(measure, point.config) for name, measure in measures.items()}))
    advice = advice_from_estimates(plan.settings, plan.space, plan.task, resources.cpus, resources.gpus)
    early_stopping = scheduler.describe(full_length(samples[0][0].config))
    return Preview(samples, early_stopping, resources.describe(nodes), advice)


def _try_measure(measure: Callable[[Config], float], config: Config) -> float | None:
    try:
        return measure(config)
    except InputError:
        return None
