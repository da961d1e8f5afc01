"""Default grids and pictures show the density: with tilted kernels, narrow classes, far values and far clusters."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure

import gpukde
from gpukde import plot
from gpukde.cli import main as cli
from gpukde.queries import default_grid

PEAK = 0.39
CLASSES = np.repeat(["a", "b"], 1000)


@pytest.fixture
def z(rng):
    return lambda *shape: rng.normal(size=shape)


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=50).subplots()


def mass_on(grid, values):
    for axis in grid.axes:
        np.testing.assert_allclose(np.diff(axis), axis[1] - axis[0], rtol=1e-6)
        values = np.trapezoid(values, axis, axis=0)
    return values


def with_far_rows(points, *rows):
    return np.concatenate([points, np.reshape(rows, (-1, *points.shape[1:]))])


@pytest.mark.parametrize("far", [[999_999], [-3.4e38, 9.97e36], [-9999e3] * 8, [1e5, 1e6, 1e7, 1e8]])
@pytest.mark.parametrize("how", [{}, {"size": 300}, {"step": 0.01}])
def test_far_values_do_not_blank_a_grid(z, far, how):
    kde = gpukde.KDE(with_far_rows(z(1000), *far), 0.25)
    values = kde.pdf(grid := kde.grid(**how))
    assert values.max() == pytest.approx(PEAK, abs=0.04)
    assert mass_on(grid, values) == pytest.approx(1000 / (1000 + len(far)), abs=1e-4)
    assert grid.shape == (how.get("size", len(values)),)


@pytest.mark.parametrize(
    ("d", "options"),
    [
        (1, {"adaptive": "abramson"}),
        (1, {"bounds": (0, None)}),
        (1, {"kernel": "biweight"}),
        (2, {"period": [None, 7]}),
        (3, {"weights": np.linspace(1, 2, 201)}),
    ],
)
def test_a_far_value_with_other_options(z, d, options):
    kde = gpukde.KDE(with_far_rows(np.abs(z(200, d)), [999_999] + [1] * (d - 1)), 0.3, **options)
    grid = kde.grid()
    assert 0.985 < mass_on(grid, kde.pdf(grid)) < 1


def test_a_far_value_does_not_blank_a_balloon(ax, z):
    x, y = plot.density(np.append(z(1000), 999_999), adaptive="balloon", ax=ax).lines[0].get_data()
    assert np.ptp(x) < 12
    assert np.median(y[np.abs(x) < 0.5]) == pytest.approx(PEAK, abs=0.06)


def test_a_grid_grows_for_far_clusters_heavy_tails_and_tilts(z, rng):
    clusters = gpukde.KDE(np.append(z(950), z(50) + 2e4), 0.25)
    tilted = gpukde.KDE(z(500, 2) @ [[1, 1], [0, 0.05]])
    for kde, least in (clusters, 0.9999), (tilted, 0.9999), (gpukde.KDE(rng.standard_cauchy(5000), 0.02), 0.997):
        grid = kde.grid()
        assert least < mass_on(grid, kde.pdf(grid)) < 1.0001
    covariance = tilted.bandwidth.covariance
    assert np.diff(tilted.grid().axes[1])[0] <= np.sqrt(1 / np.linalg.inv(covariance)[1, 1])


@pytest.mark.parametrize("d", [2, 3])
def test_a_grid_stops_growing_and_warns(z, d):
    kde = gpukde.KDE(np.vstack([z(100, d), z(100, d) + 1e9]), 0.25)
    with pytest.warns(UserWarning, match="kernel widths apart"):
        grid = kde.grid()
    assert 2**24 < np.prod(grid.shape) <= default_grid.MOST_DEFAULT_NODES == 2**25
    assert grid.extent[1] > 1e9
    assert kde.grid(50).shape == (50,) * d


def test_many_fill_values_are_left_out_with_a_warning(z):
    points = with_far_rows(z(900, 2), *[[-99999, -99999]] * 100)
    with pytest.warns(UserWarning, match="leaves out up to 10%"):
        grid = (kde := gpukde.KDE(points, 0.25)).grid()
    assert mass_on(grid, kde.pdf(grid)) == pytest.approx(0.9, abs=1e-3)
    with pytest.warns(UserWarning, match="leaves out up to 20%"):
        violins = gpukde.evaluate_groups(points[:, 0], np.arange(1000) // 500, bw=0.25, size=100)
    np.testing.assert_allclose(np.trapezoid(violins.density, violins.locations), [1, 0.8], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"bounds": (-9, None)}])
def test_a_far_value_does_not_blank_its_violin(z, options):
    points = np.append(z(1999), 999_999)
    violins = gpukde.evaluate_groups(points, CLASSES, bw=0.25, size=100, **options)
    np.testing.assert_allclose(violins.density.max(axis=1), PEAK, atol=0.04)


def shares_inside(contours, draws):
    """For each level. A place is inside if an odd number of lines go around it."""
    rings = (path.to_polygons(closed_only=True) for path in contours.get_paths())
    kind = type(contours.get_paths()[0])
    return [(sum(kind(ring).contains_points(draws) for ring in level) % 2).mean() for level in rings]


CONTOURS = {
    "tilted": lambda z: (z(2000, 2) @ [[1, 1], [0, 0.01]], {}),
    "far thinner, in other units": lambda z: (z(500, 2) @ [[1, -1e4], [0, 1e-2]] + [1.7e9, 0], {}),
    "tilted and adaptive": lambda z: (z(300, 2) @ [[1, 1], [0, 0.01]], {"adaptive": "abramson"}),
    "tilted and compact": lambda z: (z(500, 2) @ [[1, 1], [0, 0.01]], {"kernel": "biweight"}),
    "tilted with a given size": lambda z: (z(500, 2) @ [[1, 1], [0, 0.01]], {"grid": 150}),
    "far clusters": lambda z: (z(600, 2) + 1e4 * (np.arange(600)[:, None] % [2, 3]), {"bw": 0.4}),
    "an outlier": lambda z: (with_far_rows(z(1000, 2), [999_999, 0]), {"bw": 0.3}),
}


@pytest.mark.parametrize("case", CONTOURS)
def test_contours_hold_their_shares(ax, z, case):
    points, options = CONTOURS[case](z)
    (contours,) = plot.density(points, levels=[0.68, 0.95], ax=ax, **options).collections
    options.pop("grid", None)
    draws = gpukde.KDE(points, **options).sample(10_000, 1)
    np.testing.assert_allclose(shares_inside(contours, draws), [0.95, 0.68], atol=0.02)


def test_each_class_has_its_own_contours(ax, z):
    points = np.vstack([z(1000, 2), z(1000, 2) * 1e-5 + 1])
    plot.density(points, by=CLASSES, levels=[0.68], ax=ax)
    for name, contours in zip("ab", (each for each in ax.collections if isinstance(each, ContourSet)), strict=True):
        draws = gpukde.KDE(points[name == CLASSES]).sample(10_000, 1)
        assert shares_inside(contours, draws) == pytest.approx([0.68], abs=0.02)


@pytest.mark.parametrize("options", [{}, {"period": 20}, {"adaptive": "abramson"}, {"kernel": "epanechnikov"}])
def test_each_class_has_its_own_curve(ax, z, options):
    plot.density(np.append(z(1000), z(1000) * 1e-5), by=CLASSES, ax=ax, **options)
    for line, scale in zip(ax.lines, [1, 1e-5], strict=True):
        x, y = line.get_data()
        assert y.max() * scale == pytest.approx(PEAK, abs=0.06)
        assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("n", "far"), [(15, [1e6]), (900, [-9999] * 100), (1000, [9.97e36])])
def test_a_picture_leaves_out_fill_values_and_says_so(ax, z, n, far):
    plot.density(with_far_rows(z(n), *far), 0.25, ax=ax)
    assert np.ptp(ax.get_xlim()) < 12
    share = len(far) / (n + len(far))
    assert [text.get_text()[:-31] for text in ax.texts] == [f"{share:.0%}"] * (share > 0.01)


def darkest(figure):
    """The least red in the first axes, away from its frame."""
    figure.savefig(buffer := io.BytesIO(), format="rgba")
    (left, bottom, right, top), (width, height) = figure.axes[0].bbox.extents.astype(int), figure.bbox.size.astype(int)
    pixels = np.frombuffer(buffer.getvalue(), np.uint8).reshape(height, width, 4)[::-1]
    return pixels[bottom + 3 : top - 3, left + 3 : right - 3, 0].min()


@pytest.mark.parametrize("tilted", [True, False])
def test_peaks_narrower_than_a_pixel_can_be_seen(z, tilted):
    points, bw = (z(500, 2) @ [[1, 1], [0, 1e-5]], None) if tilted else (np.vstack([z(200, 2), z(200, 2) + 1e5]), 0.3)
    ax = plot.density(points, bw, ax=Figure().subplots())
    assert ax.collections[0].get_array().max() == pytest.approx(gpukde.evaluate(points, points, bw).max(), rel=0.05)
    assert darkest(ax.figure) < 40


def test_scatter_draws_points_that_weigh_nothing(ax, z):
    points = with_far_rows(z(200, 2), [0, 999_999])
    options = {"weights": 1.0 * (points[:, 0] > 0), "bounds": [(0, None), None], "kernel": "biweight"}
    (dots,) = plot.scatter(points, 0.2, log=True, ax=ax, **options).collections
    assert sorted(dots.get_offsets().tolist()) == sorted(points.tolist())
    assert np.ma.masked_invalid(dots.get_array()).count() == len(points)
    assert ax.get_ylim()[1] < 5
    assert [text.get_text() for text in ax.texts] == ["1 far point is out of view"]


def test_posteriors_resolve_a_narrow_class_and_leave_out_a_far_value(ax, z):
    narrow = gpukde.KDEClassifier().fit(np.append(z(1000), z(1000) * 1e-5 + 1)[:, None], CLASSES)
    assert plot.posterior(narrow, ax=ax).lines[0].get_ydata().max() > 0.99
    x = np.append(np.sort(z(1999)), 999_999)[:, None]
    for model in gpukde.KDEClassifier(0.3).fit(x, CLASSES), gpukde.ConditionalKDE(x, CLASSES, {"x": 0.3, "y": 0}):
        assert model.grid().extent[1] < 6
        assert plot.posterior(model, ax=ax).lines[-1].get_xdata().max() < 6


def test_an_animation_resolves_a_tilted_kernel(ax, z, tmp_path):
    points = z(200, 2) @ [[1, 1], [0, 1e-4]]
    plot.animate(points, ax=ax, frames=2, path=tmp_path / "a.gif", weights=(weights := np.arange(200) // 150))
    highest = gpukde.evaluate(points, points, weights=weights).max()
    assert ax.collections[0].get_array().max() == pytest.approx(highest, rel=0.05)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `gpukde evaluate` on a table, and gives the table and the figure that it makes."""
    figures = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def run(flags, **columns):
        pd.DataFrame(columns).to_csv("in.csv", index=False)
        assert cli.main(["evaluate", "in.csv", "-o", "out.parquet", "--plot", "out.png", *flags.split()]) == 0
        return pd.read_parquet("out.parquet"), figures.pop()

    return run


@pytest.mark.parametrize("flags", ["--bw 0.25", "--bw sj", "--bw 0.25 --grid 200", "--bw 0.25 --at-points"])
def test_a_far_value_on_the_command_line(command, z, flags):
    table, figure = command(flags, x=np.append(z(1000), 999_999))
    assert table.density.max() == pytest.approx(PEAK, abs=0.04)
    assert figure.axes[0].lines[0].get_ydata().max() == pytest.approx(PEAK, abs=0.04)
    assert figure.axes[0].get_xlim()[1] < 6


def test_groups_on_the_command_line_follow_their_own_widths(command, z):
    table, _ = command("--by c --bw 0.25", x=z(2000) + 300 * (np.arange(2000) % 2), c=CLASSES)
    for _, group in table.groupby("c"):
        assert np.trapezoid(group.density, group.x) == pytest.approx(1, abs=1e-3)
    scales = np.repeat([1, 0.06], 1000)
    table, figure = command("--by c", x=z(2000) * scales, y=z(2000) * scales, c=CLASSES)
    cell = np.prod([np.diff(np.unique(table[name]))[0] for name in "xy"])
    np.testing.assert_allclose(table.groupby("c").density.sum() * cell, 1, atol=1e-3)
    peaks = [ax.collections[0].get_array().max() for ax in figure.axes if ax.get_title()]
    np.testing.assert_allclose(peaks, table.groupby("c").density.max(), rtol=0.05)
