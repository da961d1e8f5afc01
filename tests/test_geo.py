"""Rasters and polygons, against closed forms and against draws from the estimate."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

import gpukde
from gpukde import KDE, Grid
from gpukde.cli.main import main

geopandas, rasterio, shapely = map(pytest.importorskip, ("geopandas", "rasterio", "shapely"))
EARTH = 6371.0088


def share_inside(kde, region):
    shapely.prepare(region)
    return shapely.intersects_xy(region, *np.asarray(kde.sample(40_000, 1)).T).mean()


def test_plain_columns_keep_their_order_and_names(rng):
    frame = pd.DataFrame({"age": rng.normal(size=30), "density": rng.normal(size=30)})
    weights, grid = pd.DataFrame(rng.random((30, 2)), columns=["a", "b"]), Grid([1, 0, 3], [-1, 2])
    array = KDE(frame, 1, weights=weights).to_xarray(grid)
    assert (array.dims, array.name, array.age.values.tolist()) == (("weights", "age", "density"), "density_", [1, 0, 3])
    np.testing.assert_allclose(array.sel(weights="b"), gpukde.evaluate(frame, grid, 1, weights=weights.b))
    with pytest.raises(TypeError, match="scattered locations"):
        KDE(frame).to_xarray(frame.to_numpy())


@pytest.mark.parametrize(
    ("options", "edges"),
    [
        ({"period": 24}, (0, 24)),
        ({"bounds": (0, 25)}, (0, 25)),
        ({"bounds": (0.5, 25), "transform": "log"}, (0.5, 25)),
    ],
)
def test_default_cells_end_at_the_walls(options, edges):
    array, scale = KDE([1.0, 23.5], 2, **options).to_xarray(), np.log if "transform" in options else np.asarray
    np.testing.assert_allclose(Grid(scale(array.x.values)).extent, scale(edges), atol=1e-12)
    widths = np.diff(scale(array.x.values))[0] * (array.x if "transform" in options else 1)
    assert float((array * widths).sum()) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("points", [[[179.5, -40], [-179.5, -41]], [[0, 89.5]], [[-100, 30], [10, -50], [130, 5]]])
def test_a_raster_of_the_globe_holds_the_mass_once(points):
    array = KDE(points, 300, sphere="earth").to_xarray()
    west, south, east, north = array.rio.bounds()
    assert (array.dims, array.rio.crs.to_epsg()) == (("y", "x"), 4326)
    assert (east - west <= 360 + 1e-9, -90 - 1e-9 <= south < north <= 90 + 1e-9) == (True, True)
    cell = -math.prod(np.radians(array.rio.resolution())) * EARTH**2 * np.cos(np.radians(array.y))
    assert float((array * cell).sum()) == pytest.approx(1, 1e-3)


def test_a_raster_from_geopandas_has_its_peak_in_place(tmp_path):
    points = geopandas.GeoSeries.from_xy([500_300], [4_000_700], crs=32633)
    kde = pickle.loads(pickle.dumps(KDE(points, 150)))
    kde.to_xarray(Grid(np.r_[501_000:499_900:-100], np.r_[4e6:4_001_000:50])).rio.to_raster(tmp_path / "o.tif")
    with rasterio.open(tmp_path / "o.tif") as raster:
        values = raster.read(1)
        assert (raster.crs.to_epsg(), raster.transform.a, raster.transform.e) == (32633, 100, -50)
        assert raster.xy(*np.unravel_index(values.argmax(), values.shape)) == (500_300, 4_000_700)
    assert values.max() == pytest.approx(1 / (2 * math.pi * 150**2), 1e-5)
    assert kde.polygons(0.5).crs == points.crs


def test_one_kernel_has_ellipses(backend):
    kde, shares = KDE([[1e6, -3]], [[4, 1.9], [1.9, 1]], backend=backend), np.array([0.95, 0.5])
    found, root = kde.polygons(shares), math.sqrt(4 - 1.9**2)
    assert (list(found), found.crs) == (["probability", "level", "area", "geometry"], None)
    np.testing.assert_allclose(found.level, (1 - shares) / (2 * math.pi * root), 0.05)
    np.testing.assert_allclose(found["area"], -2 * math.pi * root * np.log(2 * math.pi * root * found.level), 0.003)
    np.testing.assert_allclose(shapely.get_coordinates(found.centroid), [[1e6, -3]] * 2, atol=0.01, rtol=0)


ANGLES = np.linspace(0, 2 * math.pi, 60, endpoint=False)
RING = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])
# Each with the parts and the holes of its region.
REGIONS = {
    "a ring": (RING, {"bw": 0.1}, 1, 1),
    "far islands": ([[0, 0], [1e7, 5], [-9999, -9999]], {"bw": 0.1}, 3, 0),
    "a thin ridge": ([[0, 0], [1, 1]], {"bw": [[1, 1], [1, 1 + 1e-10]]}, 1, 0),
    "a tilt by a wall": ([[0, 0]], {"bw": [[1, 0.9], [0.9, 1]], "bounds": [(-9, None), None]}, 1, 0),
    "walls": ([[0, 0.1]], {"bw": 1, "bounds": [(0, None), (-1, 0.7)]}, 1, 0),
    "two seams": ([[0.1, 23.9]], {"bw": 1, "period": [7.3, 24]}, 4, 0),
    "logs": ([[10, 1]], {"bw": 1, "transform": ["log", None]}, 1, 0),
    "a compact kernel": (RING, {"radius": 0.4, "kernel": "biweight"}, 1, 1),
    "factors": ([[0, 0], [90, 0]], {"bw": 1, "bw_factors": [0.1, 9]}, 2, 0),
    "the date line": (np.add(8 * RING, [180, -20]), {"bw": 100, "sphere": "earth"}, 2, 0),
    "a pole": ([[30, 89.9]], {"bw": 100, "sphere": "earth"}, 1, 0),
    "most of the globe": ([[170, 10]], {"bw": 1, "sphere": 1}, 1, 1),
}


@pytest.mark.parametrize("name", REGIONS)
def test_regions_are_valid_and_hold_their_share(name):
    points, options, parts, holes = REGIONS[name]
    kde = KDE(points, **options)
    inner, outer = (found := kde.polygons([0.5, 0.95])).geometry
    assert found.is_valid.all()
    assert [share_inside(kde, inner), share_inside(kde, outer)] == pytest.approx([0.5, 0.95], abs=0.01)
    assert (len(outer.geoms), sum(len(part.interiors) for part in outer.geoms)) == (parts, holes)
    assert all(part.exterior.is_ccw for part in outer.geoms)
    assert inner.difference(outer).area < 1e-9 * inner.area
    if "sphere" in options:
        assert shapely.box(-180, -90, 180, 90).covers(outer)
        assert (outer.bounds[0], outer.bounds[2]) == (-180, 180)


@pytest.mark.parametrize("place", [[30, 89.9], [179.9, -60], [5, 5]])
def test_areas_on_the_earth(place):
    found = KDE([place], 100, sphere="earth").polygons(0.9)
    # A cap within a chord has the area of the disc with that radius.
    disc = -2 * math.pi * 100**2 * math.log(2 * math.pi * 100**2 * found.level[0])
    assert (found["area"][0], found.crs.to_epsg()) == (pytest.approx(disc, 0.005), 4326)


def test_a_plateau_is_one_region():
    found = KDE([[0, 0]], kernel="uniform", radius=1).polygons(0.5)
    assert found["area"][0] == pytest.approx(math.pi, 0.02)


def test_too_many_islands_get_a_warning(rng, monkeypatch):
    monkeypatch.setattr("gpukde.geo.regions._MOST_TILES", 20)
    with pytest.warns(UserWarning, match="may miss islands"):
        KDE(rng.random((50, 2)), 1e-4).polygons(0.5)


@pytest.mark.parametrize(
    ("kde", "shares", "message"),
    [
        (lambda: KDE([0.0], 1), 0.5, "two dimensions"),
        (lambda: KDE(RING), [0.5, 1], "under 1"),
        (lambda: KDE(RING, 1, weights=np.ones((60, 2))), 0.5, "polygons"),
        (lambda: KDE(pd.DataFrame({"x": [1], "t": pd.date_range("2020", periods=1)}), [1, "1d"]), 0.5, "times"),
    ],
)
def test_polygons_refuse(kde, shares, message):
    with pytest.raises(ValueError, match=message):
        kde().polygons(shares)


@pytest.mark.parametrize(
    ("crs", "name", "message"),
    [
        ("IAU_2015:49910", "o.geojson", "cannot be changed to those"),
        # Its longitudes run west, and a GeoTIFF's east.
        ("IAU_2015:49911", "o.tif", "a GeoTIFF cannot hold"),
        ("+proj=healpix +R=1", "o.tif", "a GeoTIFF cannot hold"),
    ],
)
def test_a_crs_that_the_format_would_lose_is_refused(tmp_path, capsys, crs, name, message):
    np.save(path := tmp_path / "u.npy", [[0.0, 0.0]])
    assert main(["evaluate", str(path), "--bw", "9", "--crs", crs, "-o", str(tmp_path / name)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("crs", "name"), [("IAU_2015:49910", "o.tif"), ("EPSG:6058", "o.tif"), ("IAU_2015:49911", "o.nc")]
)
def test_a_crs_that_the_format_holds_is_kept(tmp_path, crs, name):
    np.save(path := tmp_path / "u.npy", [[0.0, 0.0]])
    assert main(["evaluate", str(path), "--bw", "9", "--crs", crs, "-o", str(tmp_path / name)]) == 0
    with rasterio.open(tmp_path / name) as file:
        assert file.crs.to_wkt().split('"')[1] == geopandas.GeoSeries(crs=crs).crs.name


@pytest.mark.parametrize(
    ("crs", "centre"),
    [(6931, [1e5, 1e5]), (6931, [4e5, 0]), (3031, [0, 0]), (3460, [2.13e6, 3.9e6]), (32633, [5e5, 5e6])],
)
def test_geojson_keeps_projected_rings_round_a_pole_and_across_the_date_line(tmp_path, crs, centre):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    np.save(path := tmp_path / "u.npy", centre + 4e5 * np.column_stack([np.cos(angles), np.sin(angles)]))
    assert main(["evaluate", str(path), "--bw", "8e4", "--crs", f"EPSG:{crs}", "-o", str(tmp_path / "o.geojson")]) == 0
    found = geopandas.read_file(tmp_path / "o.geojson")
    assert found.crs == "EPSG:4326"
    assert found.is_valid.all()
    assert abs(found.total_bounds[::2]).max() <= 180
    np.testing.assert_allclose(found.segmentize(0.1).to_crs(crs).area, found["area"], 2e-3)


def test_geojson_warns_of_a_crs_that_it_cannot_name(tmp_path, capsys):
    np.save(path := tmp_path / "u.npy", [[0.0, 0.0]])
    flags = "--bw", "9", "--sphere", "3389.5", "--crs", "+proj=longlat +R=3389500", "-o", str(tmp_path / "o.geojson")
    assert main(["evaluate", str(path), *flags]) == 0
    assert "take this one for WGS 84" in capsys.readouterr().err


def test_another_planet_has_its_own_radius():
    kde = KDE(points := geopandas.GeoSeries.from_xy([0], [0], crs="IAU_2015:49900"), 50)
    assert kde.pdf([[0, 1]]) == pytest.approx(KDE([[0, 0]], 50, sphere=3396.19).pdf([[0, 1]]))
    assert kde.to_xarray(4).rio.crs == points.crs
