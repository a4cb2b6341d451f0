"""What `check` prints."""

import json

from rich.table import Table

from hpo.core.errors import InputError
from hpo.core.formatting import count, duration, printable, show_config
from hpo.datasets.arrays import SPLITS
from hpo.datasets.image_set import ImageSet
from hpo.display.output import print_csv
from hpo.display.tables import console, table
from hpo.sweep.plan import Plan, Preview
from hpo.vision.task import VisionTask

_UNITS = {"num_parameters": "parameters", "flops": "FLOPs"}


def print_preview(plan: Plan, preview: Preview) -> None:
    out, settings, space = console(), plan.settings, plan.space
    out.print(plan.describe_task(), style="bold")
    if isinstance(plan.task, VisionTask):
        out.print("", _class_counts(plan.task.images), sep="\n")

    out.print("\nSpace", style="bold")
    if space.schema.is_define_by_run:
        out.print("  Each trial draws its own values, as the objective suggests them.")
    width = max((len(parameter.name) for parameter in space.parameters), default=0)
    for parameter in space.parameters:
        out.print(f"  {parameter.name:{width}}  {parameter}", soft_wrap=True)
    for constraint in space.constraints:
        out.print(f"  where {constraint.text}", soft_wrap=True)

    samples, varied = [] if space.schema.is_define_by_run else preview.samples, set(space.varied)
    if samples:
        out.print("\nFirst trials", style="bold")
    for number, (point, sizes) in enumerate(samples):
        shown = "".join(f"{count(size) if size else '?':>5} {_UNITS[name]}  " for name, size in sizes.items())
        searched = show_config({name: value for name, value in point.params.items() if name in varied})
        out.print(f"  {number}  {shown}{searched}", soft_wrap=True)

    limits = [f"{settings.trial_limit} trials"] * bool(settings.trial_limit)
    limits += [duration(settings.budget.time)] if settings.budget.time else []
    limits += [f"a score of {settings.budget.target:g}"] if settings.budget.target is not None else []
    out.print("\nPlan", style="bold")
    lines = {
        "Budget": " or ".join(limits) or "every point of the grid",
        "Search": f"{settings.search.sampler} sampler, for {' and '.join(goal.name for goal in settings.objectives)}",
        "Stopping": preview.early_stopping,
        "Trials": preview.resources,
    }
    if settings.limits:
        lines["Limits"] = f"{settings.limits}, as an ONNX file"
    if confirm := settings.confirmation:
        kind = "folds" if settings.folds else "fresh seeds"
        lines["Confirm"] = f"the best {confirm.top}, on {confirm.seeds} {kind} each"
    for label, text in lines.items():
        out.print(f"  {label:8}  {text}", soft_wrap=True)


def print_images(plan: Plan) -> None:
    if not isinstance(plan.task, VisionTask):
        raise InputError("--csv lists a sweep's images, and your own code loads its own data. Leave it out.")
    print_csv(plan.task.inventory.rows(plan.task.images.label_of))


def print_json(plan: Plan, warnings: list[str]) -> None:
    """A function has no classes, and its counts are empty."""
    images = plan.task.images if isinstance(plan.task, VisionTask) else None
    counts = {s: dict(zip(images.classes, images.counts(s).tolist(), strict=True)) if images else {} for s in SPLITS}
    found = {
        "name": plan.settings.name,
        "metric": plan.settings.objectives[0].name,
        "classes": images.classes if images else [],
        "multi_label": bool(images and images.multi_label),
        "images": {split: len(images.splits[split]) if images else 0 for split in SPLITS},
        "counts": counts,
        "warnings": warnings,
    }
    print(json.dumps(found, indent=2))


def _class_counts(images: ImageSet) -> Table:
    counts = table("class", *SPLITS, text=["class"])
    for name, *row in zip(images.classes, *map(images.counts, SPLITS), strict=True):
        counts.add_row(printable(name), *(f"{number:,}" for number in row))
    return counts
