"""The Gaussian on a sphere, as a flat one in longitude and latitude that two matrices follow.

Lengths are in bandwidths: `y` is the distance from the equator, and `x` the distance along it. The flat Gaussian takes
the points to regular nodes. From one parallel to another, the sphere's kernel is a short sum of Gaussians in x. So in
a *zone* of nearby parallels, one matrix takes the nodes north and south, and another east and west.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The nodes on each side that a stencil reads, and the most Gaussians and rows that a zone may have.
_TAPS, _MOST_GAUSSIANS, _MOST_ROWS = 7, 21, 512


def node_spacing(error: float, first: float) -> float:
    """For a relative `error` in the sum over nodes, between a Gaussian whose variance is `first` and the rest of 1."""
    return math.pi * math.sqrt(2 * first * (1 - first) / math.log(2 / error))


def _gaussian(gaps: NDArray, variance: NDArray | float) -> NDArray:
    """It stops at a height whose products are not subnormal, as those are slow."""
    return np.exp(np.maximum(gaps * gaps / (-2 * variance), -200))


def widening(gaps: NDArray, step: float, first: float, variance: NDArray | float = 1.0) -> NDArray:
    """The weights of nodes that take a Gaussian from the variance `first` to that `variance`, and keep its height."""
    return _gaussian(gaps, variance - first) * (step / np.sqrt(2 * math.pi * first * (1 - first / variance)))


@functools.lru_cache(maxsize=64)
def _sharpening(width: float, count: int) -> NDArray:
    """The matrix that undoes a blur of that `width` at `count` nodes. For a polynomial, that is an imaginary blur."""
    taps, (nodes, weights) = np.arange(-_TAPS, _TAPS + 1), np.polynomial.hermite_e.hermegauss(_TAPS + 1)
    factors = (1j * width * nodes[:, None, None] - taps) / (taps[:, None] - taps + np.eye(len(taps)))
    stencil = weights @ np.where(taps[:, None] == taps, 1, factors).prod(axis=2).real / weights.sum()
    return np.tensordot(stencil, [np.eye(count, count + 2 * _TAPS, k) for k in range(len(taps))], 1)


class Zone(NamedTuple):
    """Some `rows` of a map, which lie at `y`. They read those `nodes` in y, and points matter out to `reach` in x.

    Its Gaussians in x have those `variances`.
    """

    rows: slice
    y: NDArray
    nodes: range
    reach: float
    variances: NDArray


class Zones:
    """Those of a map whose rows lie at `y`, on a sphere of that `radius`. Rows near a pole are in none.

    Each term should be off by at most the share `error` of itself, plus `floor`. The flat Gaussian has `y_variance` and
    `x_variance`, and its nodes are `y_step` and at most `x_step` apart. The constants here only steer the work, since
    `fit` measures the error.
    """

    def __init__(self, y: NDArray, radius: float, error: float, floor: float) -> None:
        self._radius, self._error, self._floor, self._far = radius, error, floor, math.sqrt(2 * math.log(8 / floor))
        # A wide flat Gaussian has a small lattice, and a tall zone shares its fit. Both need the map's scale to change
        # slowly, and it changes by a factor of e over this length.
        length = radius / math.tan(min((abs(y).max() + 2 * self._far) / radius, 1.45))
        height, self.y_variance = min(max(length / 30, 5), 16), min(max(math.log(length / 7) / 4, 0.25), 0.8)
        self.y_step = node_spacing(error / 8, self.y_variance)
        starts = np.flatnonzero(np.diff((y - y.min()) // height)) + 1
        cuts = [*np.union1d(starts, range(0, len(y), _MOST_ROWS)).tolist(), len(y)]
        self.all = [zone for rows in map(slice, cuts, cuts[1:]) if (zone := self._zone(rows, y[rows]))]
        share, least = max(self.y_variance, 0.5), min((zone.variances.min() for zone in self.all), default=1.0)
        self.x_variance, self.x_step = share * least, node_spacing(error / 8, share) * math.sqrt(least)

    def _zone(self, rows: slice, y: NDArray) -> Zone | None:
        radius, arc, low, high = self._radius, self._far / self._radius, y.min(), y.max()
        inner, outer = max(low, -high, 0) / radius, max(high, -low) / radius
        if outer + 2 * arc > math.pi / 2:
            return None
        # Between two parallels, the variance in x is 1 over the product of their cosines. The kernel's tails are
        # heavier than a Gaussian's, which takes a spread of variances too.
        least = -math.log(math.cos(inner) * math.cos(max(inner - arc / 2, 0)))
        most = -math.log(math.cos(outer) * math.cos(outer + arc / 2))
        spread = math.hypot((most - least) / 2, 2 / radius / math.cos(outer))
        # The error falls with their number as that of Chebyshev's interpolation does.
        phase = 0.26 * spread * math.log(self._error / self._floor)
        count = next((k + 1 for k in range(1, _MOST_GAUSSIANS) if phase**k / math.factorial(k) < self._error), None)
        if count is None:
            return None
        variances = np.exp((least + most) / 2 + spread * np.polynomial.chebyshev.chebpts1(count))
        margin = self._far * math.sqrt(1 - self.y_variance)
        nodes = range(math.ceil((low - margin) / self.y_step), math.floor((high + margin) / self.y_step) + 1)
        return Zone(rows, y, nodes, radius * math.asin(math.sin(arc) / math.cos(outer)), variances)

    def _log_kernel(self, y: NDArray, other: NDArray, x: NDArray) -> NDArray:
        """Between parallels that broadcast, with a last axis for the gaps `x`."""
        radius = self._radius
        across, along = (2 * (radius * np.sin(gaps / (2 * radius))) ** 2 for gaps in (y - other, x))
        return -across[..., None] - (np.cos(y / radius) * np.cos(other / radius))[..., None] * along

    def window(self, zone: Zone) -> float:
        """How far in x a zone reads its nodes."""
        return math.sqrt(zone.reach**2 - self.x_variance * self._far**2)

    def along(self, zone: Zone, gaps: NDArray, step: float) -> NDArray:
        """The weights of nodes at those `gaps` in x, with an axis for the zone's Gaussians before the last."""
        gaps = gaps[..., None, :]
        return widening(gaps, step, self.x_variance, zone.variances[:, None]) * (abs(gaps) <= self.window(zone))

    @np.errstate(over="ignore", invalid="ignore")
    def fit(self, zone: Zone) -> tuple[NDArray, float]:
        """The weights for each of (nodes in y, Gaussians, rows), and the floor that they keep, which may be NaN."""
        count, first, rest = len(zone.variances), self.y_variance, 1 - self.y_variance
        x = zone.reach * np.sin(np.linspace(0, math.pi / 2, count + count // 2 + 2))
        gaps = np.arange(zone.nodes.start - _TAPS, zone.nodes.stop + _TAPS)[:, None] * self.y_step - zone.y
        # The kernel over the Gaussian in y, for the points that count most at each node. That ratio is smooth.
        ratios = np.exp(self._log_kernel(zone.y, zone.y + gaps / rest, x) + ((gaps / rest) ** 2 / 2)[..., None])
        ratios = _sharpening(math.sqrt(first * rest) / self.y_step, len(zone.nodes)) @ ratios.swapaxes(0, 1)
        # Least squares, in the relative error. The factors stay apart, since their product would lose its digits.
        gaussians = _gaussian(x[:, None], zone.variances)
        scale = ((gaussians[:, count // 2] + self._floor / self._error) * (1e-4 + (x / zone.reach) ** 8))[:, None]
        left, sizes, right = np.linalg.svd(gaussians / scale, full_matrices=False)
        weights = (ratios @ (left / scale) / sizes @ right).transpose(1, 2, 0)
        weights = weights * widening(gaps[_TAPS:-_TAPS], self.y_step, first)[:, None]
        return weights, self._excess(zone, weights)

    def _excess(self, zone: Zone, weights: NDArray) -> float:
        """The most by which a term's error passes its share. Errors are smooth, so three rows and a mesh show that."""
        rows, steps = zone.y.argsort()[[0, len(zone.y) // 2, -1]], self.window(zone) // self.x_step + 1
        gaps = np.arange(0.3 - steps, steps) * self.x_step
        table = weights[:, :, rows].transpose(2, 0, 1) @ self.along(zone, gaps, self.x_step)
        y, x = np.arange(zone.y.min() - self._far, zone.y.max() + self._far + 1, 0.61), np.linspace(0, zone.reach, 41)
        north = _gaussian(y[:, None] - np.array(zone.nodes) * self.y_step, self.y_variance)
        east, exact = _gaussian(gaps[:, None] - x, self.x_variance), np.exp(self._log_kernel(zone.y[rows, None], y, x))
        # Negative weights would magnify the errors of the sums at the nodes, which are under ten times `error`.
        errors = abs(north @ table @ east - exact) + 20 * self._error * (north @ np.maximum(-table, 0) @ east)
        return float((errors - self._error * exact).max())
