"""Points in the partitions of a Dask collection: surveyed by the workers, which send back only summaries."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.base import Backend
from gpukde.backend.constants import NEGATIVE, POSITIVE
from gpukde.engine.points import Points
from gpukde.engine.store import Store
from gpukde.engine.tables import Table
from gpukde.inputs.partitions import DaskTable, on_host
from gpukde.inputs.tables import HostTable

_SUMMARY = "n", "counts", "bad_rows", "first_bad_row", "box", "weight_exponent", "total", "squares"


def blocks_of(table: Table | None, sizes: Sequence[int]) -> list:
    """Blocks of so many rows each, to pass to tasks."""
    import dask

    if table is None:
        return [None] * len(sizes)
    if isinstance(table, DaskTable):
        return table.blocks(sizes)
    ends = np.cumsum([0, *sizes]).tolist()
    rows = (table.rows(registry.cpu(1), start, stop) for start, stop in pairwise(ends))
    return [dask.delayed(block, traverse=False) for block in rows]


def _points(x: Any, w: Any) -> Points:
    return Points(HostTable(on_host(x)), None if w is None else HostTable(on_host(w)), registry.cpu(1))


def _summary(x: Any, w: Any) -> dict[str, Any]:
    points = _points(x, w)
    return {name: getattr(points, name) for name in _SUMMARY}


def _outer_sums(x: Any, w: Any, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
    return _points(x, w).outer_sums(registry.cpu(1), centre, scale, weight_scale)


class PartitionedPoints(Points):
    """Asking for its pieces brings all the points to this process."""

    def __init__(self, table: DaskTable, weights: Table | None) -> None:
        self.table, self.weights, self.d = table, weights, table.d
        self.sizes: tuple[int, ...] = table.array.chunks[0]
        self._stores: dict[Hashable, Store] = {}
        parts, starts = self._each_partition(_summary), np.cumsum([0, *self.sizes]).tolist()
        filled = [part for part in parts if part["n"]]
        self.n, self.bad_rows = (sum(part[name] for part in parts) for name in ("n", "bad_rows"))
        bad = (start + part["first_bad_row"] for start, part in zip(starts, parts, strict=False) if part["bad_rows"])
        self.first_bad_row = next(bad, table.n)
        counts = {sign: sum(part["counts"].get(sign, 0) for part in parts) for sign in (POSITIVE, NEGATIVE)}
        self.counts = {sign: count for sign, count in counts.items() if count}
        self._clean = counts[POSITIVE] == table.n
        boxes = [part["box"] for part in filled] or [np.zeros((2, self.d))]
        self.box = np.array([np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]])
        self.weight_exponent = top = max((part["weight_exponent"] for part in filled), default=0)
        self.total = math.fsum(math.ldexp(part["total"], part["weight_exponent"] - top) for part in filled)
        self.squares = math.fsum(math.ldexp(part["squares"], 2 * (part["weight_exponent"] - top)) for part in filled)

    def _each_partition(self, task: Any, *arguments: Any) -> tuple:
        import dask

        blocks = zip(blocks_of(self.table, self.sizes), blocks_of(self.weights, self.sizes), strict=True)
        return dask.compute(*(dask.delayed(task)(x, w, *arguments) for x, w in blocks))

    def outer_sums(self, backend: Backend, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        return np.sum(self._each_partition(_outer_sums, centre, scale, weight_scale), axis=0)
