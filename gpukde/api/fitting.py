"""Turns the arguments that describe an estimate into a `Model`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import DECAY
from gpukde.backend.records import GAUSSIAN, Profile
from gpukde.backend.reductions import extremes
from gpukde.engine.boundaries.domain import MOST_IMAGES, Domain, too_many_images
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.interop.arguments import Data, host_data, read_data
from gpukde.interop.containers import read, read_per_axis
from gpukde.interop.coordinates import PLAIN_COLUMNS
from gpukde.interop.dask_alignment import check_paired, collect, is_dask_frame
from gpukde.interop.domains import read_domain
from gpukde.interop.libraries import DASK, is_dask
from gpukde.interop.options import Options, check_sample_size, choice, number
from gpukde.interop.transforms import is_selector, read_widths, transformed
from gpukde.model.bandwidth import Bandwidth, given_bandwidth
from gpukde.model.columns import survey_columns, warn_of_empty_columns
from gpukde.model.estimate import LARGEST_FACTOR, Model, make_model
from gpukde.model.kernels import KERNELS, reach_of, scale_of
from gpukde.model.sample import NoEstimateError, Sample, survey
from gpukde.selectors import check_selector, select


class Shape(NamedTuple):
    """The arguments that shape the estimate, as the caller gave them."""

    bw: Any = None
    kernel: Any = "gaussian"
    radius: Any = None
    bounds: Any = None
    period: Any = None
    adaptive: Any = None
    neighbors: Any = None
    bw_factors: Any = None
    transform: Any = None
    sphere: Any = None
    sample_size: Any = None

    @property
    def columns(self) -> tuple | int:
        """Those that have a width: their names, or how many widths a list has."""
        if isinstance(widths := self.radius if self.bw is None else self.bw, float | str | None):
            return ()
        if isinstance(widths, Mapping):
            return tuple(widths)
        widths = widths.std if isinstance(widths, Bandwidth) else widths
        return len(widths) if isinstance(widths, list | tuple) or len(getattr(widths, "shape", ())) else ()

    def refuse_idle_sample_size(self) -> None:
        """Where there is no `KDE.band`, only a selector could use it."""
        if self.sample_size is not None and not (self.radius is None if self.bw is None else is_selector(self.bw)):
            raise ValueError("sample_size is for a selector, and the width is given. Pass bw='scott', or leave it out.")


def read_rows(points: Any, weights: Any, shape: Shape, **others: Any) -> tuple[Data, Shape, list]:
    """Read all that has a row for each point, and take the points to the engine's coordinates.

    Dask's partitions hold only points and weights, so more are collected.
    """
    if not others and (shape.bw_factors is None or not is_dask(shape.bw_factors)):
        data = read_data(points, weights, () if type(points) is np.ndarray else shape.columns)
        if shape.bw_factors is not None and not data.ordered:
            check_paired({"points": frozenset({"a shuffle"}), "bw_factors": frozenset()})
        return transformed(data, shape.transform, shape.sphere, shape.bounds), shape, []
    x, w, factors, *rest = collect(points=points, weights=weights, bw_factors=shape.bw_factors, **others)
    data = read_data(x, w, shape.columns)
    if is_dask(points) and not is_dask_frame(points):
        data = data._replace(library=DASK)
    return transformed(data, shape.transform, shape.sphere, shape.bounds), shape._replace(bw_factors=factors), rest


def _check_combination(shape: Shape, data: Data, options: Options) -> None:
    profile = KERNELS[choice(shape.kernel, "kernel", KERNELS)]
    if shape.radius is not None and shape.bw is not None:
        raise ValueError("bw and radius both give the kernel's width. Pass only one of them.")
    if shape.radius is not None and profile.family == DECAY:
        raise ValueError(f"the {shape.kernel} kernel has no radius. Pass bw, or a compact kernel such as 'biweight'.")
    if shape.adaptive is not None:
        choice(shape.adaptive, "adaptive", ("abramson", "balloon"))
        data.refuse_columns("adaptive", "One width serves every column: pass bw_factors, or one column at a time.")
        if shape.bw_factors is not None:
            raise ValueError("adaptive and bw_factors both set the widths. Pass only one of them.")
    if shape.neighbors is not None and shape.adaptive != "balloon":
        raise ValueError("neighbors is for adaptive='balloon'. Pass that too, or leave neighbors out.")
    if profile != GAUSSIAN and data.d > 2:
        data.coordinates.refuse_sphere(f"the {shape.kernel} kernel with further columns", "Use kernel='gaussian'.")
    if options.method != "lattice":
        return
    if data.d > 2:
        data.coordinates.refuse_sphere("method='lattice' with further columns", "Use method='auto'.")
    if data.table.d > LATTICE_DIMENSIONS:
        raise ValueError(
            f"method='lattice' works in up to {LATTICE_DIMENSIONS} dimensions, and points has {data.table.d}. "
            f"Use method='auto'.{data.hint}"
        )
    if profile != GAUSSIAN or shape.adaptive is not None or shape.bw_factors is not None:
        raise ValueError(
            "method='lattice' takes only the gaussian kernel, without adaptive or bw_factors. Use method='auto'."
        )


def read_factors(bw_factors: Any, sample: Sample) -> Array:
    """As an array of the sample's kind."""
    given, n, xp = read(bw_factors, "bw_factors"), sample.data.table.n, sample.xp
    if given.shape != (n,):
        raise ValueError(f"bw_factors must have shape ({n},), one for each point, not {given.shape}.{sample.data.hint}")
    kept = slice(None) if sample.points.n == n else sample.rows().kept
    factors, values = xp.full(n, np.nan), sample.read(given.table(n, 1))[:, 0][kept]
    factors[kept] = values
    if len(wrong := xp.flatnonzero(~((values >= 1 / LARGEST_FACTOR) & (values <= LARGEST_FACTOR)))):
        row = int(xp.arange(n)[kept][wrong[0]])
        raise ValueError(
            f"bw_factors must be positive, from {1 / LARGEST_FACTOR} to {LARGEST_FACTOR}; "
            f"row {row} holds {float(factors[row])}."
        )
    return factors


def _read_neighbors(neighbors: Any, n: int) -> float:
    count = math.sqrt(n) if neighbors is None else number(neighbors, "neighbors")
    if not 0 < count < n:
        raise (NoEstimateError if count > 0 else ValueError)(
            f"adaptive='balloon' needs neighbors to be over 0 and under the {n} points, not {count:g}."
        )
    return count


def _images(model: Model, factor: float) -> float:
    """How many one location needs, for kernels of up to this factor."""
    points, domain = model.sample.points, model.sample.domain
    if domain is None or not points.n:
        return 1
    reach = reach_of(model.profile, points.d, model.sample.options.rtol / 100) * factor * model.bandwidth.std
    return math.prod(domain.needed(k, points.box, reach[k]) for k in domain.axes)


def _check_images(model: Model) -> None:
    if _images(model, model.spec.factor_range[1]) > MOST_IMAGES:
        raise too_many_images()


def _capped(model: Model, factors: Array) -> Array:
    """Keep the factors within the limit on images. Kernels that wide are flat between their walls in any case."""
    widest = extremes(factors)[1]
    while widest > 1 and _images(model, widest) > MOST_IMAGES:
        widest = max(widest / 1.25, 1)
    return namespace(factors).minimum(factors, widest)


class Checked(NamedTuple):
    """`bw` is a selector's name or a bandwidth before `adjust`, and `radius` is after it. All are the engine's."""

    bw: str | Bandwidth
    profile: Profile
    radius: NDArray | None
    domain: Domain | None
    sample_size: float | None


def _read_bandwidth(bw: Any, data: Data) -> Bandwidth:
    bw = bw if isinstance(bw, Bandwidth) else read_widths(bw, "bw", data)
    if data.coordinates.sphere is None:
        return given_bandwidth(bw, data.table.d, data.hint)
    if (given := given_bandwidth(bw, data.d - 1, " On a sphere, one length serves two.")).tilt is not None:
        data.coordinates.refuse_sphere("a tilted bw", "Give one length, and then a width for each further column.")
    return Bandwidth(data.coordinates.engine_widths(given.std))


def check_shape(shape: Shape, data: Data, options: Options) -> Checked:
    """Check all that can be checked before the points are surveyed."""
    _check_combination(shape, data, options)
    profile, radius, bw = KERNELS[shape.kernel], None, shape.bw
    if isinstance(bw, float) and 0 < bw < math.inf and data.coordinates is PLAIN_COLUMNS:
        bw = Bandwidth([bw] * data.table.d)  # type: ignore[arg-type]
    elif shape.radius is not None:
        d = data.d
        radius = read_per_axis(
            read_widths(shape.radius, "radius", data), "radius", d - data.coordinates.extra, data.hint
        )
        radius = data.coordinates.engine_widths(radius)
        bw, radius = Bandwidth(radius * scale_of(profile, d).units), radius * options.adjust
    elif bw is None or (is_selector(bw) and (bw[:1].isalpha() or not data.coordinates.clocks)):
        bw = "scott" if bw is None else check_selector(bw, "a bw given by name", data)
    else:
        bw = _read_bandwidth(bw, data)
    domain = read_domain(shape.bounds, shape.period, data)
    return Checked(bw, profile, radius, domain, check_sample_size(shape.sample_size))


def _in_memory(sample: Sample) -> Sample:
    """Dask's rows, collected for good. Read again, they might not be in the order of what is worked out for each."""
    rows = host_data(sample.all_rows()[0], sample.given_weights())
    data = sample.data._replace(table=rows.table, weights=rows.weights)
    return survey(data, sample.options, None, False)._replace(domain=sample.domain, lasting=sample.lasting)


def fit(data: Data, shape: Shape, options: Options, lasting: bool) -> Model:
    bw, profile, radius, domain, sample_size = check_shape(shape, data, options)
    sample, payload = survey(data, options, domain, lasting), None
    if data.weight_columns:
        sample, payload = survey_columns(sample)
    if shape.adaptive == "abramson" and data.table.lazy:
        sample = _in_memory(sample)
    if shape.adaptive is not None:
        sample.refuse_negative_weights("adaptive widths need one that is not. Pass bw_factors instead.")
    bandwidth = select(sample, bw, sample_size) if isinstance(bw, str) else bw
    model = make_model(sample, bandwidth.scaled(options.adjust), profile, radius)
    if sample_size is not None or shape.adaptive == "abramson":
        model = model._replace(sample_size=sample_size, abramson=shape.adaptive == "abramson")
    if shape.adaptive == "balloon":
        return model._replace(neighbors=_read_neighbors(shape.neighbors, sample.points.n))
    if shape.adaptive == "abramson" and sample.points.n:
        from gpukde.adaptive.widths import abramson_factors

        _check_images(model)
        model = model.with_factors_from(lambda fixed: _capped(fixed, abramson_factors(fixed)))
    elif shape.bw_factors is not None and payload is not None and payload.is_sparse:
        # A sparse column's rows, and so its factors, are picked on the host.
        model = model.with_factors(read_factors(shape.bw_factors, sample))
    elif shape.bw_factors is not None:
        given = read(shape.bw_factors, "bw_factors")
        # The factors go where the points are.
        views = (given.view,) if given.view and sample.views else ()
        model = model.with_factors_from(lambda fixed: read_factors(given, fixed.sample), views)
    if domain is not None:
        _check_images(model)
    if payload is None:
        return model
    warn_of_empty_columns(sample, payload)
    return model.with_payload(payload)
