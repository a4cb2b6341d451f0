import numpy as np
import pytest
from scipy.stats import binomtest

from hpo.inference.comparison import paired_difference
from tests.support.held_out import SETS, held_out


def rights(name):
    probabilities, labels = held_out(name)
    return probabilities.argmax(axis=2) == labels


def share_called_real(old, new, images, copies=1):
    draws = np.random.RandomState(0).randint(len(old), size=(200, images)).repeat(copies, axis=1)
    groups = np.arange(images).repeat(copies)
    intervals = [paired_difference(old[rows], new[rows], groups)["interval"] for rows in draws]
    return np.mean([low > 0 or high < 0 for low, high in intervals])


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize(("images", "copies"), [(100, 1), (600, 1), (200, 5)])
def test_equally_good_models_are_told_apart_at_most_one_time_in_twenty(name, images, copies):
    old, new = rights(name)
    wins = sorted((np.flatnonzero(old & ~new), np.flatnonzero(new & ~old)), key=len)
    old, new = (np.delete(each, wins[1][len(wins[0]) :]) for each in (old, new))  # Now both are right equally often.
    assert old.sum() == new.sum() and (old != new).mean() > 0.05
    assert share_called_real(old, new, images, copies) <= 0.05


def test_five_points_are_mostly_found_on_600_images():
    old, new = rights("flowers")
    worse = new & (np.random.RandomState(0).rand(len(new)) < (old.mean() - 0.05) / new.mean())
    assert share_called_real(old, worse, 600) > 0.8


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (0, 5), (0, 8), (10, 20), (10, 26), (40, 20)])
def test_the_verdict_is_that_of_mcnemars_exact_test(lost, gained):
    old, new = np.repeat([[True, False, True], [False, True, True]], [lost, gained, 100], axis=1)
    found = paired_difference(old, new, np.arange(len(old)))
    assert found["difference"] == pytest.approx((gained - lost) / len(old))
    is_real = gained + lost > 0 and binomtest(gained, gained + lost).pvalue < 0.05
    assert (found["interval"][0] > 0 or found["interval"][1] < 0) == is_real
