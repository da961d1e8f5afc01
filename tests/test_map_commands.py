"""The commands on dates, log scales and maps. Each format is read back by the library that a GIS would use."""

import math
import os
import re
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpukde
from tests.test_files import FAITHFUL, lines, run

__all__ = ["run"]

TIMES = pd.Series(pd.to_datetime(["2020-03-07 23:30", "2020-03-08 03:30", "2020-03-09 12:00", "2020-03-13 00:00"]))
HOURS = (TIMES - pd.Timestamp("2020-03-07")) / pd.Timedelta(hours=1)
# Per day, at the start of 7, 8 and 9 March.
DAILY = 24 * gpukde.evaluate(HOURS, [0, 24, 48], 12)
PEAK = 1 / (2 * math.pi * 50**2)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%dT%H:%M:%S", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%b %d, %Y %H:%M"],
)
def test_dates_in_any_spelling(run, spelling):
    pd.DataFrame({"t": TIMES.dt.strftime(spelling)}).to_csv("u.csv", index=False)
    table = run("evaluate u.csv --bw 12h --grid 2020-03-07:2020-03-09T00:00:3").table
    assert table.t.tolist() == [f"2020-03-0{day} 00:00:00" for day in (7, 8, 9)]
    np.testing.assert_allclose(table.density, DAILY)


def test_dates_from_every_format_and_across_daylight_saving(run):
    zoned = pd.DataFrame({"t": TIMES.dt.tz_localize("UTC").dt.tz_convert("America/New_York")})
    zoned[:2].to_csv("a.csv", index=False)
    zoned[2:].to_parquet("b.parquet")
    run("evaluate a.csv b.parquet --bw 0.5d --grid 2020-03-07Z:2020-03-09T01:00+01:00:3 -o o.parquet")
    table = pd.read_parquet("o.parquet")
    assert table.t.tolist() == list(pd.date_range("2020-03-07", periods=3, tz="UTC"))
    np.testing.assert_allclose(table.density, DAILY)
    np.testing.assert_allclose(run("evaluate b.parquet a.csv --bw 12h --at o.parquet").table.density_2, DAILY)
    np.save("c.npy", TIMES.to_numpy().astype("M8[m]"))
    Path("at.csv").write_text(lines("2020-03-07", "2020-03-08", "2020-03-09"))
    run("evaluate c.npy --bw 720min --at at.csv -o o.npz")
    with np.load("o.npz") as arrays:
        np.testing.assert_allclose(arrays["density"], DAILY)
        assert arrays["locations"][0].astype(int).astype("M8[D]") == np.datetime64("2020-03-07")
    assert "cannot be mixed" in run("evaluate a.csv --bw 1d --at at.csv", 1).err
    assert "as in 2020-01-31T12:00Z" in run("evaluate a.csv --bw 1d --grid 2020-03-07:2020-03-09:3", 1).err


def test_the_order_of_day_and_month(run, monkeypatch):
    monkeypatch.setattr("gpukde.cli.text._BLOCK", 1000)
    words, rows = (
        "evaluate u.csv --bw 1h --grid 2020-01-02:2020-02-01:2",
        ["t,n", *[",1"] * 400, *["01/02/2020,1"] * 400],
    )
    words += " -c t --nan-policy omit"
    Path("u.csv").write_text(lines(*rows))
    assert re.search("'01/02/2020', which is ambiguous.*--date-order dmy", run(words, 1).err)
    assert (run(f"{words} --date-order dmy").table.density > 1).tolist() == [False, True]
    assert (run(f"{words} --date-order mdy").table.density > 1).tolist() == [True, False]
    Path("u.csv").write_text(lines(*rows, "12/31/2020,1"))
    assert (run(words).table.density > 1).tolist() == [True, False]


def test_dates_with_walls_periods_groups_and_selectors(run):
    frame = pd.DataFrame({"t": TIMES, "g": ["a", "b", "a", "b"]})
    frame.to_csv("u.csv", index=False)
    for words, options in {
        "--bounds 2020-03-07T23:00: --bw 1d": {"bounds": ("2020-03-07T23:00", None), "bw": "1d"},
        "--period 1d --kernel biweight --radius 5h": {"period": "1d", "kernel": "biweight", "radius": "5h"},
    }.items():
        found = run(f"evaluate u.csv -c t {words} --at-points").table.density
        np.testing.assert_allclose(found, gpukde.evaluate(TIMES, TIMES, **options))
    table = run("evaluate u.csv --by g --grid 5").table.query("g == 'b'")
    np.testing.assert_allclose(table.density, gpukde.evaluate(TIMES[1::2], pd.to_datetime(table.t)), 1e-5)
    assert run("bandwidth u.csv -c t").table.bw[0] == pytest.approx(HOURS.std() / 24 * 4**-0.2)


@pytest.mark.parametrize(
    ("cells", "words", "message"),
    [
        (["2020-01-01", "2020-01-02"], "--bw 3", "needs a time span such as 3d"),
        (["1", "2"], "--bw 3d", "no column of points holds times"),
        (["2020-01-01", "2020-01-02T00:00Z"], "", "row 2, .*all with a time zone or all without"),
        (["2020-01-01", "2020-02-30"], "", "row 2, .*'2020-02-30', which is not a date"),
        (["1/31/20", "2/1/20"], "", "year of four digits"),
        (["2020-01-01", "2020-01-02"], "-c x --weights t", "holds dates, where numbers are needed"),
        (["2020-01-01", "2020-01-02"], "-c t --at x.csv", "holds numbers, where dates are needed"),
        (["1", "2"], "--bw 1 --sample-size 9", "--sample-size is for a selector"),
        (["1", "0"], "--transform log", "--transform log needs positive points"),
        (["1", "95"], "-c x,t --sphere --bw 9", "swapped"),
        (["1", "2"], "--levels 0.5", "regions of a .geojson"),
    ],
)
def test_refusals(run, cells, words, message):
    Path("u.csv").write_text(lines("t,x", *(f"{cell},{k}" for k, cell in enumerate(cells))))
    Path("x.csv").write_text(lines("t", "5"))
    assert re.search(message, run(f"evaluate u.csv {words}{'' if '-c' in words else ' -c t'}", 1).err)


def test_a_transform_and_a_sample_size(run):
    words, options = "--transform none,log --sample-size 50", {"transform": [None, "log"], "sample_size": 50}
    table = run(f"evaluate f.csv {words} --grid 4").table
    np.testing.assert_allclose(table.density, gpukde.evaluate(FAITHFUL, table, **options))
    logs = FAITHFUL.assign(waiting=np.log(FAITHFUL.waiting))
    np.testing.assert_allclose(
        run(f"bandwidth f.csv {words}").table.bw, gpukde.select_bandwidth(logs, sample_size=50).std
    )


@pytest.fixture
def gis(run):
    """Two events, of which the second is on the date line."""
    Path("u.csv").write_text(lines("lon,lat,t,kind,a,b", "12,-7,2020-01-02,p,3,0", "180,40,2020-01-05,q,1,2"))
    return [pytest.importorskip(name) for name in ("rasterio", "xarray", "geopandas")]


def peaks(raster):
    return [raster.xy(*np.unravel_index(band.argmax(), band.shape)) for band in raster.read()]


def test_geotiff(run, gis):
    words = "evaluate u.csv --bw 50 --grid 0:180:46,-10:50:61 -o o.tif -c lon,lat"
    for more, titles, places in [
        ("--sphere earth --weights a", ("density",), [(12, -7)]),
        ("--crs EPSG:4326 --by kind", ("p", "q"), [(12, -7), (180, 40)]),
        ("--sphere --weights a,b", ("a", "b"), [(12, -7), (180, 40)]),
    ]:
        run(f"{words} {more}")
        with gis[0].open("o.tif") as raster:
            assert (raster.crs.to_epsg(), raster.bounds) == (4326, (-2, -10.5, 182, 50.5))
            assert (raster.descriptions, peaks(raster), raster.transform.e) == (titles, places, -1)
            assert raster.read().max() == pytest.approx(PEAK * (0.75 if len(titles) == 1 else 1), 1e-5)
    run("evaluate u.csv -c lon,lat,t --bw 9,9,1d --grid 12:180:2,-7:40:2,2020-01-02:2020-01-05:2 -o o.tif")
    with gis[0].open("o.tif") as raster:
        assert (raster.crs, raster.descriptions) == (None, ("2020-01-02", "2020-01-05"))
        assert peaks(raster) == [(12, -7), (180, 40)]
    run("evaluate u.csv -c lon,lat --sphere --bw 3000 --grid 36,18 -o o.tif")
    with gis[0].open("o.tif") as raster:
        assert raster.bounds == pytest.approx((-180, -90, 180, 90))


def test_netcdf(run, gis):
    words = "evaluate u.csv -c lon,lat,t --sphere earth --bw 50,3d --by kind -o o.nc --grid 0:24:7,-10:0:11"
    for days in (",9", ",2020-01-01:2020-01-04:4"):
        run(words + days)
        array = gis[1].load_dataarray("o.nc")
        assert (array.dims, array.rio.crs.to_epsg(), array.t.dtype.kind) == (("kind", "t", "lat", "lon"), 4326, "M")
    peak = array.sel(kind="p", t="2020-01-02", lon=12, lat=-7)
    assert float(peak) == float(array.max()) == pytest.approx(PEAK / (3 * math.sqrt(2 * math.pi)), 1e-5)
    assert array.lat[0] > array.lat[-1]
    run("evaluate u.csv -c lat --by kind --bw 5 --log -o o.nc")
    assert float(gis[1].load_dataset("o.nc").log_density.sel(kind="q").idxmax()) == pytest.approx(40, abs=0.1)


def test_geojson(run, gis):
    run("evaluate u.csv -c lon,lat --sphere earth --bw 50 --by kind --levels 50%,0.9 -o o.geojson")
    frame = gis[2].read_file("o.geojson")
    assert frame[["kind", "probability"]].to_numpy().tolist() == [["p", 0.5], ["p", 0.9], ["q", 0.5], ["q", 0.9]]
    assert (frame.crs.to_epsg(), frame.is_valid.all(), frame.count_geometries().tolist()) == (4326, True, [1, 1, 2, 2])
    assert frame.geometry[0].centroid.coords[0] == pytest.approx((12, -7), abs=0.01)
    np.testing.assert_allclose(frame["area"], -np.log(1 - frame.probability) / PEAK, 0.02)
    # Metres in the last zone of UTM, beside the date line.
    place = gis[2].GeoSeries.from_xy([179.95], [10], crs=4326).to_crs(32660)[0]
    Path("m.csv").write_text(lines("x,y", f"{place.x},{place.y}"))
    run("evaluate m.csv --crs EPSG:32660 --bw 10000 -o o.geojson")
    frame = gis[2].read_file("o.geojson")
    assert (frame.crs.to_epsg(), frame.is_valid.all(), frame.count_geometries().tolist()) == (4326, True, [2, 2])
    assert frame.to_crs(32660).centroid.distance(place).max() < 50
    assert run("evaluate m.csv --bw 1 -o o.geojson").err.count("warning: the polygons have no coordinate system") == 1


@pytest.mark.parametrize("name", ["o.tif", "o.nc", "o.geojson"])
def test_a_failed_write_leaves_the_old_map(run, gis, name):
    run(words := f"evaluate u.csv -c lon,lat --sphere --bw 500 -o {name}")
    old, limits = Path(name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        assert "cannot write" in run(f"{words} --weights a", 1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (Path(name).read_bytes(), sorted(os.listdir())) == (old, ["f.csv", name, "u.csv"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-c lon -o o.tif", "two columns of a map"),
        ("-c lon,lat --at-points -o o.nc", "--at-points does not go with .nc"),
        ("-c lon,lat --grid 9 -o o.geojson", "--grid does not go with .geojson"),
        ("-c lon,a --transform log -o o.tif", "evenly spaced"),
        ("-c t,lat -o o.tif", "evenly spaced"),
        ("-c lon,lat --crs EPSG:0", "not a known coordinate system"),
        ("-c lon,lat --crs EPSG:3857 --sphere", "is projected. Leave --sphere out."),
    ],
)
def test_what_a_map_cannot_hold(run, gis, words, message):
    assert message in run(f"evaluate u.csv --bw {'1d,1' if 't,lat' in words else 1} {words}", 1).err
