"""A sample with its kernel and widths: what every member of the estimator asks the engine about."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.backend.records import DeviceView, Profile, Whitening
from gpukde.engine.accuracy import make_whitening
from gpukde.engine.kernel_spec import PLAIN, KernelSpec
from gpukde.engine.operator import Listener, kernel_sum
from gpukde.engine.payload.columns import Payload
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.kernels import scale_of
from gpukde.model.overflow import fill_in_range, in_range
from gpukde.model.reductions import extremes
from gpukde.model.sample import Sample, Value

# The engine squares factors, and divides by them.
LARGEST_FACTOR = 1e100


class Model(NamedTuple):
    """The density is 2^log2_scale times the engine's sum. A balloon estimate has `neighbors`."""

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

    @property
    def profile(self) -> Profile:
        return self.spec.profile

    @property
    def may_overflow(self) -> bool:
        """False if no density comes near the limit of float32, which spares the usual call a look at its result."""
        points = self.sample.points
        # Weights are under 2 in their unit, and the margin covers that and the images.
        log2_peak = self.log2_scale + math.log2(points.n or 1) - points.d * math.log2(self.spec.factor_range[0])
        if self.payload is not None:
            log2_peak += np.nanmax(self.payload.log2_scales, initial=-np.inf)
        return log2_peak > 100 or self.neighbors is not None

    def with_factors(self, factors: Array | None) -> "Model":
        """The same, with a factor on the width for each row of the points. Rows that do not count may have NaN."""
        if factors is None or not self.sample.points.n:
            return self
        return self._replace(spec=self.spec._replace(factors=factors, factor_range=extremes(factors)))

    def with_factors_from(self, make: Callable[["Model"], Array], views: tuple[DeviceView, ...] = ()) -> "Model":
        """`with_factors`, for factors that are made, and then kept, where the data are."""
        return self._replace(spec=self.resident(lambda model: model.with_factors(make(model)).spec, views))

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
        sample = self.sample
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
    points, (units, log2_height) = sample.points, scale_of(profile, sample.points.d)
    std, unmix, log2_volume = bandwidth.whitening()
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
