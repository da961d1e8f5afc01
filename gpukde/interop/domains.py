"""Reads `bounds` and `period`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import Data
from gpukde.interop.options import number


def _items(value: Any) -> list | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else None


def _read_bounds(bounds: Any, d: int, hint: str) -> list[tuple[float, float]]:
    pairs = [None] * d if bounds is None else _items(bounds)
    if pairs is not None and d == 1 and len(pairs) == 2 and all(_items(end) is None for end in pairs):
        pairs = [pairs]
    ends = [[None, None] if pair is None else _items(pair) for pair in pairs or ()]
    if len(ends) != d or any(pair is None or len(pair) != 2 for pair in ends):
        raise ValueError(
            f"bounds must have one (low, high) pair for each of the {d} columns of points, with None for an open end, "
            f"not {bounds!r}.{hint}"
        )
    walls = [
        (-math.inf if low is None else number(low, "a bound"), math.inf if high is None else number(high, "a bound"))
        for low, high in filter(None, ends)
    ]
    if not all(low < high for low, high in walls):
        raise ValueError(f"each pair in bounds must have low < high, not {bounds!r}.")
    return walls


def _read_period(period: Any, d: int, hint: str) -> list[float]:
    given = _items(period)
    if given is None:
        given = [period.item() if hasattr(period, "item") else period] * d
    if len(given) != d:
        raise ValueError(f"period must be a number, or {d} of them with None for axes that do not wrap.{hint}")
    if not all(value is None or 0 < number(value, "period") < math.inf for value in given):
        raise ValueError(f"period must be positive and finite, or None for an axis that does not wrap, not {period!r}.")
    return [float(value or 0) for value in given]


def _by_axis(value: Any, name: str, data: Data) -> Any:
    """A mapping from column names, or without those from positions, as a list."""
    if not isinstance(value, Mapping):
        return value
    keys = data.names or range(data.table.d)
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"{name} names {unknown}, but the columns of points are {list(keys)}.")
    return [value.get(key) for key in keys]


def read_domain(bounds: Any, period: Any, data: Data) -> Domain | None:
    """None if every axis is open."""
    if bounds is None and period is None:
        return None
    bounds, period, d, hint = (
        _by_axis(bounds, "bounds", data),
        _by_axis(period, "period", data),
        data.table.d,
        data.hint,
    )
    (low, high), periods = np.array(_read_bounds(bounds, d, hint)).T, np.array(_read_period(period, d, hint))
    if len(both := np.flatnonzero((periods > 0) & (np.isfinite(low) | np.isfinite(high)))):
        raise ValueError(f"axis {both[0]} has both bounds and a period. Pass None for it in one of them.")
    domain = Domain(np.where(periods > 0, 0, low), np.where(periods > 0, periods, high), periods)
    return domain if domain.axes else None
