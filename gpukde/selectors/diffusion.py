"""The improved Sheather-Jones selector of Botev, Grotowski and Kroese (2010), in one and two dimensions.

It works on the power spectrum of the points in a window, whose sides are the units of length. A time t is the square
of a width.
"""

import functools
import itertools
import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.notices import warn
from gpukde.backend.reductions import fetch, sums_by_key
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.stretches import stretches
from gpukde.selectors.preparation import Prepared
from gpukde.selectors.rules import FACTORS

# For each dimension: the first and the most bins on an axis, the padding of the range, and the highest order.
_SETTINGS = {1: (1 << 14, 1 << 20, 0.1, 7), 2: (1 << 9, 1 << 11, 0.25, 5)}
# The narrowest root, in bins, that binning does not distort, and the widest root of all.
_RESOLVED, _WIDEST = 2.0, math.sqrt(0.1)
# Radians a step, from which on a frequency is made by the rounding.
_NYQUIST = math.pi * (1 - 1e-6)
_GAP_SAMPLE = 1 << 14
# So many frequencies stand in for each octave but the lowest ones.
_OCTAVE_NODES = 16


def _close_gaps(column: Array, step: float) -> Array:
    """Shorten the gaps that are longer than all shorter ones together, and which would only stretch the window."""
    xp, ends = namespace(column), [column.min()[None], column.max()[None]]
    # The gaps in a sample only get shorter among all the points, and those usually show that none is so long.
    for values in (xp.concatenate([column[:: len(column) // _GAP_SAMPLE + 1], *ends]), column):
        gaps = xp.diff(xp.sort(values))
        long = gaps > (ends[1] - ends[0]) * 1e-3
        if gaps.max() <= xp.where(long, 0.0, gaps).sum():
            return column
    ordered = np.sort(to_host(gaps[long]))
    short_sum, count = fetch(gaps[~long].sum(), xp.count_nonzero(gaps > step / 100))
    shorter = short_sum + np.append(0, ordered[:-1].cumsum())
    many = count - len(ordered) + np.arange(len(ordered)) >= 10
    if not (stretched := many & (ordered > shorter)).any():
        return column
    longest = shorter[stretched.argmax()] / 2
    firsts, lasts = stretches(column, 2 * longest)
    spans = lasts - firsts + longest
    starts, offsets = xp.asarray(firsts), xp.asarray(spans.cumsum() - spans)
    run = starts.searchsorted(column, "right") - 1
    closed = (column - starts[run]) + offsets[run]
    return _close_gaps(closed, step)


def _binned(points: Prepared, columns: list[Array], centres: NDArray, lengths: NDArray, bins: int) -> Array:
    """Each point's weight is shared between its nearest bins. Points beyond the window are folded back into it."""
    xp, ends = points.sample.xp, []
    for column, centre, length, period in zip(columns, centres, lengths, points.domain.period, strict=True):
        places = (column - centre) * (bins / length) + (bins - 1) / 2
        below = xp.floor(places)
        table = xp.concatenate([order := xp.arange(bins), order if period else order[::-1]])
        first, share = below.astype(np.int64), places - below
        ends.append([(table[first & (2 * bins - 1)], 1 - share), (table[(first + 1) & (2 * bins - 1)], share)])
    corners = [(cells, shares * points.shares) for cells, shares in ends[0]]
    for other in ends[1:]:
        corners = [(cells * bins + more, shares * part) for cells, shares in corners for more, part in other]
    masses = functools.reduce(xp.add, (sums_by_key(*corner, bins ** len(ends)) for corner in corners))
    return masses.reshape((bins,) * len(ends))


def _transformed(masses: Array, periodic: bool, step: float) -> tuple[Array, Array]:
    """Along the last axis, the cosine or Fourier transform without binning's blur, and its frequencies in order.

    Those that rounding the data to `step` has made up are left out.
    """
    xp, bins = namespace(masses), masses.shape[-1]
    harmonics = math.ceil(_NYQUIST / step / math.pi / (1 + periodic)) if step * bins > _NYQUIST / 8 else bins
    order = xp.arange(min(2 * harmonics - 1 if periodic else harmonics, bins))
    if periodic:
        signed = xp.where(order % 2 == 1, (order + 1) // 2, -order // 2)
        frequencies, waves = 2 * math.pi * abs(signed), xp.fft.fft(masses).take(signed % bins, axis=-1)
    else:
        # Makhoul's order of the bins makes the cosine transform a Fourier transform of the same length.
        frequencies, woven = math.pi * order, xp.concatenate([masses[..., ::2], masses[..., ::-2]], axis=-1)
        waves = (xp.fft.fft(woven)[..., : len(order)] * (math.sqrt(2) * xp.exp(frequencies * (-0.5j / bins)))).real
        waves[..., 0] /= math.sqrt(2)
    return waves / xp.sinc(frequencies / (2 * math.pi * bins)) ** 2, frequencies


def _condensed(power: Array, frequencies: Array) -> tuple[Array, Array]:
    """Along the last axis, the power at a few frequencies that gives the same sums of smooth functions."""
    xp, size, count = namespace(power), _OCTAVE_NODES, len(frequencies)
    octaves = [slice(size << k, size << k + 1) for k in range(1, ((count - 1) // size).bit_length())]
    if not octaves:
        return power, frequencies
    # Octave k runs from 2 to 4 times its unit.
    exact, units = slice(2 * size), [math.pi * octave.start / 2 for octave in octaves]
    places = [frequencies[octave] / unit - 3 for octave, unit in zip(octaves, units, strict=True)]
    polynomials, twice = xp.ones((size, count)), 2 * xp.concatenate([xp.zeros(2 * size), *places])
    polynomials[1] = twice / 2
    for degree in range(2, size):
        polynomials[degree] = twice * polynomials[degree - 1] - polynomials[degree - 2]
    # From the sums of those Chebyshev polynomials to the weights of their nodes.
    degrees, angles = np.arange(size)[:, None], (np.arange(size) + 0.5) * (math.pi / size)
    to_nodes = xp.asarray(np.cos(degrees * angles) * np.minimum(degrees + 1, 2) / size)
    powers = [power[..., octave] @ polynomials[:, octave].T @ to_nodes for octave in octaves]
    nodes = xp.asarray(np.outer(units, 3 + np.cos(angles)).ravel())
    return xp.concatenate([power[..., exact], *powers], axis=-1), xp.concatenate([frequencies[exact], nodes])


class _Spectrum:
    """It is worked out where the masses are, and comes to the host in a few numbers for each octave."""

    def __init__(self, masses: Array, periodic: NDArray, steps: NDArray, size: float) -> None:
        self._size, self._d, self._squares, frequencies = size, masses.ndim, [], {}
        # A cosine transform needs real numbers, so it comes first.
        for k in np.argsort(periodic).tolist():
            waves, frequencies[k] = _transformed(masses.swapaxes(k, -1), bool(periodic[k]), float(steps[k]))
            masses = waves.swapaxes(k, -1)
        power = abs(masses) ** 2
        for k in range(self._d):
            power, nodes = _condensed(power.swapaxes(k, -1), frequencies[k])
            power = power.swapaxes(k, -1)
            self._squares.append(np.square(to_host(nodes)))
        self._power = to_host(power)

    def _roughness(self, orders: tuple[int, ...], time: float) -> float:
        """The integral of the squared derivative of those orders of the estimate at this time."""
        result = self._power
        for squares, order in zip(self._squares, orders, strict=True):
            result = np.einsum("i...,i->...", result, squares**order * np.exp(-np.minimum(time * squares, 600)))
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
        *pure, mixed = self.curvatures(math.exp(2 * log_width))
        ratio = np.divide(pure[::-1], pure) ** 0.75
        return (ratio / (4 * math.pi * self._size * (mixed + math.sqrt(math.prod(pure))))) ** (1 / 6)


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
    # CuPy reduces a strided array with one block of threads.
    columns = list(points.sample.xp.ascontiguousarray(points.x.T))
    columns = [column if period[k] else _close_gaps(column, steps[k]) for k, column in enumerate(columns)]
    first, last = fetch(*(end for column in columns for end in (column.min(), column.max()))).reshape(d, 2).T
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
                ranks = np.arange(1, 4) * (len(points.x) - 1) // 4
                quartiles = np.array([to_host(points.sample.xp.sort(column)[ranks]) for column in columns]).T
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
