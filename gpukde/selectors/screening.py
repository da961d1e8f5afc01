"""Finds what would mislead a selector in each column: rounding, point masses, outliers and fill values.

The rules compare gaps with gaps and counts with counts, so they follow any change of units or origin.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.reductions import fetch, run_sums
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
    kept: Array | None


class _Tally(NamedTuple):
    """The least of each run of tied values, in order, with the observations and the weight that each run holds."""

    values: Array
    counts: Array
    weights: Array


def _run_starts(differs: Array) -> Array:
    """Where runs begin, given where each value differs from the one before."""
    xp = namespace(differs)
    return xp.flatnonzero(xp.concatenate([xp.ones(1, bool), differs]))


def _steps(ranked: Array) -> Array | None:
    """Where sorted values differ, or None if they all do.

    Arithmetic on rounded values leaves them tied but for their last digits.
    """
    xp, n = namespace(ranked), len(ranked)
    gaps, marks = xp.diff(ranked), to_host(ranked[np.append(np.arange(9) * (n - 1) // 8, n // 2)])
    eighth = float(np.median(np.diff(marks[:9])))
    noise = eighth * 1e-3 / n if eighth > 1e-14 * abs(marks[9]) else 1e-14 * abs(ranked[1:])
    differing, clear, wide = fetch(*(xp.count_nonzero(gaps > least) for least in (0.0, noise, 100 * noise)))
    # Such gaps stand apart from all others. Where values are merely crowded, there are gaps of every size.
    if differing - clear > 10 * (clear - wide):
        return gaps > noise
    return None if differing == n - 1 else gaps > 0


def _tally(column: Array, weights: Array | None, counts: Array | None) -> _Tally:
    xp, order = namespace(column), None if weights is None else sorting_order(column)
    ranked = xp.sort(column) if order is None else column[order]
    if (steps := _steps(ranked)) is None:
        rows = xp.broadcast_to(xp.ones(1, np.int64), (len(column),)) if counts is None else counts[order]
        return _Tally(ranked, rows, rows if weights is None else weights[order])
    starts = _run_starts(steps)
    rows = xp.diff(starts, append=len(column)) if counts is None else run_sums(counts[order], starts)
    return _Tally(ranked[starts], rows, rows if weights is None else run_sums(weights[order], starts))


def _spikes(counts: Array, least: float) -> tuple[Array, Array]:
    """The values that occur at `least` so often, and far more often than those around them; and how often those do."""
    xp = namespace(counts)
    if not len(often := xp.flatnonzero(counts >= least)):
        return often, counts[:0]
    around = often[:, None] + xp.asarray(_NEIGHBOURS)
    within = around.clip(0, len(counts) - 1)
    neighbours = xp.where(around == within, counts[within], 1)
    # One of the six nearest may be a spike too, and two of the twelve nearest.
    usual = xp.maximum(xp.sort(neighbours[:, :6], axis=1)[:, -2], xp.sort(neighbours, axis=1)[:, -3])
    spiked = xp.flatnonzero((usual == 1) | (counts[often] > 3 * usual + 6 * xp.sqrt(usual - 1)))
    return often[spiked], usual[spiked]


def _quantile_places(totals: Array, count: int) -> Array:
    """Where running `totals` pass evenly spaced shares. The offset keeps those clear of whole counts."""
    return totals.searchsorted((namespace(totals).arange(count) + 0.5 + 1e-7) * (totals[-1] / count))


def _bulk(values: Array, counts: Array) -> tuple[slice, float]:
    """The shortest stretch that holds over half of the counts, with all that no far gap parts from it; and its span."""
    xp, places = namespace(values), _quantile_places(counts.cumsum(), 64)
    places, marks = to_host(xp.stack([places.astype(np.float64), values[places]]))
    spans = marks[33:] - marks[:31]
    if not spans.any():
        return slice(0, len(values)), float(values[-1] - values[0])
    shortest = np.where(spans > 0, spans, np.inf).argmin()
    bulk, last = slice(int(places[shortest]), int(places[shortest + 33]) + 1), None
    low, high = marks[shortest], marks[shortest + 33]
    while bulk != last:
        # A gap is far if it is over twice the span. Among a few values, longer ones come by chance.
        reach = (high - low) * (2 + 100 / (bulk.stop - bulk.start) ** 1.5)
        limits = xp.asarray(np.array([low - reach, high + reach]))
        start, stop = values.searchsorted(limits[0]), values.searchsorted(limits[1], "right")
        start, stop, low, high = fetch(start, stop, values[start], values[stop - 1])
        bulk, last = slice(int(start), int(stop)), bulk
    return bulk, high - low


def _in_clusters(values: Array, counts: Array, weights: Array) -> Array:
    """Which values are in the bulk, or in a cluster beyond it."""
    inside, loose = namespace(values).zeros((2, len(values)), bool)
    pending, main_span, any_loose = [slice(0, len(values))], None, False
    while pending:
        part = pending.pop()
        found, span = _bulk(values[part], counts[part])
        bulk, distinct = slice(part.start + found.start, part.start + found.stop), found.stop - found.start
        if main_span is None:
            inside[bulk], main_span = True, span
        elif distinct >= _MANY_VALUES and span <= _CLUSTER_SPAN * main_span:
            inside[bulk] = True
        elif distinct > 2:
            loose[bulk] = any_loose = True
        sides = slice(part.start, bulk.start), slice(bulk.stop, part.stop)
        pending += [side for side in sides if side.stop - side.start > 2]
    return inside | loose if any_loose and weights[loose].sum() >= _CLUSTER_SHARE * weights.sum() else inside


def _local_scale(values: Array, weights: Array, n: float) -> float:
    """Infinite where there are too few values to tell."""
    if n < 2 * _MANY_VALUES:
        return math.inf
    quantiles, step = to_host(values[_quantile_places(weights.cumsum(), 128)]), 16 if n < 200 else 4
    return float(np.median(quantiles[step:] - quantiles[:-step])) * 128 / step / 3


@np.errstate(over="ignore", invalid="ignore")
def screen(column: Array, weights: Array | None = None, counts: Array | None = None, masses: bool = True) -> Screened:
    """Weighted rows may stand for `counts` of observations. Point masses are left out only if `masses` is set."""
    xp, n = namespace(column), len(column) if counts is None else float(counts.sum())
    values, counts, held = _tally(column, weights, counts)
    spikes, usual = _spikes(counts, min(max(1 + 0.6 * math.sqrt(n), 4), 10))
    if len(spikes) > 2 and xp.count_nonzero(usual == 1) > 2:
        # A part of the rows was rounded. Taking only its larger heaps would leave steps in the density.
        spikes, usual = _spikes(counts, 2)
    level, level_weights = counts, held
    if len(spikes):
        level, level_weights = counts.astype(np.float64), held.astype(np.float64)
        level[spikes] = usual
        level_weights[spikes] *= usual / counts[spikes]
    kept = inside = _in_clusters(values, level, level_weights)
    count = int(xp.count_nonzero(inside))
    if len(spikes) and masses and count - xp.count_nonzero(inside[spikes]) >= _MANY_VALUES:
        # Among well-filled rounded values a hole would mislead as a spike does, so the spike is only levelled.
        kept = inside.astype(np.float64)
        kept[spikes] *= xp.where(usual**2 > max(n / 10, 1), usual / counts[spikes], 0.0)
    by_row, distinct = None, values if count == len(values) else values[inside]
    if count < len(values) or (kept is not inside and kept.min() < 1):
        changes, rest = _run_starts(kept[1:] != kept[:-1]), xp.flatnonzero(kept)
        by_row = kept[changes][values[changes].searchsorted(column, "right") - 1].astype(np.float64)
        values, counts, held = values[rest], (counts * kept)[rest], (held * kept)[rest]
        n = float(counts.sum())
    # In a long column, a few ties come by chance. Weights on evenly spaced values stand for ties.
    spacing, rounded, tied = 0.0, False, len(values) < 0.999 * n
    if len(distinct) > 1 and (tied or (weights is not None and weights.min() < weights.max())):
        gaps = xp.diff(distinct)
        median = float(xp.median(gaps))
        even = int(xp.count_nonzero(abs(gaps - median) < median / 10)) > max(len(gaps) / 2, 1)
        spacing, rounded = median * (tied or even), even or (tied and len(gaps) < 5 * _MANY_VALUES)
    return Screened(spacing, rounded, max(_local_scale(values, held, n), spacing), by_row)


def kept_shares(columns: Sequence[Screened]) -> Array | None:
    """Of each row's weight, by all of its columns. None stands for all of every row."""
    shares = [column.kept for column in columns if column.kept is not None]
    return reduce(operator.mul, shares) if shares else None
