"""The product method, in each format that a back end has."""

import math
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu import product_tasks
from gpukde.backend.cpu.lowering import INSTRUCTIONS
from gpukde.backend.cpu.product_tasks import CpuProducts
from gpukde.backend.cuda import products as cuda_products
from gpukde.backend.products import FLOAT16, FLOAT64, INT24
from gpukde.engine import accuracy
from gpukde.engine import points as engine_points
from gpukde.engine import run as engine_run
from gpukde.engine.products import operands, tuning
from gpukde.engine.products import sums as stages
from gpukde.interop.containers import read
from gpukde.interop.tables import DeviceTable, HostTable
from tests.conftest import BACKENDS, _open
from tests.mixture import Mixture
from tests.reference import Reference
from tests.test_gpu import Arrays

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")

WAYS = [(name, f) for name in BACKENDS for f in (CpuProducts.formats if name == "cpu" else (FLOAT16, INT24))]


def ways(keep=lambda format: True):
    chosen = [way for way in WAYS if keep(way[1])]
    return pytest.mark.parametrize("way", chosen, ids=[f"{name}-{f.name}" for name, f in chosen], indirect=True)


every_format, filters, sums = ways(), ways(lambda format: not format.sums), ways(lambda format: format.sums)
carriers = ways(lambda format: not format.sums or format == FLOAT64)
# Filters share the code that reads the raw rows, and each type of those takes seconds to compile for each of them.
OTHER_FILTERS = [format for format in CpuProducts.formats if not format.sums][1:]
one_filter = ways(lambda format: not format.sums and format not in OTHER_FILTERS)
sums_and_one_filter = ways(lambda format: format not in OTHER_FILTERS)


@pytest.fixture
def way(request, monkeypatch):
    """Forces one format. `left` lists how many values each product has left to be redone."""
    name, format = request.param
    backend = _open(SimpleNamespace(param=name, getfixturevalue=request.getfixturevalue))
    monkeypatch.setattr(CpuProducts if name == "cpu" else cuda_products.CudaProducts, "formats", (format,))
    monkeypatch.setattr(tuning, "PRODUCT_LATENCIES", -1e9)
    left, run = [], getattr(stages, runner := "summed" if format.sums else "filtered")

    def spy(*arguments):
        found = run(*arguments)
        left.append(0 if found.failed is None else int(found.failed.sum()))
        return found

    monkeypatch.setattr(stages, runner, spy)
    options = {"backend": backend, "method": "direct" if format.sums else "pruned"}
    yield SimpleNamespace(options=options, format=format, left=left, bw=0.6 if format.sums else 0.05)
    assert left, "no product ran"


def clustered(rng, n, d, clusters=6, noise=0.5):
    x = rng.normal(size=(clusters, d))[rng.integers(0, clusters, n)] + noise * rng.normal(size=(n, d))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def check(way, x, at, bw, weights=None, rtol=1e-5):
    values = gpukde.evaluate(x, at, bw, weights=weights, log=True, rtol=rtol, **way.options)
    Reference(x, at, bw, weights).check(values, rtol, log=True)


def near_duplicates(rng):
    """They differ by a few bandwidths, which is far less than any filter's rounding."""
    x = clustered(rng, 330, 16, 20, 3e-6)
    return x[:290], x[290:], 1e-6


@every_format
@pytest.mark.parametrize("shape", ["unit", "offset", "huge axis", "exact duplicates", "weights", "outliers", "units"])
def test_the_bound_holds(way, rng, shape):
    x, weights, bw = clustered(rng, 330, 37), None, way.bw
    if shape == "offset":
        x += 1e9
    elif shape == "huge axis":
        x[:, 5] += 1e4 * rng.integers(0, 3, len(x))
    elif shape == "exact duplicates":
        x = x[rng.integers(0, 50, len(x))]
    elif shape == "weights":
        weights = 10 ** rng.uniform(-15, 15, 290)
    elif shape == "outliers":
        x[[3, -3]], x[[7, -7]], x[9] = 1e4, -1e12, 1e100
    elif shape == "units":
        x, bw = x * (units := 10 ** rng.uniform(-100, 100, 37)), bw * units
    check(way, x[:290], x[290:], bw, weights)
    if not way.format.sums or shape in ("unit", "offset", "exact duplicates"):
        assert way.left == [0]


@every_format
def test_near_duplicates(way, rng):
    check(way, *near_duplicates(rng))


@filters
def test_a_margin_ten_times_too_small_is_caught(way, rng, monkeypatch):
    margins = operands.margins
    monkeypatch.setattr(operands, "margins", lambda *arguments: margins(*arguments) / 10)
    with pytest.raises(AssertionError, match="times what is allowed"):
        check(way, *near_duplicates(rng))


@sums
def test_sums_that_do_not_fit_the_bound_are_redone(way, rng):
    x = clustered(rng, 330, 37)
    x[-10:] *= 1e4
    check(way, x[:290], x[290:], 0.6)
    assert way.left == [10]


@sums
def test_the_bound_does_not_grow_with_the_dimensions(way, rng):
    x = clustered(rng, 110, 1100)
    check(way, x[:100].astype(np.float32), x[100:], 0.55)
    assert way.left == [0]


@every_format
@pytest.mark.parametrize("rtol", [1e-2, 1e-10])
def test_other_tolerances_and_a_tilted_kernel(way, rng, rtol):
    x, root = clustered(rng, 330, 37).astype(np.float32), np.eye(37) + rng.normal(size=(37, 37)) / 37
    check(way, x[:290], x[290:], root @ root.T * way.bw**2, rtol=rtol)


@sums_and_one_filter
def test_signed_weights_missing_values_and_atol(way, rng):
    x, weights = clustered(rng, 330, 37).astype(np.float32), rng.normal(size=290)
    x[5, 3], x[-1, 0], x[-2, 36], weights[::9] = np.nan, np.nan, np.inf, 0
    reference = Reference(np.delete(x[:290], 5, 0), x[290:-2], 2 * way.bw, np.delete(weights, 5), False)
    for atol in (0, 1e-3 * reference.magnitude.max()):
        options = {"weights": weights, "normalize": False, "nan_policy": "omit", "atol": atol, **way.options}
        values = gpukde.evaluate(x[:290], x[290:], 2 * way.bw, **options)
        reference.check(values[:-2], atol=atol)
        np.testing.assert_array_equal(values[-2:], [0, np.nan])


@sums_and_one_filter
def test_leave_one_out_in_pieces_and_parts(way, rng, monkeypatch):
    monkeypatch.setattr(engine_points, "PIECE_NUMBERS", 20 * 110)
    monkeypatch.setattr(tuning, "PART_POINTS", 50)
    monkeypatch.setattr(tuning, "PART_TARGETS", 400)
    x, weights = clustered(rng, 150, 20).astype(np.float16), rng.integers(0, 5, 150)
    x[:20] = x[-20:]
    values = gpukde.KDE(x, way.bw, weights=weights, **way.options).leave_one_out(log=True)
    Mixture(x, way.bw, weights=weights).at(x, own=np.arange(150)).check(values, log=True)


@carriers
def test_each_slope_is_held_to_its_own_terms(way, rng):
    """At a point itself, and on an axis where all near points agree, a slope comes from terms far under the sum."""
    x, weights = clustered(rng, 300, 21), rng.random(300)
    x[:, 2], x[:, 4] = 3.0, np.where(x[:, 4] > 0.35, x[:, 4], 0)
    at = np.vstack([x[:20], x[20:40] + 0.01])
    for log in (True, False):
        values = gpukde.KDE(x, 0.08, weights=weights, **way.options).gradient(at, log=log)
        Mixture(x, 0.08, weights=weights).at(at, slopes=True).check_gradient(values, log=log)


@ways(lambda format: format.name in ("int16", "float64"))
def test_cross_validation_finds_the_same_widths(way, rng, monkeypatch):
    x = clustered(rng, 120, 16)
    widths = gpukde.KDE(x, "cv-ml", **way.options).bandwidth.std
    monkeypatch.setattr(CpuProducts, "formats", ())
    np.testing.assert_allclose(widths, gpukde.KDE(x, "cv-ml", **way.options).bandwidth.std, rtol=1e-3)


@every_format
def test_the_classifier(way, rng):
    classifier = pytest.importorskip("gpukde.api.classifier").KDEClassifier
    x, labels = clustered(rng, 330, 37), rng.integers(0, 2, 290)
    fitted = classifier(bw=2 * way.bw, priors=[0.5, 0.5], **way.options).fit(x[:290], labels)
    logs = np.array([Reference(x[:290][labels == k], x[290:], 2 * way.bw).log_magnitude for k in (0, 1)])
    np.testing.assert_allclose(fitted.predict_log_proba(x[290:]), (logs - np.logaddexp(*logs)).T, 0, 1e-5)


@one_filter
def test_a_filter_reaches_the_tolerance_of_small_jobs(way, monkeypatch):
    """Beside the first point, each block of the others adds under half a rounding. Together they matter."""
    monkeypatch.setattr(tuning, "PART_POINTS", 1 << 30)
    monkeypatch.setattr(product_tasks, "_BLOCK_ROWS", 6)
    x, weights = np.zeros((80_000, 16)), np.r_[1, np.full(79_999, 2.0**-55.7)]
    value = gpukde.evaluate(x, x[:1], (2 * np.pi) ** -0.5, weights=weights, normalize=False, rtol=1e-12, **way.options)
    np.testing.assert_allclose(value, math.fsum(weights), rtol=1e-12)


@filters
def test_thousands_of_small_gaps_beside_large_ones(way):
    """Each small square is under half a rounding of a large one."""
    at = np.r_[np.full(32, 2.0**13), np.full(4064, 2.0**-13.51)]
    bw = math.sqrt(math.log2(math.e) / 2)
    value = gpukde.evaluate(np.zeros((70, 4096)), at[None], bw, log=True, rtol=1e-12, **way.options)
    exact = -math.fsum(at**2) / 2 / bw**2 - 4096 * math.log(bw * math.sqrt(2 * math.pi))
    np.testing.assert_allclose(value, exact, rtol=1e-14)


@carriers
def test_slopes_where_every_pair_matters(way, rng):
    x, weights = clustered(rng, 330, 21) + 1e6, rng.normal(size=290)
    x[:, 2] = 0.1
    values = gpukde.KDE(x[:290], 0.5, weights=weights, normalize=False, **way.options).gradient(x[290:])
    Mixture(x[:290], 0.5, weights=weights, normalize=False).at(x[290:], slopes=True).check_gradient(values)
    assert way.left == [0, 0]


@carriers
@pytest.mark.parametrize("log", [True, False])
def test_columns_share_one_product(way, rng, log):
    x, weights = clustered(rng, 330, 21), rng.random((290, 19))
    weights[:, 0], weights[:, 1] = 10 ** rng.uniform(-15, 15, 290), x[:290] @ x[0] > 0.6
    weights[:, 2] -= 0 if log else 0.4
    x[8, 0], x[-1], x[-2] = np.nan, 30, 1.1
    options = {"weights": weights, "log": log, "nan_policy": "omit", **way.options}
    assert "to share a matrix product" in str(gpukde.explain(x[:290], x[290:], way.bw, **options))
    values = gpukde.evaluate(x[:290], x[290:], way.bw, **options)
    for column in (0, 1, 2, 18):
        reference = Reference(np.delete(x[:290], 8, 0), x[290:], way.bw, np.delete(weights[:, column], 8))
        reference.check(values[:, column], log=log)
    assert way.left[0] <= 21


@ways(lambda format: format in (FLOAT16, INT24))
def test_the_wider_instructions_of_newer_cards(way, rng, monkeypatch):
    if "emulator" in BACKENDS:
        monkeypatch.setattr(cuda_products, "PRODUCTS", cuda_products.PRODUCTS._replace(macros=(("WIDE_PRODUCTS", 1),)))
    x = clustered(rng, 1170, 37)
    check(way, x[:1100], x[1100:], way.bw)
    assert way.left == [0]


@one_filter
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrow_rows_are_never_whole_in_float64(way, rng, monkeypatch, dtype):
    monkeypatch.setattr(engine_points, "PIECE_NUMBERS", 1 << 11)
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    x, backend, sizes = clustered(rng, 400, 32).astype(dtype), way.options["backend"], []
    for table in (HostTable, DeviceTable):

        def rows(self, backend, start, stop, read=table.rows):
            sizes.append(stop - start)
            return read(self, backend, start, stop)

        monkeypatch.setattr(table, "rows", rows)
    arrays = [x] if backend == "cpu" or x.dtype.name == "bfloat16" else [x, Arrays(backend).put(x)]
    reference = Reference(x.astype(float), x[:9].astype(float), way.bw)
    for points in arrays:
        reference.check(gpukde.evaluate(points, x[:9], way.bw, log=True, **way.options), log=True)
        kde = gpukde.KDE(points, way.bw, **way.options)
        reference.check(kde.logpdf(x[:9]), log=True)
        assert max(sizes) <= 64
    reference.check(pickle.loads(pickle.dumps(kde)).logpdf(x[:9]), log=True)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_bfloat16_of_other_libraries(rng, library):
    library = pytest.importorskip(library)
    x = library.asarray(clustered(rng, 40, 16).astype(np.float32))
    x = x.to(library.bfloat16) if hasattr(x, "to") else x.astype(library.bfloat16)
    exact, values = np.array(x.tolist()), gpukde.evaluate(x, x[:5], 0.5)
    assert type(values) is type(x)
    Reference(exact, exact[:5], 0.5).check(values)


def test_bfloat16_bits_are_decoded_on_a_gpu(gpu, rng):
    x = (clustered(rng, 40, 16).astype(np.float32).view(np.int32) & -(1 << 16)).view(np.float32)
    bits = read(Arrays(gpu).put((x.view(np.int32) >> 16).astype(np.int16)), "points")._replace(bfloat16=True)
    Reference(x, x[:5], 0.5).check(gpukde.KDE(bits, 0.5, backend=gpu).pdf(x[:5]), 1e-12)


def test_the_planner_goes_by_the_width_and_explains(backend, rng):
    x = clustered(rng, 20_000, 256, 100).astype(np.float32)
    narrow, wide = (gpukde.explain(x, x, bw, log=True, backend=backend) for bw in (0.04, 0.6))
    assert (narrow.method, wide.method) == ("pruned", "direct")
    assert "finds the pairs that can matter" in str(narrow)
    assert f"a matrix product in {'float32' if backend == 'cpu' else 'int24'} gives them all" in str(wide)
    assert "matrix product" not in str(gpukde.explain(x, x, 0.04, kernel="exponential", log=True, backend=backend))


def test_a_surer_product_redoes_outliers(backend, rng, monkeypatch):
    """Tiles would hold all of the points in float64."""
    monkeypatch.setattr(tuning, "PRODUCT_LATENCIES", -1e9)
    monkeypatch.setattr(engine_run, "add_pairs", None)
    monkeypatch.setattr(accuracy, "SMALL_JOB", 0)
    ran, add = [], engine_run.add_products
    monkeypatch.setattr(engine_run, "add_products", lambda *call: ran.append(call[3].size) or add(*call))
    x = clustered(rng, 500, 37)
    x[-1] *= 1e4
    check(SimpleNamespace(options={"backend": backend}), x[:290], x[290:], 0.6)
    assert ran[:2] == [210, 1]


def test_older_cards_keep_the_tiles(emulator, rng, monkeypatch):
    monkeypatch.setattr(cuda_products, "_LEAST_CAPABILITY", 80)
    x = clustered(rng, 20_000, 64)
    assert "matrix product" not in str(gpukde.explain(x, x, 0.04, log=True, backend="cupy"))


@pytest.mark.skipif(INSTRUCTIONS != "AVX-512", reason="stands in for a processor with narrower vectors")
def test_avx2():
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "GPUKDE_TEST_BACKENDS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "bound_holds and offset and not float64"]
    result = subprocess.run(command, env={**os.environ, **features}, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout


def test_the_example_finds_the_digit_that_it_never_saw():
    pytest.importorskip("sklearn")
    assert runpy.run_path(str(Path(__file__).parents[1] / "examples" / "digits.py"))["auc"] > 0.9
