"""Sorting, on the host in steps that are short enough for Ctrl-C."""

import numpy as np

from gpukde.backend.arrays import Array, namespace
from gpukde.engine import tuning


def sorting_order(values: Array) -> Array:
    """As `argsort`, with NaN last."""
    if len(values) <= tuning.SORT_ROWS or namespace(values) is not np:
        return values.argsort()
    order = values.argpartition(half := len(values) // 2)
    for part in (order[:half], order[half:]):
        part[:] = part[sorting_order(values[part])]
    return order
