"""Trials and the sweep's record as the JSON of format 1."""

import json
from dataclasses import is_dataclass
from typing import Any

from hpo.domain.record import DataRecord, Lesson, SweepRecord, SweepState
from hpo.domain.trial import EpochResult, Evaluation, Trial, TrialState


def encode(record: Trial | SweepRecord) -> str:
    return json.dumps(record, default=_fields, separators=(",", ":"))


def _fields(value: object) -> dict[str, Any]:
    assert is_dataclass(value)
    return vars(value)


def decode_trial(text: str) -> Trial:
    fields = json.loads(text)
    fields["state"] = TrialState(fields["state"])
    fields["history"] = tuple(EpochResult(**result) for result in fields["history"])
    fields["test"] = fields["test"] and Evaluation(**fields["test"])
    return Trial(**fields)


def decode_sweep(text: str) -> SweepRecord:
    fields = json.loads(text)
    fields["lessons"] = [Lesson(**lesson) for lesson in fields.get("lessons", ())]
    return SweepRecord(**{**fields, "state": SweepState(fields["state"]), "data": DataRecord(**fields["data"])})
