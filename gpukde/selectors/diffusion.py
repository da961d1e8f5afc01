"""The improved Sheather-Jones selector of Botev, Grotowski and Kroese (2010), in one and two dimensions.

It works on the power spectrum of the points in a window, whose sides are the units of length. A time t is the square
of a width.
"""

import functools
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.notices import warn
from gpukde.model.bandwidth import Bandwidth
from gpukde.selectors.preparation import Prepared
from gpukde.selectors.rules import FACTORS

# For each dimension: the first and the most bins on an axis, the padding of the range, and the highest order.
_SETTINGS = {1: (1 << 14, 1 << 20, 0.1, 7), 2: (1 << 9, 1 << 11, 0.25, 5)}
# The narrowest root, in bins, that binning does not distort, and the widest root of all.
_RESOLVED, _WIDEST = 2.0, math.sqrt(0.1)
# Radians a step, from which on a frequency is made by the rounding.
_NYQUIST = math.pi * (1 - 1e-6)


def _close_gaps(column: NDArray, step: float) -> NDArray:
    """Shorten the gaps that are longer than all shorter ones together, and which would only stretch the window."""
    ranked = np.sort(column)
    gaps = np.diff(ranked)
    long = gaps > (ranked[-1] - ranked[0]) * 1e-3
    ordered = np.sort(gaps[long])
    shorter = gaps[~long].sum() + np.append(0, ordered[:-1].cumsum())
    many = np.count_nonzero(gaps > step / 100) - len(ordered) + np.arange(len(ordered)) >= 10
    if not (stretched := many & (ordered > shorter)).any():
        return column
    longest = shorter[stretched.argmax()] / 2
    firsts = np.append(0, np.flatnonzero(gaps > 2 * longest) + 1)
    spans = ranked[np.append(firsts[1:] - 1, -1)] - ranked[firsts] + longest
    run = ranked[firsts].searchsorted(column, "right") - 1
    closed = (column - ranked[firsts][run]) + (spans.cumsum() - spans)[run]
    return _close_gaps(closed, step)


def _binned(points: Prepared, columns: list[NDArray], centres: NDArray, lengths: NDArray, bins: int) -> NDArray:
    """Each point's weight is shared between its nearest bins. Points beyond the window are folded back into it."""
    ends = []
    for column, centre, length, period in zip(columns, centres, lengths, points.domain.period, strict=True):
        places = (column - centre) * (bins / length) + (bins - 1) / 2
        below = np.floor(places)
        table = np.arange(2 * bins) % bins if period else np.append(np.arange(bins), np.arange(bins)[::-1])
        first, share = below.astype(np.int64), places - below
        ends.append([(table[first & (2 * bins - 1)], 1 - share), (table[(first + 1) & (2 * bins - 1)], share)])
    corners = [(cells, shares * points.shares) for cells, shares in ends[0]]
    for other in ends[1:]:
        corners = [(cells * bins + more, shares * part) for cells, shares in corners for more, part in other]
    return np.sum([np.bincount(*corner, bins ** len(ends)) for corner in corners], axis=0).reshape((bins,) * len(ends))


class _Spectrum:
    """Frequencies that rounding the data to `steps` has made up are left out."""

    def __init__(self, masses: NDArray, periodic: NDArray, steps: NDArray, size: float) -> None:
        from scipy import fft

        self._size, self._d, self._squares, bins = size, masses.ndim, [], len(masses)
        for k in range(masses.ndim):
            masses = (fft.fft if periodic[k] else fft.dct)(masses, axis=k, norm="ortho") * math.sqrt(bins)
            frequencies = math.pi * (2 * np.abs(fft.fftfreq(bins, 1 / bins)) if periodic[k] else np.arange(bins))
            kept = frequencies.argsort(kind="stable")[: np.count_nonzero(frequencies * steps[k] < _NYQUIST)]
            # Sharing between bins is a blur, which is undone.
            blur = np.sinc(frequencies[kept] / (2 * math.pi * bins)) ** 2
            masses = masses.take(kept, axis=k) / blur.reshape(-1, *[1] * (masses.ndim - 1 - k))
            self._squares.append(np.square(frequencies[kept]))
        self._power = np.square(np.abs(masses))

    def _roughness(self, orders: tuple[int, ...], time: float) -> float:
        """The integral of the squared derivative of those orders of the estimate at this time."""
        near = [squares[: squares.searchsorted(80 / time)] for squares in self._squares]
        result = self._power[tuple(slice(len(squares)) for squares in near)]
        for squares, order in zip(near, orders, strict=True):
            result = np.einsum("i...,i->...", result, squares**order * np.exp(-time * squares))
        return max(float(result), 1e-100)

    def curvatures(self, time: float) -> list[float]:
        """The roughnesses of order two, each at the time that those of the order above call for."""
        d, highest = self._d, _SETTINGS[self._d][3]

        @functools.cache
        def roughness(orders: tuple[int, ...]) -> float:
            if (total := sum(orders)) == highest:
                return self._roughness(orders, time)
            above = sum(roughness(tuple(r + (j == k) for j, r in enumerate(orders))) for k in range(d))
            at_zero = math.prod(math.prod(range(1, 2 * r, 2)) / math.sqrt(2 * math.pi) for r in orders)
            constant = 2 * (1 + 2 ** -(total + d / 2)) / 3
            return self._roughness(orders, (constant * at_zero / self._size / above) ** (2 / (d + 2 + 2 * total)))

        return [roughness(orders) for orders in ([(2,)] if d == 1 else [(2, 0), (0, 2), (1, 1)])]

    def excess(self, log_width: float) -> float:
        """By how much, in logs, a width is above the best one that it leads to."""
        d, curvatures = self._d, self.curvatures(math.exp(2 * log_width))
        laplacian = sum(curvatures) + sum(curvatures[2:])
        return log_width - math.log(d / (4 * math.pi) ** (d / 2) / self._size / laplacian) / (d + 4)

    def widths(self, log_width: float) -> NDArray:
        if self._d == 1:
            return np.exp([log_width])
        *own, mixed = self.curvatures(math.exp(2 * log_width))
        ratio = np.divide(own[::-1], own) ** 0.75
        return (ratio / (4 * math.pi * self._size * (mixed + math.sqrt(math.prod(own))))) ** (1 / 6)


def _root(spectrum: _Spectrum, least: float, widest: bool) -> float | None:
    """The narrowest root from the width `least` up, or the widest."""
    from scipy.optimize import brentq

    excess, widths = functools.cache(spectrum.excess), np.arange(math.log(least), math.log(_WIDEST), 0.25)
    for below, above in list(itertools.pairwise(widths))[:: -1 if widest else 1]:
        if excess(below) < 0 <= excess(above):
            return float(brentq(excess, below, above, xtol=1e-8))
    return None


def improved_sheather_jones(points: Prepared) -> Bandwidth:
    (low, high, period), size, steps, d = points.domain, points.problem.size, 2 * points.floor, len(points.cap)
    bins, most_bins, padding, _ = _SETTINGS[d]
    columns = [column if period[k] else _close_gaps(column, steps[k]) for k, column in enumerate(points.x.T)]
    first, last = np.array([(column.min(), column.max()) for column in columns]).T
    # The spectrum is that of points mirrored at the window's sides, so a wall is where the window ends.
    below, above = np.minimum(np.abs(points.sample.points.box - [low, high]), (last - first) * padding)
    centres = (first - below) / 2 + (last + above) / 2
    lengths = np.where(period > 0, period, last - first + below + above)
    for _ in range(10):
        spectrum = _Spectrum(_binned(points, columns, centres, lengths, bins), period > 0, steps / lengths, size)
        finest, rounded = _RESOLVED / bins, float((steps / lengths).min())
        # Rows that repeat make narrow roots of their own.
        least = max(finest, rounded / 8 if points.rounded.any() else rounded)
        root = _root(spectrum, least, widest=rounded > 0)
        if rounded < finest and (root is None or not rounded) and spectrum.excess(math.log(finest)) >= 0:
            # The root is finer than the bins. With heavy tails, a part of the range has to do.
            if bins < most_bins:
                bins = min(bins * (4 if len(steps) > 1 else 8), most_bins)
            else:
                quartiles = np.quantile(columns, [0.25, 0.5, 0.75], axis=1, method="lower")
                loose = lengths / np.maximum(quartiles[2] - quartiles[0], 1e-15 * lengths)
                # The axis that outliers stretch the most shrinks first.
                centres, lengths = quartiles[1], lengths / np.where(loose > loose.max() / 8, 8, 1)
            continue
        if root is not None:
            widths = spectrum.widths(root) * lengths
            if ((widths >= steps) | points.rounded).all():
                # A few rounded values have too short a spectrum to hold a width down.
                return Bandwidth(np.where(points.rounded, np.minimum(widths, 1), widths))
        elif points.rounded.all() and spectrum.excess(math.log(least)) >= 0:
            return Bandwidth(points.floor)
        elif np.isfinite(points.cap).all() and spectrum.excess(math.log(_WIDEST)) < 0:
            return Bandwidth(points.cap)
        break
    if ((scott := np.full(d, FACTORS["scott"](size, d))) > points.floor).any():
        warn("bw='isj' finds no width for these points, which are few or repeat. Scott's rule is used instead.")
    return Bandwidth(scott)
