"""Scores a network on a split, and measures what it costs to use."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import Tensor, nn

from hpo.core.trial import SAMPLE_SIZES, Evaluation, Result
from hpo.inference.scores import choose_thresholds, cross_validated_predictions, score
from hpo.models.card import ModelAssets, ModelCard
from hpo.models.losses import image_losses, probabilities_of
from hpo.models.network import measure
from hpo.training.batch_loader import BatchLoader
from hpo.training.inputs import Inputs, predict
from hpo.training.model import Model

_WARM_UP_PASSES = 3
_PASSES = 30
_ENOUGH_SECONDS = 1.0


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

    def score(self, thresholds: Sequence[float] | None = None, *, with_samples: bool = False) -> Evaluation:
        """Without `thresholds`, a multi-label model's are chosen anew, and each image is scored by those of others.

        `with_samples` adds `samples` to the details: the metrics of the first images, for each of `SAMPLE_SIZES`.
        """
        is_multi_label, predicted = self.labels.ndim > 1, None
        losses, labels = image_losses(self.logits, self.labels).cpu().numpy(), self.labels.cpu().numpy()
        probabilities = probabilities_of(self.logits, multi_label=is_multi_label).cpu().numpy()
        if is_multi_label and not thresholds:
            thresholds = choose_thresholds(probabilities, labels)
            predicted = cross_validated_predictions(probabilities, labels)

        def score_first(images: int) -> Evaluation:
            loss = float(losses[:images].mean(dtype=float))
            given = None if predicted is None else predicted[:images]
            return score(probabilities[:images], labels[:images], loss, thresholds, given)

        evaluation = replace(score_first(len(labels)), cut_short=self.cut_short)
        if not with_samples:
            return evaluation
        samples = [score_first(images).metrics for images in SAMPLE_SIZES if images <= len(labels)]
        return replace(evaluation, details={**evaluation.details, "samples": samples})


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


def validation_result(val: Evaluation, metric: str | None) -> Result:
    """A result that has only the validation's scores. `metric` is the sweep's, by which it is compared with others."""
    metrics = {f"val_{name}": value for name, value in val.metrics.items()}
    samples = val.details.get("samples", ()) if metric else ()
    return Result(
        epoch=0,
        metrics=metrics | ({"val_images": val.samples} if val.cut_short else {}),
        seconds=0,
        finished_at=time.time(),
        unvalidated=not val.samples,
        sample_size=val.samples if val.cut_short else None,
        sample_scores=tuple(sample.get(str(metric).removeprefix("val_")) for sample in samples),
    )


def with_cross_validation(result: Result, scores: Evaluation, metric: str, val_images: int) -> Result:
    """The result with the accuracy and the sweep's `metric` as a cross-validation gave them.

    A loss on few validation images turns on one or two confident mistakes, so among many trials some will pass this
    result by luck. They have to lead by about a standard error.
    """
    name = metric.removeprefix("val_")
    metrics = {f"cv_{each}": scores.metrics[each] for each in ("accuracy", name) if each in scores.metrics}
    metrics = {**result.metrics, **metrics, "cv_images": scores.samples}
    margin = 0.5 / val_images**0.5 if name == "loss" else 0.0
    return replace(result, metrics=metrics, cv_score=scores.metrics.get(name), cv_margin=margin)


def measure_cost(name: str, network: nn.Module, card: ModelCard, assets: ModelAssets, device: torch.device) -> float:
    if name == "latency_ms":
        return _latency_ms(network, card, device)
    # As a constraint counts it, so that the two agree.
    return measure(card, replace(assets, pretrained={}), name)


@torch.no_grad()
def _latency_ms(network: nn.Module, card: ModelCard, device: torch.device) -> float:
    """The median time for one image, in fp32."""
    network.eval()
    image = torch.zeros(1, len(card.mean), card.image_size, card.image_size, device=device)
    seconds: list[float] = []
    while len(seconds) < _WARM_UP_PASSES + _PASSES and sum(seconds[_WARM_UP_PASSES:]) < _ENOUGH_SECONDS:
        started = time.perf_counter()
        network(image).cpu()  # The copy waits for a GPU.
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds[_WARM_UP_PASSES:])
