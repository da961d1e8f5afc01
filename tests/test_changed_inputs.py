"""An estimator gives one answer, or an error, whatever happens later to the memory that it was made from."""

import mmap
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpukde
from gpukde.interop import tables


@pytest.fixture
def path(tmp_path, rng):
    np.save(tmp_path / "points.npy", rng.normal(size=(3000, 2)))
    return tmp_path / "points.npy"


@pytest.fixture
def maps_are_large(monkeypatch):
    monkeypatch.setattr(tables, "COPIED_BYTES", 0)
    monkeypatch.setattr(tables, "_CHECKED_BYTES", 4096)


def test_a_small_map_is_copied(path):
    points = np.load(path, mmap_mode="r+")
    kde, at = gpukde.KDE(points, 0.3), np.array(points)
    large, small = kde.pdf(at), kde.pdf(at[:2])
    points += 5
    np.testing.assert_array_equal(kde.pdf(at), large)
    np.testing.assert_array_equal(kde.pdf(at[:2]), small)


MEMBERS = [
    lambda kde: kde.pdf([0, 0]),
    lambda kde: kde.logpdf(np.zeros((900, 2))),
    lambda kde: kde.pdf(da.zeros((3, 2))),
    lambda kde: kde.gradient([0, 0]),
    lambda kde: kde.leave_one_out(),
    lambda kde: kde.grid(),
    lambda kde: kde.cdf([0, 0]),
    lambda kde: kde.levels(0.5),
    lambda kde: kde.sample(1),
    lambda kde: kde.marginal(0),
    pickle.dumps,
]
CHANGES = {
    "shifted": lambda x: x + 5,
    "one bit": lambda x: np.vstack([x[:-1], [x[-1, 0], np.nextafter(x[-1, 1], 9)]]),
    "columns swapped": lambda x: x[:, ::-1].copy(),
    "negated": lambda x: -x,
}


@pytest.mark.usefixtures("maps_are_large")
@pytest.mark.parametrize("change", CHANGES)
def test_a_large_map_that_changes_is_refused(backend, path, change):
    kde, writer = gpukde.KDE(np.load(path, mmap_mode="r"), 0.3, backend=backend), np.load(path, mmap_mode="r+")
    before, original = kde.pdf([0, 0]), np.array(writer)
    writer[:] = CHANGES[change](original)
    for member in MEMBERS:
        with pytest.raises(ValueError, match=r"memory map.*has changed"):
            member(kde)
    writer[:] = original
    assert kde.pdf([0, 0]) == before


@pytest.mark.usefixtures("maps_are_large")
def test_a_file_that_is_cut_short(path):
    kde = gpukde.KDE(np.load(path, mmap_mode="r"), 0.3)
    np.save(path, np.zeros((2, 2)))
    with pytest.raises(ValueError, match="has changed"):
        kde.pdf([0, 0])


@pytest.mark.usefixtures("maps_are_large")
def test_weights_in_shared_memory_and_results_that_come_later(rng):
    weights = np.ndarray(500, np.float64, mmap.mmap(-1, 4000))
    weights[:] = 1
    kde = gpukde.KDE(rng.normal(size=(500, 2)), weights=weights)
    marginal, lazy = kde.marginal(0), kde.pdf(da.zeros((3, 2)))
    before = marginal.pdf(0)
    weights[7] = 9
    assert marginal.pdf(0) == before
    with pytest.raises(ValueError, match="has changed"):
        lazy.compute(scheduler="sync")


@pytest.mark.usefixtures("maps_are_large")
def test_a_column_of_a_map_in_another_type(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", ">f4", (3000, 2))
    kde = gpukde.KDE(table[:, 1], 1)
    table[:, 0] = 7
    assert kde.pdf(0) == pytest.approx(1 / np.sqrt(2 * np.pi))
    table[2999, 1] = 7
    with pytest.raises(ValueError, match="has changed"):
        kde.pdf(0)


def test_a_large_map_is_not_copied(tmp_path):
    points = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.float64, (8_000_000, 2))
    gpukde.KDE(points[:9], 1).grid(2)
    tracemalloc.start()
    try:
        gpukde.KDE(points, 1).grid(2)
        assert tracemalloc.get_traced_memory()[1] < points.nbytes / 10
    finally:
        tracemalloc.stop()


def read_only(x):
    view = x.view()
    view.setflags(write=False)
    return view


VIEWS = {
    "read-only": read_only,
    "pandas": lambda x: pd.Series(x, copy=False),
    "arrow": pa.array,
    "polars": lambda x: pytest.importorskip("polars").Series(x),
    "torch": lambda x: pytest.importorskip("torch").from_numpy(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_arrays_that_share_the_callers_memory(rng, view):
    arrays, at = rng.uniform(1, 2, (4, 30)), np.linspace(1, 2, 5)
    x, w, factors, axis = map(VIEWS[view], arrays)

    def make():
        return gpukde.KDE(x, 0.2, weights=w, bw_factors=factors), gpukde.ConditionalKDE(x, w, {"x": 1, "y": 1})

    def ask(kde, conditional):
        return np.concatenate([kde.pdf(grid), kde.leave_one_out(), conditional.mean(at), conditional.pdf(at, at)])

    grid, unused = gpukde.Grid(axis), make()
    expected = ask(*make())
    arrays *= 3
    np.testing.assert_array_equal(ask(*unused), expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_drop_ins_the_classifier_and_bandwidths(rng, metric):
    x, w, std, tilt, at = rng.normal(size=(40, 2)), rng.random(40), np.ones(2), np.eye(2), rng.normal(size=(4, 2))

    def make():
        return (
            gpukde.gaussian_kde(x.T, weights=w),
            gpukde.KernelDensity(metric=metric).fit(x, sample_weight=w),
            gpukde.KDEClassifier(std).fit(x, np.arange(40) % 2),
            gpukde.KDE(x, gpukde.Bandwidth(std, tilt)),
        )

    def ask(scipy, sklearn, classifier, kde):
        draws = sklearn.sample(3, 0), kde.sample(3, 0)
        return np.concatenate([scipy(at.T), sklearn.score_samples(at), classifier.predict_proba(at), *draws], None)

    unused, expected = make(), ask(*make())
    for array in (x, w, std, tilt):
        array[0] += 1
    np.testing.assert_array_equal(ask(*unused), expected)
