"""Stretches of values with no long gap, so that regular nodes need not span the gaps."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host


def stretches(values: Array, gap: float) -> tuple[NDArray, NDArray]:
    """On the host, the first and the last value of each, in order. They are over `gap` apart."""
    xp = namespace(values)
    values = xp.sort(values)
    breaks = xp.flatnonzero(xp.diff(values) > gap)
    ends = to_host(xp.concatenate([values[:1], values[breaks + 1], values[breaks], values[-1:]]))
    return ends[: len(breaks) + 1], ends[len(breaks) + 1 :]


def covering_nodes(values: Array, step: float, reach: float) -> NDArray:
    """Places `step` apart that cover everything within `reach` of the values."""
    firsts, lasts = stretches(values, 2 * (reach + step))
    counts = np.ceil((lasts - firsts + 2 * reach) / step).astype(np.int64) + 1
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(firsts, counts) + (within * step - reach)
