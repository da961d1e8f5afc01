"""Arrays on the device, on a real GPU or the emulator."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import gpukde
from gpukde.backend import registry
from gpukde.backend.cuda import device as cuda_device
from tests.conftest import REAL_GPUS
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.usefixtures("fast_loops")


class Arrays:
    """The array library of a back end."""

    def __init__(self, gpu):
        if gpu == "cupy":
            import cupy

            self.put, self.get = cupy.asarray, lambda array: array.get()
        else:
            from numba import cuda

            self.put, self.get = cuda.to_device, lambda array: array.copy_to_host()


@pytest.fixture
def arrays(gpu):
    return Arrays(gpu)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "?"])
def test_any_dtype_and_stride(gpu, arrays, rng, dtype):
    values = (np.abs if dtype[0] == "u" else np.array)(rng.normal(size=(600, 4)) * 9).astype(dtype)
    device = arrays.put(values)
    result = gpukde.evaluate(device[::2, 1:3], device[:40, ::2], 2.0, backend=gpu)
    assert type(result) is type(device)
    Reference(values[::2, 1:3], values[:40, ::2], 2.0).check(arrays.get(result), 1e-12)
    np.testing.assert_array_equal(arrays.get(device), values)


@pytest.mark.parametrize("d", [1, 2, 9])
def test_the_survey_runs_on_the_device(gpu, arrays, rng, d):
    points, weights = rng.normal(size=(3000, d)) + 1e6, rng.exponential(size=3000)
    points[[700, 2900], 0], weights[::7] = np.nan, 0
    with pytest.raises(ValueError, match=r"2 rows.*first is row 700"):
        gpukde.KDE(arrays.put(points), weights=arrays.put(weights), backend=gpu)
    kde = gpukde.KDE(arrays.put(points), weights=arrays.put(weights), nan_policy="omit", backend=gpu)
    host = gpukde.KDE(points, weights=weights, nan_policy="omit", backend="cpu")
    np.testing.assert_allclose(kde.bandwidth.covariance, host.bandwidth.covariance, rtol=1e-11, atol=1e-14)


def test_results_follow_the_grid_or_else_the_points(gpu, arrays, rng):
    points, grid = rng.normal(size=(300, 2)), gpukde.Grid([0, 1, 2], [0, 1])
    reference, device = Reference(points, grid_rows(grid), 1), arrays.put(points)
    for backend in (gpu, "cpu", "auto"):
        reference.check(arrays.get(gpukde.evaluate(device, grid, 1, backend=backend)))
        reference.check(arrays.get(gpukde.evaluate(points, arrays.put(grid_rows(grid)), 1, backend=backend)))
        assert type(gpukde.evaluate(device, grid_rows(grid), 1, backend=backend)) is np.ndarray
        out = arrays.put(np.zeros((3, 2), np.float32))
        assert gpukde.evaluate(points, grid, 1, out=out, backend=backend) is out
        reference.check(arrays.get(out))
    assert gpukde.explain(device, grid, 1).backend != "cpu"


def test_a_strided_out_and_an_overlapping_one(gpu, arrays, rng):
    points, whole = rng.normal(size=300), arrays.put(np.zeros((20, 2)))
    gpukde.evaluate(points, points[:20], 1, out=whole[:, 1], backend=gpu)
    Reference(points, points[:20], 1).check(arrays.get(whole)[:, 1])
    assert not arrays.get(whole)[:, 0].any()
    device = arrays.put(points)
    with pytest.raises(ValueError, match="shares memory"):
        gpukde.evaluate(device, device, 1, out=device, backend=gpu)


def test_a_kde_copies_device_points_and_pickles_them_to_the_host(gpu, arrays, rng):
    points = rng.normal(size=(300, 2))
    device, reference = arrays.put(points), Reference(points, points[:9], 1)
    kde = gpukde.KDE(device, 1, backend=gpu)
    gpukde.evaluate(points, np.zeros((300, 2, 2)), 1, out=device, backend=gpu)
    reference.check(kde.pdf(points[:9]))
    reference.check(pickle.loads(pickle.dumps(kde)).pdf(points[:9].tolist()))


@pytest.mark.parametrize("rtol", [1e-5, 1e-12])
@pytest.mark.parametrize("m", [20, 700])
def test_a_job_that_takes_many_launches(gpu, monkeypatch, rng, rtol, m):
    monkeypatch.setattr(cuda_device, "LAUNCH_WORK", 1e4)
    monkeypatch.setattr(cuda_device, "WARPS_PER_PROCESSOR", 2)
    points, at = rng.normal(size=(5000, 2)), 4 * rng.normal(size=(m, 2))
    for method in ("direct", "pruned"):
        logs = gpukde.evaluate(points, at, 0.1, log=True, rtol=rtol, method=method, backend=gpu)
        Reference(points, at, 0.1).check(logs, rtol, log=True)


def only(array, *members):
    """An array of an unknown library, which has just those members."""
    return type("Foreign", (), {name: property(lambda _, name=name: getattr(array, name)) for name in members})()


@pytest.mark.parametrize("members", [["__cuda_array_interface__"], ["__dlpack__", "__dlpack_device__"]])
def test_device_arrays_of_other_libraries(gpu, monkeypatch, rng, members):
    cupy, points = pytest.importorskip("cupy"), rng.normal(size=(300, 4)).astype(np.float32)
    monkeypatch.setattr(registry, "_installed", lambda name: name == gpu)
    foreign = only(cupy.asarray(points)[:, ::2], *members)
    result = gpukde.evaluate(foreign, foreign, 0.3)
    Reference(points[:, ::2], points[:, ::2], 0.3).check(Arrays(gpu).get(result))


def test_host_arrays_that_have_only_dlpack(rng):
    points = rng.normal(size=(30, 2))
    foreign = only(points, "__dlpack__", "__dlpack_device__")
    Reference(points, points, 0.3).check(gpukde.evaluate(foreign, foreign, 0.3))


def test_a_device_array_without_a_gpu_package(monkeypatch):
    monkeypatch.setattr(registry, "driver_version", lambda: None)
    with pytest.raises(gpukde.BackendError, match=r"points is on a GPU.*install the extra"):
        gpukde.evaluate(SimpleNamespace(__cuda_array_interface__={}), [0], 1)


def test_results_for_apple_gpus_are_float32(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "device", torch.device("mps"))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, place, dtype=None: tensor.type(dtype or tensor.dtype))
    result = gpukde.evaluate(torch.zeros(1), torch.zeros(1), 1)
    assert (result.dtype, result.item()) == (torch.float32, pytest.approx(0.3989423))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.mark.parametrize("gpu", REAL_GPUS)
def test_a_new_tensor_waits_for_the_last_user_of_its_memory(gpu, torch, rng):
    points, grid = rng.normal(size=(500, 2)), gpukde.Grid(*np.linspace([-3, -3], 3, 64).T)
    kde = gpukde.KDE(torch.tensor(points, device="cuda"), 0.3, backend=gpu)
    kde.pdf(grid)
    with torch.cuda.stream(torch.cuda.Stream()):
        block = torch.zeros(grid.shape, dtype=torch.float64, device="cuda")
        block.fill_(1)
        torch.cuda._sleep(500_000_000)
        block.fill_(-1)
        del block
        result = kde.pdf(grid)
        Reference(points, grid_rows(grid), 0.3).check(result.cpu().numpy())


@pytest.mark.parametrize("gpu", REAL_GPUS)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_call_during_graph_capture_spoils_nothing(gpu, torch, rng):
    points = rng.normal(size=(500, 2))
    tensor, graph = torch.tensor(points, device="cuda"), torch.cuda.CUDAGraph()
    for backend in (gpu, "auto"):
        with torch.cuda.graph(graph), pytest.raises(ValueError, match="graph capture"):
            gpukde.evaluate(tensor, tensor, 0.3, backend=backend)
        graph.reset()
    assert gpukde.explain(tensor, tensor, 0.3).backend != "cpu"
    Reference(points, points, 0.3).check(gpukde.evaluate(tensor, tensor, 0.3, backend=gpu).cpu().numpy())


@pytest.mark.parametrize("gpu", REAL_GPUS)
def test_torch_tensors_on_their_own_stream(gpu, torch, rng):
    points = rng.normal(size=(5000, 2))
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(points / 2, device="cuda")
        torch.cuda._sleep(100_000_000)
        tensor *= 2
        result = gpukde.evaluate(tensor, tensor[:300], 0.3, backend=gpu)
        assert result.device == tensor.device
        Reference(points, points[:300], 0.3).check(result.cpu().numpy())


@pytest.mark.parametrize("gpu", REAL_GPUS)
def test_jax_arrays(gpu, rng):
    jax = pytest.importorskip("jax")
    points = rng.normal(size=(5000, 2)).astype(np.float32)
    array = jax.numpy.asarray(points)
    result = gpukde.evaluate(array, array[:300], 0.3, backend=gpu)
    assert (result.dtype, result.devices()) == (np.float32, array.devices())
    Reference(points, points[:300], 0.3).check(result)
