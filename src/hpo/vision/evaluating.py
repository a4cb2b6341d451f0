"""Classifies labelled images with a stored model, for `evaluate`, `compare` and `export`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.datasets.image_set import ImageSet
from hpo.datasets.source import ProgressCallback
from hpo.inference.model_folder import StoredModel
from hpo.inference.seen_images import images_to_score, overlap_with
from hpo.storage.folder import SPLIT
from hpo.storage.ledger import Ledger
from hpo.vision.finding import model_at
from hpo.vision.images import load_images, stored_document
from hpo.vision.starter.images import settings_for_images

if TYPE_CHECKING:
    from hpo.inference.classifier import Classifier
    from hpo.inference.comparison import Comparison
    from hpo.inference.scoring import Classified, LabelledImages

Warn = Callable[[str], None]


def classifier_on_best_device(stored: StoredModel) -> "Classifier":
    from hpo.devices.setup import best_device
    from hpo.inference.classifier import Classifier  # Only now, so that a wrong path is refused at once.

    classifier = Classifier(stored)
    classifier.module.to(best_device())
    return classifier


def classify_at(
    model: str, path: Path, split: str | None, overrides: Sequence[str], progress: ProgressCallback, warn: Warn
) -> "Classified":
    """Classifies the labelled images at `path`, but for those that the model has seen."""
    data = _data_at(path, overrides)
    with model_at(model) as stored:
        from hpo.inference.scoring import labelled_images

        images = labelled_images(stored.card, data, split, warn)
        keep_seen = images.split == "train" or data.duplicates == "keep"
        return _classify_unseen(stored, images, progress, warn, keep_seen=keep_seen, keep_validated=True)


def _data_at(path: Path, overrides: Sequence[str]) -> Data:
    data = settings_for_images(path, overrides).data
    assert data is not None
    return data


def _classify_unseen(
    stored: StoredModel,
    images: "LabelledImages",
    progress: ProgressCallback,
    warn: Warn,
    *,
    keep_seen: bool,
    keep_validated: bool,
) -> "Classified":
    """`keep_validated` keeps the images that only chose the model, with a warning."""
    from hpo.inference.scoring import classify_files

    record, classifier = stored.split_record(), classifier_on_best_device(stored)
    classified, entries, keys = classify_files(classifier, images.manifest, images.split, progress, warn)
    if record is None:
        warn(
            f"This model has no {SPLIT}, so any images that it was trained on are scored too, and flatter it. "
            "Running its sweep again writes that file, and a new export then has it."
        )
        return classified
    if images.has_guessed_groups:
        entries = [replace(entry, group=None) for entry in entries]
    overlap, has_seen_val = overlap_with(record, entries, keys, warn), stored.has_seen_val or not keep_validated
    is_scored = images_to_score(overlap, warn, keep_seen=keep_seen, has_seen_val=has_seen_val)
    if record.has_any(keys):
        for warning in stored.warnings:
            warn(f"About the sweep's images: {warning}")
    return classified.without_seen(is_scored)


def own_images(stored: StoredModel, name: str, progress: ProgressCallback, warn: Warn) -> ImageSet:
    """The images of a model's sweep, in the splits that they had. `name` is how the user named the model."""
    if stored.sweep_folder is None:
        raise InputError(f"{name} is not a sweep, so it has no images of its own. Name labelled images after it.")
    ledger = Ledger(stored.sweep_folder)
    images = load_images(stored_document(ledger), ledger.sweep.settings, progress, warn, ledger)
    if images.fingerprint != ledger.sweep.task.fingerprint:
        raise InputError(
            f"The images or labels of {name} have changed since it ran, so its splits cannot be told any more. "
            "Name the images after it, which scores all that the model has not seen."
        )
    return images


def classify_own_split(stored: StoredModel, images: ImageSet, split: str, progress: ProgressCallback) -> "Classified":
    """The validation split gets the head that has not been fitted to it."""
    from hpo.inference.scoring import classify_split

    classifier = classifier_on_best_device(stored.as_validated() if split == "val" else stored)
    classified = classify_split(classifier, images, split, progress)
    return classified.without_seen(~np.isin(images.splits[split], stored.seen_test_rows))


def classify_own(
    model: str, split: str | None, progress: ProgressCallback, warn: Warn, *, is_for_a_list: bool = False
) -> "Classified":
    """Classifies a sweep's own images: the test split by default, and for a list of them the validation split too."""
    with model_at(model) as stored:
        images = own_images(stored, model, progress, warn)
        held_out = [name for name in ("val", "test") if len(images.splits[name])]
        usual = held_out if split or is_for_a_list else held_out[-1:]
        splits = usual if split in (None, "all") else [str(split)]
        if not splits or not len(images.splits[splits[0]]):
            raise InputError(f"{model} has no {split or 'held-out'} images. Name labelled images after it.")
        for warning in stored.warnings:
            warn(warning)
        if "train" in splits or ("val" in splits and not is_for_a_list):
            warn("These images trained or chose the model, so their scores flatter it.")
        from hpo.inference.scoring import Classified

        return Classified.joined([classify_own_split(stored, images, split, progress) for split in splits])


def compare_models(
    old: str,
    new: str,
    path: Path | None,
    split: str | None,
    overrides: Sequence[str],
    progress: ProgressCallback,
    warn: Warn,
) -> "Comparison":
    """Compares two models on the images at `path`, or else on the test split of the one that is a sweep, NEW first."""
    if path is None and (split or overrides):
        raise InputError("--split and --set describe the images at PATH. Name them, or leave those out.")
    data, warnings = None if path is None else _data_at(path, overrides), list[str]()

    def warn_about(name: str) -> Warn:
        def tell(message: str) -> None:
            warnings.append(f"{name}: {message}")
            warn(warnings[-1])

        return tell

    with model_at(old) as old_model, model_at(new) as new_model:
        from hpo.inference.comparison import compare
        from hpo.inference.scoring import labelled_images, test_files

        owner, owners_name = (new_model, new) if new_model.sweep_folder else (old_model, old)
        own = own_images(owner, owners_name, progress, warn) if data is None else None
        if own and not len(own.splits["test"]):
            raise InputError(f"{owners_name} has no test split. Name labelled images after the two models.")

        def classify(name: str, place: str, stored: StoredModel) -> "Classified":
            tell = warn_about(name)
            if data is not None:
                images = labelled_images(stored.card, data, split, tell)
            elif own and own.inventory and own.inventory.manifest:
                images = test_files(stored.card, own.inventory.manifest, own.splits["test"], tell)
            else:  # A built-in set has no files, and keeps its published test split.
                return classify_own(place, "test", progress, tell)
            keep_seen = data is not None and data.duplicates == "keep"
            return _classify_unseen(stored, images, progress, tell, keep_seen=keep_seen, keep_validated=False)

        return compare(classify("OLD", old, old_model), classify("NEW", new, new_model), warnings)
