"""`hpo evaluate`: scores a trained model on labelled images, in any layout that `init` reads."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from hpo.config.settings import Data
from hpo.core.errors import InputError
from hpo.core.trial import Evaluation
from hpo.vision.data.image_set import SPLITS
from hpo.vision.data.manifest import Manifest, ManifestEntry, encode_labels, spelling_key
from hpo.vision.data.own_images import unreadable_warnings
from hpo.vision.data.source import ProgressCallback
from hpo.vision.inference.classifier import Classifier
from hpo.vision.layout.detection import find_layout
from hpo.vision.layout.readings import some_of
from hpo.vision.scores import score
from hpo.vision.training.losses import image_losses, probabilities_of

ALL = "all"


def labelled_images(
    classifier: Classifier, data: Data, split: str | None, warn: Callable[[str], None]
) -> tuple[Manifest, str]:
    """The images of `split`, with the model's spelling of their labels, and the name of that split.

    By default it is the test split, or else the validation split, or else all images.
    """
    if classifier.thresholds and data.multi_label is None:
        data = Data.model_validate(data.model_dump(exclude_unset=True) | {"multi_label": True})
    data, manifest = find_layout(data, warn, classifier.classes)
    if data.is_multi_label and not classifier.thresholds:
        raise InputError(f"{data.path} gives an image several labels, and this model was trained to give one.")
    for warning in manifest.warnings:
        warn(warning)
    present = [name for name in SPLITS if any(entry.split == name for entry in manifest.entries)]
    split = split or (ALL if present == ["train"] else present[-1])
    if split not in (*present, ALL):
        raise InputError(f"{data.path} has no {split} split of its own. Leave out --split.")
    entries = [entry for entry in manifest.entries if split in (entry.split, ALL)]
    return replace(manifest, entries=_in_known_classes(entries, classifier, warn)), split


def _in_known_classes(
    entries: Sequence[ManifestEntry], classifier: Classifier, warn: Callable[[str], None]
) -> list[ManifestEntry]:
    spellings = {spelling_key(name): name for name in classifier.classes}
    counts = Counter(label for entry in entries for label in entry.labels)
    known = {label: label if label in classifier.classes else spellings.get(spelling_key(label)) for label in counts}
    unknown = [label for label in counts if known[label] is None]
    if len(unknown) == len(counts):
        raise InputError(f"The images have the classes {some_of(counts)}, and the model {some_of(classifier.classes)}.")
    if unknown:
        warn(
            f"{sum(counts[label] for label in unknown):,} label(s) are left out of the scores, since the model does "
            f"not have their class: {some_of(unknown)}."
        )
    renamed = (replace(each, labels=tuple(filter(None, map(known.get, each.labels)))) for each in entries)
    return [entry for entry in renamed if entry.labels or classifier.thresholds]


def score_images(
    classifier: Classifier, manifest: Manifest, progress: ProgressCallback, warn: Callable[[str], None]
) -> Evaluation:
    """Unreadable files are left out with a warning."""
    files, is_multi_label = manifest.files(), classifier.thresholds is not None
    logits, unreadable = classifier._logits_of_files(files, progress)
    for warning in unreadable_warnings(list(unreadable.values())):
        warn(warning)
    entries = [entry for position, entry in enumerate(manifest.entries) if position not in unreadable]
    if not entries:
        raise InputError(f"None of the {len(files):,} images can be read.")
    labels = encode_labels(entries, classifier.classes, multi_label=is_multi_label)
    loss = float(np.mean(image_losses(logits, torch.from_numpy(labels)).double().numpy()))
    return score(probabilities_of(logits, multi_label=is_multi_label).numpy(), labels, loss, classifier.thresholds)
