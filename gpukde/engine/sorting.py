"""Sorting on the host, in steps that are short enough for Ctrl-C."""

from numpy.typing import NDArray

from gpukde.engine import tuning


def sorting_order(values: NDArray) -> NDArray:
    """As `argsort`, with NaN last."""
    if len(values) <= tuning.SORT_ROWS:
        return values.argsort()
    order = values.argpartition(half := len(values) // 2)
    for part in (order[:half], order[half:]):
        part[:] = part[sorting_order(values[part])]
    return order
