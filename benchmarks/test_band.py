"""A bootstrap band, beside a loop over a binned estimator."""

import numpy as np
import pytest

import gpukde


@pytest.mark.parametrize("who", ["gpukde", "a loop over KDEpy"])
@pytest.mark.parametrize("job", ["a band from 1,000 resamples of 1e5 points", "a band of 1e5 weighted points"])
def test_band(measure, job, who):
    rng, at, bw = np.random.default_rng(0), np.linspace(-6, 6, 512), 0.1
    points, weights = rng.normal(size=10**5), rng.uniform(1, 2, 10**5) if "weighted" in job else None
    kde = gpukde.KDE(points, bw, weights=weights, backend="cpu")

    def loop():
        binned, resamples = pytest.importorskip("KDEpy").FFTKDE(bw=bw), []
        for _ in range(1000):
            rows = rng.integers(len(points), size=len(points))
            resamples.append(binned.fit(points[rows], None if weights is None else weights[rows]).evaluate(at))
        return np.quantile(resamples, [0.025, 0.975], axis=0)

    def ours():
        return gpukde.KDE(points, bw, weights=weights, backend="cpu").band(at, rng=0)

    low, high = measure(job, who, ours if who == "gpukde" else loop, warm=who == "gpukde")
    # The variance of a kernel's value is that of a narrower kernel, less the squared density.
    density, middle = kde.pdf(at), np.abs(at) < 2
    shares = np.full(len(points), 1 / len(points)) if weights is None else weights / weights.sum()
    squares = gpukde.evaluate(points, at, bw / 2**0.5, weights=shares**2, normalize=False) / (2 * np.pi**0.5 * bw)
    error = np.sqrt((squares - density**2 * np.sum(shares**2))[middle])
    np.testing.assert_allclose(((high - low)[middle] / error).mean(), 2 * 1.96, rtol=0.03)
