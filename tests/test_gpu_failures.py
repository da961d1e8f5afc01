"""Transfers, streams, a full device and a broken one, as the emulator can stage and watch them."""

import warnings

import pytest

import gpukde
from gpukde.backend import registry
from gpukde.engine import tuning
from tests.emulator import cupy
from tests.reference import Reference

pytestmark = pytest.mark.usefixtures("fast_loops")


@pytest.fixture
def job(rng):
    points, at = rng.normal(size=(60_000, 2)), rng.normal(size=(200, 2))
    return points, at, Reference(points, at, 0.2)


def test_device_data_stay_there(emulator, job):
    points, at, reference = job
    result = gpukde.evaluate(cupy.asarray(points), cupy.asarray(at), 0.2, method="direct")
    assert emulator.launches
    assert max(emulator.bytes_in, emulator.bytes_out) < points.nbytes / 5
    reference.check(result.get())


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
    reference.check(gpukde.evaluate(device, at, 0.2))
    with pytest.raises(MemoryError):
        gpukde.evaluate(points, at, 0.2, backend="cupy")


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
