"""Log densities of clustered unit vectors in many dimensions, beside matrix products that have no error bound."""

import functools

import numpy as np
import pytest

import gpukde
from benchmarks import goals
from benchmarks.test_gpu import GPUS
from benchmarks.test_memory import measure_both
from tests.reference import Reference
from tests.test_gpu import Arrays

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")
CASES = [(d, bw) for d in goals.EMBEDDING_DIMENSIONS for bw in goals.EMBEDDING_GOALS]


@functools.lru_cache(maxsize=1)
def embeddings(n, m, d):
    """Points and locations in 32 clusters, within which the cosine is about 2/3."""
    rng = np.random.default_rng(d)
    x = rng.standard_normal((32, d), np.float32)[rng.integers(0, 32, n + m)]
    x += 0.7 * rng.standard_normal(x.shape, np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return x[:n], x[n:]


def check(logs, points, at, bw, rtol=1e-5):
    rows = np.argsort(logs)[np.linspace(0, len(at) - 1, 4, dtype=int)]
    Reference(points, at[rows], bw).check(logs[rows], rtol, log=True)


def log_height(n, d, bw):
    return -np.log(n) - d * np.log(bw * np.sqrt(2 * np.pi))


def jax_logsumexp(points, at, bw):
    """Jitted, in float32, 250 locations a block, on data that are already its own."""
    jax = pytest.importorskip("jax")

    @jax.jit
    def logs(x, y):
        own = (x * x).sum(axis=1) / 2
        return jax.lax.map(lambda y: jax.nn.logsumexp(y @ x.T - own, axis=1) - (y * y).sum(axis=1) / 2, y)

    x, y = jax.device_put((points / bw, at.reshape(-1, 250, at.shape[1]) / bw), jax.devices("cpu")[0])
    return lambda: np.asarray(logs(x, y), float).ravel() + log_height(*points.shape, bw)


def on_gpu(who, points, at, bw):
    """A rival's call, on float32 that is already on the device."""
    torch = pytest.importorskip("torch")
    x, y = (torch.tensor(values / bw, device="cuda") for values in (points, at))
    if who == "FlashSinkhorn":
        lse = pytest.importorskip("flash_sinkhorn.kernels").flashsinkhorn_lse
        logs = lambda own: -lse(y, x, own, 1.0, cost_scale=0.5, allow_tf32=True)  # noqa: E731
    elif who == "PyKeOps":
        lazy = pytest.importorskip("pykeops.torch").LazyTensor
        dots = lazy(y[:, None]) | lazy(x[None])
        logs = lambda own: (dots + lazy(own[None, :, None])).logsumexp(dim=1)[:, 0]  # noqa: E731
    else:
        logs = lambda own: torch.cat([torch.addmm(own, some, x.T).logsumexp(1) for some in y.split(4096)])  # noqa: E731

    def call():
        values = logs(-(x * x).sum(1) / 2) - (y * y).sum(1) / 2
        return values.double().cpu().numpy() + log_height(*points.shape, bw)

    return call


@pytest.mark.parametrize("who", ["gpukde", "JAX"])
@pytest.mark.parametrize(("d", "bw"), CASES)
def test_on_the_cpu(measure, d, bw, who):
    (points, at), job = embeddings(10_000, 10_000, d), goals.embedding_job(d, bw)
    if who == "JAX":
        check(measure(job, who, jax_logsumexp(points, at, bw), 0.3), points, at, bw, 1e-2)
    else:
        check(measure(job, who, lambda: gpukde.evaluate(points, at, bw, log=True, backend="cpu"), 0.3), points, at, bw)


def test_memory(measure):
    """Points come in pieces and locations in batches. There are several of each, so more would need no more."""
    points, at = embeddings(25_000, 100_000, 768)
    call = lambda: gpukde.evaluate(points, at, 0.04, log=True, backend="cpu")  # noqa: E731
    check(measure_both(measure, goals.EMBEDDING_MEMORY, "gpukde", call, warm=False), points, at, 0.04)


@pytest.mark.parametrize(
    ("d", "bw", "who"), [(d, bw, who) for d, bw in CASES for who in (*GPUS, *goals.embedding_rivals(bw)) if GPUS]
)
def test_on_a_gpu(measure, d, bw, who):
    (points, at), job = embeddings(100_000, 100_000, d), goals.embedding_job(d, bw, gpu=True)
    if who in GPUS:
        arrays = Arrays(who)
        x, y = arrays.put(points), arrays.put(at)
        logs = measure(job, who, lambda: gpukde.evaluate(x, y, bw, log=True, backend=who), 0.3)
        check(arrays.get(logs), points, at, bw)
    else:
        # TF32 keeps only the first digits of an exponent in the hundreds.
        rtol = 1.0 if who == "FlashSinkhorn" else 1e-2
        check(measure(job, who, on_gpu(who, points, at, bw), 0.3), points, at, bw, rtol)
