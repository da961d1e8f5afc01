"""A value that is too large for its type is an error that says how to get its log."""

import dask.array as da
import numpy as np
import pytest
from scipy.special import logsumexp

import gpukde

RNG = np.random.default_rng(0)
# Unit vectors in a tight cluster, like embeddings of texts on one subject.
EMBEDDINGS = 1 + RNG.normal(size=(400, 384)) / 3
EMBEDDINGS /= np.linalg.norm(EMBEDDINGS, axis=1, keepdims=True)
X, LABELS = RNG.normal(size=(40, 2)), np.arange(40) % 2
# Their densities are about 1e320, and 1e60.
TINY, SMALL = X * 1e-160, X * 1e-30


def test_leaving_one_out_in_384_dimensions(backend):
    kde = gpukde.KDE(EMBEDDINGS[:40], 0.02, backend=backend)
    with pytest.raises(ValueError, match=r"too large for float64.*log=True"):
        kde.leave_one_out()
    exponents = -np.square(EMBEDDINGS[0] - EMBEDDINGS[1:40]).sum(axis=1) / 2 / 0.02**2
    exact = logsumexp(exponents) - np.log(39) - 384 * np.log(0.02 * np.sqrt(2 * np.pi))
    assert kde.leave_one_out(log=True)[0] == pytest.approx(exact, abs=1e-5)


CALLS = {
    "evaluate": lambda x, **more: gpukde.evaluate(x, x, **more),
    "compact": lambda x, **more: gpukde.evaluate(x, x, kernel="biweight", **more),
    "lattice": lambda x, **more: gpukde.evaluate(x, x, method="lattice", **more),
    "abramson": lambda x, **more: gpukde.evaluate(x, x, adaptive="abramson", **more),
    "balloon": lambda x, **more: gpukde.evaluate(x, x, adaptive="balloon", **more),
    "factors": lambda x, **more: gpukde.evaluate(x, x, x.std() * 1e90, bw_factors=np.full(40, 1e-90), **more),
    "lazy points": lambda x, **more: np.asarray(gpukde.evaluate(da.from_array(x, 20), x, x.std() + 1e-160, **more)),
    "lazy locations": lambda x, **more: np.asarray(gpukde.evaluate(x, da.from_array(x, 20), **more)),
    "leave_one_out": lambda x, **more: gpukde.KDE(x).leave_one_out(**more),
    "gradient": lambda x, **more: gpukde.KDE(x).gradient(x[:20], **more),
    "groups": lambda x, **more: gpukde.evaluate_groups(x, LABELS, x[:20], **more).density,
    "balloons": lambda x, **more: gpukde.evaluate_groups(x, LABELS, x[:20], adaptive="balloon", **more).density,
}


@pytest.mark.parametrize("call", CALLS)
def test_float64_and_float32(call):
    with pytest.raises(ValueError, match=r"too large for float64.*log=True"):
        CALLS[call](TINY)
    assert np.isfinite(CALLS[call](TINY, log=True)).all()
    values = CALLS[call](SMALL)
    assert 1e50 < np.abs(values).max() < 1e100
    for out in (np.empty(values.shape, np.float32), np.empty((*values.shape, 2), np.float32)[..., 0]):
        with pytest.raises(ValueError, match=r"too large for float32.*log=True"):
            CALLS[call](SMALL, out=out)


def test_a_tall_kernel_is_no_error_where_the_density_fits(backend):
    at = np.array([[30e-160, 0], [np.nan, 0], [1, 1]])
    values = gpukde.evaluate([[0, 0]], at, 1e-160, backend=backend)
    np.testing.assert_allclose(values, [np.exp(320 * np.log(10) - 450) / 2 / np.pi, np.nan, 0], rtol=1e-10)


def test_a_balloon_is_still_infinite_on_ties():
    out = gpukde.evaluate([0, 0, 0, 1], [0, 1], 1, adaptive="balloon", neighbors=2, out=np.empty(2, np.float32))
    assert out[0] == np.inf
    assert 0 < out[1] < 1


def test_results_in_jax_and_on_a_gpu(emulator):
    import cupy
    import jax.numpy as jnp

    with pytest.raises(ValueError, match=r"float32.*log=True"):
        gpukde.evaluate(SMALL, jnp.zeros((1, 2)), backend="cpu")
    with pytest.raises(ValueError, match=r"float32.*log=True"):
        gpukde.evaluate(SMALL, SMALL, out=cupy.empty((40,), np.float32), backend="cupy")
    values = gpukde.evaluate(cupy.asarray(SMALL), cupy.asarray(SMALL), backend="cupy")
    np.testing.assert_allclose(values.get(), gpukde.evaluate(X, X, backend="cpu") * 1e60, rtol=1e-9)


def test_weights_that_cancel_across_partitions():
    weights = np.repeat([2.0, -1.0], 20)
    with pytest.raises(ValueError, match="log=True"):
        gpukde.evaluate(da.from_array(TINY, 20), da.from_array(TINY), 1e-160, weights=weights).compute()


def test_levels():
    with pytest.raises(ValueError, match=r"a level is too large.*log=True"):
        gpukde.KDE(TINY).levels([0.5])
    expected = np.log(gpukde.KDE(X).levels([0.5, 0.9])) + 320 * np.log(10)
    np.testing.assert_allclose(gpukde.KDE(TINY).levels([0.5, 0.9, 1], log=True), [*expected, -np.inf], atol=1e-4)


def test_values_that_have_no_log_to_offer():
    with pytest.raises(ValueError, match=r"gradient of the log is too large.*units"):
        gpukde.KDE([0.0], 1e-200).gradient([1e-80], log=True)
    with pytest.raises(ValueError, match="so many bandwidths from the points"):
        gpukde.KDE([0.0], 1).gradient([1e160], log=True)
    assert np.isnan(gpukde.KDE([1.0], 1, bounds=(0, None)).gradient([-1, np.inf, np.nan], log=True)).all()
    heavy = gpukde.KDE([0, 10, 20], 1, weights=[1e308] * 3, normalize=False)
    np.testing.assert_allclose(heavy.cdf([-99, 5]), [0, 1e308], rtol=1e-5)
    with pytest.raises(ValueError, match="sum of the weights is too large"):
        heavy.cdf(99)


def test_conditional_densities_and_the_classifier():
    model = gpukde.ConditionalKDE(X[:, 0], TINY, {"x": 1, "y0": 1e-160, "y1": 1e-160})
    with pytest.raises(ValueError, match=r"too large.*logpdf"):
        model.pdf(X[:, 0], TINY)
    found, expected = (gpukde.KDEClassifier().fit(x, LABELS).predict_proba(x) for x in (TINY, X))
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("m", [2, 400])
def test_the_scipy_drop_in(m):
    kde = gpukde.gaussian_kde(EMBEDDINGS[:, :200].T / 10)
    with pytest.raises(ValueError, match=r"too large.*logpdf"):
        kde(kde.dataset[:, :m])
    np.testing.assert_array_equal(kde(np.ones((200, m))), 0)


def test_scipys_integrals():
    kde = gpukde.gaussian_kde(RNG.normal(size=(4, 30)) * 1e-90)
    for call in (lambda: kde.integrate_kde(kde), lambda: kde.integrate_gaussian(np.zeros(4), kde.covariance)):
        with pytest.raises(ValueError, match=r"too large.*log=True"):
            call()
