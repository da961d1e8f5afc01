"""The pictures show the right numbers, and the walk-throughs run."""

import io
import runpy
import shutil
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib import animation
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from PIL import Image

import gpukde
from gpukde import plot
from tests.test_against_r import DATA, FAITHFUL, PIMA


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=50).subplots()


def test_a_curve_with_its_histogram_and_rug(ax):
    assert plot.density(FAITHFUL.eruptions, "sj", weights=FAITHFUL.waiting, ax=ax) is ax
    (curve,), (bars,), (rug,) = ax.lines, ax.patches, ax.collections
    x, y = curve.get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(FAITHFUL.eruptions, x, "sj", weights=FAITHFUL.waiting), rtol=1e-5)
    assert bars.get_data().values @ np.diff(bars.get_data().edges) == pytest.approx(1)
    assert {tick[0, 0] for tick in rug.get_segments()} <= set(FAITHFUL.eruptions)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("eruptions", "density")


def test_a_heat_map_lies_the_right_way_round(ax):
    grid = gpukde.Grid(np.linspace(6, 1, 30), np.linspace(40, 100, 20))
    plot.density(FAITHFUL, ax=ax, grid=grid)
    np.testing.assert_allclose(ax.collections[0].get_array(), gpukde.evaluate(FAITHFUL, grid).T[:, ::-1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("eruptions", "waiting")


def test_contours_hold_their_shares_in_each_class(ax):
    plot.density(PIMA[["glu", "type", "bmi"]], by="type", levels=[0.68, 0.95], ax=ax)
    sets = [own for own in ax.collections if isinstance(own, ContourSet)]
    for name, contours in zip(["No", "Yes"], sets, strict=True):
        kde = gpukde.KDE(PIMA[PIMA.type == name][["glu", "bmi"]])
        heights = kde.pdf(kde.sample(50_000, 1))
        np.testing.assert_allclose([(heights > level).mean() for level in contours.levels], [0.95, 0.68], atol=0.012)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["No", "Yes"]
    assert {text.get_text() for text in ax.texts} == {"68%", "95%"}


def test_an_outlier_does_not_squeeze_the_picture(ax, rng):
    plot.density(np.append(rng.normal(size=2000), [1e6, np.nan]), 0.2, nan_policy="omit", ax=ax)
    assert 2 < ax.get_xlim()[1] < 6


def test_a_heavy_outlier_is_shown_and_angles_are_wrapped(ax, rng):
    plot.density(np.append(rng.normal(size=2000), 1000), 1, weights=np.append(np.ones(2000), 1e4), ax=ax)
    assert ax.get_xlim()[1] > 1000
    bars = plot.density(rng.uniform(0, 720, 2000), period=360, ax=ax).patches[-1].get_data()
    assert bars.values @ np.diff(bars.edges) == pytest.approx(1)


def test_scatter_puts_the_densest_on_top(ax):
    (dots,) = plot.scatter(FAITHFUL, ax=ax, log=True).collections
    np.testing.assert_allclose(dots.get_array(), gpukde.evaluate(FAITHFUL, np.asarray(dots.get_offsets()), log=True))
    assert (np.diff(dots.get_array()) >= 0).all()


@pytest.mark.parametrize("fit", [lambda x, y: gpukde.KDEClassifier().fit(x, y), gpukde.ConditionalKDE])
def test_posteriors(ax, fit):
    model = fit(PIMA[["glu"]], PIMA.type)
    x, y = plot.posterior(model, ax=ax).lines[0].get_data()
    np.testing.assert_allclose(y, model.predict_proba(pd.DataFrame({"glu": x}))[:, 1])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("glu", "probability of Yes")
    ax.clear()
    plot.posterior(fit(PIMA[["glu", "bmi"]], pd.cut(PIMA.age, [0, 25, 40, 99]).astype(str)), ax=ax, grid=9)
    assert ax.collections[0].get_array().shape[:2] == (9, 9)
    assert len(ax.get_legend().get_texts()) == 3


def test_names_stay_text(rng):
    frame = pd.DataFrame({"$x_$": rng.normal(size=40), "$^$": rng.normal(size=40), "$by_$": ["_a", "$b_$"] * 20})
    figure = Figure()
    first, second, third = figure.subplots(3)
    plot.density(frame, by="$by_$", ax=first)
    for ax, columns in ((second, ["$x_$"]), (third, ["$x_$", "$^$"])):
        plot.posterior(gpukde.KDEClassifier().fit(frame[columns], frame["$by_$"]), classes="$b_$", ax=ax)
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in first.get_legend().get_texts()] == ["$b_$", "_a"]


@pytest.mark.parametrize("columns", ["eruptions", ["eruptions", "waiting"]])
def test_an_animation_ends_at_the_estimate(ax, tmp_path, columns):
    options = {"adaptive": "abramson", "kernel": "biweight", "adjust": 0.8, "weights": FAITHFUL.waiting}
    grid = gpukde.KDE(FAITHFUL[columns], **options).grid(30)
    film = plot.animate(FAITHFUL[columns], ax=ax, path=tmp_path / "a.gif", frames=5, grid=grid, **options)
    assert isinstance(film, animation.FuncAnimation)
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 5
    shown = ax.lines[0].get_ydata() if columns == "eruptions" else ax.collections[0].get_array().T
    np.testing.assert_allclose(shown, gpukde.evaluate(FAITHFUL[columns], grid, **options), rtol=1e-5, atol=1e-12)
    assert [path.name for path in tmp_path.iterdir()] == ["a.gif"]


@pytest.mark.skipif(shutil.which("ffmpeg") is None, reason="needs ffmpeg")
def test_an_mp4(ax, tmp_path):
    plot.animate([0, 1, 3], 1, ax=ax, path=tmp_path / "a.mp4")
    assert (tmp_path / "a.mp4").read_bytes()[4:8] == b"ftyp"


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda ax: plot.density(np.eye(3), ax=ax), "1 or 2 columns"),
        (lambda ax: plot.density(FAITHFUL, by="kind", ax=ax), "must be a column"),
        (lambda ax: plot.density(FAITHFUL, by=FAITHFUL.waiting > 95, ax=ax), "for class True"),
        (lambda ax: plot.density(FAITHFUL, levels=[68, 95], ax=ax), "from 0 to 1"),
        (lambda ax: plot.scatter([1, 2, 4], ax=ax), "2 columns"),
        (lambda ax: plot.animate([1, 2], ax=ax, path="a.png"), ".gif or .mp4"),
        (lambda ax: plot.animate([1, 2], ax=ax, path="a.mp4"), "needs the program ffmpeg"),
    ],
)
def test_errors(ax, monkeypatch, draw, message):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match=message):
        draw(ax)


def run_example(name, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(folder)])
    return runpy.run_path(str(DATA.parent / name))


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "animate", partial(plot.animate, frames=3))
    names = run_example("tutorial.py", tmp_path, monkeypatch)
    np.testing.assert_allclose(
        names["from_factor"], np.interp(names["at"], *names["second"].lines[0].get_data()), atol=1e-4
    )
    assert {path.name for path in tmp_path.iterdir()} == {"tutorial.png", "tutorial-1.gif", "tutorial-4.gif"}


def test_diabetes(tmp_path, monkeypatch):
    bayes, conditional = (line.get_ydata() for line in run_example("diabetes.py", tmp_path, monkeypatch)["right"].lines)
    assert np.abs(np.diff(conditional, 2)).sum() < np.abs(np.diff(bayes, 2)).sum() / 2
    assert (tmp_path / "diabetes.png").exists()


@pytest.mark.parametrize("far", [1e4, 999_999, -3.4e38])
def test_a_histogram_does_not_flatten_a_curve_that_a_far_value_widens(ax, rng, far):
    plot.density(np.append(rng.normal(size=1000), far), ax=ax)
    assert ax.lines[0].get_ydata().max() > ax.get_ylim()[1] / 3


def test_counts_get_a_bar_each(ax, rng):
    counts = rng.poisson(0.3, 20_000)
    heights, edges, _ = plot.density(counts, "sj", ax=ax).patches[0].get_data()
    np.testing.assert_allclose(edges, np.arange(counts.max() + 2) - 0.5)
    np.testing.assert_allclose(heights, np.bincount(counts) / len(counts))


def test_a_point_out_of_view_does_not_take_up_the_colour_scale(ax, rng):
    points = rng.normal(size=(300, 2))
    plot.scatter(np.vstack([points, [9999, 0]]), 0.3, weights=np.append(np.ones(300), 0), log=True, ax=ax)
    logs = gpukde.evaluate(points, points, 0.3, log=True)
    np.testing.assert_allclose(ax.collections[0].get_clim(), [logs.min(), logs.max()], atol=1e-4)
