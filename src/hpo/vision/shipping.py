"""`hpo export` for an image model: quantises it, sets its decision rule, and scores what is shipped."""

import shlex
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from hpo.config.settings import Limits
from hpo.core.errors import InputError, suggest
from hpo.core.intervals import describe_test, wilson_interval
from hpo.core.task import ExportOptions
from hpo.datasets.image_set import ImageSet
from hpo.datasets.manifest import spelling_key
from hpo.datasets.source import ProgressCallback
from hpo.inference.export import export, quantised, require_replaceable
from hpo.inference.footprint import Footprint
from hpo.inference.model_folder import StoredModel, description_in
from hpo.models.card import CROSS_VALIDATED, Decision, with_prefix
from hpo.storage.ledger import Ledger
from hpo.vision.evaluating import classify_own_split, own_images

if TYPE_CHECKING:
    from hpo.inference.scoring import Classified

_OUTCOMES = {"held_out": "Held out", "test": "Test"}
_UNSCORED = "The int8 file has no score of its own, since {}. `hpo evaluate` gives it one on new images."


def ship(
    model: StoredModel,
    destination: Path,
    options: ExportOptions,
    progress: ProgressCallback,
    warn: Callable[[str], None],
) -> list[str]:
    """Exports the model, and returns the lines of a summary."""
    require_replaceable(destination)
    limits, counts_on_int8 = _limits_of(model)
    format = options.format or ("onnx" if limits or options.int8 else "safetensors")
    int8 = counts_on_int8 and format == "onnx" if options.int8 is None else options.int8
    if (int8 and format != "onnx") or (model.int8_file and (format == "pt2" or options.int8 is False)):
        raise InputError("An int8 model exists only as ONNX. For another form, export the sweep without --int8.")
    int8 = int8 and not model.int8_file
    wanted = _wanted_classes(model, options)
    images = _images_to_score_on(model, options, progress) if int8 or options.has_promise else None

    with tempfile.TemporaryDirectory() as scratch:
        history, before = dict(model.history), (model.history["training"] or {}).get("test")
        if isinstance(images, ImageSet) and options.has_promise:
            held_out = None if int8 else _cross_validated(model, images)
            if held_out is None:  # The head that is shipped must be one that has not seen the validation images.
                model = model.as_validated()
                measured = quantised(model, Path(scratch)) if int8 else model
                held_out = classify_own_split(measured, images, "val", progress)
            decision = _promise(held_out, wanted, options)
            model = replace(model, card=replace(model.card, decision=decision))
            history["outcomes"] = {"held_out": replace(held_out, decision=decision).outcome()}
        model = quantised(model, Path(scratch)) if int8 else model
        if images is not None:
            history = _scored_again(model, images, history, progress)
        files = export(replace(model, history=history), destination.absolute(), format=format)

    described = description_in(destination)
    for warning in described["warnings"]:
        warn(warning)
    if limits and "footprint" in described and not Footprint(**described["footprint"]).meets(limits):
        warn(f"This file is over the sweep's limits of {limits}. If other programs are busy, export it again later.")
    about = _summary(described, before if images is not None else None, model.card.decision)
    return [
        f"Wrote {', '.join(files)} to {destination}",
        *about,
        f"Next: hpo predict {shlex.quote(str(destination))} IMAGE",
    ]


def _limits_of(model: StoredModel) -> tuple[Limits, bool]:
    """Those of the model's sweep, and whether its trial meets them only in int8."""
    if model.sweep_folder is None:
        return Limits(), False
    ledger = Ledger(model.sweep_folder)
    return ledger.sweep.settings.limits, bool(ledger.trials[model.trial_number].measurements.get("int8"))


def _wanted_classes(model: StoredModel, options: ExportOptions) -> list[str]:
    """The classes of `--recall`, as the model spells them."""
    classes = model.card.classes
    if options.has_promise and model.card.thresholds:
        raise InputError("--recall and --accuracy are for one label for each image. This model gives several.")
    spellings = {spelling_key(name): name for name in classes} | {name: name for name in classes}
    as_one_name = ",".join(options.recall_of)  # A class's own name may have a comma.
    wanted = []
    for name in [as_one_name] if spelling_key(as_one_name) in spellings else options.recall_of:
        if name not in spellings and spelling_key(name) not in spellings:
            raise InputError(f"The model has no class '{name.strip()}'. {suggest(name, classes)}")
        wanted.append(spellings.get(name) or spellings[spelling_key(name)])
    if set(wanted) == set(classes):
        raise InputError("--recall names every class, so nothing can be missed. Name those that must be caught.")
    return list(dict.fromkeys(wanted))


def _images_to_score_on(model: StoredModel, options: ExportOptions, progress: ProgressCallback) -> ImageSet | str:
    """The images of the model's sweep, or else why they cannot be had. A promise cannot do without them."""
    if model.sweep_folder is None:
        reason = "this model was not exported straight from its sweep"
    elif (ledger := Ledger(model.sweep_folder)).sweep.settings.refit:
        reason = "a refit holds no images out"
    elif ledger.trials[model.trial_number].fold is not None:
        reason = "this trial has trained on another fold than the sweep's"
    else:
        try:
            return own_images(model, model.sweep_folder.name, progress, lambda warning: None)
        except InputError:
            reason = "the sweep's images have moved or changed"
    if options.has_promise:
        raise InputError(
            f"A threshold is set on a sweep's held-out images, and {reason}. Export a sweep that has them."
        )
    return reason


def _cross_validated(model: StoredModel, images: ImageSet) -> "Classified | None":
    """What a refitted ridge head makes of each image if it is fitted without that image's group, if that is stored.

    Where the validation split is the user's own, the training images may be easier than new ones, and are left out.
    """
    from hpo.inference.scoring import Classified

    stored = with_prefix(safetensors.numpy.load_file(model.weights), CROSS_VALIDATED)
    if not stored:
        return None
    rows, logits, manifest = stored["rows"], stored["logits"], images.inventory and images.inventory.manifest
    if manifest and any(entry.split == "val" for entry in manifest.entries):
        is_val = np.isin(rows, images.splits["val"])
        rows, logits = rows[is_val], logits[is_val]
    return Classified.of_rows(model.card, images, rows, "val", logits / model.card.temperature)


def _promise(held_out: "Classified", wanted: list[str], options: ExportOptions) -> Decision:
    from hpo.inference.decision import promise_accuracy, promise_recall

    evidence = held_out.probabilities, held_out.labels, held_out.groups
    if options.recall is not None:
        return promise_recall(*evidence, held_out.classes, wanted, options.recall)
    assert options.accuracy is not None
    return promise_accuracy(*evidence, options.accuracy)


def _scored_again(
    model: StoredModel, images: ImageSet | str, history: dict[str, Any], progress: ProgressCallback
) -> dict[str, Any]:
    """The history with the test score of the model as it is now, or with none."""
    test, warnings, outcomes = None, list(history["warnings"]), dict(history.get("outcomes") or {})
    if isinstance(images, ImageSet) and len(images.splits["test"]):
        tested = classify_own_split(model, images, "test", progress)
        test = describe_test(tested.score())
        if decision := model.card.decision:
            outcomes["test"] = found = tested.outcome()
            kept, of = (found["caught"], found["positives"]) if decision.classes else (found["right"], found["sure"])
            if of and wilson_interval(kept / of, of)[1] < decision.rate:
                warnings.append(
                    f"The test split falls clearly short of the promised {decision.rate:g}, so its images differ from "
                    "those that set the threshold. The promise holds only for images like those."
                )
    elif model.int8_file:
        warnings.append(_UNSCORED.format(images if isinstance(images, str) else "the sweep has no test split"))
        outcomes.pop("test", None)
    training = history["training"] and history["training"] | {"test": test}
    return {"training": training, "warnings": warnings} | ({"outcomes": outcomes} if outcomes else {})


def _summary(described: dict[str, Any], test_before: dict[str, Any] | None, decision: Decision | None) -> list[str]:
    lines, outcomes = {}, described.get("outcomes", {})
    if "footprint" in described:
        lines["ONNX file"] = f"{Footprint(**described['footprint'])}, for one image on one core"
    if decision:
        lines["Promise"] = f"{decision}, on new images and with 95% confidence"
        lines |= {title: outcomes[key]["summary"] for key, title in _OUTCOMES.items() if key in outcomes}
    if test_before and (test := described["training"]["test"]):
        now, before = (each["metrics"]["accuracy"] for each in (test, test_before))
        low, high = test["intervals"]["accuracy"]
        lines["Accuracy"] = (
            f"{now:.4f} in the test (95% interval {low:.3f} to {high:.3f}), and {before:.4f} in the sweep's"
        )
    return [f"{label:11} {text}" for label, text in lines.items()]
