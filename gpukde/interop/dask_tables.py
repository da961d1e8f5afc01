"""Dask arrays and data frames, as tables that stay with their workers. Dask is imported only once a caller has."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.engine.tables import Table
from gpukde.interop.containers import Array
from gpukde.interop.dask_alignment import (
    Partitions,
    array_shuffles,
    changed_error,
    check_paired,
    is_dask_frame,
    read_frames,
)
from gpukde.interop.frames import read_frame
from gpukde.interop.libraries import DASK, NUMPY, is_dask, library_of
from gpukde.interop.numbers import check_dtype, real_array
from gpukde.interop.tables import HostTable


def _frame_values(frame: Any, name: str, columns: tuple | None) -> NDArray:
    values = read_frame(frame, name, columns)
    assert values is not None
    return np.asarray(values[0], np.float64)


def _frame_array(frame: Any, partitions: Partitions, name: str, columns: tuple | None) -> Array:
    import dask
    from dask import array

    empty = read_frame(frame._meta, name, columns)
    assert empty is not None
    blocks = [
        array.from_delayed(dask.delayed(_frame_values)(part, name, columns), (n, *empty[0].shape[1:]), np.float64)
        for part, n in zip(partitions.parts, partitions.found, strict=True)
    ]
    return Array(array.concatenate(blocks), NUMPY, names=empty[1], lazy=True, ordered=not partitions.shuffles)


def read_partitions(arguments: dict[str, Any], columns: tuple | None = None) -> list:
    """Arguments that have the same rows. Each of Dask's becomes a lazy `Array`, whose chunks have known sizes."""
    frames = [name for name, value in arguments.items() if is_dask_frame(value)]
    partitions = dict(zip(frames, read_frames([arguments[name] for name in frames], len), strict=True))
    read, shuffles = dict(arguments), {}
    for name, value in arguments.items():
        if name in partitions:
            read[name], shuffles[name] = _frame_array(value, partitions[name], name, columns), partitions[name].shuffles
        elif is_dask(value):
            check_dtype(value.dtype, name)
            shuffles[name] = array_shuffles(value)
            sized = value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value
            read[name] = Array(sized, DASK, lazy=True, ordered=not shuffles[name])
        elif value is not None and not isinstance(value, str):
            shuffles[name] = frozenset()
    check_paired(shuffles)
    return list(read.values())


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

    def mapped(self, change: Callable[[NDArray], NDArray]) -> "DaskTable":
        array = self.array.map_blocks(lambda block: change(on_host(block)), meta=np.empty((0, 0)))
        return DaskTable(array, self.n, self.d, self.ordered)


def blocks_of(tables: Sequence[Table | None], sizes: Sequence[int]) -> list[tuple]:
    """For each size, a delayed block of so many rows from each table. What the tables' graphs share stays shared."""
    import dask

    lazy = {k: table for k, table in enumerate(tables) if isinstance(table, DaskTable)}
    arrays: Sequence = [table.array.rechunk((tuple(sizes), -1)) for table in lazy.values()]
    # Optimising renames tasks, and a shuffle must stay the one that the caller's own array has.
    if all(table.ordered for table in lazy.values()):
        arrays = dask.optimize(*arrays)
    blocks = {k: array.to_delayed(optimize_graph=False).ravel() for k, array in zip(lazy, arrays, strict=True)}
    spans = list(pairwise(np.cumsum([0, *sizes]).tolist()))
    for k, table in enumerate(tables):
        if table is None:
            blocks[k] = [None] * len(sizes)
        elif k not in lazy:
            blocks[k] = [dask.delayed(table.rows(registry.cpu(1), *span), traverse=False) for span in spans]
    return list(zip(*(blocks[k] for k in range(len(tables))), strict=True))
