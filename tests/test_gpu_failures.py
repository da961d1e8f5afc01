"""Transfers, streams, a full device and a broken one, as the emulator can stage and watch them."""

import contextlib
import gc
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpukde
from benchmarks.host_share import count
from gpukde.backend import registry
from gpukde.backend.cuda.pool import Pool
from gpukde.backend.driver import capabilities
from gpukde.cli.main import main
from gpukde.engine import tuning
from tests.emulator import cupy
from tests.mixture import Mixture
from tests.reference import Reference

pytestmark = pytest.mark.usefixtures("fast_loops")


@pytest.fixture
def job(rng):
    points, at = rng.normal(size=(60_000, 2)), rng.normal(size=(200, 2))
    return points, at, Reference(points, at, 0.2)


def test_device_data_stay_there(emulator, job):
    points, at, reference = job
    points, at, emulator.bytes_in = cupy.asarray(points), cupy.asarray(at), 0
    result = gpukde.evaluate(points, at, 0.2, method="direct")
    assert emulator.launches
    assert max(emulator.bytes_in, emulator.bytes_out) < points.nbytes / 5
    reference.check(result.get())


@pytest.mark.parametrize(("on_grid", "most_waits"), [(True, 4), (False, 5)])
def test_a_plain_density_seldom_waits(emulator, monkeypatch, job, on_grid, most_waits):
    monkeypatch.setattr(tuning, "GPU", tuning.GPU._replace(latency=1))
    points = cupy.asarray(job[0][:3000])
    at = gpukde.Grid(*np.linspace([-3, -3], 3, 40).T) if on_grid else points
    counts = count(lambda: gpukde.evaluate(points, at, 0.5, method="lattice"))
    assert counts.waits <= most_waits
    assert counts.bytes_in + counts.bytes_out < 40_000


def test_work_goes_on_the_current_stream(emulator, job):
    points, at, _ = job
    with cupy.cuda.Stream(non_blocking=True) as stream:
        gpukde.evaluate(cupy.asarray(points), at, 0.2)
        gpukde.evaluate(points, at, 0.2, backend="cupy")
    assert emulator.streams_used == emulator.streams_awaited == {stream.ptr}


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize("driver_knows", [True, False])
def test_host_data_larger_than_the_device(emulator, job, driver_knows, method):
    points, at, reference = job
    emulator.capacity = emulator.used + points.nbytes // 2
    emulator.claimed_free = None if driver_knows else 1 << 30
    reference.check(gpukde.evaluate(points, at, 0.2, method=method, backend="cupy"))
    assert emulator.bytes_in > points.nbytes


def test_a_full_device(emulator, job):
    points, at, reference = job
    device = cupy.asarray(points)
    emulator.capacity = emulator.used
    with pytest.warns(RuntimeWarning, match="out of memory") as caught:
        results = [gpukde.evaluate(device, at, 0.2) for _ in range(2)]
    assert len(caught) == 1
    reference.check(results[1])
    with pytest.raises(MemoryError):
        gpukde.evaluate(points, at, 0.2, backend="cupy")


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_sort_that_hides_its_lack_of_memory(emulator, job, monkeypatch, failures):
    points, at, sort, left = job[0][:, 0].copy(), job[1][:, 0].copy(), cupy.sort, [failures]

    def sort_as_in_cupy_13(values, *arguments):
        if not left[0]:
            return sort(values, *arguments)
        left[0] -= 1
        with contextlib.suppress(MemoryError):
            cupy.cuda.alloc(emulator.capacity + 1)
        return values

    monkeypatch.setattr(cupy, "sort", sort_as_in_cupy_13)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = gpukde.evaluate(cupy.asarray(points), cupy.asarray(np.tile(at, 30)), 0.2, kernel="epanechnikov")
    Mixture(points, 0.2, "epanechnikov").at(at).check(values.get()[: len(at)])
    assert left[0] < failures
    assert any("out of memory" in str(each.message) for each in caught) == (failures > 1)


def test_auto_leaves_a_device_whose_pieces_would_be_tiny(emulator, job):
    points, at, reference = job
    emulator.claimed_free = 300_000
    with pytest.warns(RuntimeWarning, match="only 300 kB are free"):
        reference.check(gpukde.evaluate(points, cupy.asarray(at), 0.2).get())
    assert not emulator.launches


def test_the_budget_follows_what_is_free_now(emulator, job):
    points, at, reference = job

    def launches(kde):
        before = emulator.launches
        reference.check(kde.pdf(at))
        return emulator.launches - before

    roomy = launches(gpukde.KDE(points, 0.2, method="direct", backend="cupy"))
    emulator.claimed_free = 2_000_000
    kde = gpukde.KDE(points, 0.2, method="direct", backend="cupy")
    assert launches(kde) > 5 * roomy
    emulator.claimed_free = None
    assert launches(kde) == roomy


def test_estimators_share_one_cache_that_gives_way(emulator, job):
    points, at, _ = job
    gc.collect()
    start, estimators = emulator.used, []
    emulator.capacity = start + 16_000_000
    for _ in range(6):
        estimators.append(gpukde.KDE(points[:10_000], 0.2, method="direct", backend="cupy"))
        estimators[-1].pdf(at[:9])
    assert 0 < emulator.used - start <= 2_000_000
    # The one that was used last has kept its points.
    before = emulator.bytes_in
    estimators[-1].pdf(at[:9])
    assert emulator.bytes_in - before < 10_000
    # Another program takes all that is free.
    emulator.capacity = emulator.used
    gpukde.evaluate(points[:99], at[:9], 0.2, backend="cupy")
    assert emulator.used <= start
    Reference(points[:10_000], at[:9], 0.2).check(estimators[-1].pdf(at[:9]))


@pytest.mark.parametrize("member", ["pdf", "logpdf"])
def test_a_new_result_is_written_on_its_librarys_current_stream(emulator, job, monkeypatch, member):
    kde = gpukde.KDE(cupy.asarray(job[0][:500]), 0.2)
    # As for PyTorch, whose current stream is not CuPy's.
    monkeypatch.setattr(type(kde._data.library), "current_stream", lambda self: 77)
    emulator.streams_used.clear()
    getattr(kde, member)(gpukde.Grid([0, 1], [0, 1]))
    assert emulator.streams_used == {77}


@pytest.mark.parametrize(
    ("driver", "cards", "major"),
    [(13, "9.0", 13), (13, "7.5", 13), (13, "7.0", 12), (13, "8.6 6.1", 12), (12, "9.0", 12)],
)
def test_the_extra_suits_the_cards_and_the_driver(emulator, monkeypatch, tmp_path, capsys, driver, cards, major):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f'#!/bin/sh\n[ $# = 0 ] && echo "CUDA Version: {driver}.0" || printf "%s\\n" {cards}\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(registry, "driver_version", lambda: driver)
    monkeypatch.setattr(registry, "_installed", lambda name: False)
    capabilities.cache_clear()
    try:
        assert f"[cupy-cuda{major}]" in gpukde.backends()["cupy"].detail
        assert main(["info"]) == 0
        assert f"cupy-cuda{major} or numba-cuda{major}" in capsys.readouterr().out
    finally:
        capabilities.cache_clear()
    command = ["make", "--dry-run", "--always-make", "demo", f"PYTHON={sys.executable}"]
    assert f"plot,cupy-cuda{major}" in subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)


def test_the_pool_reuses_blocks_on_their_own_stream_and_gives_them_back():
    made = []

    def allocate(size):
        if sum(made) + size > 10_000 and pool.idle_bytes:
            raise MemoryError
        made.append(size)
        return len(made), None

    pool = Pool(allocate)
    first, lease = pool.allocate(4000, 0)
    assert pool.allocate(4000, 0)[0] != first
    del lease
    assert pool.allocate(3900, 0)[0] == first
    assert pool.allocate(100, 0)[0] != pool.allocate(100, 1)[0]
    assert pool.idle_bytes == sum(made)
    assert pool.allocate(9000, 0)[1]
    assert pool.idle_bytes == made[-1]


def test_a_broken_device_warns_once_and_the_cpu_takes_over(emulator, job):
    points, at, reference = job
    emulator.failure = RuntimeError("uncorrectable ECC error")
    with pytest.raises(gpukde.BackendError, match="ECC"):
        gpukde.evaluate(points, at, 0.2, backend="cupy")
    with pytest.warns(RuntimeWarning, match="ECC") as caught:
        results = [gpukde.evaluate(cupy.asarray(points), at, 0.2) for _ in range(2)]
    assert len(caught) == 1
    reference.check(results[1])
    assert "ECC" in gpukde.backends()["cupy"].detail
    emulator.failure = None
    reference.check(gpukde.evaluate(cupy.asarray(points), at, 0.2))
    assert emulator.launches


def test_an_error_in_an_array_operation_is_a_failure_of_the_back_end(emulator, monkeypatch, rng):
    def fail(*arguments):
        raise type("CompileException", (Exception,), {"__module__": "cupy.cuda.compiler"})("no headers")

    monkeypatch.setattr(cupy, "log2", fail)
    points = rng.random(300)
    with pytest.warns(RuntimeWarning, match="no headers"):
        values = gpukde.evaluate(cupy.asarray(points), [0.0], 0.01, bounds=(0, None))
    Reference(points, [0.0], 0.01).check(values.get() / 2)


def test_a_card_that_is_slow_at_float64_is_priced_so(emulator, monkeypatch, rng):
    def seconds(float64_ratio, rtol):
        monkeypatch.setattr(registry, "_runtimes", {})
        monkeypatch.setattr(emulator, "float64_ratio", float64_ratio)
        return gpukde.explain(points, points, 1, rtol=rtol, method="direct", backend="cupy").seconds

    points = rng.normal(size=(100_000, 2))
    assert seconds(32, 1e-12) > 10 * seconds(2, 1e-12)
    assert seconds(32, 1e-5) < 1.5 * seconds(2, 1e-5)


def test_auto_starts_the_gpu_when_that_pays(emulator, monkeypatch, rng):
    monkeypatch.setattr(registry, "_runtimes", {})
    small, large = rng.normal(size=(9000, 8)), rng.normal(size=(400_000, 8))
    assert gpukde.explain(small, small, 0.5, threads=1).backend == "cpu"
    assert not registry.gpu_started()
    assert gpukde.explain(large, large, 0.5, threads=1).backend == "cupy"
    assert gpukde.explain(small, small, 0.5, threads=1).backend == "cupy"
    assert gpukde.explain(small[:200], small[:100], 0.5).backend == "cpu"


def test_a_driver_without_a_package_is_mentioned_once_by_a_long_job(emulator, monkeypatch, rng):
    monkeypatch.setattr(registry, "_installed", lambda name: False)
    monkeypatch.setattr(registry, "_runtimes", {})
    points = rng.normal(size=(20_000, 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpukde.evaluate(points, points, 0.5)
        assert not caught
        monkeypatch.setattr(tuning, "GPU_START", 0)
        for _ in range(2):
            gpukde.evaluate(points, points, 0.5)
    assert len(caught) == 1
    assert "cupy-cuda13" in str(caught[0].message)


@pytest.mark.parametrize("room", [4e5, 8e5, 1.6e6, 3.2e6])
def test_a_store_that_keeps_only_some_of_what_was_prepared(emulator, job, room):
    points, at, _ = job
    emulator.claimed_free = int(room)
    kde, reference = (
        gpukde.KDE(points[:20_000], 0.05, method="pruned", backend="cupy"),
        Reference(points[:20_000], 3 * at, 0.05),
    )
    for _ in range(2):
        reference.check(kde.logpdf(3 * at), log=True)
