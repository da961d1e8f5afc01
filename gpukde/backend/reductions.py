"""Summaries of arrays of NumPy or CuPy, for which the two libraries need different calls.

Each number that leaves a GPU costs a wait, so those that are needed together are fetched together.
"""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host


def fetch(*numbers: Array) -> NDArray:
    """The results of some reductions, as one array on the host."""
    xp = namespace(numbers[0])
    return np.array(numbers) if xp is np else xp.stack(numbers).get()


def dot(a: Array, b: Array) -> Array:
    """The sum of products, without the threads of BLAS or the start of cuBLAS."""
    return np.einsum("i,i", a, b) if namespace(a) is np else (a * b).sum()


def weighted_mean(values: Array, w: Array | None) -> Array:
    return values.mean() if w is None else (values * w).sum() / w.sum()


def extremes(values: Array) -> tuple[float, float]:
    """The least and the largest of those that are not NaN, or (inf, -inf) if there are none."""
    xp = namespace(values)
    if not values.size:
        return np.inf, -np.inf
    if xp is np:
        ends = np.fmin.reduce(values, None, initial=np.inf), np.fmax.reduce(values, None, initial=-np.inf)
    else:
        ends = fetch(xp.fmin(values, np.inf).min(), xp.fmax(values, -np.inf).max())  # type: ignore[assignment]
    return float(ends[0]), float(ends[1])


def values_at_shares(values: Array, shares: NDArray, w: Array | None) -> NDArray:
    """On the host, the least values at or below which lie those shares of the weight."""
    xp, last = namespace(values), len(values) - 1
    if xp is np:
        return np.quantile(values, shares, weights=w, method="inverted_cdf")
    if w is None:
        return to_host(xp.sort(values)[np.ceil(shares * len(values) - 1).astype(np.int64).clip(0, last)])
    order = values.argsort()
    totals = w[order].cumsum()
    return to_host(values[order[totals.searchsorted(xp.asarray(shares) * totals[-1]).clip(0, last)]])


def distinct_rows(x: Array) -> tuple[Array, Array]:
    """In order, and each row's place among them."""
    xp = namespace(x)
    if xp is np:
        distinct, places = np.unique(x, axis=0, return_inverse=True)
        return distinct, places.ravel()
    # CuPy's unique compares rows one pair at a time in Python.
    order = xp.lexsort(xp.ascontiguousarray(x.T[::-1]))
    ranked, firsts, places = x.take(order, axis=0), xp.ones(len(x), bool), xp.empty(len(x), np.int64)
    firsts[1:] = (ranked[1:] != ranked[:-1]).any(axis=1)
    places[order] = firsts.cumsum() - 1
    return ranked[firsts], places


def sums_by_key(keys: Array, values: Array, size: int) -> Array:
    """The sum of the values for each of `size` keys."""
    xp = namespace(values)
    if xp is np:
        return np.bincount(keys, values, size)
    # CuPy's bincount waits twice to check the keys.
    xp.add.at(sums := xp.zeros(size), keys, values)
    return sums


def run_sums(values: Array, starts: Array) -> Array:
    """The sums of the runs that begin at `starts`, the first of which is zero."""
    xp = namespace(values)
    if xp is np:
        return np.add.reduceat(values, starts)
    # CuPy's reduceat takes differences of running sums, which lose a light run beside a heavy one.
    return sums_by_key(starts.searchsorted(xp.arange(len(values)), "right") - 1, values, len(starts))
