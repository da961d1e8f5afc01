"""A mean log density and its gradients, beside the forward pass and the frameworks' own formulas; and modes."""

import functools

import numpy as np
import pytest

import gpukde
from benchmarks import jobs
from tests.mixture import Mixture

evaluate = functools.partial(gpukde.evaluate, log=True, backend="cpu")
# The arguments that get a gradient.
WANTED = {"forward": (), "points": (0,), "grid": (1,), "points and grid": (0, 1)}


def with_torch(logs, points, at, wanted=(0, 1), device="cpu"):
    """The call that gives the gradients in float32 tensors."""
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(own, dtype=torch.float32, device=device) for own in (points, at)]
    tracked = [inputs[k].requires_grad_() for k in wanted]

    def call():
        loss = logs(*inputs).mean()
        found = torch.autograd.grad(loss, tracked) if tracked else [loss]
        if device == "cuda":
            torch.cuda.synchronize()
        return found

    return call


def with_jax(points, at, bw):
    """The jitted float32 dot form. Each block of 100 locations is differentiated at once, so nothing is redone."""
    jax = pytest.importorskip("jax")

    def loss(x, y):
        x, y = x / bw, y / bw
        return (jax.nn.logsumexp(y @ x.T - (x * x).sum(axis=1) / 2, axis=1) - (y * y).sum(axis=1) / 2).sum() / len(at)

    def gradients(x, blocks):
        def add(total, y):
            by_points, by_grid = jax.grad(loss, (0, 1))(x, y)
            return total + by_points, by_grid

        return jax.lax.scan(add, 0 * x, blocks)

    arrays = points.astype(np.float32), at.astype(np.float32).reshape(-1, 100, at.shape[1])
    inputs = jax.device_put(arrays, jax.devices("cpu")[0])
    compiled = jax.jit(gradients).lower(*inputs).compile()
    return lambda: jax.block_until_ready(compiled(*inputs))


def check(gradients, points, at, bw, rtol=2e-5):
    """The gradient at a few locations. Moving everything changes nothing, so that in the points must cancel it."""
    by_points, by_grid = (np.asarray(own, np.float64).reshape(-1, at.shape[1]) for own in gradients)
    points, at = (own.astype(np.float32) for own in (points, at))
    Mixture(points, bw).at(at[:5], slopes=True).check_gradient(by_grid[:5] * len(at), rtol, log=True)
    np.testing.assert_allclose(by_points.sum(axis=0), -by_grid.sum(axis=0), atol=rtol / bw)


@pytest.mark.parametrize("who", [*WANTED, "JAX at 1 location in 10"])
def test_two_dimensions(measure, who):
    (points, at, bw), job = jobs.normal(10**5, 10**5, 2), "gradients, 1e5 x 1e5, d = 2"
    if who not in WANTED:
        check(measure(job, who, with_jax(points, at[::10], bw), warm=False), points, at[::10], bw, 1e-2)
        return
    found = measure(job, who, with_torch(functools.partial(evaluate, bw=bw), points, at, WANTED[who]), 0.3)
    if len(found) == 2:
        check(found, points, at, bw)


@pytest.mark.parametrize("who", ["forward", "points and grid", "JAX"])
@pytest.mark.parametrize("d", [16, 128])
def test_many_dimensions(measure, d, who):
    (points, at, bw), job = jobs.normal(10**4, 10**4, d), f"gradients, 10,000 x 10,000, d = {d}"
    if who == "JAX":
        check(measure(job, who, with_jax(points, at, bw)), points, at, bw, 1e-2)
        return
    found = measure(job, who, with_torch(functools.partial(evaluate, bw=bw), points, at, WANTED[who]))
    if len(found) == 2:
        check(found, points, at, bw)


@pytest.mark.parametrize("who", ["points and grid", "PyTorch"])
def test_a_small_batch(measure, who):
    points, at, bw = jobs.normal(256, 256, 2)

    def dense(x, y):
        return ((y[:, None] - x).square().sum(dim=2) * (-0.5 / bw**2)).logsumexp(dim=1)

    logs = dense if who == "PyTorch" else functools.partial(evaluate, bw=bw)
    check(measure("gradients, 256 x 256, d = 2", who, with_torch(logs, points, at), 0.3), points, at, bw, 1e-4)


@pytest.mark.parametrize("who", ["gpukde", "PyKeOps"])
def test_on_a_gpu(measure, who):
    (points, at, bw), torch = jobs.normal(10**5, 10**5, 2), pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")

    def keops(x, y):
        lazy = pytest.importorskip("pykeops.torch").LazyTensor
        return (lazy(y[:, None]).sqdist(lazy(x[None])) * (-0.5 / bw**2)).logsumexp(dim=1)

    logs = keops if who == "PyKeOps" else functools.partial(gpukde.evaluate, bw=bw, log=True)
    found = measure("GPU gradients, 1e5 x 1e5, d = 2", who, with_torch(logs, points, at, device="cuda"), 0.3)
    check([own.cpu() for own in found], points, at, bw, 1e-3)


@pytest.mark.parametrize(("n", "who"), [("1e4", "gpukde"), ("1e4", "scikit-learn"), ("1e6", "gpukde"), ("1e6", "pdf")])
def test_modes(measure, n, who):
    (points, bw, *_), job = jobs.shaped(int(float(n)), 2), f"modes of {n} 2-D points"
    if who == "pdf":
        jobs.check(measure(job, who, lambda: evaluate(points, points, bw, log=False), 0.3), points, points, bw)
    elif who == "scikit-learn":
        # Its kernel is a disc, which has the Gaussian's variance at this radius.
        rival = pytest.importorskip("sklearn.cluster").MeanShift(bandwidth=2 * bw)
        assert len(measure(job, who, lambda: rival.fit(points), warm=False).cluster_centers_) > 1
    else:
        modes = measure(job, who, lambda: gpukde.KDE(points, bw, backend="cpu").modes(), 0.3)
        Mixture(points, bw).at(modes.locations, slopes=True).check_gradient(0 * modes.locations, 1e-6)
