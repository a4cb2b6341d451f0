"""Results that were validated on different numbers of images."""

from dataclasses import replace

from hpo.core.metric import Metric
from hpo.core.ranking import Ranking
from hpo.core.trial import Result
from tests.support.invented import invented_result, invented_trial

ACCURACY = Metric("val_accuracy", maximize=True)


def result(value, images=None, on_first=()):
    return replace(invented_result(1, value), sample_size=images, sample_scores=on_first)


def winner_of(*results):
    trials = [invented_trial(number, {}, 0, history=(each,)) for number, each in enumerate(results)]
    leader = Ranking(trials, [ACCURACY], unfinished_can_win=True).winner.history[0]
    assert leader is ACCURACY.best_result(results) is ACCURACY.best_result(results[::-1])
    return leader


def test_a_lucky_handful_of_images_does_not_beat_the_whole_split():
    whole = result(0.900, on_first=(0.871, 0.887, 0.896, 0.9, 0.9))
    assert winner_of(result(0.906, 32, (0.903,)), whole) is whole


def test_a_handful_is_enough_to_beat_a_far_worse_model():
    cut_short = result(0.906, 32, (0.903,))
    assert winner_of(cut_short, result(0.4, on_first=(0.42, 0.4))) is cut_short


def test_a_sample_is_compared_with_the_same_images_of_the_whole_split():
    easy_start, hard_start = (result(0.90, on_first=(1, 1, 1, 1, first, 0.9)) for first in (0.93, 0.87))
    higher, lower = (result(value, 512, (1, 1, 1, 1, value)) for value in (0.92, 0.89))
    assert winner_of(higher, easy_start) is easy_start
    assert winner_of(lower, hard_start) is lower


def test_cross_validation_decides_only_between_results_on_the_same_images():
    metric = Metric("val_accuracy", maximize=True)
    lucky, better = (Result(1, {"val_accuracy": val}, 0, 0, cv_score=cv) for val, cv in ((1.0, 0.95), (0.98, 0.97)))
    assert metric.compare(better, lucky) < 0
    assert all(metric.compare(replace(better, **other), lucky) > 0 for other in ({"epoch": 0.5}, {"cv_score": None}))
