"""Every container gives the NumPy result, in the right library."""

import decimal

import numpy as np
import pytest

import gpukde

POINTS = np.random.default_rng(0).integers(0, 20, (40, 2)).astype(float)
AT, WEIGHTS = POINTS[:7] + 1, np.arange(1.0, 41)


def expected(**options):
    return gpukde.evaluate(POINTS, AT, 2.0, backend="cpu", **options)


def assert_same(values, wanted, rtol=1e-12):
    assert np.shape(values) == np.shape(wanted)
    np.testing.assert_allclose(values, wanted, rtol=rtol)


def read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), offset=1)
    copy[...] = array
    return copy


def as_type(dtype):
    return lambda array: array.astype(dtype)


HOST_FORMS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 3, axis=-1)[..., ::3],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "masked": np.ma.masked_invalid,
    **{str(kind): as_type(kind) for kind in ("f2", "f4", ">f8", "g", "i1", "u2", "i8", "O")},
}


@pytest.mark.parametrize("form", HOST_FORMS)
def test_numpy_forms(backend, form):
    points, at, weights = map(HOST_FORMS[form], (POINTS, AT, WEIGHTS))
    values = gpukde.evaluate(points, at, 2, weights=weights, backend=backend)
    assert type(values) is np.ndarray
    assert values.dtype == np.float64
    assert_same(values, expected(weights=WEIGHTS))
    np.testing.assert_array_equal(np.asarray(points, float), POINTS)
    np.testing.assert_array_equal(np.asarray(weights, float), WEIGHTS)


def frame_in(library, columns):
    module = pytest.importorskip(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)


FRAMES = ["pandas", "polars", "pyarrow"]


@pytest.mark.parametrize("library", FRAMES)
def test_frames_are_matched_by_name(library):
    points = frame_in(library, {"x": POINTS[:, 0], "y": POINTS[:, 1].astype(int)})
    at = frame_in(library, {"label": list("abcdefg"), "y": AT[:, 1], "x": AT[:, 0]})
    weights = frame_in(library, {"w": WEIGHTS})["w"]
    values = gpukde.evaluate(points, at, 2, weights=weights)
    assert type(values) is np.ndarray
    assert_same(values, expected(weights=WEIGHTS))
    assert_same(gpukde.KDE(points, 2).pdf(AT), expected())
    assert_same(gpukde.evaluate(points["x"], at["x"], 2), gpukde.evaluate(POINTS[:, 0], AT[:, 0], 2))
    with pytest.raises(ValueError, match=r"lacks the columns \['y'\]"):
        gpukde.evaluate(points, frame_in(library, {"x": AT[:, 0], "z": AT[:, 1]}), 2)


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("column", [[0, None, 1], [False, None, True], [decimal.Decimal(0), None, decimal.Decimal(1)]])
def test_missing_values_in_frames(library, column):
    frame = frame_in(library, {"x": column})
    for points in (frame, frame["x"], frame.convert_dtypes() if library == "pandas" else frame):
        with pytest.raises(ValueError, match="first is row 1"):
            gpukde.evaluate(points, 0, 1)
        assert gpukde.evaluate(points, 0, 1, nan_policy="omit") == pytest.approx(0.320457, abs=1e-6)


@pytest.mark.parametrize("library", FRAMES)
def test_text_and_a_bare_width_for_dates_are_refused_by_column(library):
    with pytest.raises(TypeError, match=r"'when'.*dates.*seconds"):
        gpukde.KDE(frame_in(library, {"x": [1.0, 2], "when": np.array([0, 1], "datetime64[ms]")}), 1)
    with pytest.raises(TypeError, match=r"'name'.*text.*astype"):
        gpukde.KDE(frame_in(library, {"x": [1.0, 2], "name": ["1", "2"]}), 1)


def test_categories_are_refused():
    pandas = pytest.importorskip("pandas")
    with pytest.raises(TypeError, match=r"'kind'.*categories"):
        gpukde.KDE(pandas.DataFrame({"kind": pandas.Categorical([1, 2, 3])}), 1)


def test_arrow_arrays_and_batches():
    pyarrow = pytest.importorskip("pyarrow")
    batch = pyarrow.record_batch({"x": POINTS[:, 0], "y": POINTS[:, 1]})
    assert_same(gpukde.evaluate(batch, pyarrow.table({"y": AT[:, 1], "x": AT[:, 0]}), 2), expected())
    assert_same(gpukde.evaluate(POINTS, AT, 2, weights=pyarrow.array(WEIGHTS)), expected(weights=WEIGHTS))


def test_torch():
    torch = pytest.importorskip("torch")
    points = torch.tensor(POINTS).to(torch.bfloat16)
    values = gpukde.evaluate(points, torch.tensor(AT, dtype=torch.float32), torch.tensor(2.0))
    assert values.dtype == torch.float64
    assert_same(values.numpy(), expected())
    assert type(gpukde.evaluate(points, AT, 2)) is np.ndarray
    assert isinstance(gpukde.evaluate(points, AT.tolist(), 2), torch.Tensor)
    assert isinstance(gpukde.evaluate(points, gpukde.Grid([0], [1]), 2), torch.Tensor)
    out = torch.empty(7)
    assert gpukde.evaluate(POINTS, AT, 2, out=out) is out
    assert_same(out.numpy(), expected(), 1e-6)
    with pytest.raises(ValueError, match=r"points requires gradients.*detach"):
        gpukde.KDE(points.requires_grad_(), 2)


def test_jax():
    jax = pytest.importorskip("jax")
    values = gpukde.evaluate(jax.numpy.asarray(POINTS, "bfloat16"), jax.numpy.asarray(AT), 2)
    assert isinstance(values, jax.Array)
    assert values.dtype == np.float32
    assert_same(values, expected(), 1e-6)
    with jax.enable_x64(True):
        assert_same(gpukde.evaluate(POINTS, jax.numpy.asarray(AT), 2), expected())
    with pytest.raises(TypeError, match="traced"):
        jax.jit(gpukde.KDE(POINTS, 2).pdf)(AT)


def test_memory_maps(backend, tmp_path):
    np.save(tmp_path / "points.npy", POINTS.astype(np.float32))
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, (7,))
    assert gpukde.KDE(np.load(tmp_path / "points.npy", "r"), 2, backend=backend).pdf(AT, out=out) is out
    out.flush()
    assert_same(np.load(tmp_path / "out.npy"), expected())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("order", "CF")
def test_out(backend, dtype, order):
    grid, out = gpukde.Grid([1, 5, 9], [2, 4]), np.full((3, 2), np.nan, dtype, order)
    assert gpukde.evaluate(POINTS, grid, 2, out=out, backend=backend) is out
    assert_same(out, gpukde.evaluate(POINTS, grid, 2), 1e-6)


@pytest.mark.parametrize(
    ("d", "given", "shape"),
    [
        (1, (), ()),
        (1, (5,), (5,)),
        (1, (1,), (1,)),
        (1, (5, 1), (5,)),
        (1, (0,), (0,)),
        (2, (2,), ()),
        (2, (0, 2), (0,)),
        (2, (3, 4, 2), (3, 4)),
    ],
)
def test_result_shapes(backend, d, given, shape):
    values = gpukde.evaluate(POINTS[:, :d], np.ones(given), 2, backend=backend)
    assert_same(values, np.full(shape, gpukde.evaluate(POINTS[:, :d], [[1] * d], 2)[0]))
