"""Everything that is settled, and every input that is checked, before anything is written."""

import os
import platform
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hpo.config.building import build_space, possible_values
from hpo.config.document import Document, document_of, read_document
from hpo.config.settings import Settings, parse_settings
from hpo.config.space import MEASURED, Point, Space
from hpo.core.errors import InputError
from hpo.core.trial import Trial, TrialState
from hpo.search.samplers.warm_start import lessons_of
from hpo.search.schedulers.rungs import rung_epochs
from hpo.search.schedulers.scheduler import Scheduler, Start
from hpo.storage.folder import LEDGER, StrPath, find_sweep, output_folder
from hpo.storage.ledger import Ledger
from hpo.storage.records import DataRecord, SweepRecord, WarmStartTrial
from hpo.sweep.reporter import ProgressReporter
from hpo.vision.data.image_set import ImageSet
from hpo.vision.data.loading import load
from hpo.vision.model_factory import ModelFactory

_LIBRARIES = ("vision-hpo", "torch", "ray", "optuna", "mlflow")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    space: Space
    images: ImageSet
    model_factory: ModelFactory
    lessons: list[WarmStartTrial]

    @property
    def tracking_uri(self) -> str | None:
        """With its credentials. None is the store in the output folder."""
        return self.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None

    def record(self) -> SweepRecord:
        """The record of a sweep that starts now."""
        tracking = self.settings.tracking.model_copy(update={"uri": self.tracking_uri})
        return SweepRecord(
            uuid=uuid.uuid4().hex,
            settings=self.settings.model_copy(update={"tracking": tracking}).resolved(),
            varied=self.space.varied,
            defaults=self.space.defaults,
            data=DataRecord(self.images.describe(), self.images.fingerprint, self.images.classes),
            versions={"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
            created_at=time.time(),
            trial_limit=self.settings.trial_limit,
            lessons=self.lessons,
        )


def read_sweep(sweep: StrPath | Mapping[str, Any], overrides: Iterable[str]) -> tuple[Document, Settings]:
    document = document_of(sweep) if isinstance(sweep, Mapping) else read_document(Path(sweep))
    for assignment in overrides:
        document.override(assignment)
    return document, parse_settings(document)


def make_plan(
    document: Document, settings: Settings, reporter: ProgressReporter, output: StrPath | None = None
) -> Plan:
    source = settings.data.source(document.folder)
    with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
        images = load(source, reporter.track)
    with document.blame("parameters", "model"):
        model_factory = ModelFactory(images, possible_values(document, settings, "model"), document.folder)
    space = build_space(
        document, settings, describe=model_factory.describe, image_size=images.image_size, measure=model_factory.measure
    )
    for warning in images.warnings:
        reporter.warn(warning)
    return Plan(settings, space, images, model_factory, read_lessons(document, settings, space, output))


def read_lessons(document: Document, settings: Settings, space: Space, output: StrPath | None) -> list[WarmStartTrial]:
    """A sweep keeps the lessons that it began with, whatever becomes of the earlier sweep's folder."""
    if (named := settings.search.warm_start) is None:
        return []
    own = Ledger(output_folder(output) / settings.name)
    if own.exists and own.sweep.settings["search"]["warm_start"] == named:
        return own.sweep.lessons
    with document.blame("search", "warm_start"):
        beside = document.folder / Path(named).expanduser()
        earlier = Ledger(find_sweep(beside if (beside / LEDGER).is_file() else named, output))
        if own.exists and earlier.sweep.uuid == own.sweep.uuid:
            raise InputError("This is the sweep itself. Give the new one another name, with --set name=NEW_NAME.")
        if not (lessons := lessons_of(earlier.trials, earlier.sweep.metric, space.varied)):
            raise InputError(
                f"{earlier.folder} has no trained trial with any of the parameters that are searched here "
                f"({', '.join(space.varied)}). Name another sweep, or remove this line."
            )
    return lessons


_SAMPLES = 5


@dataclass(frozen=True)
class Preview:
    samples: list[tuple[Point, list[int | None]]]
    """The first trials, with their MEASURED sizes where those can be found without real tensors."""
    rungs: list[int]
    """The epochs at which the first trial is compared with the others."""
    resources: str


def preview(plan: Plan) -> Preview:
    from hpo.engine.resources import resolve_resources, this_machine

    nodes = this_machine()
    resources = resolve_resources(plan.settings.resources, nodes, plan.space.document).describe(nodes)
    scheduler, trials, samples = Scheduler(plan.settings, plan.space, plan.lessons), list[Trial](), []
    while len(trials) < _SAMPLES and isinstance(decision := scheduler.decide(trials), Start):
        point = decision.point
        trials.append(Trial(len(trials), point.params, point.config, seed=0, state=TrialState.RUNNING))
        samples.append((point, [_measure(plan, point, quantity) for quantity in MEASURED]))
    return Preview(samples, sorted(set(rung_epochs(scheduler.shares, trials[0].epochs))), resources)


def _measure(plan: Plan, point: Point, quantity: str) -> int | None:
    try:
        return plan.model_factory.measure(point.config, quantity)
    except InputError:
        return None
