"""Conditional densities, the classifier and a contour picture, beside their rivals."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import gpukde
from benchmarks import jobs


@pytest.mark.parametrize("who", ["gpukde", "gpukde at 20,000 rows", "statsmodels"])
def test_conditional(measure, who):
    (x, y), job = jobs.regression(20_000 if "rows" in who else 1000), "conditional cv-ml, 1,000 rows"

    def ours():
        return list(gpukde.ConditionalKDE(x, y, backend="cpu").bandwidths.values())

    if who != "statsmodels":
        assert all(0.02 < width < 0.5 for width in measure(job, who, ours, warm=who == "gpukde"))
        return
    rival = pytest.importorskip("statsmodels.nonparametric.kernel_density").KDEMultivariateConditional
    widths = measure(job, who, lambda: rival(y, x, "c", "cc", "cv_ml").bw, warm=False)
    np.testing.assert_allclose(np.roll(widths, -1), ours(), rtol=0.01)


@pytest.mark.parametrize("who", ["gpukde", "seaborn"])
def test_contours(measure, monkeypatch, who):
    monkeypatch.setenv("GPUKDE_BACKEND", "cpu")
    points, seaborn = jobs.shaped(20_000, 2).points, pytest.importorskip("seaborn")

    def draw():
        ax = FigureCanvasAgg(Figure()).figure.subplots()
        if who == "gpukde":
            gpukde.plot.density(points, levels=[0.5, 0.8, 0.95], grid=200, ax=ax)
        else:
            seaborn.kdeplot(x=points[:, 0], y=points[:, 1], levels=[0.05, 0.2, 0.5], ax=ax)
        ax.figure.canvas.draw()
        return ax

    assert (
        len(measure("a contour picture of 20,000 points", who, draw, warm=who == "gpukde").collections[0].levels) == 3
    )


@pytest.mark.parametrize("who", ["gpukde", "scikit-learn at 1 location in 10"])
def test_classifier(measure, who):
    (x, bw, *_), job = jobs.shaped(10**5, 4), "KDEClassifier, 1e5 rows, d = 4"
    y = np.digitize(x[:, 0] + np.random.default_rng(0).normal(size=len(x)), np.quantile(x[:, 0], [1 / 3, 2 / 3]))

    rows = slice(None, None, 1 if who == "gpukde" else 10)

    def theirs():
        estimator = pytest.importorskip("sklearn.neighbors").KernelDensity(bandwidth=bw)
        return np.argmax(
            [estimator.fit(x[y == k]).score_samples(x[rows]) + np.log(np.mean(y == k)) for k in range(3)], axis=0
        )

    def ours():
        return gpukde.KDEClassifier(bw, backend="cpu").fit(x, y).predict(x)

    predicted = measure(job, who, ours if who == "gpukde" else theirs, warm=who == "gpukde")
    assert np.mean(predicted == ours()[rows]) > 0.999
    assert np.mean(predicted == y[rows]) > 0.5
