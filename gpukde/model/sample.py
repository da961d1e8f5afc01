"""Points that have been surveyed and checked, with the options that say how to work on them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from gpukde.backend import registry
from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import DeviceView
from gpukde.engine import dispatch
from gpukde.engine.boundaries.domain import Domain, wrap
from gpukde.engine.points import Points
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Data
from gpukde.interop.coordinates import Coordinates
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options
from gpukde.interop.tables import ChangedTable, MappedTable, stored, table_of, worked_out

if TYPE_CHECKING:
    from gpukde.interop.dask_tables import DaskTable

Value = TypeVar("Value")


class NoEstimateError(ValueError):
    """The points have no weight, or no spread for a selector. Other points with the same options might."""


class Rows(NamedTuple):
    """The points that count, with weights in the units of `Points`. `kept` lists them among all rows."""

    x: Array
    w: Array | None
    kept: Array | slice


class Sample(NamedTuple):
    """One that is not `lasting` serves one call, so it copies and keeps nothing.

    Its methods give and take NumPy's arrays, or inside `resident` those of the GPU that holds the data.
    """

    data: Data
    points: Points
    options: Options
    domain: Domain | None
    lasting: bool
    # The views of the sample that it was derived from. They keep its sums on that GPU, wherever its own rows are.
    inherited: tuple[DeviceView, ...] = ()
    # Set only inside `resident`, and good only until that returns.
    gpu: Backend | None = None

    @property
    def threads(self) -> int:
        return self.options.threads or registry.default_threads()

    @property
    def coordinates(self) -> Coordinates:
        return self.data.coordinates

    @property
    def views(self) -> tuple[DeviceView, ...]:
        return self.inherited or self.data.views

    @property
    def backend(self) -> Backend:
        """The one whose arrays it gives and takes."""
        return self.gpu or registry.cpu(self.threads)

    @property
    def xp(self) -> Any:
        return np if self.gpu is None else self.gpu.xp

    def resident(self, work: Callable[["Sample"], Value], views: tuple[DeviceView, ...] = ()) -> Value:
        """Run `work` on this sample: with CuPy's arrays, if the data or the call's other `views` are on a GPU.

        If that GPU fails or runs out of memory, `work` runs again. What it returns must not hold the sample.
        """
        if self.gpu is not None or not (views := self.views + views):
            return work(self)

        def on_gpu(backend: Backend) -> list[Value]:
            return [work(self._replace(gpu=backend))] if backend.name == "cupy" else []

        done = dispatch.beside_data(on_gpu, self.options.backend, self.threads, views)
        return done[0] if done else work(self)

    def beside_data(self, action: Callable[[Backend], Value]) -> Value:
        """See `dispatch.beside_data`."""
        if self.gpu is not None:
            return action(self.gpu)
        return dispatch.beside_data(action, self.options.backend, self.threads, self.data.views)

    def fastest(self, action: Callable[[Backend], Value], request: Request, dry: bool = False) -> Value:
        """See `dispatch.fastest`."""
        return dispatch.fastest(action, request, dry) if self.gpu is None else action(self.gpu)

    def array(self, values: Array) -> Array:
        """An array of NumPy or CuPy as one of its own kind."""
        return to_host(values) if self.gpu is None else self.gpu.array(values)

    def read(self, table: Table, start: int = 0, stop: int | None = None) -> Array:
        """Rows of any table. They may be the table's own memory."""
        backend = self.backend
        return backend.array(table.rows(backend, start, table.n if stop is None else stop))

    def given_weights(self) -> Array | None:
        """Every row's weight as the caller gave it."""
        return None if self.data.weights is None else self.read(self.data.weights)[:, 0]

    def all_rows(self) -> tuple[Array, Array | None]:
        w = self.given_weights()
        return self.read(self.data.table), None if w is None else w * self.points.weight_scale

    def rows(self) -> Rows:
        (x, w), xp = self.all_rows(), self.xp
        if self.points.n == len(x):
            return Rows(x, w, slice(None))
        counts = xp.isfinite(x).all(axis=1)
        if (given := self.given_weights()) is not None:
            counts &= xp.isfinite(given) & (given != 0)
        kept = xp.flatnonzero(counts)
        return Rows(x.take(kept, axis=0), None if w is None else w[kept], kept)

    def with_rows(self, x: Array, w: Array | None, domain: Domain | None = None, **options: object) -> "Sample":
        """Other points for one call, with some options changed."""
        data = Data(table_of(x), None if w is None else table_of(w.reshape(len(w), 1)), NUMPY, None, False)
        points, changed = Points(data.table, data.weights, self.backend), self.options._replace(**options)  # type: ignore[arg-type]
        return Sample(data, points, changed, domain, False, self.views, self.gpu)

    def check_unchanged(self) -> None:
        """What was prepared from a memory map must not be mixed with what the map holds later."""
        for table in (stored(self.data.table), self.data.any_weights):
            if isinstance(table, MappedTable):
                table.check_unchanged()

    def refuse_negative_weights(self, what: str) -> None:
        if NEGATIVE in self.points.counts:
            raise ValueError(f"some weights are negative, so the density may be too, and {what}")

    def check_log(self, log: bool) -> None:
        if log:
            self.refuse_negative_weights("has no log. Use log=False.")

    def refuse_no_points(self, what: str) -> None:
        if not self.points.n:
            raise ValueError(f"there are no points {what}")


def _check_points(points: Points, options: Options) -> None:
    if points.bad_rows and options.nan_policy == "raise":
        names = "points" if points.weights is None else "points or weights"
        raise ValueError(
            f"{points.bad_rows} row{'s' * (points.bad_rows > 1)} of {names} hold{'s' * (points.bad_rows == 1)} a "
            f"missing, masked or infinite value; the first is row {points.first_bad_row}. "
            "Pass nan_policy='omit' to leave such rows out."
        )
    if not options.normalize:
        return
    if points.bad_rows == points.table.n:
        cause = "no row of points is free of missing values" if points.bad_rows else "points is empty"
        raise NoEstimateError(
            f"{cause}, and a density needs at least one point. With normalize=False it would be zero."
        )
    if points.total <= 0:
        raise NoEstimateError("weights must have a positive sum. Pass normalize=False to use them as they are.")


def _into_domain(sample: Sample, domain: Domain) -> Sample:
    """Check the points against the walls, and bring them into one period."""
    (first, last), period, data = sample.points.box, domain.period, sample.data
    if (outside := (period == 0) & ((first < domain.low) | (last > domain.high))).any():
        k, coordinates = int(outside.argmax()), data.coordinates
        column, ends = k - coordinates.extra, np.array([first[k], last[k], domain.low[k], domain.high[k]])
        shown = coordinates.column(column, np.exp(ends) if column in coordinates.logs else ends)
        raise ValueError(
            f"{data.columns([k])} from {shown[0]} to {shown[1]}, which is outside its bounds "
            f"({shown[2]}, {shown[3]}). Widen the bounds, or leave such rows out.{data.hint}"
        )
    # A period starts at zero, unless the data are centred on zero.
    centred = (period > 0) & (first < 0) & (np.maximum(-first, last) <= period / 2 * (1 + 1e-6))
    domain = Domain(np.where(centred, -period / 2, domain.low), np.where(centred, period / 2, domain.high), period)
    spread_out = np.flatnonzero((period > 0) & (np.maximum(last - first, np.maximum(-first, last)) > period))
    if not len(spread_out):
        return sample._replace(domain=domain)

    def wrapped(x: Array) -> Array:
        x = x.astype(np.float64)
        for k in spread_out.tolist():
            x[:, k] = wrap(x[:, k], 0.0, period[k])
        return x

    def in_period(sample: Sample) -> tuple[Data, Points]:
        table = data.table
        moved = data._replace(
            table=cast("DaskTable", table).mapped(wrapped, table.d)
            if table.lazy
            else table_of(wrapped(sample.read(table)))
        )
        return moved, _points(moved, sample.backend)

    data, points = sample.resident(in_period)
    return sample._replace(data=data, points=points, domain=domain, inherited=sample.views)


def _points(data: Data, backend: Backend) -> Points:
    if not data.table.lazy:
        return Points(data.table, data.weights, backend)
    from gpukde.dask.points import PartitionedPoints

    return PartitionedPoints(cast("DaskTable", data.table), data.weights)


def survey(data: Data, options: Options, domain: Domain | None, lasting: bool) -> Sample:
    def work(backend: Backend) -> Sample:
        kept = data
        if lasting:
            weights = data.weights and data.weights.snapshot(backend)
            kept = data._replace(table=data.table.snapshot(backend), weights=weights)
        elif isinstance(data.table, ChangedTable):
            kept = data._replace(table=worked_out(data.table, backend))
        return Sample(kept, _points(kept, backend), options, domain, lasting)

    sample = dispatch.beside_data(work, options.backend, options.threads or registry.default_threads(), data.views)
    _check_points(sample.points, options)
    return _into_domain(sample, domain) if domain is not None and sample.points.n else sample
