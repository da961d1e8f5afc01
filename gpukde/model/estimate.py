"""A sample with its kernel and widths: what every member of the estimator asks the engine about."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.protocol import Backend
from gpukde.backend.records import DeviceView, Profile, Whitening
from gpukde.backend.reductions import extremes
from gpukde.engine.accuracy import make_whitening
from gpukde.engine.kernel_spec import PLAIN, KernelSpec
from gpukde.engine.operator import kernel_sum
from gpukde.engine.payload.columns import Payload
from gpukde.engine.points import Points
from gpukde.engine.request import Request
from gpukde.engine.sinks import Listener
from gpukde.engine.tables import Table
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.interop.tables import table_of
from gpukde.interop.weight_columns import SparseWeights, WeightColumns
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.kernels import scale_of
from gpukde.model.overflow import fill_in_range, in_range
from gpukde.model.sample import Sample, Value, survey
from gpukde.model.sphere import log_masses

# The engine squares factors, and divides by them.
LARGEST_FACTOR = 1e100


class Model(NamedTuple):
    """The density is 2^log2_scale times the engine's sum. A balloon estimate has `neighbors`.

    All of it is in the engine's coordinates, and so are the densities of its requests. See `queries/jacobian.py`.
    """

    sample: Sample
    bandwidth: Bandwidth
    spec: KernelSpec
    whitening: Whitening
    log2_scale: float
    neighbors: float | None = None
    # Where a compact kernel ends, if the caller gave that.
    radius: NDArray | None = None
    # Many columns of weights, each of which adds a scale of its own. The sample then has no weights.
    payload: Payload | None = None
    # How many observations the points stand for, if the caller said.
    sample_size: float | None = None
    # Whether the factors on the width follow Abramson's law.
    abramson: bool = False
    # On a sphere with such factors, the points with the weights that give each kernel its mass.
    reweighted: Points | None = None

    @property
    def profile(self) -> Profile:
        return self.spec.profile

    @property
    def log2_peak(self) -> float:
        """About the most that the density can be. Weights are under 2 in their unit, and there may be images."""
        points = self.sample.points
        log2_peak = self.log2_scale + math.log2(points.n or 1) - points.d * math.log2(self.spec.factor_range[0])
        return log2_peak if self.payload is None else log2_peak + np.nanmax(self.payload.log2_scales, initial=-np.inf)

    @property
    def may_overflow(self) -> bool:
        """False if no density comes near the limit of float32, which spares the usual call a look at its result."""
        return self.log2_peak > 100 or self.neighbors is not None or bool(self.sample.data.coordinates.logs)

    def in_engine_units(self) -> "Model":
        """The same, with its densities per unit of the logs, on the columns that have those."""
        data = self.sample.data
        return self._replace(
            sample=self.sample._replace(data=data._replace(coordinates=data.coordinates._replace(logs={})))
        )

    def log_volumes(self, log_factors: Array) -> Array:
        """The log of what a kernel of a fixed height gains in mass by those factors on its width."""
        logs, radius = self.sample.data.d * log_factors, self.sample.coordinates.sphere
        if radius is None:
            return logs
        diameter = 2 * radius / self.bandwidth.std[:1]
        masses = log_masses(self.profile, float(diameter[0]) * self.sample.xp.exp(-log_factors))
        return logs + masses - float(log_masses(self.profile, diameter)[0])

    def _reweighted(self) -> Points:
        """The engine divides each kernel by its factor once for each of its axes, which is wrong on a sphere."""
        sample, xp = self.sample, self.sample.xp
        logs = xp.log(self.factors_at(slice(None)))
        weights = xp.exp(sample.points.d * logs - self.log_volumes(logs))
        if (given := sample.given_weights()) is not None:
            weights *= given * sample.points.weight_scale
        data = sample.data._replace(weights=table_of(weights[:, None]))
        return survey(data, sample.options._replace(normalize=False, nan_policy="omit"), None, False).points

    def with_spec(self, spec: KernelSpec) -> "Model":
        model = self._replace(spec=spec)
        if spec.factors is None or self.sample.coordinates.sphere is None:
            return model
        return model._replace(reweighted=model.resident(Model._reweighted))

    def _with_reweighted_columns(self, payload: Payload, points: Points) -> "Model":
        """A copy of the columns for one call, with each row times the weight that it has among those `points`."""
        sample, table = self.sample._replace(lasting=False), cast(Any, payload.table)
        gains = sample.read(cast(Table, points.weights)) * points.weight_scale
        if payload.is_sparse:
            table = SparseWeights(table.matrix.multiply(to_host(gains)).tocsc())
        else:
            table = table_of(sample.read(table) * gains)
        summed = Payload.of(table, sample.data.table, sample.backend)
        summed.log2_scales += payload.log2_scales - payload.exponents + points.weight_exponent
        data = sample.data._replace(weight_columns=WeightColumns(table, None))
        return self._replace(sample=sample._replace(data=data, inherited=sample.views), payload=summed, reweighted=None)

    def as_summed(self) -> "Model":
        """With the weights that the engine sums."""
        if (points := self.reweighted) is None:
            return self
        if self.payload is not None:
            return self._with_reweighted_columns(self.payload, points)
        data = self.sample.data._replace(weights=points.weights)  # type: ignore[arg-type]
        sample = self.sample._replace(data=data, points=points, inherited=self.sample.views)
        return self._replace(sample=sample, log2_scale=self.log2_scale + points.weight_exponent, reweighted=None)

    def with_factors(self, factors: Array | None) -> "Model":
        """The same, with a factor on the width for each row of the points. Rows that do not count may have NaN."""
        if factors is None or not self.sample.points.n:
            return self
        return self.with_spec(self.spec._replace(factors=factors, factor_range=extremes(factors)))

    def with_factors_from(self, make: Callable[["Model"], Array], views: tuple[DeviceView, ...] = ()) -> "Model":
        """`with_factors`, for factors that are made, and then kept, where the data are."""
        return self.resident(lambda model: model.with_factors(make(model))._replace(sample=self.sample), views)

    def factors_at(self, rows: Array | slice) -> Array | None:
        """The factors on the width of some rows of the points, as an array of the sample's kind."""
        return None if self.spec.factors is None else self.sample.array(self.spec.factors)[rows]

    def resident(self, work: Callable[["Model"], Value], views: tuple[DeviceView, ...] = ()) -> Value:
        """See `Sample.resident`."""
        return self.sample.resident(lambda sample: work(self._replace(sample=sample)), views)

    def answer(
        self,
        result: Result,
        compute: Callable[["Model", Array], object],
        views: tuple[DeviceView, ...] = (),
        overflow: str | None = None,
    ) -> Any:
        """Have `compute` fill a flat array where the data are. `overflow` is the message for a value out of range."""

        def work(model: Model) -> Any:
            fill, gpu = partial(compute, model), model.sample.gpu
            if overflow is None:
                return result.fill_array(gpu, fill)
            return fill_in_range(result, fill, overflow, model.neighbors is not None, gpu)

        return self.resident(work, views + result.views)

    def with_payload(self, payload: Payload | None) -> "Model":
        if payload is None:
            return self
        # Each column is normalised by its own sum, and not by the number of points.
        count = math.log2(self.sample.points.total) if self.sample.options.normalize else 0.0
        return self._replace(payload=payload, log2_scale=self.log2_scale + count)

    def check_log(self, log: bool) -> None:
        self.sample.check_log(log)
        columns = self.sample.data.weight_columns
        if log and columns and self.payload and self.payload.negatives.any():
            raise ValueError(
                f"some values in {columns.named(np.flatnonzero(self.payload.negatives))} are negative, so the density "
                "may be too, and has no log. Use log=False."
            )

    def request(
        self, locations: Table, log: bool, views: tuple[DeviceView, ...] = (), result_bytes: int = 0
    ) -> Request:
        """`views` are those of the caller's arrays on a GPU, other than the points."""
        if self.reweighted is not None:
            return self.as_summed().request(locations, log, views, result_bytes)
        sample = self.sample
        if log:
            self.check_log(log)
        return Request(
            sample.points,
            self.whitening,
            self.log2_scale,
            locations,
            log,
            sample.options.rtol,
            sample.options.atol,
            sample.options.method,
            sample.options.backend,
            sample.threads,
            sample.views + views,
            sample.lasting,
            result_bytes,
            self.spec,
            sample.domain,
            payload=self.payload,
        )

    def fill(self, request: Request, result: Result) -> Any:
        progress = self.sample.options.progress
        return self.sample.fastest(
            lambda backend: result.fill(backend, partial(kernel_sum, request, backend, progress)), request
        )

    def values(self, request: Request) -> Array:
        """The densities, or their logs, as an array of the sample's kind with a row for each location."""
        shape, gpu = (request.locations.n, *(() if request.payload is None else (request.payload.k,))), self.sample.gpu
        values = self.fill(request, Result(shape, NUMPY, None if gpu is None else gpu.xp.empty(shape), ()))
        return in_range(values) if self.may_overflow and not request.log else values

    def moments(self, request: Request, keep: Callable[[slice, list[Array]], Value]) -> list[Value]:
        """What `keep` makes of each batch's rows, densities and moments. If a GPU fails, batches come to it again."""
        sample = self.sample

        def work(backend: Backend) -> list[Value]:
            kept: list[Value] = []
            sink = Listener(lambda rows, results: kept.append(keep(rows, list(map(sample.array, results)))))
            kernel_sum(request, backend, sample.options.progress, sink)
            return kept

        return sample.fastest(work, request)


def make_model(sample: Sample, bandwidth: Bandwidth, profile: Profile, radius: NDArray | None = None) -> Model:
    """A `radius` says the same as the bandwidth, but puts the kernel's rim exactly where the caller did."""
    points, (units, log2_height) = sample.points, scale_of(profile, sample.data.d)
    std, unmix, log2_volume = bandwidth.whitening()
    if (sphere := sample.data.coordinates.sphere) is not None:
        log2_volume += float(log_masses(profile, 2 * sphere / std[:1])[0]) / math.log(2) - math.log2(std[0])
    whitening = (
        make_whitening(points.box, std, unmix, units)
        if radius is None
        else make_whitening(points.box, radius, None, 1.0)
    )
    weight = -math.log2(points.total) if sample.options.normalize else points.weight_exponent
    spec = PLAIN if profile == PLAIN.profile else KernelSpec(profile)
    return Model(sample, bandwidth, spec, whitening, log2_height - log2_volume + weight, radius=radius)


def single_axis_moments(axes: range | list[int], order: int) -> NDArray:
    """The `hermites` of one moment for each of these axes."""
    return np.array([[[axis, order]] for axis in axes], np.int32)
