"""Finds what would mislead a selector in each column: rounding, point masses, outliers and fill values.

The rules compare gaps with gaps and counts with counts, so they follow any change of units or origin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.engine.sorting import sorting_order

# With fewer distinct values, a column is a set of counts or codes, in which one value may well hold most rows.
_MANY_VALUES = 10
# Far values are data if they have this share of the weight, or are many and at most so many times as spread out.
_CLUSTER_SHARE, _CLUSTER_SPAN = 0.2, 10
_NEIGHBOURS = np.outer(np.arange(1, 7), [-1, 1]).ravel()


class Screened(NamedTuple):
    """What a column holds.

    `spacing` is the median gap between its distinct values if it is tied, or else zero. It is `rounded` if its ties
    come from a few or evenly spaced values, rather than from rows that repeat. `local_scale` is the standard deviation
    of a normal density that is as crowded as the column typically is, which far clusters and heavy tails hardly move.
    `kept` is the share of each row's weight that a selector should see, or None for all.
    """

    spacing: float
    rounded: bool
    local_scale: float
    kept: NDArray | None


class _Tally(NamedTuple):
    """The least of each run of tied values, in order, with the observations and the weight that each run holds."""

    values: NDArray
    counts: NDArray
    weights: NDArray


def _steps(ranked: NDArray) -> NDArray:
    """Where sorted values differ. Arithmetic on rounded values leaves them tied but for their last digits."""
    gaps, n = np.diff(ranked), len(ranked)
    eighth = float(np.median(np.diff(ranked[np.arange(9) * (n - 1) // 8])))
    noise = eighth * 1e-3 / n if eighth > 1e-14 * abs(ranked[n // 2]) else 1e-14 * np.abs(ranked[1:])
    differing, clear, wide = (np.count_nonzero(gaps > least) for least in (0, noise, 100 * noise))
    # Such gaps stand apart from all others. Where values are merely crowded, there are gaps of every size.
    return gaps > (noise if differing - clear > 10 * (clear - wide) else 0)


def _tally(column: NDArray, weights: NDArray | None, counts: NDArray | None) -> _Tally:
    order = None if weights is None else sorting_order(column)
    ranked, n = np.sort(column) if order is None else column[order], len(column)
    starts = np.flatnonzero(np.append(True, _steps(ranked)))
    rows = np.diff(starts, append=n) if counts is None else np.add.reduceat(counts[order], starts)
    return _Tally(ranked[starts], rows, rows if weights is None else np.add.reduceat(weights[order], starts))


def _spikes(counts: NDArray, least: float) -> tuple[NDArray, NDArray]:
    """The values that occur at `least` so often, and far more often than those around them; and how often those do."""
    often = np.flatnonzero(counts >= least)
    around = often[:, None] + _NEIGHBOURS
    neighbours = np.where((around >= 0) & (around < len(counts)), counts.take(around, mode="clip"), 1)
    # One of the six nearest may be a spike too, and two of the twelve nearest.
    usual = np.maximum(np.sort(neighbours[:, :6], axis=1)[:, -2], np.sort(neighbours, axis=1)[:, -3])
    spiked = (usual == 1) | (counts[often] > 3 * usual + 6 * np.sqrt(usual - 1))
    return often[spiked], usual[spiked]


def _quantile_places(totals: NDArray, count: int) -> NDArray:
    """Where running `totals` pass evenly spaced shares. The offset keeps those clear of whole counts."""
    return totals.searchsorted((np.arange(count) + 0.5 + 1e-7) * (totals[-1] / count))


def _bulk(values: NDArray, counts: NDArray) -> slice:
    """The shortest stretch that holds over half of the counts, and all that no far gap parts from it."""
    places = _quantile_places(counts.cumsum(), 64)
    firsts, lasts = places[:31], places[33:]
    spans = values[lasts] - values[firsts]
    if not spans.any():
        return slice(0, len(values))
    shortest = np.where(spans > 0, spans, np.inf).argmin()
    bulk, last = slice(firsts[shortest], lasts[shortest] + 1), None
    while bulk != last:
        low, high = values[bulk][[0, -1]]
        # A gap is far if it is over twice the span. Among a few values, longer ones come by chance.
        reach = (high - low) * (2 + 100 / (bulk.stop - bulk.start) ** 1.5)
        bulk, last = slice(values.searchsorted(low - reach), values.searchsorted(high + reach, "right")), bulk
    return bulk


def _in_clusters(values: NDArray, counts: NDArray, weights: NDArray) -> NDArray:
    """Which values are in the bulk, or in a cluster beyond it."""
    inside, loose = np.zeros((2, len(values)), bool)
    pending, main_span = [slice(0, len(values))], None
    while pending:
        part = pending.pop()
        found = _bulk(values[part], counts[part])
        bulk = slice(part.start + found.start, part.start + found.stop)
        span, distinct = values[bulk.stop - 1] - values[bulk.start], bulk.stop - bulk.start
        if main_span is None:
            inside[bulk], main_span = True, span
        elif distinct >= _MANY_VALUES and span <= _CLUSTER_SPAN * main_span:
            inside[bulk] = True
        else:
            loose[bulk] = distinct > 2
        sides = slice(part.start, bulk.start), slice(bulk.stop, part.stop)
        pending += [side for side in sides if side.stop - side.start > 2]
    return inside | loose if loose.any() and weights[loose].sum() >= _CLUSTER_SHARE * weights.sum() else inside


def _local_scale(values: NDArray, weights: NDArray, n: float) -> float:
    """Infinite where there are too few values to tell."""
    if n < 2 * _MANY_VALUES:
        return math.inf
    quantiles, step = values[_quantile_places(weights.cumsum(), 128)], 16 if n < 200 else 4
    return float(np.median(quantiles[step:] - quantiles[:-step])) * 128 / step / 3


@np.errstate(over="ignore", invalid="ignore")
def screen(
    column: NDArray, weights: NDArray | None = None, counts: NDArray | None = None, masses: bool = True
) -> Screened:
    """Weighted rows may stand for `counts` of observations. Point masses are left out only if `masses` is set."""
    values, counts, held = _tally(column, weights, counts)
    n = counts.sum()
    spikes, usual = _spikes(counts, np.clip(1 + 0.6 * math.sqrt(n), 4, 10))
    if np.count_nonzero(usual == 1) > 2:
        # A part of the rows was rounded. Taking only its larger heaps would leave steps in the density.
        spikes, usual = _spikes(counts, 2)
    level, level_weights = counts, held
    if len(spikes):
        level, level_weights = counts.astype(np.float64), held.astype(np.float64)
        level[spikes] = usual
        level_weights[spikes] *= usual / counts[spikes]
    kept = inside = _in_clusters(values, level, level_weights)
    if len(spikes) and masses and np.count_nonzero(inside) - np.count_nonzero(inside[spikes]) >= _MANY_VALUES:
        # Among well-filled rounded values a hole would mislead as a spike does, so the spike is only levelled.
        kept = inside.astype(np.float64)
        kept[spikes] *= np.where(usual**2 > max(n / 10, 1), usual / counts[spikes], 0)
    by_row, distinct = None, values if inside.all() else values[inside]
    if kept.min() < 1:
        changes = np.flatnonzero(np.append(True, kept[1:] != kept[:-1]))
        by_row = kept[changes][values[changes].searchsorted(column, "right") - 1].astype(np.float64)
        values, counts, held = values[kept > 0], (counts * kept)[kept > 0], (held * kept)[kept > 0]
        n = counts.sum()
    # In a long column, a few ties come by chance. Weights on evenly spaced values stand for ties.
    spacing, rounded, tied = 0.0, False, len(values) < 0.999 * n
    if len(distinct) > 1 and (tied or (weights is not None and weights.min() < weights.max())):
        gaps = np.diff(distinct)
        median = float(np.median(gaps))
        even = int(np.count_nonzero(np.abs(gaps - median) < median / 10)) > max(len(gaps) / 2, 1)
        spacing, rounded = median * (tied or even), even or (tied and len(gaps) < 5 * _MANY_VALUES)
    return Screened(spacing, rounded, max(_local_scale(values, held, n), spacing), by_row)


def kept_shares(columns: Sequence[Screened]) -> NDArray | None:
    """Of each row's weight, by all of its columns. None stands for all of every row."""
    shares = [column.kept for column in columns if column.kept is not None]
    return np.prod(shares, axis=0) if shares else None
