"""Stretches of values with no long gap, so that regular nodes need not span the gaps."""

import numpy as np
from numpy.typing import NDArray


def stretches(values: NDArray, gap: float) -> tuple[NDArray, NDArray]:
    """The first and the last value of each, in order. They are over `gap` apart."""
    values = np.sort(values)
    breaks = np.flatnonzero(np.diff(values) > gap)
    return values[np.append(0, breaks + 1)], values[np.append(breaks, -1)]
