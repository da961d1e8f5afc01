"""`gpukde.KernelDensity` against scikit-learn's class, and against scikit-learn's own tests."""

import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn import neighbors
from sklearn.utils.estimator_checks import check_estimator

import gpukde


@pytest.mark.parametrize("kernel", ["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"])
@pytest.mark.parametrize("d", [1, 3])
def test_the_same_numbers_where_the_fast_paths_run(rng, kernel, d):
    points, weights = rng.normal(size=(6000, d)), rng.random(6000)
    # With one leaf, scikit-learn sums every pair. Its tree loses digits in the tails.
    theirs = neighbors.KernelDensity(kernel=kernel, bandwidth=0.6, leaf_size=6000).fit(points, sample_weight=weights)
    ours = gpukde.KernelDensity(kernel=kernel, bandwidth=0.6).fit(points, sample_weight=weights)
    near = points[np.linalg.norm(points, axis=1) < 1.5][:500]
    np.testing.assert_allclose(ours.score_samples(near), theirs.score_samples(near), atol=1e-9)


def test_the_cosine_kernel_has_mass_one_in_two_dimensions():
    radii = np.linspace(0, 1, 2001)
    logs = gpukde.KernelDensity(kernel="cosine").fit([[0, 0]]).score_samples(np.column_stack([radii, 0 * radii]))
    assert np.trapezoid(2 * np.pi * radii * np.exp(logs), radii) == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize("options", [{"metric": "manhattan"}, {"metric": "minkowski", "metric_params": {"p": 3}}, {}])
def test_other_metrics_draws_and_the_tree(rng, options):
    ours, points = gpukde.KernelDensity().fit(np.eye(2)), rng.normal(size=(300, 2))
    assert ours.tree_.data.shape == (2, 2)
    ours, theirs = ours.set_params(**options).fit(points), neighbors.KernelDensity(**options).fit(points)
    np.testing.assert_allclose(ours.score_samples(points), theirs.score_samples(points), atol=1e-9)
    np.testing.assert_array_equal(ours.sample(5, 0), theirs.sample(5, 0))
    assert len(ours.tree_.node_data) == len(theirs.tree_.node_data)


def test_check_estimator():
    def failures(estimator):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
        return {result["check_name"] for result in results if result["status"] == "failed"}

    assert failures(gpukde.KernelDensity()) == failures(neighbors.KernelDensity()) == set()


SWAP = """
import sys, pytest, sklearn.neighbors, sklearn.neighbors.tests, gpukde
sklearn.neighbors.KernelDensity = gpukde.KernelDensity
file = sklearn.neighbors.tests.__path__[0] + "/test_kde.py"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--noconftest", file]))
"""


def test_scikit_learns_own_tests_pass(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(gpukde.__path__[0])}
    result = subprocess.run([sys.executable, "-c", SWAP], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_parameters_that_change_after_a_fit(rng):
    points = rng.normal(size=(3, 40)) / 20
    scores = []
    for module in (gpukde, neighbors):
        estimator = module.KernelDensity(bandwidth=np.float32(0.3)).fit(points)
        scores.append([estimator.score(points), estimator.set_params(kernel="exponential").score(points)])
    np.testing.assert_allclose(*scores, rtol=1e-12)
