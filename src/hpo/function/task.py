"""A user's training function, class trainable or Optuna objective as a sweep's task."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from hpo.config.document import Document
from hpo.config.domains import Choice, Range
from hpo.config.parameters import Parameter, ParameterReader
from hpo.config.settings import MetricSetting, Settings
from hpo.core.hashing import digest
from hpo.core.hyperparameter import UNSET, Config, Hyperparameter
from hpo.core.task import FUNCTION, Cluster, JobRunner, ParameterSchema, RunnerFactory, TaskRecord, WorkerResources
from hpo.core.trial import AUTO, Evaluation
from hpo.function.settings import StudySettings, WorkerSettings
from hpo.function.source import FunctionSource, Inspection
from hpo.user_code.source_code import SourceCode

_EPOCHS = Hyperparameter("epochs", int, UNSET, "It is the number of reports in a full trial.", low=1, high=1_000_000)
_METRIC_EXAMPLE = "{name: %s, mode: min}, or `mode: max` if higher is better"
_OBJECTIVE_SAMPLERS = ("auto", "tpe", "gp", "random")


def resolve_metrics(document: Document, settings: Settings) -> tuple[MetricSetting, ...]:
    """A function's metrics can have any name, so the sweep file must give each with its direction."""
    if not settings.metric:
        example = _METRIC_EXAMPLE % "loss"
        raise document.error(("metric",), f"Name the metric that your code reports. Add `metric:` with {example}.")
    for metric in settings.metric:
        if metric.mode is None:
            raise document.error(("metric",), f"'{metric.name}' needs a mode. Write {_METRIC_EXAMPLE % metric.name}.")
    if len({metric.name for metric in settings.metric}) < len(settings.metric):
        raise document.error(("metric",), "A metric is listed twice. Remove one.")
    return settings.metric


def read_parameters(
    document: Document, settings: Settings, warn: Callable[[str], None]
) -> tuple[dict[str, Hyperparameter], list[Parameter]]:
    """The parameters of the user's own code, which may have any names, and their declarations."""
    if settings.tracking.register_as:
        raise document.error(
            ("tracking", "register"),
            "hpo does not load your code's checkpoints, so it has no model to register. Remove this. The best "
            "checkpoints are logged as artifacts.",
        )
    if str(settings.parameters.get("epochs")).lower() == AUTO:
        raise document.error(
            ("parameters", "epochs"), "`auto` is for image sweeps, since your code sets its own length. Give a number."
        )
    declared = {name: Hyperparameter(name, None, UNSET, range_kind=float) for name in settings.parameters}
    declared |= {"epochs": _EPOCHS} if "epochs" in declared else {}
    parameters = [
        ParameterReader(document, [declared[name]], None).read(name, entry)
        for name, entry in settings.parameters.items()
    ]
    for warning in _ranges_that_look_whole(parameters, document):
        warn(warning)
    return declared, parameters


class OwnCodeTask:
    """What a function and a command share: they fetch their own data, and save their own weights."""

    has_test_split = False
    saves_every_result = False
    trials_keep_their_code = False
    code: dict[str, SourceCode]

    def prepare(self, note: Callable[[str], None]) -> None:
        """There is nothing to fetch."""

    def files_to_keep(self) -> Mapping[str, bytes]:
        return {}

    def inputs_of(self, config: Config) -> list[str]:
        return list(self.code)

    def measurements_of(self, config: Config) -> dict[str, float]:
        return {}

    def with_paths(self, test: Evaluation) -> Evaluation:
        return test

    def estimate_epoch_seconds(self, config: Config, cpus: float, gpus: float) -> None:
        """Only running the code tells how long it takes."""


class FunctionTask(OwnCodeTask):
    def __init__(self, document: Document, settings: Settings, warn: Callable[[str], None]) -> None:
        """Reads the function's source files, and checks that it can be imported."""
        assert settings.train is not None
        declared, parameters = read_parameters(document, settings, warn)
        with document.blame("train"):
            source = FunctionSource.read(settings.train, document.folder)
            inspection = source.check()
        is_objective = _is_objective(document, settings, source, inspection)
        self.parameters = ParameterSchema(
            declared, choices=dict(listed_texts(parameters)), is_define_by_run=is_objective
        )
        study = _study_settings(document, settings) if is_objective else None
        self.worker_settings = WorkerSettings(source, settings.name, document.nested, study)
        for warning in inspection.warnings:
            warn(warning)
        if inspection.is_class and "epochs" not in declared:
            warn(f"Without `epochs` among the parameters, a trial of {source.name} ends only if a step returns `done`.")
        self.code = {"code": source.code}
        self.record = TaskRecord(FUNCTION, source.name, digest(source.name), source.code.digest)

    def runner_factory(self, cluster: Cluster | None) -> RunnerFactory:
        # The engine sets Tune's variable for itself, and keeps the user's value under the other name.
        changes_folder = os.environ.get("HPO_CHDIR_TO_TRIAL_DIR", os.environ.get("RAY_CHDIR_TO_TRIAL_DIR")) != "0"
        return partial(_create_runner, self.worker_settings, changes_folder)


def _create_runner(settings: WorkerSettings, changes_folder: bool, resources: WorkerResources) -> JobRunner:
    from hpo.function.runner import FunctionRunner  # It imports Ray, which reading a sweep file should not wait for.

    return FunctionRunner(settings, changes_folder, resources)


def _is_objective(document: Document, settings: Settings, source: FunctionSource, inspection: Inspection) -> bool:
    if settings.parameters:
        if inspection.takes_trial and any(b".suggest_" in text for text in source.code.files.values()):
            message = f"{source.name} is an Optuna objective, which draws its own values. Remove this section."
            raise document.error(("parameters",), message)
        return False
    is_written = "parameters" in document.data
    if inspection.takes_trial is False and not is_written:
        raise document.error(("parameters",), f"this section is required, since {source.name} takes a config. Add it.")
    return not is_written if inspection.takes_trial is None else inspection.takes_trial


def _study_settings(document: Document, settings: Settings) -> StudySettings:
    search, why = settings.search, "An Optuna objective draws its values while it runs"
    if search.sampler not in _OBJECTIVE_SAMPLERS:
        raise document.error(("search", "sampler"), f"{why}, with one of: {', '.join(_OBJECTIVE_SAMPLERS)}.")
    if search.warm_start:
        raise document.error(("search", "warm_start"), f"{why}. List good ones in search.points_to_evaluate instead.")
    if settings.constraints:
        raise document.error(("constraints",), f"{why}. Call trial.set_constraint in it instead.")
    if search.early_stopping == "asha":
        message = "An Optuna objective is pruned by the median of its reports. Write `auto` for that, or `none`."
        raise document.error(("search", "early_stopping"), message)
    return StudySettings(search.sampler, prunes=search.early_stopping != "none")


def listed_texts(parameters: list[Parameter]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The values of each parameter that is a choice among texts."""
    for parameter in parameters:
        if parameter.varies and all(isinstance(case.domain, Choice) for case in parameter.cases):
            values: tuple[Any, ...] = tuple(value for case in parameter.cases for value in case.domain)
            if all(isinstance(value, str) for value in values):
                yield parameter.name, values


def _ranges_that_look_whole(parameters: list[Parameter], document: Document) -> Iterator[str]:
    """A range is one of floats unless it says `type: int`, which is easy to forget."""
    for case in (case for parameter in parameters for case in parameter.cases):
        if isinstance(case.domain, Range) and not case.domain.integer and case.domain.low >= 1:
            written = document.value_at(case.key)
            if "type" not in written and all(type(written.get(key, 1)) is int for key in ("min", "max", "q")):
                message = "This range gives floats. Add `type: int` for whole numbers, or `type: float` to keep it."
                yield str(document.error(case.key, message))
