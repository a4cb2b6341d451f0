"""`hpo evaluate`: scores a trained model on labelled images, in any layout that `init` reads."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.core.trial import Evaluation
from hpo.datasets.arrays import SPLITS, Labels, Rows
from hpo.datasets.detection.readings import some_of
from hpo.datasets.duplicates import ImageKeys, PixelKeys, connect
from hpo.datasets.image_set import ImageSet
from hpo.datasets.manifest import Manifest, ManifestEntry, encode_labels, spelling_key
from hpo.datasets.own_images import unreadable_warnings
from hpo.datasets.readers.listing import GROUP
from hpo.datasets.readers.path_lists import listed_rows
from hpo.datasets.source import ProgressCallback
from hpo.datasets.sources import detect_and_list
from hpo.inference.classifier import Classifier
from hpo.inference.decision import Decide, outcome
from hpo.inference.scores import Probabilities, class_masks, predictions_of, score
from hpo.inference.uncertainty import with_uncertainty
from hpo.models.card import Decision, ModelCard
from hpo.models.losses import image_losses, probabilities_of

ALL = "all"
_BY_IMAGE = ("paths", "splits", "labels", "groups", "logits", "unfamiliar")


@dataclass(frozen=True)
class LabelledImages:
    manifest: Manifest
    split: str
    has_guessed_groups: bool
    """Whether the groups come from a pattern that was worked out from all the paths together."""


def labelled_images(card: ModelCard, data: Data, split: str | None, warn: Callable[[str], None]) -> LabelledImages:
    """The images of `split`, with the model's spelling of their labels.

    By default it is the test split, or else the validation split, or else all images. The model's `class_names` apply
    unless `data` has its own.
    """
    of_the_model = {"multi_label": bool(card.thresholds), "class_names": card.class_names}
    keys = {key: value for key, value in of_the_model.items() if value} | data.model_dump(exclude_unset=True)
    data = Data.model_validate(keys)
    known = [*card.classes, *(label for label, name in data.class_names.items() if name)]
    given, (data, manifest) = data, detect_and_list(data, warn, known)
    has_guessed_groups = not given.groups and any(GROUP in place for place in data.groups)
    if data.is_multi_label and not card.thresholds:
        raise InputError(f"{data.path} gives an image several labels, and this model was trained to give one.")
    for warning in manifest.warnings:
        warn(warning)
    present = [name for name in SPLITS if any(entry.split == name for entry in manifest.entries)]
    split = split or (ALL if present == ["train"] else present[-1])
    if split not in (*present, ALL):
        raise InputError(f"{data.path} has no {split} split of its own. Leave out --split.")
    entries = [entry for entry in manifest.entries if split in (entry.split, ALL)]
    if data.leave_out:
        listed, warnings = listed_rows(Path(data.leave_out), manifest)
        left_out = {manifest.entries[row] for row in listed}
        entries = [entry for entry in entries if entry not in left_out]
        for warning in warnings:
            warn(warning)
    manifest = replace(manifest, entries=_in_known_classes(entries, card, warn))
    return LabelledImages(manifest, split, has_guessed_groups)


def test_files(card: ModelCard, manifest: Manifest, rows: Rows, warn: Callable[[str], None]) -> LabelledImages:
    """The files in these `rows` of some sweep's manifest, with this model's spelling of their labels."""
    entries = _in_known_classes([manifest.entries[row] for row in rows], card, warn)
    return LabelledImages(replace(manifest, entries=entries), "test", has_guessed_groups=False)


def _in_known_classes(
    entries: Sequence[ManifestEntry], card: ModelCard, warn: Callable[[str], None]
) -> list[ManifestEntry]:
    spellings = {spelling_key(name): name for name in card.classes}
    counts = Counter(label for entry in entries for label in entry.labels)
    known = {label: label if label in card.classes else spellings.get(spelling_key(label)) for label in counts}
    unknown = [label for label in counts if known[label] is None]
    if len(unknown) == len(counts):
        raise InputError(f"The images have the classes {some_of(counts)}, and the model {some_of(card.classes)}.")
    if unknown:
        warn(
            f"{sum(counts[label] for label in unknown):,} label(s) are left out of the scores, since the model does "
            f"not have their class: {some_of(unknown)}."
        )
    renamed = (replace(each, labels=tuple(filter(None, map(known.get, each.labels)))) for each in entries)
    return [entry for entry in renamed if entry.labels or card.thresholds]


@dataclass(frozen=True)
class Classified:
    """A model's logits for some labelled images."""

    classes: list[str]
    thresholds: list[float] | None
    paths: NDArray[np.object_]
    splits: NDArray[np.object_]
    labels: Labels
    groups: Rows
    logits: NDArray[np.float32]
    unfamiliar: NDArray[np.object_]
    split: str
    """The name of the split that was asked for, or ALL."""
    seen_images: int = 0
    """The number of images that are left out, since the model was trained on them."""
    decision: Decision | None = None

    @classmethod
    def of_rows(cls, card: ModelCard, images: ImageSet, rows: Rows, split: str, logits: NDArray[Any]) -> "Classified":
        """For some of the images of the model's own sweep. None of them is marked as unfamiliar."""
        assert images.inventory is not None
        return cls(
            card.classes,
            card.thresholds,
            paths=np.array(images.inventory.paths(), object)[rows],
            splits=np.full(len(rows), split, object),
            labels=images.labels[rows],
            groups=images.inventory.related[rows],
            logits=logits,
            unfamiliar=np.full(len(rows), None),
            split=split,
            decision=card.decision,
        )

    @classmethod
    def joined(cls, parts: Sequence["Classified"]) -> "Classified":
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _BY_IMAGE}
        split, seen = ALL if len(parts) > 1 else parts[0].split, sum(part.seen_images for part in parts)
        return replace(parts[0], split=split, seen_images=seen, **arrays)  # type: ignore[arg-type]

    def without_seen(self, is_unseen: NDArray[np.bool_]) -> "Classified":
        arrays = {name: getattr(self, name)[is_unseen] for name in _BY_IMAGE}
        return replace(self, seen_images=int((~is_unseen).sum()), **arrays)

    @property
    def probabilities(self) -> Probabilities:
        return probabilities_of(torch.from_numpy(self.logits), multi_label=self.thresholds is not None).numpy()

    @property
    def predicted(self) -> Labels:
        return self._decided()[0] if self.decision else predictions_of(self.probabilities, self.thresholds)

    def _decided(self) -> tuple[Rows, NDArray[np.bool_]]:
        """Each image's class by the decision rule, and whether it is unsure."""
        _, labels, is_unsure = Decide(self.decision, self.classes)(torch.from_numpy(self.logits))
        return labels.numpy(), is_unsure.numpy()

    def outcome(self) -> dict[str, Any]:
        """What the model's decision rule did on these images."""
        assert self.decision is not None
        return outcome(self.decision, self.classes, self.labels, *self._decided())

    def score(self) -> Evaluation:
        loss = float(image_losses(torch.from_numpy(self.logits), torch.from_numpy(self.labels)).double().mean())
        found = score(self.probabilities, self.labels, loss, self.thresholds, self.predicted)
        return with_uncertainty(found, self.probabilities, self.labels, self.groups, self.predicted)

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of `evaluate --csv`. `probability` is that of the predicted class, or the highest of several."""
        probabilities, (numbers, is_unsure) = self.probabilities, self._decided()
        has, is_given = class_masks(self.labels, self.predicted, len(self.classes))
        for at, (path, split) in enumerate(zip(self.paths, self.splits, strict=True)):
            label, predicted = ("|".join(compress(self.classes, mask[at])) for mask in (has, is_given))
            row = {"path": path, "split": split, "label": label, "predicted": predicted}
            row["probability"] = float(probabilities[at, numbers[at]])
            yield row | ({"unsure": bool(is_unsure[at])} if self.decision and not self.decision.classes else {})


def classify_files(
    classifier: Classifier, manifest: Manifest, split: str, progress: ProgressCallback, warn: Callable[[str], None]
) -> tuple[Classified, list[ManifestEntry], ImageKeys]:
    """Also returns the readable images, and what they are recognised by. The others are left out with a warning."""
    files, pixel_keys = manifest.files(), PixelKeys()
    outputs, unreadable = classifier._outputs_of_files(files, progress, pixel_keys)
    for warning in unreadable_warnings(list(unreadable.values())):
        warn(warning)
    entries = [entry for position, entry in enumerate(manifest.entries) if position not in unreadable]
    if not entries:
        raise InputError(f"None of the {len(files):,} images can be read.")
    keys = ImageKeys.of_files(entries, pixel_keys.hashes, pixel_keys.signatures())
    has_splits = any(entry.split != "train" for entry in entries)
    classified = Classified(
        classifier.classes,
        classifier.thresholds,
        paths=np.array(replace(manifest, entries=entries).paths(), object),
        splits=np.array([entry.split if has_splits else split for entry in entries], object),
        labels=encode_labels(entries, classifier.classes, multi_label=classifier.thresholds is not None),
        groups=keys.related(connect(len(entries), keys.lookalikes())),
        logits=outputs.logits.numpy(),
        unfamiliar=np.array(outputs.unfamiliar, object),
        split=split,
        decision=classifier.decision,
    )
    return classified, entries, keys


def classify_split(classifier: Classifier, images: ImageSet, split: str, progress: ProgressCallback) -> Classified:
    """Classifies one split of the images that the classifier's own sweep has decoded."""
    rows = images.splits[split]
    tracked = progress(rows, len(rows), f"Classifying {split} images")
    outputs = classifier._outputs(images.pixels[np.array([row])][0] for row in tracked)
    classified = Classified.of_rows(classifier._card, images, rows, split, outputs.logits.numpy())
    return replace(classified, unfamiliar=np.array(outputs.unfamiliar, object))
