"""Non-dominated sorting of points with several objectives. Lower is better in each."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import le

Losses = tuple[float, ...]


def layers(points: Sequence[Losses]) -> list[list[int]]:
    """Sorts the indices of `points` into Pareto layers: the front, then the front of the rest, and so on.

    Each layer is in the order of its first objective. Of equal points, the earlier dominates the later.
    """
    found: list[list[int]] = []
    for index in sorted(range(len(points)), key=points.__getitem__):
        point = points[index]

        def is_undominated_by(layer: list[int], point: Losses = point) -> bool:
            # With two objectives, a layer's last point is its best in the second.
            rivals = layer[-1:] if len(point) <= 2 else reversed(layer)
            return not any(all(map(le, points[rival], point)) for rival in rivals)

        depth = bisect_left(found, True, key=is_undominated_by)
        if depth == len(found):
            found.append([])
        found[depth].append(index)
    return found


def pareto_order(points: Sequence[Losses]) -> list[int]:
    """The indices of `points`, layer by layer.

    Within a layer the two ends come first, and then ever finer midpoints, so that any prefix spans the trade-off.
    """
    return [layer[place] for layer in layers(points) for place in _spread(len(layer))]


def _spread(count: int) -> list[int]:
    places, gaps = [0, count - 1][:count], [(0, count - 1)]
    for low, high in gaps:  # Grows as it is read.
        if high - low > 1:
            places.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return places
