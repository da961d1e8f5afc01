"""Reads `bounds` and `period`, and any argument that names columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import Data
from gpukde.interop.dates import as_objects, is_time, span_days
from gpukde.interop.geometry import COLUMNS
from gpukde.interop.libraries import is_instance
from gpukde.interop.options import number


def items(value: Any) -> list | None:
    """None for a single value."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "Mm":
        value = as_objects(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else None


def for_each(value: Any, count: int) -> list:
    """Its items, or so many times a single value."""
    if (given := items(value)) is not None:
        return given
    return [value.item() if hasattr(value, "item") and not is_time(value) else value] * count


def labelled(value: Any, names: tuple | None) -> Any:
    """A pandas series that has the columns' names as its labels, as `frame.std()` does, is a mapping."""
    is_series = names and is_instance(value, "pandas", "Series") and all(isinstance(key, str) for key in value.index)
    return value.to_dict() if is_series and names and set(value.index) == set(names) else value


def by_column(value: Any, name: str, names: tuple | None, d: int) -> Any:
    """A mapping from column names, or without those from positions, as a list with None for the other columns."""
    if not isinstance(value := labelled(value, names), Mapping):
        return value
    keys = names or range(d)
    if "geometry" in value and "geometry" not in keys and keys[:2] == COLUMNS:
        value = dict.fromkeys(COLUMNS, value["geometry"]) | {key: value[key] for key in value if key != "geometry"}
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"{name} names {unknown}, but the columns of points are {list(keys)}.")
    return [value.get(key) for key in keys]


def length(value: Any, name: str, is_span: bool) -> float:
    """A number, or on an axis of time the days in a span."""
    return span_days(value, name) if is_span else number(value, name)


def read_bounds(bounds: Any, data: Data) -> list[tuple[float, float]]:
    """For each column, in the data's units."""
    d = data.d
    pairs = [None] * d if bounds is None else items(by_column(bounds, "bounds", data.names, d))
    if pairs is not None and d == 1 and len(pairs) == 2 and all(items(end) is None for end in pairs):
        pairs = [pairs]
    ends = [[None, None] if pair is None else items(pair) for pair in pairs or ()]
    if len(ends) != d or any(pair is None or len(pair) != 2 for pair in ends):
        raise ValueError(
            f"bounds must have one (low, high) pair for each of the {d} columns of points, with None for an open end, "
            f"not {bounds!r}.{data.hint}"
        )

    def wall(k: int, end: Any, open_end: float) -> float:
        if end is None:
            return open_end
        clock = data.coordinates.clock(k)
        return number(end, "a bound") if clock is None else float(clock.days(np.array([end], object), "a bound")[0])

    walls = [(wall(k, low, -math.inf), wall(k, high, math.inf)) for k, (low, high) in enumerate(filter(None, ends))]
    if not all(low < high for low, high in walls):
        raise ValueError(f"each pair in bounds must have low < high, not {bounds!r}.")
    return walls


def _read_period(period: Any, data: Data) -> list[float]:
    given, d = for_each(by_column(period, "period", data.names, data.d), data.d), data.d
    if len(given) != d:
        raise ValueError(f"period must be a number, or {d} of them with None for axes that do not wrap.{data.hint}")
    periods = [
        each if each is None else length(each, "period", bool(data.coordinates.clock(k)))
        for k, each in enumerate(given)
    ]
    if not all(value is None or 0 < value < math.inf for value in periods):
        raise ValueError(f"period must be positive and finite, or None for an axis that does not wrap, not {period!r}.")
    return [value or 0.0 for value in periods]


def read_domain(bounds: Any, period: Any, data: Data) -> Domain | None:
    """In the engine's coordinates, or None if every axis is open."""
    if bounds is None and period is None:
        return None
    coordinates, walls, periods = (
        data.coordinates,
        np.array(read_bounds(bounds, data)),
        np.array(_read_period(period, data)),
    )
    if len(both := np.flatnonzero((periods > 0) & np.isfinite(walls).any(axis=1))):
        raise ValueError(f"axis {both[0]} has both bounds and a period. Pass None for it in one of them.")
    for k in coordinates.logs:
        if periods[k]:
            raise ValueError(f"axis {k} has both a transform and a period. Pass None for it in one of them.")
        walls[k] = coordinates.scaled(k, walls[k])
    if periods[:2].any() or np.isfinite(walls[:2]).any():
        coordinates.refuse_sphere("bounds or a period for longitude or latitude", "Give them only for further columns.")
    for k in np.flatnonzero(periods).tolist():
        # A period of time starts in step with the first midnight.
        start = 0 - (getattr(coordinates.clock(k), "origin", None) or 0) % 1 % periods[k]
        walls[k] = start, start + periods[k]
    columns = [0] * coordinates.extra + list(range(data.d))
    domain = Domain(walls[columns, 0], walls[columns, 1], periods[columns])
    return domain if domain.axes else None
