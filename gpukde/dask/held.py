"""Partitions that are in memory already. One task can take several of them where they lie, and at no cost in memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.interop.tables import HostTable


class JoinedTable:
    """The rows of several arrays. Only those that are asked for across one of the `breaks` are copied."""

    views: tuple[DeviceView, ...] = ()
    lazy = False

    def __init__(self, arrays: Sequence[NDArray]) -> None:
        self._parts = [HostTable(array) for array in arrays]
        self.breaks: list[int] = np.cumsum([0, *map(len, arrays)]).tolist()
        self.n, self.d = self.breaks[-1], self._parts[0].d

    def is_ready(self, backend: Backend) -> bool:
        return all(part.is_ready(backend) for part in self._parts)

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        places = zip(self._parts, self.breaks, strict=False)
        pieces = [part.array[max(start - first, 0) : max(stop - first, 0)] for part, first in places]
        filled = [piece for piece in pieces if len(piece)] or pieces[:1]
        return HostTable(filled[0] if len(filled) == 1 else np.concatenate(filled)).rows(backend, 0, stop - start)

    def snapshot(self, backend: Backend) -> HostTable:
        return HostTable(np.concatenate([part.array for part in self._parts], dtype=np.float64))


def _holdings(keys: list, dask_worker: Any) -> tuple[int, list[int]]:
    """A worker's threads, and which of the keys it holds without having spilled them to disk."""
    held = getattr(dask_worker.data, "fast", dask_worker.data)
    return dask_worker.state.nthreads, [k for k, key in enumerate(keys) if key in held]


def _holders(array: Any) -> list[tuple[int, list[int]]]:
    """For each process that holds some of the array's partitions: its threads, and those partitions."""
    import dask
    from dask.system import CPU_COUNT

    # Indexing makes nothing larger than what it is given.
    layers = [layer for name, layer in array.dask.layers.items() if not str(name).startswith("getitem-")]
    if len(layers) != 1 or len(layers[0]) != array.npartitions or not layers[0].is_materialized():
        return []
    blocks = [layers[0][key] for key in sorted(layers[0])]
    if all(isinstance(block, np.ndarray) for block in blocks):
        here = dask.base.get_scheduler(collections=[array]) is dask.threaded.get
        return [(dask.config.get("num_workers", None) or CPU_COUNT, list(range(len(blocks))))] if here else []
    if (distributed := sys.modules.get("distributed")) and all(isinstance(b, distributed.Future) for b in blocks):
        return list(blocks[0].client.run(_holdings, [block.key for block in blocks]).values())
    return []


def held_together(array: Any) -> list[list[int]] | None:
    """The partitions of a Dask array in groups, one for each thread where they are. None unless all are in memory."""
    sizes, groups, taken = array.chunks[0], list[list[int]](), set[int]()
    for threads, held in _holders(array):
        loads, shares = np.zeros(threads), [list[int]() for _ in range(threads)]
        for k in sorted(set(held) - taken, key=lambda k: -sizes[k]):
            shares[thread := int(loads.argmin())].append(k)
            loads[thread] += sizes[k]
        groups += map(sorted, filter(None, shares))
        taken.update(held)
    return groups if len(taken) == len(sizes) else None
