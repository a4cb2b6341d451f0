"""Repeats a finished linear probe on larger images, which is the one gain whose cost is known beforehand."""

from collections.abc import Sequence

from hpo.config.domains import Choice
from hpo.config.space import Point, Space
from hpo.core.trial import Trial

_COST_EXPONENT = 1.8
"""An image's time grows with this power of its size. It is below 2, since reading and scaling it cost the same."""


def larger_probes(probe: Trial, trials: Sequence[Trial], space: Space) -> list[Point]:
    """The probe at each `image_size` of the space that is above all that it has been tried at, smallest first."""
    if not probe.timings.features:
        return []
    domains = (case.domain for each in space.parameters if each.name == "image_size" for case in each.cases)
    sizes = {size for domain in domains if isinstance(domain, Choice) for size in domain}
    points = (Point({**probe.params, "image_size": s}, {**probe.config, "image_size": s}) for s in sorted(sizes))
    tried, larger = [trial.config for trial in trials], list[Point]()
    for point in points:
        larger = [] if point.config in tried else [*larger, point]
    return [point for point in larger if space.contains(point.config)]


def seconds_at(probe: Trial, larger: Point) -> float:
    """The time for the larger probe's features and its test, and for fitting its heads."""
    growth = (larger.config["image_size"] / probe.config["image_size"]) ** _COST_EXPONENT
    fitting = 2 * probe.timings.validation  # Earlier results have a fit of their own.
    return float(growth * probe.timings.features + fitting)
