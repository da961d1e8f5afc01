"""The columns of a conditional estimate: their coordinates, and their smoothing in users' terms and in ours.

Ours is a *strength*. For a continuous column it is (scale / width)^2. For a categorical one it is the factor by which
a kernel falls over one step: to another category, or along the order.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.columns import CONTINUOUS, ORDERED, UNORDERED, Column, read_columns
from gpukde.interop.dask_alignment import collect_in_order
from gpukde.interop.frames import as_frame
from gpukde.interop.options import number
from gpukde.selectors.screening import screen


class Variable(NamedTuple):
    """A categorical one has `levels` at `places`. `scale` is a continuous one's spread, or an ordered one's step."""

    name: Any
    kind: str
    scale: float = 1.0
    levels: tuple = ()
    places: NDArray | None = None

    @property
    def is_numbered(self) -> bool:
        """Whether its order is one of numbers, whose differences are then the distances."""
        numbered = self.kind == ORDERED and all(map(_is_number, self.levels))
        return numbered and np.array_equal(np.divide(self.levels, self.scale), self.places)  # type: ignore[arg-type]

    def coordinates(self, column: Column, side: str) -> NDArray:
        """NaN where a value is missing. Only a number that is ordered may be new, and only as a condition."""
        values = column.values
        if self.places is None:
            if column.kind != CONTINUOUS and not all(value is None or _is_number(value) for value in values):
                raise TypeError(f"column {self.name!r} of {side} was fitted as numbers, and now holds categories.")
            return np.array(values, np.float64)
        known = dict(zip(self.levels, self.places.tolist(), strict=True))
        labels = [None if value != value else value for value in values.tolist()]
        for label in {label for label in labels if label is not None} - set(known):
            if not (self.is_numbered and side == "x" and _is_number(label)):
                shown = ", ".join(map(repr, self.levels[:12])) + ", ..." * (len(self.levels) > 12)
                raise ValueError(
                    f"column {self.name!r} of {side} holds {label!r}, which was never seen. It has {shown}."
                )
            known[label] = label / self.scale
        return np.array([math.nan if label is None else known[label] for label in labels], np.float64)

    def steps(self) -> NDArray:
        """Between any two levels."""
        assert self.places is not None
        gaps = np.abs(self.places - self.places[:, None])
        return gaps if self.kind == ORDERED else np.minimum(gaps, 1)

    def bandwidth(self, strength: float) -> float:
        """A width, Aitchison and Aitken's lambda, or that of Li and Racine."""
        if self.kind == CONTINUOUS:
            return self.scale / math.sqrt(strength) if strength else math.inf
        others = (len(self.levels) - 1) * strength
        return strength ** (1 / self.scale) if self.kind == ORDERED else others / (1 + others)

    def strength(self, bandwidth: Any, side: str) -> float:
        value, count = number(bandwidth, f"bw[{self.name!r}]"), len(self.levels)
        if self.kind == CONTINUOUS:
            if not value > self.scale * 1e-150 or (side == "y" and value > self.scale * 1e14):
                raise ValueError(
                    f"bw[{self.name!r}] must be a positive width{' and finite' * (side == 'y')}, not {value}."
                )
            return (self.scale / value) ** 2
        most = 1 if self.kind == ORDERED else (count - 1) / count
        if not 0 <= value <= most + 1e-6:
            raise ValueError(
                f"bw[{self.name!r}] is the lambda of an {self.kind} column: from 0 to {most:g}, not {value}."
            )
        return min(value**self.scale if self.kind == ORDERED else value and value / (1 - value) / max(count - 1, 1), 1)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def describe(column: Column, side: str) -> Variable:
    """From a column with nothing missing."""
    if column.kind == CONTINUOUS:
        shares = screen(column.values, masses=side == "y").kept
        values = column.values if shares is None else column.values[shares > 0]
        # In units of the largest value, squares stay in range.
        unit = float(np.abs(values).max()) or 1.0
        spreads = (values / unit).std() * unit, np.diff(np.quantile(values, [0.25, 0.75]))[0] / 1.349
        return Variable(column.name, CONTINUOUS, float(min((s for s in spreads if s > 1e-15 * unit), default=unit)))
    seen = set(column.values.tolist())
    if column.kind == UNORDERED:
        levels = sorted(seen, key=lambda label: (not _is_number(label), label if _is_number(label) else str(label)))
        return Variable(column.name, UNORDERED, 1.0, tuple(levels), np.arange(len(levels), dtype=np.float64))
    places = np.array(column.order if all(map(_is_number, column.order)) else range(len(column.order)), np.float64)
    if not (np.isfinite(places).all() and (np.diff(places) > 0).all() and (places % 1 == 0).all()):
        places = np.arange(len(places), dtype=np.float64)
    step = float(np.diff(places).min()) if len(places) > 1 else 1.0
    # A level that has no rows is still a place to ask about, but never an outcome.
    kept = [k for k, level in enumerate(column.order) if side == "x" or level in seen]
    return Variable(column.name, ORDERED, step, tuple(column.order[k] for k in kept), places[kept] / step)


def encode(value: Any, variables: Sequence[Variable], named: bool, side: str) -> NDArray:
    """The coordinates of new rows. Columns are matched by name if they are `named` there and here."""
    value = collect_in_order(value, side)
    columns = read_columns(value, side, len(variables))
    given = {column.name: column for column in columns}
    # The name of a lone series is beside the point.
    if named and (isinstance(value, Mapping) or hasattr(as_frame(value), "columns")):
        if missing := [variable.name for variable in variables if variable.name not in given]:
            raise ValueError(f"{side} lacks the columns {missing}; it has {list(given)}.")
        columns = [given[variable.name] for variable in variables]
    if len(columns) != len(variables):
        raise ValueError(
            f"{side} must have {len(variables)} columns, as when it was fitted, not {len(columns)}. Is it transposed?"
        )
    coordinates = [variable.coordinates(column, side) for variable, column in zip(variables, columns, strict=True)]
    return np.column_stack(np.broadcast_arrays(*coordinates))
