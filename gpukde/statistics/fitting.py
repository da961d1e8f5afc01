"""Turns the arguments that describe an estimate into a `Model`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import GAUSSIAN
from gpukde.backend.constants import DECAY
from gpukde.engine.domain import MOST_IMAGES, too_many_images
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.inputs.arguments import Data
from gpukde.inputs.containers import read, read_per_axis
from gpukde.inputs.domains import read_domain
from gpukde.inputs.options import Options, choice, number
from gpukde.statistics.adaptive import abramson_factors
from gpukde.statistics.bandwidth import Bandwidth, given_bandwidth
from gpukde.statistics.kernels import KERNELS, reach_of, scale_of
from gpukde.statistics.model import LARGEST_FACTOR, Model, make_model
from gpukde.statistics.sample import Sample, survey
from gpukde.statistics.selection import check_selector, select


class Shape(NamedTuple):
    """The arguments that shape the estimate, as the caller gave them."""

    bw: Any
    kernel: Any
    radius: Any
    bounds: Any
    period: Any
    adaptive: Any
    neighbors: Any
    bw_factors: Any


def _check_combination(shape: Shape, data: Data, options: Options) -> None:
    profile = KERNELS[choice(shape.kernel, "kernel", KERNELS)]
    if shape.radius is not None and shape.bw is not None:
        raise ValueError("bw and radius both give the kernel's width. Pass only one of them.")
    if shape.radius is not None and profile.family == DECAY:
        raise ValueError(f"the {shape.kernel} kernel has no radius. Pass bw, or a compact kernel such as 'biweight'.")
    if shape.adaptive is not None:
        choice(shape.adaptive, "adaptive", ("abramson", "balloon"))
        if shape.bw_factors is not None:
            raise ValueError("adaptive and bw_factors both set the widths. Pass only one of them.")
    if shape.neighbors is not None and shape.adaptive != "balloon":
        raise ValueError("neighbors is for adaptive='balloon'. Pass that too, or leave neighbors out.")
    if options.method != "lattice":
        return
    if data.table.d > LATTICE_DIMENSIONS:
        raise ValueError(
            f"method='lattice' works in up to {LATTICE_DIMENSIONS} dimensions, and points has {data.table.d}. "
            f"Use method='auto'.{data.hint}"
        )
    if profile != GAUSSIAN or shape.adaptive is not None or shape.bw_factors is not None:
        raise ValueError(
            "method='lattice' takes only the gaussian kernel, without adaptive or bw_factors. Use method='auto'."
        )


def _read_factors(bw_factors: Any, sample: Sample) -> NDArray:
    factors, n = np.array(read(bw_factors, "bw_factors").to_host(), np.float64), sample.data.table.n
    if factors.shape != (n,):
        raise ValueError(
            f"bw_factors must have shape ({n},), one for each point, not {factors.shape}.{sample.data.hint}"
        )
    if sample.points.n < n:
        factors[~np.asarray(sample.rows().kept)] = 1
    if len(wrong := np.flatnonzero(~((factors >= 1 / LARGEST_FACTOR) & (factors <= LARGEST_FACTOR)))):
        raise ValueError(
            f"bw_factors must be positive, from {1 / LARGEST_FACTOR} to {LARGEST_FACTOR}; "
            f"row {wrong[0]} holds {factors[wrong[0]]}."
        )
    return factors


def _read_neighbors(neighbors: Any, n: int) -> float:
    count = math.sqrt(n) if neighbors is None else number(neighbors, "neighbors")
    if not 0 < count < n:
        raise ValueError(f"adaptive='balloon' needs neighbors to be over 0 and under the {n} points, not {count:g}.")
    return count


def _check_images(model: Model) -> None:
    points, domain = model.sample.points, model.sample.domain
    if domain is None or not points.n:
        return
    reach = reach_of(model.profile, points.d, model.sample.options.rtol / 100) * model.summand.factor_range[1]
    std = model.bandwidth.std
    if math.prod(domain.needed(k, points.box, reach * std[k]) for k in domain.axes) > MOST_IMAGES:
        raise too_many_images()


def fit(data: Data, shape: Shape, options: Options, lasting: bool) -> Model:
    """Check every argument that can be checked before the points are surveyed, and then survey them."""
    _check_combination(shape, data, options)
    d, profile, radius, bw = data.table.d, KERNELS[shape.kernel], None, shape.bw
    if shape.radius is not None:
        radius = read_per_axis(shape.radius, "radius", d, data.hint)
        bw, radius = Bandwidth(radius * scale_of(profile, d).units), radius * options.adjust
    elif bw is None or isinstance(bw, str):
        bw = check_selector("scott" if bw is None else bw, "a bw given by name", data)
    else:
        bw = given_bandwidth(bw, d, data.hint)
    domain = None if shape.bounds is shape.period is None else read_domain(shape.bounds, shape.period, d, data.hint)
    sample = survey(data, options, domain, lasting)
    if shape.adaptive is not None:
        sample.refuse_negative_weights("adaptive widths need one that is not. Pass bw_factors instead.")
    model = make_model(
        sample, (select(sample, bw) if isinstance(bw, str) else bw).scaled(options.adjust), profile, radius
    )
    if shape.adaptive == "balloon":
        return model._replace(neighbors=_read_neighbors(shape.neighbors, sample.points.n))
    if shape.adaptive == "abramson" and sample.points.n:
        _check_images(model)
        model = model.with_factors(abramson_factors(model))
    elif shape.bw_factors is not None:
        model = model.with_factors(_read_factors(shape.bw_factors, sample))
    _check_images(model)
    return model
