"""Pickles name only public classes, and those of earlier formats still load."""

import copy
import importlib
import io
import pickle
import pickletools
import subprocess
import sys
import threading

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import gpukde
from gpukde import migration, saving
from gpukde.backend import registry
from tests.pickles import ANSWERS, AT, FOLDER, FRAME, LABELS, MAKERS, W, X

each_class = pytest.mark.parametrize("name", MAKERS)


def check_answers(name, loaded, expected, rtol=1e-9):
    assert type(loaded) is getattr(gpukde, name)
    for found, wanted in zip(ANSWERS[name](loaded), expected, strict=True):
        assert np.shape(found) == np.shape(wanted)
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=rtol)
        else:
            np.testing.assert_array_equal(found, wanted)


def named_in(value):
    """The module and the name of all that a pickle looks up. Protocol 3 writes those in one instruction."""
    pickler = pickle.Pickler(file := io.BytesIO(), 3)
    # Dask registers its own way to pickle every exception.
    pickler.dispatch_table = {}
    pickler.dump(value)
    instructions = pickletools.genops(file.getvalue())
    return {tuple(argument.split()) for code, argument, _ in instructions if code.name == "GLOBAL"}


def check_names(value):
    for module, name in named_in(value):
        assert module.partition(".")[0] in ("numpy", "builtins") or (module == "gpukde" and name in MAKERS)


def test_every_public_class_has_stored_pickles():
    classes = {name for name in dir(gpukde) if isinstance(getattr(gpukde, name), type)} - {"Any"}
    # `Modes` is a plain tuple, with no format of its own.
    assert classes - {"Modes"} == set(MAKERS)


def test_times_are_saved_in_public_terms():
    kde = gpukde.KDE(FRAME.assign(t=pd.date_range("2024", periods=8, tz="Asia/Tokyo")))
    check_names([kde, kde.grid(2)])


@each_class
def test_copies_answer_alike_and_pickles_name_only_what_is_public(name, tmp_path):
    for make in MAKERS[name]:
        made = make()
        fresh, expected = pickle.dumps(made), ANSWERS[name](made)
        check_names(made)
        # Nothing that the answers prepared is saved.
        assert len(pickle.dumps(made)) <= len(fresh) + 16
        joblib.dump(made, tmp_path / "saved")
        twins = [pickle.loads(pickle.dumps(made, protocol)) for protocol in (2, 5)]
        twins += [copy.copy(made), copy.deepcopy(made), joblib.load(tmp_path / "saved", mmap_mode="r")]
        for twin in twins:
            check_answers(name, twin, expected, rtol=1e-14)


class WithStandIns(pickle.Unpickler):
    """Loads as if every internal class of format 0 were gone."""

    def find_class(self, module, name):
        return migration.former_name(module, name) if module.startswith("gpukde.") else super().find_class(module, name)


@pytest.mark.parametrize("loader", [pickle.Unpickler, WithStandIns])
@pytest.mark.parametrize("number", range(saving.FORMAT + 1))
@each_class
def test_stored_pickles_load(name, number, loader):
    with (FOLDER / f"{name}.{number}.pickle").open("rb") as file:
        pairs = loader(file).load()
    assert pairs
    for loaded, expected in pairs:
        check_answers(name, loaded, expected)
        check_names(loaded)


def test_stored_columns_of_weights_load():
    pairs = pickle.loads((FOLDER / "KDE.columns.1.pickle").read_bytes())
    assert [expected[0].shape for _, expected in pairs] == [(3, 2), (3, 3)]
    for loaded, expected in pairs:
        check_answers("KDE", loaded, expected)


@pytest.mark.parametrize("module", migration.FORMER)
def test_every_name_in_old_pickles_is_found(module):
    """A class that still has an old name must take that name's old fields, or `test_stored_pickles_load` fails."""
    for name, stand_in in migration.FORMER[module].items():
        found = getattr(importlib.import_module(module), name, None)
        assert found is not None, f"{module} has lost {name}: add `__getattr__ = former_names(__name__)` to it"
        assert not isinstance(stand_in, str) or found is getattr(gpukde, stand_in)


def test_a_module_that_is_gone_is_supplied_but_no_other(monkeypatch):
    monkeypatch.setitem(migration.FORMER, "gpukde.gone.grids", {"Mesh": "Grid"})
    try:
        assert pickle.loads(b"cgpukde.gone.grids\nMesh\n.") is gpukde.Grid
        with pytest.raises(AttributeError, match="Other"):
            pickle.loads(b"cgpukde.gone.grids\nOther\n.")
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("gpukde.gone.grid")
    finally:
        del sys.modules["gpukde.gone"], sys.modules["gpukde.gone.grids"], gpukde.gone


def test_only_an_old_pickle_imports_the_migration():
    code = "import sys, pickle, gpukde; pickle.loads(pickle.dumps(gpukde.Grid([1]))); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gpukde.saving" in modules
    assert "gpukde.migration" not in modules


@each_class
def test_a_newer_format_is_refused(name, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saving, "FORMAT", saving.FORMAT + 1)
        stored = pickle.dumps(MAKERS[name][0]())
    with pytest.raises(ValueError, match=f"format {saving.FORMAT + 1} by a newer gpukde.*Upgrade"):
        pickle.loads(stored)


def test_loading_keeps_the_widths_that_were_fitted():
    state = gpukde.KDE(X, "plugin", adaptive="abramson", adjust=2).__getstate__()
    state["gpukde_state"].update(bandwidth=gpukde.Bandwidth([0.3, 0.4]), bw_factors=W)
    kde = gpukde.KDE.__new__(gpukde.KDE)
    kde.__setstate__(state)
    np.testing.assert_array_equal(kde.pdf(AT), gpukde.evaluate(X, AT, [0.3, 0.4], bw_factors=W))


@pytest.mark.parametrize("bw_method", [0.3, lambda kde: kde.neff**-0.3])
def test_a_factor_that_scipy_cannot_pickle(bw_method):
    kde = gpukde.gaussian_kde(X.T, bw_method, W)
    loaded = pickle.loads(pickle.dumps(kde))
    for method in (None, "scott"):
        loaded.set_bandwidth(method), kde.set_bandwidth(method)
        np.testing.assert_array_equal(loaded(AT.T), kde(AT.T))


def test_the_rim_of_a_kernel_stays_where_it_was(rng):
    for radius in rng.uniform(0.1, 9, 30):
        kde, at = gpukde.KDE([0.0], kernel="uniform", radius=radius), radius * (1 + np.arange(-4, 5) * 2.0**-53)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(kde)).pdf(at), kde.pdf(at))


class Labelled(gpukde.KDE):
    __slots__ = ("unit",)

    def __init__(self, points, unit):
        super().__init__(points, 0.2)
        self.unit, self.lock = unit, threading.Lock()

    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state


def test_a_subclass_survives():
    loaded = pickle.loads(pickle.dumps(kde := Labelled(X, "m")))
    assert (type(loaded), loaded.unit) == (Labelled, "m")
    np.testing.assert_array_equal(loaded.pdf(AT), kde.pdf(AT))


@pytest.mark.parametrize("name", sorted(MAKERS.keys() - {"BackendStatus"}))
def test_added_attributes_survive(name):
    made = MAKERS[name][0]()
    vars(made).update(format="png", points=3, itself=made)
    loaded = pickle.loads(pickle.dumps(made))
    assert (loaded.format, loaded.points) == ("png", 3)
    assert loaded.itself is loaded


def test_column_names_survive_and_a_clone_is_unfitted():
    kde, model = pickle.loads(pickle.dumps([gpukde.KDE(FRAME), gpukde.KDEClassifier(gpukde.Bandwidth([1, 2]))]))
    np.testing.assert_array_equal(kde.pdf(FRAME[["b", "a"]]), kde.pdf(X))
    twin = clone(model.fit(FRAME, LABELS))
    assert not hasattr(twin, "estimators_")
    np.testing.assert_array_equal(twin.fit(FRAME, LABELS).predict_proba(FRAME), model.predict_proba(FRAME))


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "dask.array"])
def test_results_stay_in_the_library_of_the_points(library):
    points = pytest.importorskip(library).asarray(X)
    kde, groups = gpukde.KDE(points, 0.2, weights=points[:, 0]), gpukde.evaluate_groups(points, LABELS, AT.tolist())
    check_names([kde, groups])
    loaded, loaded_groups = pickle.loads(pickle.dumps([kde, groups]))
    for found, wanted in (loaded.pdf(AT.tolist()), kde.pdf(AT.tolist())), (loaded_groups.density, groups.density):
        assert type(found) is type(wanted) is type(points)
        np.testing.assert_allclose(found, wanted, rtol=1e-12)


def test_what_was_saved_on_a_gpu_works_without_one(emulator, monkeypatch):
    points = sys.modules["cupy"].asarray(X)
    made = {
        "KDE": gpukde.KDE(points, backend="cupy"),
        "KDEClassifier": gpukde.KDEClassifier(backend="cupy").fit(X, LABELS),
        "ConditionalKDE": gpukde.ConditionalKDE(X[:, 0], X[:, 1], {"x": 0.3, "y": 0.2}, backend="cupy"),
        "GroupEstimates": gpukde.evaluate_groups(points[:, 0], LABELS, points[:, 1], backend="cupy"),
    }
    check_names(made)
    stored, launches = pickle.dumps(made), emulator.launches
    pickle.loads(stored)["KDE"].pdf(AT)
    assert emulator.launches > launches

    monkeypatch.setattr(registry, "driver_version", lambda: None)
    with pytest.warns(UserWarning, match="saved with backend='cupy', and will use 'auto'.*no driver"):
        kde, classifier, conditional, groups = pickle.loads(stored).values()
    np.testing.assert_allclose(kde.pdf(AT.tolist()), gpukde.evaluate(X, AT))
    np.testing.assert_allclose(classifier.predict_proba(AT), gpukde.KDEClassifier().fit(X, LABELS).predict_proba(AT))
    assert conditional.pdf(0.5, 0.5) == pytest.approx(gpukde.ConditionalKDE(*X.T, {"x": 0.3, "y": 0.2}).pdf(0.5, 0.5))
    np.testing.assert_allclose(groups.density, gpukde.evaluate_groups(X[:, 0], LABELS, groups.locations).density)
