"""What the orders of `hpo stop` and `hpo add` make of a sweep's trials."""

import random
import time
from dataclasses import replace

from hpo.config.building import points_with
from hpo.config.space import Point, Space
from hpo.core.errors import InputError
from hpo.core.hashing import derive_seed
from hpo.core.hyperparameter import Config
from hpo.core.trial import Trial
from hpo.storage.ledger import Ledger
from hpo.storage.records import Order

_LEAST_FRACTION_OF_BUDGET = 1 / 60


def added_trial(order: Order, ledger: Ledger, space: Space) -> Trial:
    """The trial that the order asks for. Raises an InputError if the sweep cannot train it.

    It is to be trained in full or, with `epochs: auto`, for as long as the leader has been.
    """
    number, settings = len(ledger.trials), ledger.sweep.settings
    seed = derive_seed(settings.search.seed, "trial", number)
    inherited = ledger.trials[order.parent.trial].params if order.parent else {}
    asked = [name for name, value in order.params.items() if name not in inherited or inherited[name] != value]
    point = _point(order.params, asked, space, random.Random(seed))
    trial = Trial(number, point.params, point.config, seed, created_at=time.time(), added=True, parent=order.parent)
    if trial.has_auto_epochs != space.has_auto_epochs:
        raise InputError("`epochs: auto` holds for all of a sweep's trials or for none. Leave `epochs` out.")
    if not trial.has_auto_epochs:
        return replace(trial, target_epoch=trial.epochs)
    leader, least = ledger.sweep.rank(ledger.trials).leader, _LEAST_FRACTION_OF_BUDGET * (settings.budget.time or 0)
    return replace(
        trial, target_epoch=trial.epochs, target_seconds=max(least, leader.training_seconds if leader else 0)
    )


def _point(written: Config, asked: list[str], space: Space, rng: random.Random) -> Point:
    """A valid point with the `written` values. It must have the parameters that were `asked` for."""
    if space.schema.is_define_by_run:
        return Point(dict(written), {})
    groups = [space.schema.common, *(own for each in space.schema.conditional.values() for own in each.values())]
    values = dict(written)
    for name in asked:
        for declared in (group[name] for group in groups if name in group):
            try:
                values[name] = declared.parse(written[name])
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
    for selector, by_value in space.schema.conditional.items():
        if selector in values and values[selector] not in by_value:
            raise InputError(f"The sweep has no {selector} {values[selector]}. Add it to the sweep file first.")
    reason = None
    for point in points_with(values, space, rng):
        missing = [name for name in asked if name not in point.params]
        reason = f"{missing[0]} does not apply beside the other values" if missing else space.rejection(point.config)
        if reason is None:
            return point
    raise InputError(f"The trial was not added, since {reason}.")
