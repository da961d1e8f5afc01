"""Dask arrays and data frames, as tables that stay with their workers. Dask is imported only once a caller has."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.engine.tables import Table
from gpukde.interop.containers import Array, read
from gpukde.interop.dask_alignment import (
    Partitions,
    array_shuffles,
    changed_error,
    check_paired,
    is_dask_frame,
    read_frames,
)
from gpukde.interop.dates import Clocks
from gpukde.interop.libraries import DASK, is_dask, library_of
from gpukde.interop.numbers import check_dtype, real_array
from gpukde.interop.tables import HostTable


def _numbers(name: str, columns: tuple | None, clocks: Clocks, part: Any) -> NDArray:
    return np.asarray(read(part, name, columns, clocks).values, np.float64)


def _clocks(name: str, part: Any) -> Clocks:
    return read(part, name, clocks=None).clocks


def _earliest_clocks(name: str, parts: Iterable) -> Clocks:
    import dask

    found = dask.compute(*map(dask.delayed(partial(_clocks, name)), parts))
    return tuple(
        column[0] and reduce(lambda first, other: first.earlier(other, name), column)
        for column in zip(*filter(None, found), strict=True)
    )


def _frame_array(frame: Any, partitions: Partitions, name: str, columns: tuple | None, clocks: Clocks | None) -> Array:
    import dask
    from dask import array

    empty = read(frame._meta, name, columns, clocks)
    if clocks is None:
        clocks = empty.clocks and _earliest_clocks(name, partitions.parts)
    task = dask.delayed(partial(_numbers, name, columns, clocks))
    blocks = [
        array.from_delayed(task(part), (n, *empty.shape[1:]), np.float64)
        for part, n in zip(partitions.parts, partitions.found, strict=True)
    ]
    return empty._replace(values=array.concatenate(blocks), lazy=True, ordered=not partitions.shuffles, clocks=clocks)


def _sized_array(array: Any, name: str, clocks: Clocks | None) -> Array:
    if not (has_times := clocks or (clocks is None and array.dtype.kind in "Mm")):
        check_dtype(array.dtype, name)
    array = array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
    if not has_times:
        return Array(array, DASK, lazy=True)
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    clocks = clocks or _earliest_clocks(name, array.to_delayed().ravel())
    days = array.map_blocks(partial(_numbers, name, None, clocks), meta=np.empty((0,) * array.ndim))
    return Array(days, DASK, lazy=True, clocks=clocks)


def read_partitions(arguments: dict[str, Any], columns: tuple | None = None, clocks: Clocks | None = ()) -> list:
    """Arguments that have the same rows. Each of Dask's becomes a lazy `Array`, whose chunks have known sizes.

    `clocks` are those of the first, as `read` takes them.
    """
    frames = [name for name, value in arguments.items() if is_dask_frame(value)]
    partitions = dict(zip(frames, read_frames([arguments[name] for name in frames], len), strict=True))
    arrays, shuffles = dict(arguments), {}
    for name, value in arguments.items():
        if name in partitions:
            shuffles[name] = partitions[name].shuffles
            arrays[name] = _frame_array(value, partitions[name], name, columns, clocks)
        elif is_dask(value):
            shuffles[name] = array_shuffles(value)
            arrays[name] = _sized_array(value, name, clocks)._replace(ordered=not shuffles[name])
        elif value is not None and not isinstance(value, str):
            shuffles[name] = frozenset()
        clocks = ()
    check_paired(shuffles)
    return list(arrays.values())


def on_host(block: Any) -> NDArray:
    return real_array(library_of(block).to_host(block), "a Dask array")


class DaskTable:
    """Rows in the chunks of a Dask array. Only `rows` brings them to this process.

    Unless it is `ordered`, they may come in another order each time that the array is computed. So points and weights
    are each given a `fetch` that brings both.
    """

    views: tuple[DeviceView, ...] = ()
    lazy = True
    # Defaults for what a pickle lacks.
    ordered = True
    fetch: Callable[[], NDArray] | None = None

    def __init__(self, array: Any, n: int, d: int, ordered: bool = True) -> None:
        self.n, self.d, self.ordered = n, d, ordered
        if array.shape == (n,) and d == 1:
            self.array = array[:, None]
        elif array.shape == (n, d):
            self.array = array.rechunk({1: -1})
        else:
            self.array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1)).reshape(n, d)

    def __getstate__(self) -> dict[str, Any]:
        return {"n": self.n, "d": self.d, "array": self.array, "ordered": self.ordered}

    @cached_property
    def _collected(self) -> HostTable:
        rows = on_host(self.array.compute()) if self.fetch is None else self.fetch()
        if len(rows) != self.n:
            raise changed_error()
        return HostTable(rows)

    def is_ready(self, backend: Backend) -> bool:
        return False

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        return self._collected.rows(backend, start, stop)

    def columns(self, start: int, stop: int) -> HostTable:
        return self._collected.columns(start, stop)

    def snapshot(self, backend: Backend) -> "DaskTable":
        return self

    def mapped(self, change: Callable[[NDArray], NDArray], d: int) -> "DaskTable":
        """With each row changed into one of `d` numbers."""
        chunks, meta = (self.array.chunks[0], (d,)), np.empty((0, 0))
        array = self.array.map_blocks(lambda x: change(np.asarray(on_host(x), np.float64)), chunks=chunks, meta=meta)
        return DaskTable(array, self.n, d, self.ordered)


def blocks_of(tables: Sequence[Table | None], sizes: Sequence[int]) -> list[tuple]:
    """For each size, a delayed block of so many rows from each table. What the tables' graphs share stays shared."""
    import dask

    lazy = {k: table for k, table in enumerate(tables) if isinstance(table, DaskTable)}
    arrays: Sequence = [table.array.rechunk((tuple(sizes), -1)) for table in lazy.values()]
    # Optimising renames tasks, and a shuffle must stay the one that the caller's own array has.
    # An array of one layer has nothing to fuse, and if it is persisted on a cluster, Dask 2025.1 would lose it.
    if all(table.ordered for table in lazy.values()) and all(len(array.dask.layers) > 1 for array in arrays):
        arrays = dask.optimize(*arrays)
    blocks = {k: array.to_delayed(optimize_graph=False).ravel() for k, array in zip(lazy, arrays, strict=True)}
    spans = list(pairwise(np.cumsum([0, *sizes]).tolist()))
    for k, table in enumerate(tables):
        if table is None:
            blocks[k] = [None] * len(sizes)
        elif k not in lazy:
            blocks[k] = [dask.delayed(table.rows(registry.cpu(1), *span), traverse=False) for span in spans]
    return list(zip(*(blocks[k] for k in range(len(tables))), strict=True))
