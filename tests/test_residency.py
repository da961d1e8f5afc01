"""With data on a GPU, every feature gives the CPU's result, and with CuPy only small summaries cross to the host."""

import gc
import pickle

import numpy as np
import pytest
from scipy import stats

import gpukde
from benchmarks.host_share import count
from gpukde.backend import registry
from gpukde.backend.cuda.backend import CudaBackend
from gpukde.backend.records import Whitening
from gpukde.engine import tuning
from gpukde.engine.pairs.tiles import spatial_order
from gpukde.engine.payload.columns import Payload
from gpukde.engine.planner import sweep_costs
from gpukde.interop.tables import table_of
from tests.emulator import cupy
from tests.test_gpu import Arrays

TILTED = np.array([[0.09, 0.05], [0.05, 0.16]])
WALLS = [(-4, 4), (-4, None)]


@pytest.fixture
def arrays(gpu):
    return Arrays(gpu)


def untidy(rng, n, d):
    """Points with a missing row, and weights with zeros."""
    points, weights = rng.normal(size=(n, d)).clip(-4, 4), rng.exponential(size=n)
    points[5, 0], weights[::9] = np.nan, 0
    return points, weights


def both(gpu, arrays, points, bw, **options):
    """The estimate from device arrays, and the CPU's from host arrays."""
    on_device = {name: arrays.put(options[name]) for name in ("weights", "bw_factors") if name in options}
    device = gpukde.KDE(arrays.put(points), bw, backend=gpu, nan_policy="omit", **{**options, **on_device})
    return device, gpukde.KDE(points, bw, backend="cpu", nan_policy="omit", **options)


def assert_close(found, expected, rtol=3e-5, atol=0.0):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("bw", "options"),
    [(0.3, {}), (TILTED, {}), (0.3, {"bounds": WALLS}), (0.3, {"period": [3, None]}), (0.4, {"adaptive": "abramson"})],
    ids=["plain", "tilted", "walls", "period", "abramson"],
)
def test_members_match_the_cpu(gpu, arrays, rng, bw, options):
    (points, weights), at = untidy(rng, 300, 2), 2.5 * rng.normal(size=(3, 40, 2))
    at[0, 0], at[0, 1, 0], at[0, 2, 0] = np.nan, np.inf, -np.inf
    (device, host), there = both(gpu, arrays, points, bw, weights=weights, **options), arrays.put(at)
    for log in (False, True):
        assert_close(arrays.get(device.gradient(there, log)), host.gradient(at, log), atol=1e-9)
        assert_close(arrays.get(device.leave_one_out(log)), host.leave_one_out(log))
    assert_close(arrays.get(device.cdf(there)), host.cdf(at), atol=2e-5)
    assert_close(device.cdf(at[1, 0]), host.cdf(at[1, 0]), atol=2e-5)
    for low, high in ((at - 1, at), (at, [np.inf, 9]), ([-np.inf, -9], at)):
        corners = (arrays.put(end) if isinstance(end, np.ndarray) else end for end in (low, high))
        assert_close(arrays.get(device.probability(*corners)), host.probability(low, high), atol=2e-5)
    for axis in (0, 1):
        part, expected = device.marginal(axis), host.marginal(axis)
        assert_close(arrays.get(part.pdf(arrays.put(at[1, :, 0].copy()))), expected.pdf(at[1, :, 0]))
        assert_close(expected.cdf(part.quantile([0.01, 0.5, 0.9])), np.array([0.01, 0.5, 0.9]), atol=2e-5)
    assert_close(np.concatenate(device.grid(9).axes), np.concatenate(host.grid(9).axes))
    assert_close(pickle.loads(pickle.dumps(device)).pdf(at), host.pdf(at))


@pytest.mark.parametrize("d", [1, 2])
def test_the_table_of_masses(gpu, arrays, rng, d):
    points, weights = untidy(rng, 400, d)
    points[200:, 0] += 50
    device, host = both(gpu, arrays, points, 0.5, weights=weights, method="lattice", rtol=1e-4)
    assert_close(arrays.get(device.cdf(arrays.put(points))), host.cdf(points), atol=2e-4)


def test_bad_input_gets_the_same_errors(gpu, arrays, rng):
    points, factors = rng.normal(size=(50, 2)), np.ones(50)
    device, factors[17] = arrays.put(points), -2
    kde = gpukde.KDE(device, 0.3, backend=gpu)
    with pytest.raises(ValueError, match="low is above high"):
        kde.probability(device, arrays.put(points - 1))
    with pytest.raises(ValueError, match=r"location \[.*e\+200.*no gradient"):
        kde.gradient(arrays.put(np.array([[0, 0], [1e200, 0]])), log=True)
    with pytest.raises(ValueError, match=r"row 17 holds -2\.0"):
        gpukde.KDE(device, 0.3, bw_factors=arrays.put(factors), backend=gpu)
    with pytest.raises(ValueError, match="too large for float32"):
        gpukde.evaluate(device, device, 1e-30, out=arrays.put(np.zeros(50, np.float32)), backend=gpu)
    with pytest.raises(ValueError, match="too large for float64"):
        gpukde.evaluate(device, device, 1e-200, backend=gpu)
    assert_close(arrays.get(gpukde.evaluate(device, device, 1e-30, backend=gpu)), np.full(50, 1e60 / 100 / np.pi))


def test_empty_results_and_narrow_outs(gpu, arrays, rng):
    points = rng.normal(size=(50, 2))
    (device, host), nothing = both(gpu, arrays, points, 0.3), arrays.put(np.zeros((0, 2)))
    assert [result.shape for result in (device.gradient(nothing), device.cdf(nothing))] == [(0, 2), (0,)]
    assert device.sample(0).shape == (0, 2)
    for out in (arrays.put(np.zeros((50, 2), np.float32)), np.zeros((2, 50)).T):
        assert device.gradient(points, out=out) is out
        assert_close(out if isinstance(out, np.ndarray) else arrays.get(out), host.gradient(points))


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "biweight", "cosine"])
@pytest.mark.parametrize("domain", [{"bounds": (-4, 4)}, {"period": 3}], ids=["walls", "period"])
def test_draws_follow_the_estimate_and_their_seed(gpu, arrays, rng, kernel, domain):
    points, weights = untidy(rng, 12, 1)
    options = {"weights": weights, "bw_factors": rng.uniform(0.5, 2, 12), "kernel": kernel, **domain}
    device, host = both(gpu, arrays, points, 1.5 if "bounds" in domain else 0.3, **options)
    draws = arrays.get(device.sample(20_000, 1))
    assert stats.kstest(draws[:, 0], host.cdf).pvalue > 1e-4
    np.testing.assert_array_equal(arrays.get(device.sample(20_000, 1)), draws)
    assert not np.array_equal(arrays.get(device.sample(20_000, 2)), draws)


def test_levels_and_tilted_draws(gpu, arrays):
    kde = gpukde.KDE(arrays.put(np.zeros((1, 2))), TILTED, backend=gpu)
    peak = 1 / (2 * np.pi * np.sqrt(np.linalg.det(TILTED)))
    assert_close(kde.levels([[0.9, 0.2]]) / peak, np.array([[0.1, 0.8]]), atol=0.01)
    assert_close(np.cov(arrays.get(kde.sample(40_000, 0)).T), TILTED, rtol=0.06)


@pytest.fixture
def nodes_pay(monkeypatch):
    """Sends jobs that are small enough to emulate through the nodes that stand in for points."""
    for name, value in {"COARSE_PAIRS": 0, "COARSE_ROW": 0, "COARSE_NODES": 50, "CLASS_START": 0}.items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(tuning, "CLASS_ROW", dict.fromkeys((1, 2, 3), 0.001))


@pytest.mark.usefixtures("nodes_pay")
@pytest.mark.parametrize("options", [{}, {"bounds": (-4, 4)}, {"period": 5}], ids=["open", "walls", "period"])
def test_widths_for_each_point_go_through_nodes(gpu, arrays, rng, options):
    (points, weights), at = untidy(rng, 3000, 1), np.append(np.linspace(-7, 7, 2000), [np.nan, np.inf])
    options = {"weights": weights, "bw_factors": rng.uniform(1, 3, 3000), **options}
    device, host = both(gpu, arrays, points, 0.2, **options)
    plan = gpukde.explain(arrays.put(points), at, 0.2, nan_policy="omit", backend=gpu, **options)
    assert "regular nodes" in plan.reasons[-1]
    assert_close(arrays.get(device.logpdf(arrays.put(at))), host.logpdf(at), atol=2e-5)
    np.testing.assert_array_equal(device.bw_factors, host.bw_factors)


@pytest.mark.usefixtures("nodes_pay")
@pytest.mark.parametrize("unit", [1, 1e-40], ids=["plain", "near overflow"])
def test_columns_with_a_width_for_each_point(gpu, arrays, rng, unit):
    points, at = unit * rng.normal(size=2000), unit * np.linspace(-4, 4, 2000)
    options = {"weights": rng.exponential(size=(2000, 2)), "bw_factors": rng.uniform(1, 3, 2000)}
    device, host = both(gpu, arrays, points, 0.2 * unit, **options)
    assert "each column" in gpukde.explain(arrays.put(points), at, 0.2 * unit, backend=gpu, **options).reasons[-1]
    assert_close(arrays.get(device.pdf(arrays.put(at))), host.pdf(at))


@pytest.mark.usefixtures("nodes_pay")
@pytest.mark.parametrize(("d", "options"), [(1, {}), (2, {"bounds": WALLS, "adjust": 1.5})])
def test_balloons(gpu, arrays, rng, d, options):
    (points, weights), at = untidy(rng, 1200 // d**2, d), 2 * rng.normal(size=(60, d))
    at[0], at[1] = np.nan, np.inf
    device, host = both(gpu, arrays, points, 0.3, weights=weights, adaptive="balloon", neighbors=100, **options)
    assert_close(arrays.get(device.pdf(arrays.put(at))), host.pdf(at))
    assert_close(np.concatenate(device.grid(9).axes), np.concatenate(host.grid(9).axes))


def awkward(rng, kind, d):
    """Points, and the other arguments of a selector."""
    points = rng.normal(size=(200, d))
    if kind == "dirty":
        points[:30, 0], points[30:33], points[100:] = 0.5, 1e4, points[100:] + 40
        return points, {"weights": rng.exponential(size=200)}
    if kind == "counts":
        counts = rng.integers(1, 5, 200).astype(float)
        return abs(points).round(1), {"weights": counts, "sample_size": counts.sum(), "bounds": [(0, None)] * d}
    return points, {"period": 4} if kind == "period" else {}


@pytest.mark.parametrize("kind", ["plain", "dirty", "counts", "period"])
@pytest.mark.parametrize(
    ("selector", "d"), [("nrd0", 1), ("sj", 1), ("isj", 1), ("isj", 2), ("plugin", 2), ("cv-ml", 1), ("cv-ls", 1)]
)
@pytest.mark.filterwarnings("ignore:bw='isj' finds no width")
def test_selectors_match_the_cpu(gpu, arrays, rng, selector, d, kind):
    points, options = awkward(rng, kind, d)
    expected = gpukde.select_bandwidth(points, selector, backend="cpu", **options)
    found = gpukde.select_bandwidth(arrays.put(points), selector, backend=gpu, **options)
    assert_close(found.covariance, expected.covariance, rtol=1e-4, atol=1e-9)


def test_cross_validation_merges_repeated_rows(gpu, arrays, rng):
    points = rng.normal(size=(90, 2))[rng.integers(90, size=300)]
    found = gpukde.select_bandwidth(arrays.put(points), "cv-ml", backend=gpu)
    assert_close(found.std, gpukde.select_bandwidth(points, "cv-ml", backend="cpu").std, rtol=1e-4)


def test_default_grids_leave_out_the_same_outliers(gpu, arrays, rng):
    points, weights = untidy(rng, 70_000, 1)
    points[7] = 1e9
    for options in ({}, {"weights": weights}, {"bw_factors": rng.uniform(1, 2, 70_000)}):
        device, host = both(gpu, arrays, points, 0.1, **options)
        assert_close(device.grid(200).axes[0], host.grid(200).axes[0], rtol=1e-9)
        assert device.grid(200).axes[0][-1] < 5


def test_draws_keep_their_digits_beside_a_far_wall():
    draws = gpukde.KDE([0.0], 1.0, bounds=(0, 1e18)).sample(2000, 0)
    assert stats.kstest(draws, stats.halfnorm.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("d", "bw", "options"),
    [
        (1, "nrd0", {"size": 40}),
        (1, None, {"size": 40, "transform": "log", "kernel": "biweight"}),
        (1, "sj", {"size": 40, "bounds": (0, None)}),
        (2, None, {"log": True}),
        (2, 0.3, {"transform": "log", "normalize": False}),
        (2, 0.3, {"period": 5}),
        (1, 0.3, {"bw_factors": np.linspace(1, 2, 300)}),
    ],
)
@pytest.mark.filterwarnings("ignore:1 of 5 groups got NaN")
def test_groups_match_the_cpu(gpu, arrays, rng, d, bw, options):
    (points, weights), labels = untidy(rng, 300, d), rng.integers(4, size=300).astype(np.float32) / 2
    # One label is missing, and another belongs only to a row without weight.
    points, labels[7], labels[9] = np.exp(points / 3), -np.nan, -3
    at = None if "size" in options else np.vstack([points[10:40], np.full((2, d), [[np.nan], [np.inf]])])
    options = {"weights": weights, "nan_policy": "omit", **options}
    there = {name: arrays.put(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    grid = None if at is None else arrays.put(at)
    found = gpukde.evaluate_groups(arrays.put(points), arrays.put(labels), grid, bw, backend=gpu, **there)
    expected = gpukde.evaluate_groups(points, labels, at, bw, backend="cpu", **options)
    assert (found.labels.dtype, found.labels.tolist()) == (np.float32, [-3, 0, 0.5, 1, 1.5])
    np.testing.assert_array_equal(found.counts, expected.counts)
    assert_close(found.covariances, expected.covariances)
    assert_close(arrays.get(found.density), expected.density, rtol=1e-4, atol=1e-12)


def test_labels_that_float64_cannot_hold(gpu, arrays):
    labels = np.array([2**60 + 1, 2**60, 2**60 + 1])
    found = gpukde.evaluate_groups(arrays.put(np.arange(3.0)), arrays.put(labels), [0.0], 1, backend=gpu)
    assert (found.labels.tolist(), found.counts.tolist()) == ([2**60, 2**60 + 1], [1, 2])


def labels_for(x, count):
    return cupy.arange(len(x)) % count


# Each job's dimension, its call, and the most waits and launches that it may take.
JOBS = {
    "gradient": (1, lambda x: gpukde.KDE(x, 0.3).gradient(x), 11, 30),
    "leave_one_out": (1, lambda x: gpukde.KDE(x, 0.3, weights=abs(x[:, 0]) + 1).leave_one_out(), 16, 25),
    "cdf": (1, lambda x: gpukde.KDE(x, 0.3).cdf(x), 26, 71),
    "quantile": (1, lambda x: gpukde.KDE(x, 0.3).quantile(0.3), 12, 12),
    "sample": (2, lambda x: gpukde.KDE(x, TILTED, bounds=WALLS).sample(len(x), 0), 6, 5),
    "marginal": (2, lambda x: gpukde.KDE(x, 0.3).marginal(1).pdf(x[:, 0]), 15, 23),
    "wrapping": (2, lambda x: gpukde.KDE(x, period=1), 10, 10),
    "overflow": (1, lambda x: gpukde.evaluate(x * 1e-40, x * 1e-40, 3e-41), 9, 19),
    "abramson": (1, lambda x: gpukde.KDE(x, 0.3, adaptive="abramson").grid(), 11, 19),
    "band": (2, lambda x: gpukde.KDE(x, 0.3).band(x[:3], n_resamples=32, rng=0), 20, 60),
    "nrd0": (1, lambda x: gpukde.select_bandwidth(x, "nrd0"), 5, 5),
    "isj": (1, lambda x: gpukde.select_bandwidth(x, "isj"), 23, 9),
    "sj": (1, lambda x: gpukde.select_bandwidth(x, "sj"), 27, 50),
    "missing rows": (1, lambda x: gpukde.evaluate(cupy.sqrt(x - 2), x[:9], 0.3, nan_policy="omit"), 10, 23),
    "scaled columns": (2, lambda x: gpukde.KDE(x[:, 0], 0.3, weights=x**2, bw_factors=x[:, 1] + 5).pdf(0), 25, 36),
    "sweep": (1, lambda x: gpukde.KDE(x, 0.3, kernel="biweight", weights=abs(x[:, 0]) + 1).leave_one_out(), 12, 23),
    "swept slopes": (1, lambda x: gpukde.KDE(x, 0.3, kernel="exponential").gradient(x), 10, 31),
    "swept cdf": (1, lambda x: gpukde.KDE(x, 0.3, kernel="epanechnikov").cdf(x), 6, 12),
    "violins": (1, lambda x: gpukde.evaluate_groups(x, labels_for(x, 50), None, "nrd0", size=80), 17, 10),
    "small groups": (2, lambda x: gpukde.evaluate_groups(x, labels_for(x, 50), x[:9], weights=x[:, 0] + 5), 30, 18),
    "large groups": (1, lambda x: gpukde.evaluate_groups(x, labels_for(x, 2), x[:9]), 18, 30),
    "alike groups": (1, lambda x: gpukde.evaluate_groups(x, labels_for(x, 4), x[:9], 0.3, bounds=(-4, 4)), 85, 192),
}


@pytest.mark.parametrize("job", JOBS)
def test_only_summaries_cross(emulator, rng, job):
    """Under a byte for each point."""
    d, call, most_waits, most_launches = JOBS[job]
    points = cupy.asarray(rng.normal(size=(60_000, d)).clip(-4, 4))
    counts = count(lambda: call(points))
    assert counts.bytes_in + counts.bytes_out < len(points), counts
    assert counts.waits <= most_waits
    assert 0 < counts.launches <= most_launches


def test_a_gpu_joins_the_parts_of_its_survey_of_columns(emulator, rng):
    """The totals are exact, though the weights of each column all but cancel."""
    w = rng.normal(size=(2048, 64)) * 10 ** rng.uniform(-9, 0, (2048, 64)) * np.geomspace(1e-300, 1e300, 64)
    w = np.vstack([w, -w[rng.permutation(2048)] * (1 - 1e-9)])
    w[7, 3], w[:, 4], gpu = np.nan, 0, registry.gpu("cupy", 1)
    with gpu.session():
        found = Payload.of(table_of(w), table_of(np.zeros((4096, 1))), gpu)
    expected = Payload.of(table_of(w), table_of(np.zeros((4096, 1))), registry.cpu(1))
    for name in ("totals", "sizes", "positives", "negatives", "bad", "exponents", "fit"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-14)


@pytest.mark.parametrize(("n", "d"), [(5, 1), (1000, 2), (70_001, 2), (5000, 40)])
def test_a_gpu_grows_its_tree_without_the_host(emulator, rng, n, d):
    """Its tiles are nearly as compact as those of the CPU's exact tree."""
    x = rng.normal(size=(n, d)) + 3 * rng.normal(size=(8, d))[np.arange(n) % 8]
    x[1], x[2], x[3] = np.nan, 1e308, -np.inf
    gpu, whitening = registry.gpu("cupy", 1), Whitening(np.zeros(d), np.ones((d, 1)), 0.0, False)
    with gpu.session():
        there, orders = gpu.upload(x), []
        counts = count(lambda: orders.append(spatial_order(gpu, there, whitening, n)))
        orders = gpu.download(orders[0]), spatial_order(registry.cpu(1), x, whitening, n)
    assert (counts.waits, counts.bytes_out, counts.bytes_in) == (0, 0, 8 * (d + (d * d if d <= 3 else d)))
    np.testing.assert_array_equal(np.sort(orders[0]), np.arange(n))
    x[1:4] = x[0]
    found, exact = (np.median(x[np.resize(order, (-(-n // 64), 64))].std(axis=1).sum(axis=1)) for order in orders)
    assert found < 1.3 * exact


@pytest.mark.parametrize("selector", ["sj", "cv-ml"])
def test_a_selectors_trials_send_back_only_their_means(emulator, monkeypatch, rng, selector):
    fetched, get = [], cupy.ndarray.get
    monkeypatch.setattr(cupy.ndarray, "get", lambda array: fetched.append(array.size) or get(array))
    gpukde.select_bandwidth(cupy.asarray(rng.normal(size=400)), selector)
    assert 0 < max(fetched) <= 128


def test_an_estimator_keeps_no_back_end_and_derived_ones_outlive_it(emulator, rng):
    def back_ends():
        gc.collect()
        return sum(type(thing) is CudaBackend for thing in gc.get_objects())

    points, before = rng.normal(size=(300, 2)), back_ends()
    kde = gpukde.KDE(cupy.asarray(points), adaptive="abramson", period=[3, None])
    part = kde.marginal(0)
    del kde
    assert back_ends() <= before
    expected = gpukde.KDE(points, adaptive="abramson", period=[3, None], backend="cpu").marginal(0)
    assert_close(part.pdf(points[:, 0]), expected.pdf(points[:, 0]))


def test_work_goes_on_the_current_stream(emulator, rng):
    points = cupy.asarray(rng.normal(size=(300, 2)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        emulator.streams_used.clear()
        kde = gpukde.KDE(points, "isj", adaptive="abramson", period=[3, None])
        kde.gradient(points), kde.cdf(points), kde.sample(5), kde.marginal(0).quantile(0.5)
    assert emulator.streams_used == {stream.ptr}


@pytest.mark.parametrize("trouble", ["full", "broken"])
def test_the_cpu_takes_over_every_member(emulator, rng, trouble):
    points = rng.normal(size=(300, 2))
    device, host = (gpukde.KDE(x, 0.3, adaptive="abramson") for x in (cupy.asarray(points), points))
    if trouble == "full":
        emulator.claimed_free = 1000
    else:
        emulator.failure = RuntimeError("uncorrectable ECC error")
    with pytest.warns(RuntimeWarning, match="did without cupy"):
        found = device.gradient(points), device.cdf(points), device.leave_one_out().get(), device.pdf(points)
    expected = host.gradient(points), host.cdf(points), host.leave_one_out(), host.pdf(points)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, atol=2e-5)


def test_the_cpu_takes_over_groups_that_a_gpu_has_sorted(emulator, monkeypatch, rng):
    def full(*arguments):
        raise MemoryError

    points, labels = rng.normal(size=(300, 2)), rng.integers(3, size=300)
    monkeypatch.setattr(CudaBackend, "sum_groups", full)
    with pytest.warns(RuntimeWarning, match="did without cupy"):
        found = gpukde.evaluate_groups(cupy.asarray(points), cupy.asarray(labels), points[:5])
    assert_close(found.density, gpukde.evaluate_groups(points, labels, points[:5], backend="cpu").density)


@pytest.fixture
def no_arithmetic(emulator, monkeypatch):
    """The emulator as a package like Numba-CUDA, around whose kernels the work is NumPy's."""
    runtime = type(registry.gpu("cupy", 1).runtime)
    monkeypatch.setattr(runtime, "name", "numba-cuda")
    monkeypatch.setattr(runtime, "xp", np)


@pytest.mark.usefixtures("no_arithmetic")
def test_without_device_arithmetic_members_match_the_cpu(rng):
    test_members_match_the_cpu("cupy", Arrays("cupy"), rng, TILTED, {"period": [3, None], "adaptive": "abramson"})


@pytest.mark.usefixtures("no_arithmetic")
@pytest.mark.filterwarnings("ignore:1 of 5 groups got NaN")
def test_without_device_arithmetic_groups_trees_and_sweeps_match_the_cpu(monkeypatch, rng):
    test_groups_match_the_cpu("cupy", Arrays("cupy"), rng, 2, None, {})
    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(sweep_costs, "_sweep_time", lambda *job: 0.1)
    points, weights = untidy(rng, 1500, 2)
    for x, options in ((points, {}), (points[:, :1].copy(), {"kernel": "triangular"})):
        device, host = both("cupy", Arrays("cupy"), x, 0.03, weights=weights, method="pruned", **options)
        for member in ("pdf", "cdf", "gradient"):
            assert_close(getattr(device, member)(x[:100]), getattr(host, member)(x[:100]), atol=2e-5)


@pytest.mark.usefixtures("no_arithmetic")
def test_without_device_arithmetic_derived_samples_still_sum_on_the_gpu(rng):
    points = rng.normal(size=(200, 2))
    kde = gpukde.KDE(cupy.asarray(points), 0.3, period=[1, None])
    part = kde.marginal(0)
    for call in (lambda: kde.pdf(points), lambda: part.pdf(points[:, 0]), lambda: part.cdf(points[:, 0])):
        assert count(call).launches
    assert count(lambda: gpukde.select_bandwidth(cupy.asarray(points[:, 0]), "cv-ml")).launches > 20
