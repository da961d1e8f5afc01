"""Stretches of values with no long gap, so that regular nodes need not span the gaps."""

import numpy as np
from numpy.typing import NDArray


def stretches(values: NDArray, gap: float) -> tuple[NDArray, NDArray]:
    """The first and the last value of each, in order. They are over `gap` apart."""
    values = np.sort(values)
    breaks = np.flatnonzero(np.diff(values) > gap)
    return values[np.append(0, breaks + 1)], values[np.append(breaks, -1)]


def covering_nodes(values: NDArray, step: float, reach: float) -> NDArray:
    """Places `step` apart that cover everything within `reach` of the values."""
    firsts, lasts = stretches(values, 2 * (reach + step))
    counts = np.ceil((lasts - firsts + 2 * reach) / step).astype(np.int64) + 1
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(firsts, counts) + (within * step - reach)
