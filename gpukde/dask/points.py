"""Points in the partitions of a Dask collection: surveyed by the workers, which send back only summaries."""

import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import NEGATIVE, POSITIVE
from gpukde.backend.protocol import Backend
from gpukde.engine.cache import Cache
from gpukde.engine.points import Points
from gpukde.engine.tables import Table
from gpukde.interop.dask_alignment import changed_error
from gpukde.interop.dask_tables import DaskTable, blocks_of, on_host
from gpukde.interop.tables import HostTable

_SUMMARY = "n", "counts", "bad_rows", "first_bad_row", "box", "weight_exponent", "total", "squares"
# Those attributes of some `Points`, and their number of "rows". That of one partition has its "mark" too.
Survey = dict[str, Any]


class Tally(NamedTuple):
    """What must not change between two readings of the points, whatever their order. See `Points`."""

    n: int
    total: float
    box: NDArray

    @classmethod
    def of(cls, points: Points, weight_exponent: int) -> "Tally":
        with np.errstate(over="ignore"):
            total = float(np.ldexp(points.total, points.weight_exponent - weight_exponent)) if points.n else 0.0
        return cls(points.n, total, points.box if points.n else np.outer([np.inf, -np.inf], np.ones(points.d)))

    def join(self, other: "Tally") -> "Tally":
        box = np.array([np.minimum(self.box[0], other.box[0]), np.maximum(self.box[1], other.box[1])])
        return Tally(self.n + other.n, self.total + other.total, box)

    def check(self, again: "Tally") -> None:
        """Sums that Dask takes in another order may differ in their last digits."""
        same = again.n == self.n and math.isclose(again.total, self.total, rel_tol=1e-9, abs_tol=1e-14 * self.n)
        if not same or (self.n and not np.allclose(again.box, self.box, 0, 1e-9 * np.abs(self.box).max(axis=0))):
            raise changed_error()


def _points(x: Any, w: Any) -> Points:
    return Points(HostTable(on_host(x)), None if w is None else HostTable(on_host(w)), registry.cpu(1))


def mark_of(table: Table) -> int:
    """A checksum of the first rows. It tells a partition from one that was lost, and made again with other rows."""
    return zlib.crc32(table.rows(registry.cpu(1), 0, min(table.n, 64)).tobytes())


def survey_of(points: Points) -> Survey:
    return {"rows": points.table.n, "mark": mark_of(points.table)} | {name: getattr(points, name) for name in _SUMMARY}


def _apply(task: Callable, x: Any, w: Any, *arguments: Any) -> Any:
    return task(_points(x, w), *arguments)


def _outer_sums(points: Points, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
    return points.outer_sums(registry.cpu(1), centre, scale, weight_scale)


def joined(parts: Sequence[Survey]) -> Survey:
    """The survey of all the rows of some parts, in their order."""
    filled, starts = [part for part in parts if part["n"]], np.cumsum([0, *(part["rows"] for part in parts)]).tolist()
    bad = (start + part["first_bad_row"] for start, part in zip(starts, parts, strict=False) if part["bad_rows"])
    counts = {sign: sum(part["counts"].get(sign, 0) for part in parts) for sign in (POSITIVE, NEGATIVE)}
    boxes = [part["box"] for part in filled or parts]
    top = max((part["weight_exponent"] for part in filled), default=0)
    return {name: sum(part[name] for part in parts) for name in ("rows", "n", "bad_rows")} | {
        "first_bad_row": next(bad, starts[-1]),
        "counts": {sign: count for sign, count in counts.items() if count},
        "box": np.array([np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]]),
        "weight_exponent": top,
        "total": math.fsum(math.ldexp(part["total"], part["weight_exponent"] - top) for part in filled),
        "squares": math.fsum(math.ldexp(part["squares"], 2 * (part["weight_exponent"] - top)) for part in filled),
    }


class SurveyedPoints(Points):
    """Points whose survey is known. The tables may hold only some of its rows."""

    def __init__(self, table: Table, weights: Table | None, survey: Survey) -> None:
        self.table, self.weights, self.d = table, weights, table.d
        self._caches: dict[Hashable, Cache] = {}
        self._clean = survey["counts"].get(POSITIVE, 0) == survey["rows"]
        vars(self).update((name, survey[name]) for name in _SUMMARY)


class PartitionedPoints(SurveyedPoints):
    """Asking for its pieces brings all the points to this process."""

    def __init__(self, table: DaskTable, weights: Table | None) -> None:
        self.table, self.weights = table, weights
        self.sizes: tuple[int, ...] = table.array.chunks[0]
        self.surveys: Sequence[Survey] = self.map(survey_of)
        if (survey := joined(self.surveys))["rows"] != table.n:
            raise changed_error()
        super().__init__(table, weights, survey)
        self._fetch_together()

    def _fetch_together(self) -> None:
        """Make the tables collect their rows in one run of the graph, and check them against the survey."""
        table, weights, exponent = cast(DaskTable, self.table), self.weights, self.weight_exponent
        lazy, at_hand = (weights.array, None) if isinstance(weights, DaskTable) else (None, weights)
        tally, arrays, ordered = Tally.of(self, exponent), (table.array, lazy), table.ordered

        @cache
        def fetch() -> tuple[NDArray, Any]:
            import dask

            x, w = dask.compute(*arrays, optimize_graph=ordered)
            w = w if at_hand is None else at_hand.rows(registry.cpu(1), 0, at_hand.n)
            if w is not None and len(w) != len(x):
                raise changed_error()
            tally.check(Tally.of(_points(x, w), exponent))
            return on_host(x), w

        table.fetch = lambda: fetch()[0]
        if isinstance(weights, DaskTable):
            weights.fetch = lambda: on_host(fetch()[1])

    def map(self, task: Callable, *arguments: Any) -> tuple:
        """What `task` makes of the `Points` of each partition."""
        import dask

        blocks = blocks_of((self.table, self.weights), self.sizes)
        return dask.compute(*(dask.delayed(_apply)(task, x, w, *arguments) for x, w in blocks))

    def outer_sums(self, backend: Backend, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        return np.sum(self.map(_outer_sums, centre, scale, weight_scale), axis=0)
