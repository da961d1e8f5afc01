"""Dask arrays and data frames, as tables that stay with their workers. Dask is imported only once a caller has."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.inputs.frames import read_frame
from gpukde.inputs.libraries import DASK, NUMPY, Library, library_of
from gpukde.inputs.numbers import check_dtype, real_array
from gpukde.inputs.tables import HostTable


def _frame_values(frame: Any, name: str, columns: tuple | None) -> NDArray:
    values = read_frame(frame, name, columns)
    assert values is not None
    return np.asarray(values[0], np.float64)


def read_partitions(value: Any, name: str, columns: tuple | None) -> tuple[Any, Library, tuple | None]:
    """A Dask array whose chunks have known sizes, the library of results, and a frame's column names."""
    import dask
    from dask import array

    if isinstance(value, array.Array):
        check_dtype(value.dtype, name)
        return value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value, DASK, None
    empty = read_frame(value._meta, name, columns)
    assert empty is not None
    lengths, parts = value.map_partitions(len).compute(), value.to_delayed()
    blocks = [
        array.from_delayed(dask.delayed(_frame_values)(part, name, columns), (int(n), *empty[0].shape[1:]), np.float64)
        for part, n in zip(parts, lengths, strict=True)
    ]
    return array.concatenate(blocks), NUMPY, empty[1]


def on_host(block: Any) -> NDArray:
    return real_array(library_of(block).to_host(block), "a Dask array")


class DaskTable:
    """Rows in the chunks of a Dask array. Only `rows` brings them to this process."""

    views: tuple[DeviceView, ...] = ()
    lazy = True

    def __init__(self, array: Any, n: int, d: int) -> None:
        self.n, self.d = n, d
        if array.ndim == 2 and array.shape == (n, d):
            self.array = array.rechunk({1: -1})
        else:
            self.array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1)).reshape(n, d)

    def __getstate__(self) -> dict[str, Any]:
        return {"n": self.n, "d": self.d, "array": self.array}

    @cached_property
    def _collected(self) -> HostTable:
        return HostTable(on_host(self.array.compute()))

    def is_ready(self, backend: Backend) -> bool:
        return False

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        return self._collected.rows(backend, start, stop)

    def snapshot(self, backend: Backend) -> "DaskTable":
        return self

    def mapped(self, change: Callable[[NDArray], NDArray]) -> "DaskTable":
        return DaskTable(
            self.array.map_blocks(lambda block: change(on_host(block)), meta=np.empty((0, 0))), self.n, self.d
        )

    def blocks(self, sizes: Sequence[int]) -> list:
        """Delayed blocks of so many rows each."""
        return self.array.rechunk((tuple(sizes), -1)).to_delayed().ravel().tolist()
