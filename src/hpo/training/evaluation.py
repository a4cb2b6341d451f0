"""Scores a network on a split, and measures what it costs to use."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hpo.core.auto_epochs import most_validated_images
from hpo.core.trial import AUTO, Evaluation, Result
from hpo.devices.setup import autocast
from hpo.inference.scores import choose_thresholds, cross_validated_predictions, score
from hpo.models.backbones.splitting import evaluating
from hpo.models.losses import image_losses, probabilities_of
from hpo.training.batch_loader import BatchLoader
from hpo.training.inputs import Inputs, predict
from hpo.training.model import Model
from hpo.training.random_state import get_random_state, set_random_state


def evaluation_order(loader: BatchLoader, split: str, *, shuffle: bool) -> Tensor:
    """With `shuffle`, a fixed random order, so that the first images are a fair sample of the split."""
    rows = loader.rows(split)
    if not shuffle:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@dataclass(frozen=True)
class Outputs:
    """What a network made of some images."""

    rows: Tensor
    logits: Tensor
    labels: Tensor
    cut_short: bool = False
    """Whether the images are only a part of their split."""

    def score(self, thresholds: Sequence[float] | None = None) -> Evaluation:
        """Without `thresholds`, a multi-label model's are chosen anew, and each image is scored by those of others."""
        is_multi_label, predicted = self.labels.ndim > 1, None
        losses, labels = image_losses(self.logits, self.labels).cpu().numpy(), self.labels.cpu().numpy()
        probabilities = probabilities_of(self.logits, multi_label=is_multi_label).cpu().numpy()
        if is_multi_label and not thresholds:
            thresholds = choose_thresholds(probabilities, labels)
            predicted = cross_validated_predictions(probabilities, labels)
        evaluation = score(probabilities, labels, float(losses.mean(dtype=float)), thresholds, predicted)
        return replace(evaluation, cut_short=self.cut_short)


IsEnough = Callable[[int, Callable[[], Outputs]], bool]
"""Takes the number of images that have been evaluated, and a function that gives their outputs."""


def compute_outputs(
    model: Model, inputs: Inputs, rows: Tensor, dtype: torch.dtype, is_enough: IsEnough | None = None
) -> Outputs:
    """Runs the network on `rows`. `is_enough` is asked after each batch, and ends the run by returning True."""
    logits, done = list[Tensor](), 0

    def so_far() -> Outputs:
        return Outputs(rows[:done], torch.cat(logits), model.loader.labels_of(rows[:done]), cut_short=done < len(rows))

    model.network.eval()
    for batch, batch_logits in predict(model, inputs, rows, dtype):
        logits.append(batch_logits)
        done += len(batch)
        if is_enough is not None and is_enough(done, so_far):
            break
    return so_far()


def evaluation_seconds_per_image(model: Model, inputs: Inputs, dtype: torch.dtype) -> float:
    """Without the time of a frozen part. It times one batch twice, since the first pass is cold."""

    def time_a_batch() -> float:
        began = time.perf_counter()
        batch = inputs.example(model.micro_batch.size)
        with torch.no_grad(), evaluating(model.network), autocast(model.device, dtype):
            inputs.forward(batch).cpu()  # The copy waits for a GPU.
        return (time.perf_counter() - began) / len(batch)

    random_state = get_random_state(model.device)  # A user's network may draw numbers in eval mode too.
    seconds = min(model.micro_batch.retry(time_a_batch) for _ in range(2))
    set_random_state(random_state, model.device)
    return seconds


def validation_rows(model: Model, *, shuffle: bool) -> Tensor:
    """The images on which all of a sweep's trials are validated.

    Trials with `epochs: auto` are validated often, and after little training. So of a large split they share a sample.
    """
    rows = evaluation_order(model.loader, "val", shuffle=shuffle)
    return rows[: most_validated_images(len(model.card.classes))] if model.config["epochs"] == AUTO else rows


def validation_result(val: Evaluation, split_size: int) -> Result:
    """A result that has only the validation's scores. If time cut it short, it has to lead by more than chance."""
    metrics = {f"val_{name}": value for name, value in val.metrics.items()}
    sample_size = val.samples if val.samples < split_size else None
    return Result(
        epoch=0,
        metrics=metrics | ({"val_images": sample_size} if sample_size else {}),
        seconds=0,
        finished_at=time.time(),
        unvalidated=not val.samples,
        sample_size=sample_size,
        margin=-1 / math.sqrt(val.samples) if val.cut_short else 0.0,  # Two standard errors of an accuracy of a half.
    )


def with_cross_validation(result: Result, scores: Evaluation, metric: str, val_images: int) -> Result:
    """The result of a probe whose head was then refitted, with the accuracy and the `metric` of a cross-validation.

    That head has learnt from more images than the one that was validated, and among many trials some will pass it by
    luck. So the result gets a margin of about one standard error.
    """
    name, value = metric.removeprefix("val_"), result.metrics[metric]
    metrics = {f"cv_{each}": scores.metrics[each] for each in ("accuracy", name) if each in scores.metrics}
    deviation = 0.5 if name == "loss" else math.sqrt(max(0, value * (1 - value)))
    margin = result.margin + deviation / math.sqrt(val_images)
    return replace(result, metrics={**result.metrics, **metrics, "cv_images": scores.samples}, margin=margin)
