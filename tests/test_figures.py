"""Finished figures: the keywords of `density`, corner plots and violins."""

import doctest
import io
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import LogNorm, same_color, to_hex
from matplotlib.contour import ContourSet
from matplotlib.dates import date2num
from matplotlib.figure import Figure

import gpukde
from gpukde import plot
from tests.test_default_grids import command, shares_inside  # noqa: F401
from tests.test_plot import run_example


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2), dpi=50).subplots()


@pytest.fixture
def table(rng):
    u, v = rng.normal(size=(2, 600))
    return pd.DataFrame({"kind": ["a", "b", "c"] * 200, "u": u, "v": u + v, "m": rng.exponential(size=600), "w": v**2})


def texts(artists):
    return [artist.get_text() for artist in artists]


def area(vertices):
    x, y = vertices.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def shaded(collection):
    return sum(area(path.vertices) for path in collection.get_paths())


def outlines(ax):
    return [each for each in ax.collections if isinstance(each, ContourSet) and not each.filled]


@pytest.mark.parametrize("name", plot.__all__)
def test_docstring_examples(name):
    runner, public = doctest.DocTestRunner(), getattr(plot, name)
    for examples in doctest.DocTestFinder().find(public, name, module=False, globs={name: public}):
        runner.run(examples)
    assert runner.tries
    assert not runner.failures


def test_columns_by_name_and_keywords_for_the_artist(ax, table):
    bounds = {"m": (0, None), "u": (-9, 9)}
    plot.density(table, x="m", by="kind", weights="w", bounds=bounds, fill=True, lw=3, ls=":", ax=ax)
    for (name, group), line, fill in zip(table.groupby("kind"), ax.lines, ax.collections, strict=True):
        expected = gpukde.evaluate(group.m, line.get_xdata(), weights=group.w, bounds=(0, None))
        np.testing.assert_allclose(line.get_ydata(), expected, rtol=1e-4)
        assert (line.get_label(), line.get_lw(), line.get_ls()) == (name, 3, ":")
        assert shaded(fill) == pytest.approx(1, abs=1e-3)
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("m", "kind")


def test_columns_by_position(ax, table):
    points = table[["u", "v", "m"]].to_numpy()
    plot.density(points, x=2, y=0, bounds={2: (0, None)}, ax=ax)
    assert ax.get_xlim()[0] == pytest.approx(0, abs=0.05)


def test_a_curve_shades_its_regions(ax, table):
    inner, outer = plot.density(table.m, levels=[0.5, 0.9], ax=ax).collections[::-1]
    np.testing.assert_allclose([shaded(inner), shaded(outer)], [0.5, 0.4], atol=0.01)


def test_log_scales(ax, table):
    (colours,) = plot.density(table, x="u", y="v", log=True, ax=ax).collections
    assert isinstance(colours.norm, LogNorm)
    assert colours.norm.vmax / colours.norm.vmin == pytest.approx(1e6)
    ax = plot.density(table.u, kernel="biweight", log=True, ax=Figure().subplots())
    assert ax.get_yscale() == "log"
    assert 1e-7 < ax.get_ylim()[0] < 1e-6


def test_labels_gather_in_one_legend_as_text(ax, table):
    ax.plot([0, 1], label="$x^2$")
    plot.density(table.u, label="$a_$", ax=ax)
    plot.density(table, x="u", y="v", label="_b\\", fill=True, linewidth=2, ax=ax)
    entries = ax.get_legend().get_texts()
    assert texts(entries) == ["$x^2$", "$a_$", "_b\\"]
    assert [entry.get_parse_math() for entry in entries[:2]] == [True, False]
    assert len(ax.legend().get_texts()) == 3
    ax.figure.savefig(io.BytesIO())


def test_names_stay_text_under_tex(table):
    table = table.rename(columns={"u": "$u_$", "v": "v_1\\"}).assign(kind=["$_$", "5%", "_c"] * 200)
    figure = Figure(dpi=30)
    left, right = figure.subfigures(1, 2)
    with mpl.rc_context({"text.usetex": True}):
        plot.corner(table, columns=["$u_$", "v_1\\"], by="kind", figure=left)
        plot.violins(table, y="$u_$", by="kind", ax=(ax := right.subplots()))
    named = [*ax.get_xticklabels(), ax.yaxis.label, left.axes[1].yaxis.label, *left.axes[0].get_legend().get_texts()]
    assert texts(named) == ["$_$", "5%", "_c", "$u_$", "v_1\\", "$_$", "5%", "_c", "68%", "95%"]
    assert not any(text.get_usetex() or ("$" in text.get_text() and text.get_parse_math()) for text in named)


def test_the_palette_gives_way_to_a_style(ax, table):
    plot.density(table.u, by=np.arange(600) % 12, histogram=False, rug=False, ax=ax)
    assert same_color([line.get_color() for line in ax.lines[:10]], mpl.color_sequences["petroff10"])
    assert len({(to_hex(line.get_color()), line.get_ls()) for line in ax.lines}) == 12
    with mpl.rc_context({"axes.prop_cycle": mpl.cycler(color="kr", linestyle=["-", ":"]), "image.cmap": "magma"}):
        left, right = Figure().subplots(2)
        plot.density(table.u, by=table.u > 0, ax=left)
        assert [(line.get_color(), line.get_ls()) for line in left.lines] == [("k", "-"), ("r", ":")]
        assert plot.density(table, x="u", y="v", ax=right).collections[0].cmap.name == "magma"


def test_a_heat_map_zooms_past_thin_tails_but_not_past_a_cluster(ax, rng):
    points = rng.standard_cauchy((4000, 2))
    plot.density(points, 0.3, ax=ax)
    assert max(np.ptp(ax.get_xlim()), np.ptp(ax.get_ylim())) < 25
    assert "of the weight" in ax.texts[0].get_text()
    points[:40] = rng.normal(50, 1, (40, 2))
    assert plot.density(points, 0.3, ax=Figure().subplots()).get_xlim()[1] > 51


def test_the_panels_of_a_corner_plot(rng):
    m, phase = rng.exponential(size=3000), rng.vonmises(0, 2, 3000) % (2 * np.pi)
    chain = pd.DataFrame({"m": m, "phase": phase, "h": m + rng.normal(68, 1, 3000), "w": rng.random(3000) * m})
    shape = {"bounds": {"m": (0, None)}, "period": {"phase": 2 * np.pi}}
    figure = plot.corner(chain, weights="w", sample_size=500, truths={"h": 68}, figure=Figure(), **shape)
    for ax, (row, column) in zip(figure.axes, np.transpose(np.tril_indices(3)).tolist(), strict=True):
        names = list(chain.columns[sorted({column, row})])
        own = {option: {name: value[name] for name in names if name in value} for option, value in shape.items()}
        kde = gpukde.KDE(chain[names], weights=chain.w, sample_size=500, **own)
        if row == column:
            x, y = ax.lines[0].get_data()
            np.testing.assert_allclose(y, kde.pdf(x), rtol=1e-4)
            np.testing.assert_allclose(list(map(shaded, ax.collections)), [0.27, 0.68], atol=0.01)
        else:
            heights = kde.pdf(kde.sample(20_000, 1))
            np.testing.assert_allclose((heights[:, None] > outlines(ax)[0].levels).mean(0), [0.95, 0.68], atol=0.012)
        assert (ax.get_xlabel(), ax.get_ylabel()) == (names[0] * (row == 2), names[-1] * (column == 0 < row))
    assert (figure.axes[1].get_xlim()[0], figure.axes[1].get_ylim()) == (0, (0, 2 * np.pi))
    assert figure.axes[-1].lines[-1].get_xdata() == [68, 68]


@pytest.mark.parametrize("bw", [None, "sj", 0.3, {"u": 0.3}, [[0.1, 0.05], [0.05, 0.2]]])
def test_a_corner_plot_takes_every_kind_of_width(table, bw):
    first, pair, _ = plot.corner(table, bw, columns=["u", "v"], figure=Figure()).axes
    x, y = first.lines[0].get_data()
    single = 0.1**0.5 if isinstance(bw, list) else 0.3 if isinstance(bw, dict) else bw
    np.testing.assert_allclose(y, gpukde.evaluate(table.u, x, single), rtol=1e-4)
    assert shares_inside(outlines(pair)[0], table[["u", "v"]].to_numpy())[0] > 0.95


def test_corner_plots_go_over_each_other_and_on_given_axes(table):
    points = np.column_stack([table.u, 100 * table.u])
    figure = plot.corner(points, label="first", figure=Figure())
    assert plot.corner(points + 9, label="second", fill=False, figure=figure) is figure
    assert texts(figure.axes[0].get_legend().get_texts()) == ["first", "second"]
    assert len(outlines(figure.axes[1])) == 2
    assert np.ptp(figure.axes[1].get_xlim()) > 14
    axes = Figure().subplots(2, 2)
    plot.corner(points, ax=axes)
    assert [ax.has_data() for ax in axes.flat] == [True, False, True, True]


def test_a_corner_plot_zooms_in_on_a_narrow_angle(table):
    points = np.column_stack([100 + table.u, table.v % 360])
    pair = plot.corner(points, period=360, figure=Figure()).axes[1]
    assert (np.ptp(pair.get_xlim()) < 10, pair.get_ylim()) == (True, (0, 360))
    with pytest.raises(ValueError, match="without sharey"):
        plot.corner(points, ax=Figure().subplots(2, 2, sharey="row"))


def test_a_corner_plot_omits_a_row_from_every_panel(table):
    points = np.column_stack([table.u, table.v.where(table.u < 1)])
    x, y = plot.corner(points, nan_policy="omit", figure=Figure()).axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(table.u[table.u < 1], x), rtol=1e-4)
    assert not np.isnan(points[:, 0]).any()


@pytest.mark.parametrize("ridge", [False, True])
def test_each_violin_is_its_groups_density(ax, table, ridge):
    plot.violins(table[["kind", "m", "w"]], by="kind", weights="w", ridge=ridge, order=["c", "a"], width=1, ax=ax)
    (bodies, bars), turn = ax.collections, slice(None, None, -1 if ridge else 1)
    for slot, (name, body, bar) in enumerate(zip("ca", bodies.get_paths(), bars.get_segments(), strict=True)):
        group, (across, along) = table[table.kind == name], body.vertices[:256].T[turn]
        heights = gpukde.evaluate(group.m, along, weights=group.w)
        np.testing.assert_allclose(across, slot + heights / heights.max() * (-1 if ridge else 0.5), atol=1e-4)
        assert (
            bar.T[turn][1].tolist()
            == np.quantile(group.m, [0.25, 0.75], weights=group.w, method="inverted_cdf").tolist()
        )
    assert texts(ax.get_yticklabels() if ridge else ax.get_xticklabels()) == ["c", "a"]
    assert (ax.get_xlabel(), ax.get_ylabel())[turn] == ("kind", "m")


def test_violins_without_normalizing_show_the_sizes_of_the_groups(ax, table):
    plot.violins(table.u, by=np.arange(600) < 150, normalize=False, ax=ax)
    large, small = (area(path.vertices) for path in ax.collections[0].get_paths())
    assert large / small == pytest.approx(3, rel=0.01)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [table.u[150:].median(), table.u[:150].median()])


def test_empty_constant_and_single_groups_keep_their_places(ax):
    groups = pd.Categorical(list("zzzyyxw"), list("zyvxw"))
    plot.violins([1, 2, 4, 5, 5, 3, np.nan], by=groups, nan_policy="omit", ax=ax)
    assert texts(ax.get_xticklabels()) == list("zyvxw")
    assert len(ax.collections[0].get_paths()) == 1
    np.testing.assert_allclose([line.mean(axis=0) for line in ax.collections[1].get_segments()], [[1, 5], [3, 3]])
    assert plot.violins([7], ax=Figure().subplots()).collections[1].get_segments()[0][0, 1] == 7


def test_a_violin_resolves_a_narrow_kernel(ax, rng):
    points = np.append(rng.normal(0, 0.01, 500), rng.normal(9, 0.01, 500))
    (body,) = plot.violins(points, 0.01, width=1, ax=ax).collections[0].get_paths()
    assert area(body.vertices) == pytest.approx(1 / gpukde.evaluate(points, points, 0.01).max(), rel=0.03)


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (plot.density, {"x": "U"}, "x must be a column"),
        (plot.density, {"y": "u"}, "Pass x too"),
        (plot.density, {"x": "u", "weights": "W"}, "weights='W' must be a column"),
        (plot.density, {"x": "u", "y": "v", "log": True, "kind": "contour"}, "log is for curves and heat maps"),
        (plot.density, {"x": "u", "y": "v", "fill": True, "kind": "heat"}, "fill is for curves and contours"),
        (plot.density, {"x": "u", "y": "v", "band": 0.95}, "band is for a curve"),
        (plot.density, {"x": "u", "by": "kind", "color": ["r", "g"]}, "each of the 3 classes"),
        (plot.density, {"x": "fixed"}, "'fixed' of points is constant"),
        (plot.corner, {"columns": ["u", "fixed"]}, "'fixed' of points is constant.*pass columns"),
        (plot.corner, {"columns": ["u", "v"], "bounds": {"U": (0, 1)}}, r"bounds names \['U'\]"),
        (plot.corner, {"columns": ["u", "v"], "period": [1, 2, 3]}, "each of the 2 columns"),
        (plot.corner, {"columns": ["u", "v"]}, r"subplots\(2, 2\)"),
        (plot.violins, {"by": "kind"}, "Pick the values with x or y"),
        (plot.violins, {"y": "u", "by": "kind", "order": ["A"]}, "order must list"),
        (plot.violins, {"y": "u", "weights": np.zeros(600)}, "nothing to draw"),
    ],
)
def test_errors(ax, table, draw, options, message):
    with pytest.raises(ValueError, match=message):
        draw(table.assign(fixed=1.0), ax=ax, **options)
    assert not ax.has_data()


def test_a_band_lies_around_its_curve(ax, table):
    (band,) = plot.density(table.m, transform="log", band=0.9, grid=40, ax=ax).collections
    x, y = ax.lines[0].get_data()
    kde = gpukde.KDE(table.m, transform="log")
    low, high = kde.band(x, 0.9, rng=0)
    np.testing.assert_allclose(y, kde.pdf(x), rtol=1e-5)
    assert shaded(band) == pytest.approx(np.trapezoid(high - low, x), rel=1e-3)
    assert (ax.get_xscale(), ax.get_ylabel()) == ("linear", "density")


def test_on_a_log_axis_areas_are_mass(ax, table):
    plot.density(table.m, transform="log", log_axes=True, histogram=[1e-9, 0.1, 1, 100], ax=ax)
    (x, y), (heights, edges, _) = ax.lines[0].get_data(), ax.patches[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(np.log10(table.m), np.log10(x)), rtol=1e-4)
    np.testing.assert_allclose(heights * np.diff(np.log10(edges)), np.histogram(table.m, edges)[0] / 600)
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "density per decade")
    (body,) = (
        plot.violins(table.m, transform="log", log_axes=True, width=2, ax=Figure().subplots())
        .collections[0]
        .get_paths()
    )
    heights = gpukde.evaluate(np.log(table.m), np.log(body.vertices[:256, 1]))
    np.testing.assert_allclose(body.vertices[:256, 0], heights / heights.max(), atol=1e-4)


@pytest.mark.parametrize("log_axes", [True, False])
@pytest.mark.parametrize("grid", [None, 30])
def test_regions_hold_their_shares_with_a_transform(table, log_axes, grid):
    points, options = table[["u", "m"]], {"transform": {"m": "log"}, "bw": [0.5, 0.5]}
    pair = plot.corner(points, log_axes=log_axes, grid=grid, figure=Figure(), **options).axes[1]
    draws = gpukde.KDE(points, **options).sample(10_000, 1)
    np.testing.assert_allclose(shares_inside(outlines(pair)[0], draws), [0.95, 0.68], atol=0.025)
    assert (pair.get_xscale(), pair.get_yscale()) == ("linear", "log" if log_axes else "linear")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_get_an_axis_of_dates(ax, table, zone):
    start = pd.Timestamp("2024-03-01", tz=zone)
    table["when"], origin = start + pd.to_timedelta(10 * table.u, "D"), date2num(start)
    x, y = plot.density(table, "3d", x="when", ax=ax).lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(10 * table.u, x - origin, 3), rtol=1e-4)
    assert "Mar" in ax.xaxis.get_major_formatter().format_ticks(ax.get_xticks())
    assert ax.get_ylabel() == "density per day"
    median = plot.violins(table, x="when", ax=Figure().subplots()).lines[0].get_xdata()
    assert median - origin == pytest.approx(10 * table.u.median())
    pair = plot.corner(table, columns=["when", "v"], truths={"when": start}, figure=Figure()).axes[1]
    assert pair.lines[-1].get_xdata() == [origin] * 2
    assert shares_inside(outlines(pair)[0], np.column_stack([origin + 10 * table.u, table.v]))[0] > 0.95


def test_a_map_across_the_date_line(ax, table):
    places = np.column_stack([180 + 2 * table.u, 60 + table.v])
    wrapped = (places + 180) % 360 - 180
    plot.density(wrapped, 60, sphere="earth", kind="heat", levels=[0.9], rug=True, ax=ax)
    draws = gpukde.KDE(wrapped, 60, sphere="earth").sample(10_000, 1) % 360
    assert shares_inside(outlines(ax)[0], draws) == pytest.approx([0.9], abs=0.015)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), places)
    assert ax.get_aspect() == pytest.approx(2, rel=0.05)
    assert [ax.get_xlabel(), ax.figure.axes[1].get_ylabel()] == ["longitude", "density per km²"]


def test_geopandas_points_with_classes(ax, table):
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.GeoDataFrame(table, geometry=geopandas.points_from_xy(table.u + 9, table.v + 50), crs=4326)
    plot.density(frame, 50, by="kind", weights="w", ax=ax)
    assert (len(outlines(ax)), ax.get_ylabel()) == (3, "latitude")
    assert 48 < np.mean(ax.get_ylim()) < 52


def test_an_animation_on_a_log_axis(ax, table):
    plot.animate(table.m, transform="log", log_axes=True, sample_size=99, frames=2, ax=ax).to_jshtml()
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(np.log10(table.m), np.log10(x), sample_size=99), rtol=1e-4)


def test_classes_share_a_sample_size(ax, table):
    x, y = plot.density(table.u, by=np.arange(600) < 150, sample_size=100, ax=ax).lines[1].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(table.u[:150], x, sample_size=25), rtol=1e-4)


@pytest.mark.parametrize("flags", ["", "--grid 300", "--at-points"])
def test_the_command_line_draws_on_the_same_axes(command, table, flags):  # noqa: F811
    (ax,) = command(f"--transform log {flags}", m=table.m)[1].axes
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(np.log10(table.m), np.log10(x)), rtol=1e-4)
    assert (ax.get_xscale(), ax.get_ylabel()) == ("log", "density per decade")
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta((10 * table.u).round(), "D")
    x, y = command(f"--bw 3d {flags}", day=days)[1].axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(date2num(days), x, 3), rtol=1e-4)
    ax = command(f"--sphere earth {flags}", lon=(table.u + 360) % 360 - 180, lat=60 + table.v)[1].axes[0]
    assert 170 < ax.get_xlim()[0] < 180 < ax.get_xlim()[1] < 190
    assert ax.get_aspect() == pytest.approx(2, rel=0.06)


def test_the_gallery_draws_what_its_page_shows(tmp_path, monkeypatch):
    run_example("gallery.py", tmp_path, monkeypatch)
    page = (Path(__file__).parents[1] / "docs" / "gallery.md").read_text("utf-8")
    assert [f"({path.name})" in page for path in tmp_path.iterdir()] == [True] * 4


def test_every_back_end_draws_the_same(ax, table, backend):
    first, pair, _ = plot.corner(table[["u", "m"]][:100], grid=24, backend=backend, figure=Figure()).axes
    x, y = first.lines[0].get_data()
    np.testing.assert_allclose(y, gpukde.evaluate(table.u[:100], x, backend="cpu"), rtol=1e-4)
    assert shares_inside(outlines(pair)[0], table[["u", "m"]][:100].to_numpy())[0] > 0.9
    (body,) = plot.violins(table.u[:100], width=2, backend=backend, ax=ax).collections[0].get_paths()
    heights = gpukde.evaluate(table.u[:100], body.vertices[:256, 1], backend="cpu")
    np.testing.assert_allclose(body.vertices[:256, 0], heights / heights.max(), atol=1e-4)


@pytest.mark.parametrize(
    ("points", "options", "cause"),
    [
        ([1, 1, np.nan], {}, "missing"),
        ([2, 3, 1, 1], {"by": list("bbaa"), "weights": [1, 1, 1, np.nan]}, "weights is missing in row 3"),
        ([0, 0, 2, 3], {"by": list("aabb"), "transform": "log"}, "positive"),
        ([-1, -1, 2, 3], {"by": list("aabb"), "bounds": (0, None)}, "outside its bounds"),
    ],
)
def test_a_constant_violin_is_checked_like_the_others(ax, points, options, cause):
    with pytest.raises(ValueError, match=cause):
        plot.violins(points, ax=ax, **options)


def test_contours_fill_the_view_and_hide_nothing_that_was_there(ax, rng):
    x = rng.normal(size=(20_000, 2))
    ax.plot([0], [9], "o")
    outline = plot.density(x, levels=[0.99], ax=ax).collections[0].get_paths()[0].vertices
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    assert -3.6 < left < outline[:, 0].min() < outline[:, 0].max() < right < 3.6
    assert -4 < bottom < outline[:, 1].min() < 9 < top


def test_a_long_tail_does_not_squeeze_the_peak_on_a_linear_axis(ax, rng):
    x = rng.lognormal(size=20_000)
    plot.density(x, transform="log", ax=ax)
    assert np.quantile(x, 0.99) < ax.get_xlim()[1] < 16 < x.max() < ax.lines[0].get_xdata().max()


def test_a_map_at_a_pole_is_no_sliver(ax):
    plot.density([[0, 89], [120, 88], [-120, 89.5]], 100, sphere="earth", colorbar=False, ax=ax)
    assert ax.get_aspect() * np.ptp(ax.get_ylim()) / np.ptp(ax.get_xlim()) == pytest.approx(0.25, 0.05)


def test_a_constant_violin_between_close_walls_is_drawn(ax):
    plot.violins([1e-3, 1e-3, 2e-3, 3e-3, 5e-3], by=list("aabbb"), bounds=(0, 0.006), ax=ax)
    assert ax.collections[1].get_segments()[0][:, 1].tolist() == [1e-3, 1e-3]
