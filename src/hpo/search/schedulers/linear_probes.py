"""Compares linear probes: trials that fit a head to a frozen backbone's features, in one pass over the images.

Their scores rise quickly with the first images and then flatten, whatever an image costs. So they are compared on equal
numbers of images and not at equal times, with a handicap for one that is too slow to get as far as the other.
"""

import math
from functools import reduce

import numpy as np

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import Trial
from hpo.search.schedulers.forecast import reachable_epoch
from hpo.search.schedulers.time_budget import TimeLeft


def most_promising(ranking: Ranking, time: TimeLeft) -> Trial | None:
    """The probe that is likely to score best if it gets the rest of the time."""

    def better(one: Trial, other: Trial) -> Trial:
        # The curves are steeper where they are compared than where they will end, hence the root.
        lead = math.sqrt(reachable_epoch(one, time) / reachable_epoch(other, time))
        epoch = min(one.epochs_done, lead * other.epochs_done)
        is_behind = _loss_at(one, epoch, ranking.metric) > _loss_at(other, epoch / lead, ranking.metric)
        return other if is_behind else one

    trials = [trial for trial in ranking.scored if trial.is_single_pass]
    return reduce(better, trials) if trials else None


def _loss_at(trial: Trial, epoch: float, metric: Metric) -> float:
    """Interpolated between the trial's results, on a logarithmic scale of epochs."""
    epochs = [math.log(result.epoch) for result in trial.history]
    losses = [metric.loss(result.metrics[metric.name]) for result in trial.history]
    return float(np.interp(math.log(epoch), epochs, losses))
