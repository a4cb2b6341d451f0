"""The metrics that an image sweep can optimise."""

from typing import TYPE_CHECKING

from hpo.config.document import Document
from hpo.config.settings import MetricSetting, Settings
from hpo.core.hyperparameter import Hyperparameter
from hpo.core.metric import Metric

if TYPE_CHECKING:
    from hpo.datasets.image_set import ImageSet

METRICS = {
    metric.name: metric
    for metric in (
        Metric("val_accuracy", maximize=True),
        Metric("val_balanced_accuracy", maximize=True),
        Metric("val_f1", maximize=True),
        Metric("val_auc", maximize=True),
        Metric("val_average_precision", maximize=True),
        Metric("val_top5_accuracy", maximize=True),
        Metric("val_loss", maximize=False),
    )
}
"""Those that every epoch reports. A sweep has exactly one as its first objective."""
COSTS = {name: Metric(name, maximize=False) for name in ("num_parameters", "flops", "latency_ms")}
"""The properties of a trial's network that a Pareto search may weigh against that."""


def require_defined(document: Document, metric: Metric, images: "ImageSet") -> None:
    """Refuses a metric that has no value on the validation split, as the AUC has none where all labels are alike."""
    import numpy as np

    from hpo.inference.scores import score

    labels, classes = images.labels[images.splits["val"]], len(images.classes)
    if not len(labels):
        return
    distinct = np.unique(labels, axis=0)
    guesses = np.full((len(distinct), classes), 1 / classes, np.float32)
    defined = score(guesses, distinct, 0.0, [0.5] * classes if images.multi_label else None).metrics
    if metric.name.removeprefix("val_") not in defined:
        message = f"{metric.name} is undefined, since all validation images have the same label. Add others to val."
        raise document.error(("metric",), message)


def resolve_metrics(document: Document, settings: Settings) -> tuple[MetricSetting, ...]:
    """The sweep's objectives with their directions: one of METRICS, and then any COSTS."""
    if settings.refit:
        return (MetricSetting("train_loss", "min"),)
    known, listed = METRICS | COSTS, {}
    is_multi_label = settings.data is not None and settings.data.is_multi_label
    with document.blame("metric"):
        for written in settings.metric or [
            MetricSetting("val_average_precision" if is_multi_label else "val_accuracy")
        ]:
            name = Hyperparameter("", str, "", choices=tuple(known)).parse(written.name)
            listed[name] = MetricSetting(name, "max" if known[name].maximize else "min")
            if written.mode not in (None, listed[name].mode):
                raise ValueError(f"The mode of {name} is {listed[name].mode}. Remove `mode`.")
        if is_multi_label and "val_top5_accuracy" in listed:
            raise ValueError("val_top5_accuracy needs one label for each image. Use val_average_precision.")
        learning, costs = ([name for name in listed if name in kind] for kind in (METRICS, COSTS))
        if len(learning) != 1:
            raise ValueError(
                f"Give exactly one of {', '.join(METRICS)}. For a Pareto search, list it with any of "
                f"{', '.join(COSTS)}: [val_accuracy, {costs[0] if costs else 'num_parameters'}]."
            )
    metric, target = METRICS[learning[0]], settings.budget.target
    if target is not None and target <= 0:
        raise document.error(("budget", "target"), f"A target for {metric.name} is greater than 0, not {target:g}.")
    if target is not None and metric.maximize and target > 1:
        message = f"{metric.name} runs from 0 to 1, so it never reaches {target:g}. For 90%, write 0.9."
        raise document.error(("budget", "target"), message)
    return tuple(listed[name] for name in (*learning, *costs))
