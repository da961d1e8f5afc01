"""The alternatives. Each function prepares what it fairly may, and returns the call to time."""

import numpy as np
import pytest

from tests.reference import grid_rows


def height(n, d, bw):
    return 1 / n / (bw * np.sqrt(2 * np.pi)) ** d


def scipy(points, at, bw):
    """Its bandwidth is a factor on the data's covariance."""
    from scipy.stats import gaussian_kde

    points, at = points.T.copy(), at.T.copy()
    return lambda: gaussian_kde(points, bw)(at)


def jax(points, at, bw):
    """The jitted float32 dot form, 256 locations a block, on data that are already its own."""
    library = pytest.importorskip("jax")
    jnp, (n, d), m = library.numpy, points.shape, len(at)

    @library.jit
    def sums(x, y):
        own = (x * x).sum(axis=1) / 2
        return library.lax.map(lambda y: jnp.exp(y @ x.T - own - (y * y).sum(axis=1)[:, None] / 2).sum(axis=1), y)

    with library.default_device(library.devices("cpu")[0]):
        centre, blocks = points.mean(axis=0), np.resize(at, (-(-m // 256), 256, d))
        x, y = (jnp.asarray((values - centre) / bw, "float32") for values in (points, blocks))
    x, y = library.device_put((x, y), library.devices("cpu")[0])
    return lambda: np.asarray(sums(x, y)).ravel()[:m] * height(n, d, bw)


def kdepy(points, grid, bw):
    estimator, nodes = pytest.importorskip("KDEpy").FFTKDE, grid_rows(grid)
    return lambda: estimator(bw=bw).fit(points).evaluate(nodes).reshape(grid.shape)


def kdepy_interpolated(points, grid, bw):
    from scipy.interpolate import RegularGridInterpolator

    on_grid = kdepy(points, grid, bw)
    return lambda: RegularGridInterpolator(grid.axes, on_grid())(points)


def kdexpress(points, grid, bw):
    """In JAX's default float32, from and to NumPy like the others."""
    module, library, (n, d) = pytest.importorskip("KDExpress"), pytest.importorskip("jax"), points.shape
    estimate = getattr(module, f"fft_kde{d}d")
    constants = grid.axes, np.ones(n), bw if d == 1 else np.full(d, bw)
    axes, weights, widths = library.device_put(constants, library.devices("cpu")[0])
    return lambda: np.asarray(estimate(*axes, points[:, 0] if d == 1 else points, weights=weights, bw=widths))


def kdexpress_on_gpu(points, grid, bw):
    """In 2-D and in float32, on CuPy's points, which are converted beforehand."""
    module, library = pytest.importorskip("KDExpress"), pytest.importorskip("jax")
    jnp = library.numpy
    x, weights, widths = jnp.from_dlpack(points.astype("float32")), jnp.ones(len(points)), jnp.full(2, bw)
    axes = list(map(jnp.asarray, grid.axes))
    return lambda: module.fft_kde2d(*axes, x, weights=weights, bw=widths).block_until_ready()


def pykeops(points, at, bw, scheme):
    """Float32 on the GPU, on data that are already there."""
    torch, keops = pytest.importorskip("torch"), pytest.importorskip("pykeops")
    from pykeops.torch import LazyTensor

    # Without its CUDA libraries it would quietly use the CPU.
    assert keops.config.gpu_available
    x, y = (torch.tensor(values / bw / np.sqrt(2), dtype=torch.float32, device="cuda") for values in (points, at))

    def call():
        sums = (-LazyTensor(y[:, None]).sqdist(LazyTensor(x[None]))).exp().sum(dim=1, backend=scheme)
        torch.cuda.synchronize()
        # In many dimensions the height is beyond float32.
        return sums[:, 0].double() * height(*points.shape, bw)

    return call
