import numpy as np
import pytest
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

from hpo.search.samplers import gaussian
from hpo.search.samplers.gaussian import GaussianProcess, log_expected_improvement

POINTS, ASKED = np.split(np.random.default_rng(0).random((60, 4)), [40])
VALUES = np.sin(6 * POINTS[:, 0])


def test_before_fitting_it_equals_scikit_learn(monkeypatch):
    monkeypatch.setattr(gaussian, "_FITTING_STEPS", 0)
    reference = GaussianProcessRegressor(Matern(1.0, nu=1.5) + ConstantKernel(1.0), alpha=0.3, optimizer=None)
    expected = reference.fit(POINTS, VALUES).predict(ASKED, return_std=True)
    np.testing.assert_allclose(GaussianProcess(POINTS, np.arange(4), VALUES).predict(ASKED), expected, atol=1e-6)


def test_fitting_finds_the_axis_that_matters():
    means, _ = GaussianProcess(POINTS, np.arange(4), VALUES).predict(ASKED)
    assert means == pytest.approx(np.sin(6 * ASKED[:, 0]), abs=0.15)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (2, 0.3), (-1, 0.5)])
def test_expected_improvement_is_the_integral(mean, deviation):
    expected = norm(mean, deviation).expect(lambda value: value - 0.5, lb=0.5)
    found = np.exp(log_expected_improvement(np.array([mean]), np.array([deviation]), 0.5))
    assert found == pytest.approx([expected], rel=1e-4)
