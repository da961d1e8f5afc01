"""`gpukde.gaussian_kde` against SciPy's class, and against SciPy's own tests."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import gpukde


@pytest.mark.parametrize(
    ("d", "n", "bw_method"),
    [(1, 6000, "silverman"), (2, 6000, None), (2, 6000, 0.1), (5, 2500, lambda kde: kde.neff**-0.3)],
)
def test_the_same_numbers_where_the_fast_paths_run(backend, monkeypatch, rng, d, n, bw_method):
    monkeypatch.setenv("GPUKDE_BACKEND", backend)
    data, weights = (np.eye(d) + 0.4) @ rng.standard_t(5, (d, n)), rng.random(n)
    at = np.hstack([data[:, :500], 3 * data[:, :100]])
    ours, theirs = (module.gaussian_kde(data, bw_method, weights) for module in (gpukde, stats))
    for method in ("__call__", "pdf"):
        np.testing.assert_allclose(getattr(ours, method)(at), theirs(at), rtol=1e-10, atol=1e-300)
    np.testing.assert_allclose(ours.logpdf(at), theirs.logpdf(at), rtol=1e-13, atol=1e-10)
    other = stats.gaussian_kde(at)
    assert ours.integrate_kde(other) == pytest.approx(theirs.integrate_kde(other), rel=1e-10)


def test_it_stays_a_drop_in(rng):
    data = rng.normal(size=(2, 20_000))
    ours, theirs = gpukde.gaussian_kde(data, rtol=1e-6), stats.gaussian_kde(data)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(ours))([0, 1]), theirs([0, 1]), rtol=1e-6)
    for kde in (ours, theirs):
        kde.set_bandwidth(0.5)
    marginal = ours.marginal(1)
    assert (type(marginal), marginal.rtol) == (gpukde.gaussian_kde, 1e-6)
    np.testing.assert_allclose(marginal([0, 1, 2]), theirs.marginal(1)([0, 1, 2]), rtol=1e-6)
    assert ours(np.zeros((2, 3), np.longdouble)).dtype == np.longdouble
    with pytest.raises(ValueError, match="dimension"):
        ours(data.T)


SWAP = """
import sys, pytest, scipy.stats, scipy.stats.tests, gpukde
from gpukde.api import scipy as scipy_drop_in
scipy_drop_in._TINY = 0
scipy.stats.gaussian_kde = gpukde.gaussian_kde
file = scipy.stats.tests.__path__[0] + "/test_kdeoth.py"
# Two tests come again with 500 points, which only makes their numerical integrals slow.
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--noconftest", "-k", "not 500", file]))
"""


def test_scipys_own_tests_pass(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(gpukde.__path__[0])}
    result = subprocess.run([sys.executable, "-c", SWAP], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
