"""`gpukde demo`: one large estimate, timed, checked against SciPy and drawn."""

import importlib.util
import os
import time

import numpy as np
from numpy.typing import NDArray

import gpukde

_SIZE, _CHECKED, _RTOL = 512, 48, 1e-5


def _spiral(n: int) -> NDArray:
    """Two arms and a core."""
    rng = np.random.default_rng(0)
    radius = 4.5 * rng.beta(1.3, 2.2, n)
    angle = 1.7 * radius + np.pi * rng.integers(2, size=n)
    arms = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return arms + rng.normal(size=(n, 2)) * (0.22 - 0.03 * radius[:, None])


def _draw(grid: gpukde.Grid, logs: NDArray, n: int, path: str) -> None:
    from matplotlib.colors import SymLogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(np.exp(logs).T, origin="lower", extent=grid.extent, cmap="magma"), label="density")
    tails = right.imshow(logs.T / np.log(10), origin="lower", extent=grid.extent, cmap="magma", norm=SymLogNorm(1))
    figure.colorbar(tails, label="log10 density", ticks=[-1, -3, -10, -30, -100, -300], format="%d")
    left.set(title=f"{n:,} points", xlabel="x", ylabel="y")
    right.set(title="The same estimate, into the tails", xlabel="x", ylabel="y")
    figure.savefig(path, dpi=100)


def demo(n: int, backend: str | None, picture: str) -> bool:
    """Print what happens, and return whether the check passed."""
    from scipy.stats import gaussian_kde

    if n < 10:
        raise ValueError(f"the demo needs at least 10 points, not {n}.")
    backend = backend or os.environ.get("GPUKDE_BACKEND") or next(name for name, ok in gpukde.backends().items() if ok)
    points, grid = _spiral(n), gpukde.Grid(*[np.linspace(-5, 5, _SIZE)] * 2)
    print(gpukde.explain(points, grid, adjust=0.5, log=True, backend=backend))
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        logs = gpukde.evaluate(points, grid, adjust=0.5, log=True, backend=backend)
        seconds.append(time.perf_counter() - start)
    print(f"\n{n:,} points on {_SIZE} x {_SIZE} nodes: {1e3 * min(seconds):,.1f} ms", end=" ")
    print(f"(the first call, which may compile: {seconds[0]:.1f} s)")

    # Evenly by rank, from the deepest tail to the peak.
    nodes = np.unravel_index(logs.argsort(axis=None)[np.linspace(0, logs.size - 1, _CHECKED, dtype=int)], grid.shape)
    theirs = gaussian_kde(points.T, lambda kde: kde.scotts_factor() / 2)
    at = np.array([axis[index] for axis, index in zip(grid.axes, nodes, strict=True)])
    exact = np.concatenate([theirs.logpdf(few) for few in np.split(at, 6, axis=1)])
    error = np.abs(logs[nodes] - exact).max()
    print(f"SciPy at {_CHECKED} of them, down to a density of 1e{exact.min() / np.log(10):.0f}:", end=" ")
    print(f"worst relative difference {error:.1e}, {'within' if error <= _RTOL else 'NOT within'} {_RTOL:g}")

    if importlib.util.find_spec("matplotlib") is None:
        print("For a picture, install Matplotlib, or gpukde's plot extra.")
    else:
        _draw(grid, logs, n, picture)
        print(f"Picture: {picture}")
    return bool(error <= _RTOL)
