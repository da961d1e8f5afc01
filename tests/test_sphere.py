"""Densities on a sphere, against a plain sum over the haversine formula, and points from GeoPandas."""

import pickle
import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

import gpukde
from gpukde import KDE, Grid, evaluate
from gpukde.engine import tuning
from gpukde.engine.pairs import ties
from gpukde.interop import tables
from gpukde.model.kernels import KERNELS
from gpukde.queries import map_nodes
from tests.emulator import cupy

EARTH = 6371.0088


def chords(at, x, radius=EARTH):
    (east, north), (other_east, other_north) = np.radians(at).T[:2, :, None], np.radians(x).T[:2]
    across = np.cos(north) * np.cos(other_north) * np.sin((east - other_east) / 2) ** 2
    return 2 * radius * np.sqrt(np.sin((north - other_north) / 2) ** 2 + across)


def von_mises_fisher(at, x, h, radius=EARTH):
    """(locations, points). `h` may have a width for each point."""
    mass = -np.expm1(-2 * (radius / h) ** 2)
    return np.exp(-((chords(at, x, radius) / h) ** 2) / 2) / (2 * np.pi * h**2 * mass)


def nodes(grid):
    return np.stack(np.meshgrid(*grid.axes, indexing="ij"), axis=-1).reshape(-1, len(grid.axes))


@pytest.fixture
def places(rng):
    """Across the date line, around the north pole, and on it."""
    line = np.column_stack([(rng.normal(0, 4, 60) + 360) % 360 - 180, rng.normal(-20, 4, 60)])
    return np.vstack([line, np.column_stack([rng.uniform(-180, 180, 39), rng.uniform(80, 90, 39)]), [[0, 90]]])


GLOBE = Grid(np.linspace(-180, 180, 13), np.linspace(-90, 90, 10))


@pytest.mark.parametrize("h", [200, 6000, 1e6])
def test_the_gaussian_is_von_mises_fisher(backend, places, rng, h):
    w, options = rng.random((100, 2)), {"sphere": "earth", "backend": backend}
    terms = von_mises_fisher(nodes(GLOBE), places, h)
    assert_allclose(evaluate(places, GLOBE, h, **options).ravel(), terms.mean(axis=1), rtol=1e-9, atol=1e-300)
    found = evaluate(places, nodes(GLOBE), h, weights=w, **options)
    assert_allclose(found, terms @ w / w.sum(axis=0), rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("h", [0.05, 0.7, 3])
def test_the_mass_is_one_for_every_kernel(kernel, h):
    kde = KDE([[25, 90]], h, sphere=1, kernel=kernel)
    # Rings about the pole have the area 2 pi r dr, for the chord r.
    r = (np.arange(20_000) + 0.5) / 10_000
    f = kde.pdf(np.column_stack([np.zeros_like(r), 90 - 2 * np.degrees(np.arcsin(r / 2))]))
    masses = (2 * np.pi * r * f / 10_000).cumsum()
    assert masses[-1] == pytest.approx(1, abs=2e-3 if kernel == "uniform" else 1e-6)
    drawn = chords(kde.sample(1000, 1), [[0, 90]], 1)[:, 0]
    assert stats.kstest(drawn, lambda at: np.interp(at, r, masses)).pvalue > 1e-3


def test_a_radius_is_a_chord():
    at = [[0, np.degrees(2 * np.arcsin(chord / 2 / EARTH))] for chord in (499.9, 500.1)]
    found = evaluate([[0, 0]], at, radius=500, kernel="uniform", sphere="earth")
    assert_allclose(found, [1 / (np.pi * 500**2), 0])


@pytest.mark.parametrize("h", [300, 5000])
def test_widths_for_each_point_keep_their_mass(backend, places, rng, h):
    w, at = rng.random(100), nodes(GLOBE)
    kde = KDE(places, h, sphere="earth", weights=w, adaptive="abramson", backend=backend)
    pilot = np.log(von_mises_fisher(places, places, h) @ w)
    assert_allclose(kde.bw_factors, np.exp((np.average(pilot, weights=w) - pilot) / 2), rtol=1e-9)
    terms = von_mises_fisher(at, places, h * kde.bw_factors)
    for each in kde, pickle.loads(pickle.dumps(kde)), kde.marginal([0, 1]):
        assert_allclose(each.pdf(at), terms @ w / w.sum(), rtol=1e-9, atol=1e-300)
    others = von_mises_fisher(places, places, h * kde.bw_factors) * (1 - np.eye(100))
    assert_allclose(kde.leave_one_out(), others @ w / (w.sum() - w), rtol=1e-9)


def test_further_columns_are_ordinary_axes(backend, places, rng):
    x, grid = np.column_stack([places, rng.lognormal(size=100)]), Grid([178, -170], [-20, 85], [0.5, 1, 2])
    options = {"sphere": "earth", "transform": [None, None, "log"], "backend": backend}
    kde, at = KDE(x, [400, 0.5], **options), nodes(grid)
    on_map, in_depth = von_mises_fisher(at, x, 400), stats.lognorm.pdf(at[:, 2:], 0.5, scale=x[:, 2])
    assert_allclose(kde.pdf(grid).ravel(), (on_map * in_depth).mean(axis=1), rtol=1e-9)
    assert_allclose(kde.marginal([0, 1]).pdf(at[:, :2]), on_map.mean(axis=1), rtol=1e-9)
    assert_allclose(kde.marginal(2).pdf(at[:, 2]), in_depth.mean(axis=1), rtol=1e-9)
    assert_allclose(kde.bandwidth.std, [400, 0.5])
    slopes = np.column_stack([kde.pdf(at + step) - kde.pdf(at - step) for step in np.eye(3) * 1e-5]) / 2e-5
    assert_allclose(kde.gradient(at), slopes, rtol=1e-5)
    assert_allclose(kde.gradient(at, log=True), slopes / kde.pdf(at)[:, None], rtol=1e-5)


@pytest.mark.parametrize(("rows", "first", "last"), [(slice(60), 140, 220), (slice(None), -180, 180)])
def test_the_default_grid_and_levels_hold_the_mass(places, rows, first, last):
    kde = KDE(places[rows], 300, sphere="earth")
    east, north = (grid := kde.grid()).axes
    f = kde.pdf(grid)
    areas = np.cos(np.radians(north)) * np.radians(EARTH) ** 2
    assert first <= east[0] < east[-1] <= last
    assert np.trapezoid(np.trapezoid(f * areas, north), east) == pytest.approx(1, abs=2e-3)
    assert np.trapezoid(np.trapezoid(f * (f > kde.levels(0.8)) * areas, north), east) == pytest.approx(0.8, abs=0.015)


def test_odd_locations_dask_and_device_arrays(emulator, places):
    at = np.array([[179, -20], [179 - 720, -20], [np.inf, 0], [0, np.nan]])
    expected = [*von_mises_fisher(at[:2], places, 300).mean(axis=1), 0, np.nan]
    assert_allclose(evaluate(da.from_array(places, (30, 1)), da.from_array(at), 300, sphere="earth"), expected)
    kde = KDE(cupy.asarray(places), 300, sphere="earth", bw_factors=np.ones(100))
    assert_allclose(kde.pdf(cupy.asarray(at)).get(), expected)
    assert_allclose(kde.pdf(GLOBE).get().ravel(), von_mises_fisher(nodes(GLOBE), places, 300).mean(axis=1), atol=1e-300)
    assert np.abs(kde.sample(50, 0).get()[:, 1]).max() <= 90


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: KDE(x[:, ::-1], 9, sphere=1), "points has the latitude .* swapped"),
        (lambda x: evaluate(x, Grid([0], [91]), 9, sphere=1), "grid has the latitude 91.0.* swapped"),
        (lambda x: evaluate(x, [[0, -91]], 9, sphere=1), "grid has the latitude -91.0.* swapped"),
        (lambda x: KDE(x, np.eye(2), sphere=1), "cannot be a matrix"),
        (lambda x: KDE(x, [1, 2], sphere=1), "one length"),
        (lambda x: KDE(x, {0: 1, 1: 2}, sphere=1), "one length"),
        (lambda x: KDE(x, 1, sphere="mars"), "'earth'"),
        (lambda x: KDE(x, 1, sphere=0), "positive radius"),
        (lambda x: KDE(x[:, 0], 1, sphere=1), "first two columns"),
        (lambda x: KDE(x, 1, sphere=1, period=[360, None]), "period for longitude"),
        (lambda x: KDE(x, 1, sphere=1, transform="log"), "no transform"),
        (lambda x: KDE(x[:, [0, 1, 1]], 1, sphere=1, kernel="biweight"), "biweight kernel with further columns"),
        (lambda x: KDE(x, 1, sphere=1).cdf([[0, 0]]), "cdf is not supported on a sphere"),
        (lambda x: KDE(x, 1, sphere=1).marginal(1), "parts longitude and latitude"),
    ],
)
def test_what_the_sphere_lacks_is_refused_by_name(places, call, message):
    with pytest.raises(ValueError, match=message):
        call(places)


def test_geopandas_points_keep_their_crs(places):
    geopandas = pytest.importorskip("geopandas")
    x, when = places[:60], pd.date_range("2024-01-01", periods=60)
    events = geopandas.GeoDataFrame({"name": "a", "when": when}, geometry=geopandas.points_from_xy(*x.T), crs=4326)
    kde, projected = pickle.loads(pickle.dumps(KDE(events, 300))), events.to_crs(3832)
    terms = von_mises_fisher(x, x, 300)
    assert kde.crs == events.crs
    for at in x, events, projected.geometry, events.geometry.array:
        assert_allclose(kde.pdf(at), terms.mean(axis=1), rtol=1e-7)
    assert_allclose(evaluate(x, projected, 300, sphere="earth"), terms.mean(axis=1), rtol=1e-7)
    metres = projected.get_coordinates().to_numpy()
    assert_allclose(evaluate(projected, events, 3e5), evaluate(metres, metres, 3e5), rtol=1e-7)
    in_time = stats.norm.pdf(np.arange(60)[:, None], np.arange(60), 3)
    for frame, bw in (events, {"geometry": 300, "when": "3d"}), (events.drop(columns="name"), [300, "3d"]):
        assert_allclose(evaluate(frame, events, bw), (terms * in_time).mean(axis=1))
    events.loc[0, "geometry"] = None
    assert_allclose(evaluate(events, x, 300, nan_policy="omit"), terms[:, 1:].mean(axis=1))
    with pytest.raises(TypeError, match="row 0 is a Polygon"):
        KDE(projected.buffer(1), 1)
    with pytest.raises(ValueError, match="is projected"):
        KDE(projected, 1, sphere="earth")


def test_scott_is_that_of_the_plane_on_a_small_map(rng):
    km = rng.normal(size=(300, 3)) * [3, 4, 1]
    x = np.column_stack([180 + np.degrees(km[:, 0] / EARTH) * 2, 60 + np.degrees(km[:, 1] / EARTH), km[:, 2]])
    east, north, further = gpukde.select_bandwidth(km).std
    expected = [np.sqrt((east**2 + north**2) / 2), further]
    assert_allclose(gpukde.select_bandwidth(x, sphere="earth").std, expected, rtol=1e-3)
    assert_allclose(KDE(da.from_array(x, 100), sphere="earth").bandwidth.std, expected, rtol=1e-3)
    with pytest.raises(ValueError, match="'plugin' is not supported on a sphere"):
        KDE(x, "plugin", sphere="earth")
    with pytest.raises(ValueError, match="columns 0, 1 of points are constant"):
        KDE(np.ones((5, 2)), sphere="earth")


@pytest.mark.parametrize(("spread", "further"), [(0.01, 0), (0.8, 0), (0.1, 1)])
def test_cv_ml_is_the_best_leave_one_out_likelihood(backend, rng, spread, further):
    u = rng.normal(size=(120, 3)) * spread + [-0.3, 0, 1]
    x = np.degrees([np.arctan2(u[:, 1], u[:, 0]), np.arctan2(u[:, 2], np.hypot(u[:, 0], u[:, 1]))]).T
    x = np.hstack([x, rng.normal(size=(120, further))])

    def loss(logs):
        terms = von_mises_fisher(x, x, np.exp(logs[0])) * (1 - np.eye(120))
        terms *= stats.norm.pdf(x[:, 2:], x[:, 2], np.exp(logs[1])) if further else 1
        return -np.log(terms.sum(axis=1)).mean()

    found = gpukde.select_bandwidth(x, "cv-ml", sphere="earth", backend=backend).std
    assert_allclose(found, np.exp(optimize.minimize(loss, np.log(found) + 0.3).x), rtol=2e-3)


def test_a_balloon_is_divided_by_its_mass_on_the_sphere(places):
    for at, neighbors in ([[178, -20]], 5), ([[0, -50]], 70):

        def excess(h, at=at, neighbors=neighbors):
            return np.exp(-((chords(at, places) / h) ** 2) / 2).sum() - neighbors

        expected = von_mises_fisher(at, places, optimize.brentq(excess, 1, 1e6)).mean()
        found = evaluate(places, at, 100, sphere="earth", adaptive="balloon", neighbors=neighbors)
        assert_allclose(found, expected, rtol=1e-5)


def test_groups_on_a_sphere(places):
    found = gpukde.evaluate_groups(places, np.arange(100) < 60, GLOBE, sphere="earth")
    for values, (h,), x in zip(found.density, found.bandwidths, (places[60:], places[:60]), strict=True):
        assert h == pytest.approx(gpukde.select_bandwidth(x, sphere="earth").std[0])
        assert_allclose(values.ravel(), von_mises_fisher(nodes(GLOBE), x, h).mean(axis=1), atol=1e-300)


@pytest.mark.parametrize("options", [{"method": "lattice"}, {"method": "pruned"}, {"adaptive": "abramson"}], ids=str)
def test_fast_methods_keep_the_tolerance_into_the_tails(rng, options):
    x, grid = rng.normal([180, 70], [5, 3], (8000, 2)), Grid(np.linspace(140, 220, 100), np.linspace(50, 90, 80))
    kde, at = KDE(x, 150, sphere="earth", **options), nodes(grid)
    widths = 150 * (1 if kde.bw_factors is None else kde.bw_factors)
    assert_allclose(kde.pdf(grid).ravel()[::83], von_mises_fisher(at[::83], x, widths).mean(axis=1), rtol=1e-5)
    terms = von_mises_fisher(x[:50], x, widths) * (1 - np.eye(50, 8000))
    assert_allclose(kde.leave_one_out()[:50], terms.sum(axis=1) / 7999, rtol=1e-5)
    ahead, behind = (von_mises_fisher(x[:50] + np.array([0, step]), x, widths).mean(axis=1) for step in (1e-5, -1e-5))
    assert_allclose(kde.gradient(x)[:50, 1], (ahead - behind) / 2e-5, atol=1e-5 * ahead.max())


@pytest.fixture
def served(monkeypatch):
    """Sends every map through nodes. Lists the share of each map's values that those gave, innermost first."""
    shares, fill_rest = [], map_nodes._Map.fill_rest

    def spy(self, out):
        shares.append(1 - float(self.backend.xp.isnan(out).mean()))
        fill_rest(self, out)

    monkeypatch.setattr(tuning, "COARSE_PAIRS", 0)
    monkeypatch.setattr(map_nodes._Map, "direct_cost", lambda self, share=1: 1e15 * (share == 1) * self.grid.n)
    monkeypatch.setattr(map_nodes._Map, "fill_rest", spy)
    return shares


def around(centre, h, rng, n=12):
    """Points that lie far enough apart for single terms to show, and a grid's axes that reach into the tails."""
    step = np.degrees(h / EARTH) * np.array([1 / np.cos(np.radians(centre[1])), 1])
    east, north = (centre + step * np.linspace(-11, 12, 70)[:, None]).T
    return (centre + step * rng.uniform(-6, 6, (n, 2))).clip(None, [720, 90]), east, north[abs(north) <= 90]


@pytest.mark.parametrize(
    ("centre", "h", "rtol", "least"),
    [
        ((180, -60), 20, 1e-5, 0.6),
        ((5, 10), 0.05, 1e-5, 0.6),
        ((5, 30), 60, 1e-9, 0.6),
        ((-40, 0), 250, 1e-3, 0.6),
        ((5, 62), 100, 1e-5, 0.3),
    ],
)
@pytest.mark.parametrize("is_even", [True, False])
def test_a_map_goes_through_nodes(served, rng, centre, h, rtol, least, is_even):
    (x, east, north), w = around(centre, h, rng), rng.random(12) ** 4
    grid = Grid((east[::-1] + 180) % 360 - 180, north) if is_even else Grid(np.sort(rng.choice(east, 50)), north[::-1])
    # With fewer, the sums at the nodes would be a small job, which keeps a tighter tolerance.
    x, w = np.repeat(x, 50, axis=0), np.repeat(w, 50)
    found = KDE(x, h, weights=w, sphere="earth", rtol=rtol, backend="cpu").logpdf(grid)
    expected = von_mises_fisher(nodes(grid), x[::50], h) @ w[::50] / w[::50].sum()
    assert_allclose(found.ravel(), np.log(expected), rtol=0, atol=rtol)
    assert least < served[0] < 1


def test_nodes_go_round_the_globe_with_signs_and_missing_rows(served, rng):
    x, w = rng.uniform([160, -90], [200, 90], (40, 2)), rng.normal(size=40)
    grid, out = Grid(np.arange(-180, 181, 3), np.arange(-90, 91, 3)), np.empty((121, 61), np.float32)
    options = {"weights": [*w, 1, 1], "normalize": False, "nan_policy": "omit", "sphere": "earth", "backend": "cpu"}
    evaluate([*x, [np.inf, 0], [180, np.nan]], grid, 150, atol=1e-20, out=out, **options)
    terms = von_mises_fisher(nodes(grid), x, 150)
    assert (abs(out.ravel() - terms @ w) <= 1e-20 + 1e-5 * terms @ abs(w)).all()
    assert 0.4 < served[0] < 0.8


def test_an_atol_leaves_no_density_negative(served):
    grid = Grid(*[np.linspace(-3, 3, 50)] * 2)
    assert evaluate([[0, 1]], grid, 30, sphere="earth", rtol=1e-3, atol=1e-12, backend="cpu").min() >= 0
    assert served == [1]


def test_explain_names_the_method_at_the_nodes(served, rng):
    x, grid = rng.normal(0, 5, (200_000, 2)), Grid(*[np.linspace(-10, 10, 500)] * 2)
    plan = gpukde.explain(x, grid, 50, sphere="earth", backend="cpu")
    assert (plan.method, plan.reasons[2][:5]) == ("lattice", "Nodes")
    assert "in 3-D" in plan.reasons[0]
    assert int(re.findall(r"Lattice: (\S+)", repr(plan))[0].replace(",", "")) < 1e6


@pytest.mark.parametrize("options", [{}, {"kernel": "biweight", "method": "pruned"}], ids=str)
def test_a_file_is_put_on_the_sphere_a_chunk_at_a_time(served, monkeypatch, rng, tmp_path, options):
    (x, east, north), lengths, rows = around((180, 30), 50, rng), [0], tables.ChangedTable.rows

    def spy(self, backend, start, stop):
        lengths.append((stop - start) * (self.n == 6000))
        return rows(self, backend, start, stop)

    def count(*arguments):
        merged.append((point_set := ties.merge_ties(*arguments)) and point_set.n)
        return point_set

    merged = []
    monkeypatch.setattr("gpukde.engine.run.merge_ties", count)
    monkeypatch.setattr(tables, "COPIED_BYTES", 0)
    monkeypatch.setattr(tables, "_CHANGED_ROWS", 2500)
    monkeypatch.setattr(tables.ChangedTable, "rows", spy)
    np.save(tmp_path / "x.npy", np.tile(x, (500, 1)))
    options, grid = options | {"bw": 50, "sphere": "earth", "backend": "cpu"}, Grid(east, north)
    found = evaluate(np.load(tmp_path / "x.npy", "r"), grid, **options)
    assert_allclose(found.ravel(), evaluate(x, nodes(grid), **options), rtol=1e-5)
    assert max(lengths) == 2500
    assert "kernel" not in options or merged[0] == 3 * len(x)


@pytest.mark.parametrize(("latitude", "layers", "routes"), [(40, 4, 1), (40, 70, 2), (89.5, 70, 1)])
def test_a_map_on_a_log_scale_of_time_goes_through_nodes(served, rng, latitude, layers, routes):
    x, east, north = around((0, latitude), 20, rng)
    x, grid = np.column_stack([x, rng.lognormal(size=12)]), Grid(east[::4], north[::4], np.geomspace(0.01, 50, layers))
    found = evaluate(x, grid, [20, 0.7], sphere="earth", transform=[None, None, "log"], backend="cpu")
    terms = von_mises_fisher(at := nodes(grid), x, 20) * stats.lognorm.pdf(at[:, 2:], 0.7, scale=x[:, 2])
    assert_allclose(found.ravel(), terms.mean(axis=1), rtol=1e-5)
    assert len(served) == routes
    assert min(served) > 0.3


def test_nodes_keep_the_periods_and_walls_of_further_columns(served, rng):
    x, east, north = around((0, 40), 20, rng)
    x, grid = np.column_stack([x, rng.random((12, 2))]), Grid(east[::4], north[::4], [0, 0.5, 1.9], [-1, 0, 0.7])
    options = {"sphere": "earth", "period": {2: 1}, "bounds": {3: (0, None)}, "backend": "cpu"}
    kde = KDE(x, [20, 0.3, 0.3], **options)
    assert_allclose(kde.pdf(grid).ravel(), kde.pdf(nodes(grid)), rtol=1e-5)
    assert served[0] > 0.3


@pytest.mark.parametrize("times", [[4, 30], np.linspace(4, 6, 16)], ids=["in space", "in time"])
def test_a_map_in_time_on_each_back_end(served, backend, rng, times):
    x, grid = rng.normal([0, 0, 5], [1e-4, 1e-4, 1], (20, 3)), Grid(*[np.linspace(-3e-4, 3e-4, 5)] * 2, times)
    options = {"bw": [0.05, 2], "sphere": "earth", "rtol": 0.01, "backend": backend}
    at, points = nodes(grid), cupy.asarray(x) if backend == "cupy" else x
    assert "regular nodes" in gpukde.explain(points, grid, **options).reasons[2]
    found = evaluate(points, grid, **options)
    expected = (von_mises_fisher(at, x, 0.05) * stats.norm.pdf(at[:, 2:], x[:, 2], 2)).mean(axis=1)
    assert_allclose((found.get() if backend == "cupy" else found).ravel(), expected, rtol=0.01)
    assert len(served) == 1 + (len(times) > 2)


def test_shapely_points_and_a_bandwidth_for_further_columns(places):
    geopandas = pytest.importorskip("geopandas")
    frame = geopandas.GeoDataFrame({"depth": places[:, 1]}, geometry=geopandas.points_from_xy(*places.T), crs=4326)
    kde = KDE(frame, 500)
    assert_allclose(kde.pdf(list(frame.geometry)), kde.pdf(places))
    assert_allclose(kde.pdf(frame.geometry[0]), kde.pdf(places[:1]))
    assert KDE(frame, KDE(frame, [500, 2]).bandwidth).bandwidth.std.tolist() == [500, 2]


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, da.from_array])
def test_widths_for_each_point_with_columns_of_weights(backend, places, rng, container):
    w, factors = rng.random((100, 2)) * [1, 1e9], rng.uniform(0.3, 3, 100)
    expected = von_mises_fisher(places, places, 4000 * factors) @ w
    for normalize in False, True:
        options = {"sphere": "earth", "bw_factors": factors, "normalize": normalize, "backend": backend}
        found = KDE(places, 4000, weights=container(w), **options).pdf(places)
        assert_allclose(found, expected / (w.sum(axis=0) if normalize else 1), rtol=1e-9)


@pytest.mark.parametrize("sample_size", [None, 10, 1000])
def test_a_band_with_a_width_for_each_point(backend, rng, sample_size):
    """Every resample of equal rows is the estimate itself."""
    options = {"bw_factors": np.full(50, 3.0), "weights": rng.random(50), "sample_size": sample_size}
    kde = KDE(np.tile([20.0, 10.0], (50, 1)), 4000, sphere="earth", backend=backend, **options)
    expected = von_mises_fisher(np.array([[90.0, 0.0]]), np.array([[20.0, 10.0]]), 12000)
    assert_allclose(kde.band([[90, 0]], n_resamples=5, rng=0), np.tile(expected, (2, 1)), rtol=1e-9)
