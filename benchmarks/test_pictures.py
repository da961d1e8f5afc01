"""A corner plot beside GetDist's, and violins beside seaborn's."""

import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import gpukde

matplotlib.use("agg")


def chain(n, d):
    """Correlated parameters, one pair of them along a banana, and importance weights."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(n, d)) @ rng.normal(size=(d, d))
    points[:, 1] += 0.2 * points[:, 0] ** 2
    return points, rng.exponential(size=n)


@pytest.mark.parametrize("who", ["gpukde", "GetDist"])
def test_corner_plot(measure, who):
    (points, weights), plots = chain(10**6, 8), pytest.importorskip("getdist.plots")

    def draw():
        if who == "gpukde":
            figure = gpukde.plot.corner(points, weights=weights, backend="cpu")
        else:
            plotter = plots.get_subplot_plotter()
            plotter.triangle_plot(plots.MCSamples(samples=points, weights=weights, names=list("abcdefgh")), filled=True)
            figure = plotter.fig
        figure.savefig(io.BytesIO(), format="png", dpi=100)
        pyplot.close(figure)
        return figure

    assert len(measure("a corner plot of 1e6 8-D samples, saved", who, draw, warm=who == "gpukde").axes) == 36


@pytest.mark.parametrize("who", ["gpukde", "seaborn"])
@pytest.mark.parametrize("saved", [False, True])
def test_violins(measure, who, saved):
    rng, seaborn = np.random.default_rng(0), pytest.importorskip("seaborn")
    groups = rng.integers(50, size=10**6)
    values = rng.gamma(2 + groups / 10) + rng.normal(size=50)[groups]

    def draw():
        ax = Figure(figsize=(12, 4)).subplots()
        if who == "gpukde":
            gpukde.plot.violins(values, by=groups, ax=ax, backend="cpu")
        else:
            seaborn.violinplot(x=groups, y=values, ax=ax)
        if saved:
            ax.figure.savefig(io.BytesIO(), format="png")
        return ax

    assert (
        len(measure("50 violins of 1e6 points" + ", saved" * saved, who, draw, warm=who == "gpukde").get_xticks()) == 50
    )
