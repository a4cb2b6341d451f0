"""Finds the model that a user names: an export, a weights file, a sweep or an MLflow URI.

What reads a sweep is imported only where one is met, so that serving an export needs none of those libraries.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpo.config.secrets import redact
from hpo.core.errors import InputError
from hpo.core.task import VISION
from hpo.inference.model_folder import WEIGHTS, StoredModel
from hpo.storage.folder import LEDGER, StrPath, find_sweep

if TYPE_CHECKING:
    from hpo.inference.classifier import Classifier


def load_model(place: StrPath) -> "Classifier":
    """Loads a trained model for prediction, on the CPU.

    If the architecture comes from a user's file, such as `nets.py:build`, the copy of that file stored with the
    model is executed. Load only models that you trust.

    Args:
        place: A folder written by `hpo export`, a trial's weights file, or a sweep's folder or name. A sweep gives
            its winner or, while it has none, its best model so far.

    Returns:
        The model as a `Classifier`.

    Raises:
        HpoError: There is no model at `place`, or no trial of the sweep has a score yet.

    Example:
        >>> hpo.load_model("model/").predict("new.jpg")
        [Prediction(label='cat', probability=0.75, unfamiliar=False, unsure=None)]
    """
    from hpo.inference.classifier import Classifier

    if not isinstance(place, str | os.PathLike):
        raise InputError(f"A {type(place).__name__} names no model. Give the path of an export, or a sweep.")
    with found_model(place) as stored:
        return Classifier(stored)


def model_in(checkpoint: Path) -> StoredModel:
    """The model in a weights file or a folder. If that is a trial's, it has its sweep's record of it."""
    model = StoredModel.at(checkpoint)
    trial_folder = model.weights.absolute().parent
    ledger = trial_folder.parent.parent / LEDGER
    if not (trial_folder.parent.name == "trials" and trial_folder.name.isdecimal() and ledger.is_file()):
        return model
    from hpo.results.snapshot import Snapshot

    folder = ledger.resolve().parent  # The copy of a running sweep's checkpoint has a link to the ledger.
    snapshot, number = Snapshot(folder), int(trial_folder.name)
    history = {"training": snapshot.describe_training(number), "warnings": snapshot.warnings_of(number)}
    test = snapshot.trials[number].test
    shots = test.details.get("other_shots") if test else None
    seen_test_rows = shots["rows"] if shots and shots["left_out"] else []
    return replace(model, history=history, sweep_folder=folder, seen_test_rows=seen_test_rows)


@contextmanager
def found_model(place: StrPath, trial: int | None = None) -> Iterator[StoredModel]:
    """Takes an exported folder, a weights file, or a sweep, which gives its best model so far or else `trial`'s.

    The model's files last until the block ends.
    """
    path = Path(place).expanduser().absolute()
    for weights in (path, path / WEIGHTS):
        if weights.is_file() and trial is None:
            yield model_in(weights)
            return

    try:
        find_sweep(place)
    except InputError as error:
        if trial is not None:
            raise
        raise InputError(f"There is no exported model at {place}. {error}") from None
    from hpo.results.checkpoints import found_checkpoint

    with found_checkpoint(place, trial) as (task, checkpoint):
        _require_images(place, task)
        yield model_in(checkpoint)


@contextmanager
def model_at(place: str) -> Iterator[StoredModel]:
    """Takes whatever `found_model` does, or an MLflow URI, whose model lasts until the block ends."""
    from hpo.tracking.fetching import download_checkpoint, is_mlflow_uri

    if is_mlflow_uri(place):
        with download_checkpoint(place, None) as (task, folder):
            _require_images(redact(place), task)
            yield model_in(folder)
    else:
        with found_model(place) as model:
            yield model


def _require_images(place: StrPath, task: str) -> None:
    if task != VISION:
        raise InputError(
            f"{place} trained your own function, and hpo does not load its checkpoints. "
            "Copy the best one with `hpo export`, and load it with your own code."
        )
