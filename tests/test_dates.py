"""Dates and time spans as points, locations, widths, bounds and periods."""

import datetime
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import gpukde
from gpukde import KDE, Grid, evaluate

DAYS = np.array([3, 0, 1, 7, 30, 31])
START, DAY = np.datetime64("2024-03-01"), np.timedelta64(1, "D")
DATES, AT = START + DAYS, START + np.arange(-2, 40, 5)
EXPECTED = stats.norm.pdf(np.arange(-2, 40, 5)[:, None], DAYS, 2).mean(axis=1)
CONTAINERS = {
    **{unit: lambda t, unit=unit: t.astype(f"M8[{unit}]") for unit in ("D", "h", "15m", "s", "ms", "us", "ns")},
    "list": list,
    "date": lambda t: t.tolist(),
    "datetime": lambda t: t.astype("M8[s]").tolist(),
    "pandas": pd.Series,
    "index": pd.DatetimeIndex,
    "pandas dates": lambda t: pd.Series(t.tolist()),
    "pandas arrow": lambda t: pd.Series(t.tolist(), dtype="date32[pyarrow]"),
    "polars": pl.Series,
    "polars ns": lambda t: pl.Series(t.astype("M8[ns]")),
    "arrow": pa.array,
    "arrow ms": lambda t: pa.chunked_array([t.astype("M8[ms]")]),
    "dask": lambda t: da.from_array(t, 4),
    "dask frame": lambda t: dd.from_pandas(pd.Series(t), 2),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_unit_and_library_gives_one_answer(name):
    wrap = CONTAINERS[name]
    for points, at in (wrap(DATES), AT), (DATES, wrap(AT)), (DATES, Grid(wrap(AT))):
        assert_allclose(evaluate(points, at, 2 * DAY), EXPECTED, rtol=1e-12)


@pytest.mark.parametrize(
    "bw", ["2d", "48H", datetime.timedelta(2), pd.Timedelta("2D"), np.timedelta64(2880, "m"), [2 * DAY], {0: "2d"}]
)
def test_a_width_is_any_time_span(backend, bw):
    assert_allclose(evaluate(DATES, AT, bw, backend=backend), EXPECTED, rtol=1e-12)


ZONED = {
    "pandas": pd.Series,
    "objects": lambda t: list(t.to_pydatetime()),
    "timestamps": list,
    "polars": lambda t: pl.Series(pa.array(t)),
    "arrow": pa.array,
    "pandas arrow": lambda t: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(t))),
    "dask": lambda t: dd.from_pandas(pd.Series(t), 2),
}


@pytest.mark.parametrize("name", ZONED)
def test_zones_are_converted_across_a_change_of_daylight_saving(name):
    utc, hours = pd.date_range("2024-10-26 22:00", periods=6, freq="h", tz="UTC"), np.arange(6)
    kde = pickle.loads(pickle.dumps(KDE(ZONED[name](utc.tz_convert("Europe/Berlin")), "1h")))
    expected, at = 24 * stats.norm.pdf(hours[:, None], hours).mean(axis=1), ZONED[name](utc.tz_convert("Asia/Tokyo"))
    assert_allclose(kde.pdf(at), expected, rtol=1e-12)
    assert_allclose(kde.pdf(pickle.loads(pickle.dumps(Grid(at)))), expected, rtol=1e-12)
    assert kde.quantile(0.5).tzinfo is datetime.UTC
    assert kde.cdf(kde.quantile(0.3)) == pytest.approx(0.3, abs=1e-5)
    assert kde.pdf(kde.sample(3, 0)).all()
    assert kde.pdf(kde.grid().axes[0]).all()
    with pytest.raises(ValueError, match="cannot be mixed"):
        kde.pdf(utc.tz_localize(None))
    with pytest.raises(ValueError, match="cannot be mixed"):
        evaluate(utc.tz_localize(None), at, "1h")


def test_nanoseconds_and_distant_centuries_keep_their_digits():
    t = np.datetime64("2024-05-05T23:59:59.999999991") + np.array([0, 30])
    assert evaluate(t, t[1] + 5, "10ns") == pytest.approx(stats.norm.pdf([0.5, 3.5]).mean() * 864e10, rel=1e-7)
    assert KDE(t, "10ns").quantile(0.5) == t[0] + 15
    kde = KDE(np.array(["1066", "1500"], "M8[Y]"), "365d")
    assert kde.quantile(0.25).astype("M8[M]") in np.array(["1065-12", "1066-01"], "M8[M]")


def test_members_take_and_give_dates():
    kde, plain = KDE(DATES, bounds=(START, "2024-04-05")), KDE(DAYS, bounds=(0, 35))
    assert_allclose(kde.bandwidth.std, plain.bandwidth.std)
    assert_allclose(KDE(DATES, kde.bandwidth, bounds=(START, START + 35)).pdf(AT), plain.pdf((AT - START) / DAY))
    assert_array_equal(kde.grid().axes[0][[0, -1]], [START, START + 35])
    assert_allclose(kde.pdf(kde.grid()), plain.pdf(plain.grid()))
    assert_array_equal(np.diff(kde.grid(step="12h").axes[0]), np.timedelta64(12, "h"))
    assert_allclose((kde.quantile([0.2, 0.7]) - START) / DAY, plain.quantile([0.2, 0.7]))
    assert_allclose((kde.intervals(0.5) - START) / DAY, plain.intervals(0.5), atol=1e-12)
    assert_allclose((kde.sample(5, 0) - START) / DAY, plain.sample(5, 0))
    assert kde.probability(-np.inf, datetime.date(2024, 3, 9)) == pytest.approx(plain.cdf(8))
    assert_allclose(kde.gradient(AT), plain.gradient((AT - START) / DAY))
    assert Grid(DATES[1:3]).extent == (START - np.timedelta64(12, "h"), START + np.timedelta64(36, "h"))
    assert "2 from 2024-03-01 to 2024-03-02" in repr(Grid(DATES[1:3]))


def test_a_period_spans_and_missing_values():
    hours = np.array([23, 25, 47.5, 100])
    t = np.append(START + (hours * 60).astype("m8[m]"), np.datetime64("NaT"))
    expected = 24 * evaluate(hours, [0, 5], 2, period=24)
    for points, at in (t, ["2030-01-01", "1999-01-01T05:00"]), (t - START, [datetime.time(0), datetime.time(5)]):
        assert_allclose(evaluate(points, at, "2h", period=DAY, nan_policy="omit"), expected)
    daily = KDE(t, "2h", period="1d", nan_policy="omit")
    assert_array_equal(daily.grid().axes[0][[0, -1]], [START, START + 1])
    assert daily.cdf("2024-03-01T03:00") == pytest.approx(KDE(hours, 2, period=24).cdf(3), abs=1e-5)
    with pytest.raises(ValueError, match=r"missing.*row 4"):
        KDE(t, "2h")
    assert_allclose(
        evaluate(DAY * (DAYS + 1), [DAY], 0.5, transform="log"), evaluate(DAYS + 1, [1], 0.5, transform="log")
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_dates_beside_numbers(frame):
    x, plain = frame({"size": DAYS / 10, "when": DATES}), KDE(np.column_stack([DAYS / 10, DAYS]), [1, 2])
    kde = KDE(x, [1, 2 * DAY])
    assert_allclose(kde.pdf(x), plain.pdf(np.column_stack([DAYS / 10, DAYS])))
    assert_allclose(kde.pdf([[1, START]]), plain.pdf([[1, 0]]))
    assert_allclose(kde.pdf(Grid([0, 1], AT)), plain.pdf(Grid([0, 1], (AT - START) / DAY)))
    drawn = kde.sample(4, 0)
    assert type(drawn) is type(x)
    assert_allclose(kde.pdf(drawn), plain.pdf(plain.sample(4, 0)))
    assert_allclose(kde.marginal("when").pdf(AT), EXPECTED)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KDE(DATES, 2), TypeError, "bw .* needs a time span"),
        (lambda: KDE(DATES, [[4.0]]), ValueError, "cannot be a matrix"),
        (lambda: KDE(DATES, radius=2.0, kernel="biweight"), TypeError, "radius .* needs a time span"),
        (lambda: KDE(DATES, period=7), TypeError, "period needs a time span"),
        (lambda: KDE(DATES, bounds=(0, None)), TypeError, "neither a date nor"),
        (lambda: KDE(DATES, bounds=(START + 1, None)), ValueError, "from 2024-03-01.*outside its bounds"),
        (lambda: KDE(DATES, np.timedelta64(1, "M")), ValueError, "no fixed length"),
        (lambda: KDE(DATES, transform="log"), ValueError, "dates, and can have no transform"),
        (lambda: evaluate(DATES, [1.5]), TypeError, "neither a date nor"),
        (lambda: evaluate(DATES, Grid([1.5])), TypeError, "neither a date nor"),
        (lambda: evaluate(DATES, [DAY]), TypeError, "holds time spans"),
        (lambda: evaluate(DAYS, Grid(AT)), TypeError, "holds dates"),
        (lambda: KDE(DAYS, DAY), TypeError, "no column of points holds times"),
        (lambda: KDE(DAYS, period=DAY), TypeError, "period must be a number"),
        (lambda: KDE([datetime.datetime(2020, 1, 1, tzinfo=tz) for tz in (None, datetime.UTC)]), ValueError, "mixed"),
    ],
)
def test_bare_numbers_and_mixtures_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_grid_ends_on_its_bounds(rng):
    for t in np.sort(START + rng.integers(0, 10**17, (20, 4)).astype("m8[ns]")):
        kde = KDE(t[1:3], "900d", bounds=t[[0, 3]])
        assert kde.pdf(kde.grid(2)).all()


def test_groups_have_ranges_of_dates():
    found, plain = (gpukde.evaluate_groups(x, list("aaabbb"), size=5) for x in (DATES, DAYS))
    assert_allclose((found.locations - START) / DAY, plain.locations)
    assert_allclose(found.density, plain.density)
    assert_allclose(gpukde.select_bandwidth(DATES[:3]).std, found.bandwidths[0])


def test_times_are_never_misread():
    kde = KDE(np.array(["2024-03-01"], "M8[D]"), "2 days")
    peak = pytest.approx(1 / np.sqrt(8 * np.pi))
    assert kde.pdf(["2024-03"]) == peak
    assert kde.pdf(pd.Series(["2024-03-01"])) == peak
    # In nanoseconds, the first would wrap round to the day of the point.
    assert kde.pdf([np.datetime64("1439-08-12"), np.datetime64("2024-03-01", "ns")]).tolist() == [0, peak]
    tick = "2024-01-01T00:00:00.000000500"
    assert KDE([np.datetime64(tick)], "1ns").pdf(tick) == pytest.approx(864e11 / np.sqrt(2 * np.pi))
    for months in "1MS", "2m":
        with pytest.raises(TypeError, match="followed by one of w, d"):
            KDE(np.array(["2024-03-01"], "M8[D]"), months)
    with pytest.raises(TypeError, match="holds dates"):
        gpukde.KDEClassifier().fit(np.arange(4).astype("M8[D]")[:, None], [0, 0, 1, 1])


def test_xarray_keeps_a_zone():
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris")
    array = pytest.importorskip("xarray").DataArray(pd.Series(times))
    if getattr(array.dtype, "tz", None):
        assert_allclose(evaluate(array, Grid(array), "1h"), evaluate(times, times, "1h"))
        with pytest.raises(ValueError, match="cannot be mixed"):
            evaluate(array, times.tz_localize(None), "1h")
