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

from hpo.data.image_set import ImageSet
from hpo.data.loading import load
from hpo.domain.record import DataRecord, Lesson, SweepRecord
from hpo.spec.building import build_space, possible_values
from hpo.spec.document import Document, document_of, read_document
from hpo.spec.schema import Settings, parse_settings
from hpo.spec.space import Space
from hpo.store.folder import StrPath
from hpo.sweep.observer import Observer
from hpo.sweep.warm_start import read_lessons
from hpo.sweep.workshop import Workshop

_LIBRARIES = ("vision-hpo", "torch", "ray", "optuna", "mlflow")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    space: Space
    images: ImageSet
    workshop: Workshop
    lessons: list[Lesson]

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


def make_plan(document: Document, settings: Settings, observer: Observer, output: StrPath | None = None) -> Plan:
    source = settings.data.source(document.folder)
    with document.blame("data", "path" if source.path else "root" if source.root else "dataset"):
        images = load(source, observer.track)
    with document.blame("parameters", "model"):
        workshop = Workshop(images, possible_values(document, settings, "model"), document.folder)
    space = build_space(
        document, settings, describe=workshop.describe, image_size=images.image_size, measure=workshop.measure
    )
    for warning in images.warnings:
        observer.warn(warning)
    return Plan(settings, space, images, workshop, read_lessons(document, settings, space, output))
