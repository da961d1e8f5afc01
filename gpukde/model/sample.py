"""Points that have been surveyed and checked, with the options that say how to work on them."""

from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.protocol import Backend
from gpukde.engine import dispatch
from gpukde.engine.boundaries.domain import Domain, wrap
from gpukde.engine.points import Points
from gpukde.interop.arguments import Data, host_data
from gpukde.interop.options import Options
from gpukde.interop.tables import HostTable, MappedTable

if TYPE_CHECKING:
    from gpukde.interop.dask_tables import DaskTable


class NoEstimateError(ValueError):
    """The points have no weight, or no spread for a selector. Other points with the same options might."""


class Rows(NamedTuple):
    """The points that count, on the host, with weights in the units of `Points`. `kept` marks them among all rows."""

    x: NDArray
    w: NDArray | None
    kept: NDArray | slice


class Sample(NamedTuple):
    """One that is not `lasting` serves one call, so it copies and keeps nothing."""

    data: Data
    points: Points
    options: Options
    domain: Domain | None
    lasting: bool

    @property
    def threads(self) -> int:
        return self.options.threads or registry.default_threads()

    def given_weights(self) -> NDArray | None:
        """Every row's weight as the caller gave it, on the host."""
        weights = self.data.weights
        return None if weights is None else weights.rows(registry.cpu(self.threads), 0, weights.n)[:, 0]

    def all_rows(self) -> tuple[NDArray, NDArray | None]:
        """Every row and weight, on the host."""
        table, w = self.data.table, self.given_weights()
        return table.rows(registry.cpu(self.threads), 0, table.n), None if w is None else w * self.points.weight_scale

    def rows(self) -> Rows:
        x, w = self.all_rows()
        if self.points.n == len(x):
            return Rows(x, w, slice(None))
        kept = np.isfinite(x).all(axis=1)
        if (given := self.given_weights()) is not None:
            kept &= np.isfinite(given) & (given != 0)
        return Rows(x[kept], None if w is None else w[kept], kept)

    def with_rows(self, x: NDArray, w: NDArray | None, domain: Domain | None = None, **options: object) -> "Sample":
        """Other points on the host for one call, with some options changed."""
        data, changed = host_data(x, w), self.options._replace(**options)  # type: ignore[arg-type]
        return Sample(data, Points(data.table, data.weights, registry.cpu(self.threads)), changed, domain, False)

    def check_unchanged(self) -> None:
        """What was prepared from a memory map must not be mixed with what the map holds later."""
        for table in (self.data.table, self.data.any_weights):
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
        k = int(outside.argmax())
        raise ValueError(
            f"{data.columns([k])} from {first[k]} to {last[k]}, which is outside its bounds "
            f"({domain.low[k]}, {domain.high[k]}). Widen the bounds, or leave such rows out.{data.hint}"
        )
    # A period starts at zero, unless the data are centred on zero.
    centred = (period > 0) & (first < 0) & (np.maximum(-first, last) <= period / 2 * (1 + 1e-6))
    domain = Domain(np.where(centred, -period / 2, domain.low), np.where(centred, period / 2, domain.high), period)
    spread_out = np.flatnonzero((period > 0) & (np.maximum(last - first, np.maximum(-first, last)) > period))
    if not len(spread_out):
        return sample._replace(domain=domain)

    def wrapped(x: NDArray) -> NDArray:
        x = np.array(x, np.float64)
        for k in spread_out:
            x[:, k] = wrap(x[:, k], 0.0, period[k])
        return x

    data = data._replace(
        table=cast("DaskTable", data.table).mapped(wrapped)
        if data.table.lazy
        else HostTable(wrapped(sample.all_rows()[0]))
    )
    return sample._replace(data=data, points=_points(data, registry.cpu(sample.threads)), domain=domain)


def _points(data: Data, backend: Backend) -> Points:
    if not data.table.lazy:
        return Points(data.table, data.weights, backend)
    from gpukde.dask.points import PartitionedPoints

    return PartitionedPoints(cast("DaskTable", data.table), data.weights)


def survey(data: Data, options: Options, domain: Domain | None, lasting: bool) -> Sample:
    def work(backend: Backend) -> Sample:
        own = data
        if lasting:
            weights = data.weights and data.weights.snapshot(backend)
            own = data._replace(table=data.table.snapshot(backend), weights=weights)
        return Sample(own, _points(own, backend), options, domain, lasting)

    sample = dispatch.beside_data(work, options.backend, options.threads or registry.default_threads(), data.views)
    _check_points(sample.points, options)
    return _into_domain(sample, domain) if domain is not None and sample.points.n else sample
