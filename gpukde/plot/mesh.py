"""The nodes that a picture is drawn from: even where that resolves the kernel, or else fine near the points."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.grid import Grid
from gpukde.model.stretches import covering_nodes
from gpukde.queries.default_grid import read_sizes, widths_across
from gpukde.queries.footprint import MOST_FILLED, Footprint, Window, union
from gpukde.queries.sampling import fold_into

# For each dimension, the nodes on an axis: the fewest, the most that are evenly spaced, and the most of all.
_SIZES = {1: (512, 8192, 65536), 2: (160, 512, 1024)}
# Nodes to a standard deviation: as wished, and the fewest with which an axis stays even.
_RATE, _LEAST_RATE = 3, 1.5
# Outliers lie this share of the range of the other points beyond them.
_MARGIN = 0.25
# A heat map zooms in if that makes its core this many times as large, and leaves out no more than this weight.
_ZOOM, _MOST_IN_TAILS = 3, 0.25
_HEAVY, _LIGHT = 0.015, 0.003
_LEAST_DRAWS = 4096


class Mesh(NamedTuple):
    """`locations` are a `Grid`, or if the mesh is sheared, ``(across, up, 2)``. The `window` is what it covers.

    One that `resolves` the kernels is fine enough for its sums to be integrals.
    """

    locations: Any
    window: Window
    even: bool = True
    resolves: bool = False

    def cells(self) -> NDArray:
        """The size of each node's part of the window."""
        ends = (np.pad(axis, 1, "edge") for axis in self.locations.axes)
        return reduce(np.multiply.outer, [(each[2:] - each[:-2]) / 2 for each in ends])

    def covers(self, x: NDArray) -> NDArray:
        """Which rows lie in the window."""
        return ((self.window.ends[0] <= x) & (x <= self.window.ends[1])).all(axis=1)

    def ordered(self, z: NDArray) -> tuple[NDArray, ...]:
        """The coordinates and the values `z`, in Matplotlib's layout and with each axis in rising order."""
        if not isinstance(self.locations, Grid):
            return *self.locations.T, z.T
        orders = [axis.argsort() for axis in self.locations.axes]
        axes = (axis[order] for axis, order in zip(self.locations.axes, orders, strict=True))
        return *axes, z[np.ix_(*orders)].swapaxes(0, len(orders) - 1)


def mesh_of(grid: Grid) -> Mesh:
    ends = [[np.fmin.reduce(axis, initial=np.inf), np.fmax.reduce(axis, initial=-np.inf)] for axis in grid.axes]
    return Mesh(grid, Window(np.transpose(ends)))


def _narrowed(footprint: Footprint, window: Window, ends: NDArray) -> Window:
    """The part of the window within these ends. A period stays whole if they pass its seam."""
    (x, shares, _), within = footprint.sketch(), ends.clip(*window.ends)
    cut = footprint.domain is None or (footprint.domain.period == 0) | (within == ends).all(axis=0)
    ends = np.where(cut, within, window.ends)
    return Window(ends, float(shares[(((x < ends[0]) | (x > ends[1])) & cut).any(axis=1)].sum()))


def quantiles(footprint: Footprint, shares: list[float]) -> NDArray:
    sketch = footprint.sketch()
    return np.quantile(sketch.x, shares, 0, method="inverted_cdf", weights=sketch.shares)


def _core(footprint: Footprint, window: Window) -> Window:
    """Without tails that are too thin to show in a heat map, if they take up most of the window.

    Each axis is cut into cells as long as the middle half of the points. The heavy cells are kept, and so are light
    ones that stand out from the tail before them, as a cluster does.
    """
    (x, shares, _), (low, middle, high) = footprint.sketch(), quantiles(footprint, [0.25, 0.5, 0.75])
    sizes, ends = high - low + footprint.bandwidth.std, np.outer([-np.inf, np.inf], np.ones(x.shape[1]))
    straight = footprint.domain is None or footprint.domain.period == 0
    for k in np.flatnonzero((window.spans > _ZOOM * sizes) & straight):
        cells, places, counts = np.unique(np.round((x[:, k] - middle[k]) / sizes[k]), False, True, True)
        masses, inner = np.bincount(places, shares), cells - 2 * np.sign(cells)
        before = np.where(np.isin(inner, cells), np.interp(inner, cells, masses), 0)
        kept = cells[(cells == 0) | (masses > _HEAVY) | ((masses > np.maximum(_LIGHT, 3 * before)) & (counts > 4))]
        ends[:, k] = middle[k] + kept[[0, -1]] * sizes[k] + np.array([-0.5, 0.5]) * (sizes[k] + footprint.padding[k])
    core = _narrowed(footprint, window, ends)
    return core if (window.spans > _ZOOM * core.spans).any() and core.left_out < _MOST_IN_TAILS else window


def picture_window(footprints: Sequence[Footprint], core: bool = False) -> Window:
    """It covers the estimates, but not far outliers or fill values, nor for their `core` thin tails."""
    windows = [footprint.bulk(_MARGIN, MOST_FILLED) for footprint in footprints]
    return union(list(map(_core, footprints, windows)) if core else windows)


def central_window(footprint: Footprint, tail: float) -> Window:
    """Without that share of the points at each end, or the faint rims of the kernels."""
    ends = quantiles(footprint, [tail, 1 - tail]) + np.outer([-0.7, 0.7], footprint.padding)
    return _narrowed(footprint, picture_window([footprint]), ends)


class _Kernels(NamedTuple):
    """Kernels of about one size in the mesh's coordinates, with their `resolution` and `reach` on each axis."""

    x: NDArray
    shares: NDArray
    resolution: NDArray
    reach: NDArray


def _kernels(footprint: Footprint, slope: float) -> Iterator[_Kernels]:
    """With a `slope`, the second coordinate is y - slope x, in which the kernel has no tilt."""
    (x, shares, factors), bandwidth, domain = footprint.sketch(), footprint.bandwidth, footprint.domain
    upright = footprint.resolution / footprint.factors[0]
    # Twice the padding takes a kernel under the faintest curve that may be drawn beside it.
    resolution, reach = upright, 2 * np.maximum(footprint.padding, 2 * bandwidth.std)
    if slope:
        resolution = np.array([bandwidth.std[0], upright[1]])
        reach = reach * resolution / bandwidth.std

    def sheared(x: NDArray) -> NDArray:
        return x - slope * x[:, :1] * [0, 1] if slope else x

    octaves = np.zeros(len(x)) if factors is None else np.floor(np.log2(factors))
    for octave in np.unique(octaves):
        rows, factor = octaves == octave, 2.0**octave
        narrowest, widest = (footprint.factors[0], 1) if factors is None else (factor, 2 * factor)
        yield _Kernels(sheared(x[rows]), shares[rows], resolution * narrowest, reach * widest)
    if domain is not None:
        # Draws find what wraps around a period, or is reflected with the opposite tilt.
        rows = np.arange(max(len(x), _LEAST_DRAWS)) % len(x)
        steps = bandwidth.colour(np.random.default_rng(0).standard_normal((len(rows), x.shape[1])))
        draws = x[rows] + steps * 2.0 ** octaves[rows, None]
        fold_into(domain, folded := draws.copy())
        if (moved := (folded != draws).any(axis=1)).any():
            weights = shares[rows[moved]] / shares[rows].sum()
            yield _Kernels(sheared(folded[moved]), weights, footprint.resolution, reach)


def _uneven_axis(kernels: Sequence[_Kernels], k: int, ends: NDArray, fewest: int, most: int) -> NDArray:
    """From `fewest` to `most` nodes, which resolve the kernels or else favour those with the most weight."""
    fine = (
        covering_nodes(each.x[:, k], max(each.resolution[k] / _RATE, each.reach[k] / 256), each.reach[k])
        for each in kernels
    )
    nodes = np.unique(np.concatenate([np.linspace(ends[0], ends[1], min(fewest, most)), *fine]).clip(*ends))
    if fewest < most and len(nodes) <= most:
        return nodes
    # Each kernel's weight is spread over its middle, so that tied points do not draw all the nodes to one place.
    places = np.concatenate([each.x[:, k] + step * each.reach[k] for each in kernels for step in np.r_[-0.4:0.4:9j]])
    weights = np.concatenate([np.tile(each.shares, 9) for each in kernels])
    below = np.bincount(nodes.searchsorted(places), weights, len(nodes) + 1)[: len(nodes)].cumsum()
    measure = np.linspace(0, 1, len(nodes)) + (below - below[0]) / weights.sum()
    return np.interp(np.linspace(0, measure[-1], most), measure, nodes)


def picture_mesh(
    footprints: Sequence[Footprint], window: Window, size: Any = None, light: bool = False, shear: bool = True
) -> Mesh:
    """A mesh over the `window`. A given `size` is kept. A `light` one is no larger than an even one may be."""
    d, finest = window.ends.shape[1], np.min([footprint.resolution for footprint in footprints], axis=0)
    widths, (least, most_even, limit) = widths_across(window, finest), _SIZES[d]
    if size is None:
        fewest, most = np.full(d, least), np.full(d, most_even if light else limit)
        sizes, even = np.clip(_RATE * widths, least, most_even).astype(int), _LEAST_RATE * widths <= most_even
    else:
        fewest = most = sizes = read_sizes(size, d).astype(int)
        even = widths <= 2 * sizes
    axes = [np.linspace(low, high, count) for low, high, count in zip(*window.ends, sizes, strict=True)]
    if even.all():
        return Mesh(Grid(*axes), window, resolves=bool((_LEAST_RATE * widths <= sizes).all()))
    (std, tilt), slope = (footprints[0].bandwidth.std, footprints[0].bandwidth.tilt), 0.0
    if shear and len(footprints) == 1 and tilt is not None and d == 2 and tilt[1, 1] < 0.5:
        slope = tilt[1, 0] * std[1] / std[0]
    kernels, ends = [each for footprint in footprints for each in _kernels(footprint, slope)], window.ends.copy()
    if slope:
        ends[:, 1] -= np.sort(slope * ends[:, 0])[::-1]
        even[:] = False
    for k in np.flatnonzero(~even).tolist():
        axes[k] = _uneven_axis(kernels, k, ends[:, k], fewest[k], most[k])
    if not slope:
        return Mesh(Grid(*axes), window, False)
    across, up = np.meshgrid(*axes, indexing="ij")
    return Mesh(np.stack([across, (up + slope * across).clip(*window.ends[:, 1])], axis=-1), window, False)
