"""What `check` prints."""

from hpo.cli.tables import console, table
from hpo.core.formatting import count, duration, show_config
from hpo.sweep.plan import Plan, Preview
from hpo.vision.data.image_set import SPLITS


def print_preview(plan: Plan, preview: Preview) -> None:
    out, images, settings, space = console(), plan.images, plan.settings, plan.space
    out.print(f"Data {images.describe()}\n", style="bold")
    counts = table("class", *SPLITS, text=["class"])
    for name, *row in zip(images.classes, *map(images.counts, SPLITS), strict=True):
        counts.add_row(name, *(f"{number:,}" for number in row))
    out.print(counts)

    out.print("\nSpace", style="bold")
    for parameter in space.parameters:
        out.print(f"  {parameter.name:{max(len(p.name) for p in space.parameters)}}  {parameter}", soft_wrap=True)
    for constraint in space.constraints:
        out.print(f"  where {constraint.text}", soft_wrap=True)

    out.print("\nFirst trials", style="bold")
    for number, (point, sizes) in enumerate(preview.samples):
        parameters, flops = (count(size) if size else "?" for size in sizes)
        searched = show_config({name: value for name, value in point.params.items() if name in space.varied})
        out.print(f"  {number}  {parameters:>5} parameters  {flops:>5} FLOPs  {searched}", soft_wrap=True)

    limits = [f"{settings.trial_limit} trials"] * bool(settings.trial_limit)
    limits += [duration(settings.budget.time)] if settings.budget.time else []
    limits += [f"a score of {settings.budget.target:g}"] if settings.budget.target else []
    *early, full = preview.rungs
    stopping = f"only the best go on after epoch {' and '.join(map(str, early))} of {full}" if early else "none"
    out.print("\nPlan", style="bold")
    lines = {
        "Budget": " or ".join(limits) or "every point of the grid",
        "Search": f"{settings.search.sampler} sampler, for {' and '.join(goal.name for goal in settings.objectives)}",
        "Stopping": stopping,
        "Trials": preview.resources,
    }
    if settings.confirm:
        lines["Confirm"] = f"the best {settings.confirm.top}, on {settings.confirm.seeds} fresh seeds each"
    for label, text in lines.items():
        out.print(f"  {label:8}  {text}", soft_wrap=True)
