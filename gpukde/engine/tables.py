"""What the engine reads: tables of rows, and locations that may be a grid."""

import functools
import math
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.engine.products.tuning import PRODUCT_DIMENSIONS


class Table(Protocol):
    """Rows of real numbers, wherever they are stored."""

    n: int
    d: int

    def is_ready(self, backend: Backend) -> bool:
        """Whether `rows` costs nothing."""

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Those rows as float64 on the back end."""


class NarrowTable(Table, Protocol):
    """A table that may store its numbers in under 8 bytes. It `is_narrow` if float32 holds all that its type can."""

    is_narrow: bool

    def narrow_rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Those rows as float32, in place if possible, or as float64 where that is no harder to get."""


def stays_narrow(table: Table) -> bool:
    """Whether it holds embeddings in float32 or less, which products read as they are."""
    return table.d >= PRODUCT_DIMENSIONS[0] and getattr(table, "is_narrow", False)


class GridTable:
    """The nodes of a grid, in C order. Axis i gives the coordinate in column `columns[i]`."""

    def __init__(self, axes: tuple[NDArray, ...], columns: tuple[int, ...]) -> None:
        self.axes, self.columns = axes, columns
        self.n, self.d = math.prod(map(len, axes)), len(axes)

    def is_ready(self, backend: Backend) -> bool:
        return False

    def is_finite(self) -> bool:
        return all(np.isfinite(axis).all() for axis in self.axes)

    def sample(self, nodes: NDArray) -> NDArray:
        """A few nodes, on the host."""
        x = np.empty((len(nodes), self.d))
        indices = np.unravel_index(nodes, [len(axis) for axis in self.axes])
        for axis, column, index in zip(self.axes, self.columns, indices, strict=True):
            x[:, column] = axis[index]
        return x

    def slabs(self, most: int) -> list["GridTable"]:
        """The grid, cut across its first axis into as few parts as have at most so many nodes, or one layer."""
        first, *others = self.axes
        step = max(1, most // (self.n // len(first)))
        return [GridTable((first[row : row + step], *others), self.columns) for row in range(0, len(first), step)]

    def nodes(self, backend: Backend, start: int, nodes: Buffer | int) -> Buffer:
        """So many nodes from `start` on, or those listed."""
        return backend.expand(self.axes, self.columns, start, nodes)

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        return self.nodes(backend, start, stop - start)


def as_grid(x: NDArray) -> GridTable | None:
    """The grid that rows of 2 or 3 columns list, as a flattened `meshgrid` does, or None."""
    if x.shape[1] not in (2, 3):
        return None
    axes: list[NDArray] = []
    columns: list[int] = []
    rest = x
    # From the fastest axis to the slowest: one column changes until the others do.
    while len(columns) < x.shape[1]:
        changing = np.flatnonzero(rest[0] != rest[min(1, len(rest) - 1)])
        if len(changing) != 1 or changing[0] in columns:
            return None
        others = np.delete(rest[: 1 << 14], changing[0], axis=1)
        length = int((others != others[0]).any(axis=1).argmax()) or len(rest)
        if len(rest) % length:
            return None
        axes.insert(0, rest[:length, changing[0]].copy())
        columns.insert(0, int(changing[0]))
        rest = rest[::length]
    grid = GridTable(tuple(axes), tuple(columns))
    if len(rest) > 1 or not grid.is_finite():
        return None
    nodes = x.reshape(*map(len, axes), len(axes))
    matches = ((nodes[..., column] == axis).all() for column, axis in zip(columns, np.ix_(*axes), strict=True))
    return grid if all(matches) else None


@functools.lru_cache(maxsize=16)
def scattered_rows(n: int, count: int) -> NDArray:
    """`count` rows, always the same: one from each equal stretch, at a place that follows no period in the data."""
    if count >= n:
        return np.arange(n)
    stretch = np.arange(count, dtype=np.uint64)
    mixed = stretch * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    rows = (stretch + (mixed >> np.uint64(40)) / 2**24) * (n / count)
    return np.minimum(rows.astype(np.int64), n - 1)


def listed_rows(backend: Backend, rows: Buffer | None, n: int) -> Array:
    """A list of rows as an array. None stands for all `n`."""
    return backend.xp.arange(n) if rows is None else backend.array(rows).astype(np.int64)


def some_rows(backend: Backend, x: Buffer, count: int) -> NDArray:
    """At most `count` rows of a buffer, on the host."""
    if count < len(x):
        x = backend.take(x, backend.upload(scattered_rows(len(x), count).astype(np.int32)))
    return backend.download(x)
