"""Gaussians with a width for each point, in time that grows as points plus locations.

Points of about one width make a class. What sets their widths apart goes into the first Gaussian, which takes them to
nodes, so the second has one width and runs on a lattice. Lengths are in units of the narrowest kernel.
"""

import math
import operator
from collections.abc import Iterator
from functools import reduce

import numpy as np

from gpukde.adaptive.nodes import gaussians, node_grid, node_masses, node_step, whitened
from gpukde.adaptive.rungs import LOOSEST, Classes, plan_classes
from gpukde.backend.arrays import Array
from gpukde.backend.constants import UNITS
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.request import Request
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample

# Shares of the tolerance: for each of the two Gaussians, and for all that is left out.
_EACH, _LEFT_OUT = 0.45, 0.05
# The largest share of a sum that is taken away from it as a point's own.
_OWN = 0.25


def whitened_domain(model: Model) -> Domain | None:
    if (domain := model.sample.domain) is None:
        return None
    narrowest, ends = model.spec.factor_range[0], np.array([domain.low, domain.high])
    low, high = np.where(np.isfinite(ends), whitened(model, ends, narrowest), ends)
    return Domain(low, high, domain.period * model.whitening.matrix[:, 0] / (UNITS * narrowest))


def _peak(domain: Domain | None, d: int, width: float) -> float:
    """The most that a Gaussian of mass 1 adds to a density, with its images."""
    height = 1 / (math.sqrt(2 * math.pi) * width)
    return height**d * (1 if domain is None else math.prod(2 + 1 / height / domain.length(k) for k in domain.axes))


def _parts(sample: Sample, domain: Domain | None, classes: Classes, floor: float) -> Iterator[Model]:
    """Models whose sum is the whitened density, with errors of at most `floor` besides the tolerance."""
    (z, w, widths, rtol, members, _), d, xp = classes, sample.points.d, sample.xp
    atol, left = floor / (4 * len(members) + 1), xp.ones(len(z), bool)

    def weighted(x: Array, w: Array | None, domain: Domain | None, share: float) -> Sample:
        return sample.with_rows(x, w, domain, normalize=False, rtol=rtol * share, atol=atol)

    for rows, second in members:
        x, first, step = z.take(rows, axis=0), xp.sqrt(widths[rows] ** 2 - second**2), second * node_step(d, rtol)
        part, left_out = weighted(x, w if w is None else w[rows], None, _EACH), atol / _peak(domain, d, second)
        grid = node_grid(x, step, float(first.max()), min(left_out / sample.points.total, 0.1))
        nodes, masses = node_masses(gaussians(part, 1, first), grid, step, left_out)
        if domain is not None:
            for k in domain.axes:
                nodes[:, k] = domain.bring_in(k, nodes[:, k], part.points.box)
        yield gaussians(weighted(nodes, masses, domain, _EACH), second)
        left[rows] = False
    if len(rest := xp.flatnonzero(left)):
        yield gaussians(weighted(z[rest], w if w is None else w[rest], domain, 2 * _EACH), 1, widths[rest])


def whitened_locations(model: Model, x: Array) -> Array:
    """NaN for those that are not finite, and for those beyond a wall, which rounding might put on it."""
    xp, lost = model.sample.xp, []
    if (domain := model.sample.domain) is not None:
        folded, outside = zip(
            *(domain.fold(k, x[:, k], model.sample.points.box) for k in range(x.shape[1])), strict=True
        )
        x, lost = xp.column_stack(folded), list(outside)
    z = whitened(model, x, model.spec.factor_range[0])
    lost += [~xp.isfinite(x[:, k]) for k in range(x.shape[1])]
    xp.copyto(z, np.nan, where=reduce(operator.or_, lost)[:, None])
    return z


class ClassSums:
    """The whitened density of a model's `classes`, as `parts` that are off by their tolerance and the `floor`.

    From the `level` up, the tolerance covers that floor too. The density times 2^log2_scale is the engine's sum.
    """

    def __init__(self, model: Model, classes: Classes, domain: Domain | None) -> None:
        points, (narrowest, widest) = model.sample.points, model.spec.factor_range
        root = math.sqrt(2 * math.pi) / narrowest
        # Under the peak of the widest kernel of mean weight, so that few of the points themselves are in the tails.
        self.level = points.total / points.n / (root * widest) ** points.d / tuning.CLASS_DEPTH
        self.floor, self.log2_scale = self.level * classes.rtol * _LEFT_OUT, points.d * math.log2(root)
        self.parts = list(_parts(model.sample, domain, classes, self.floor))

    def each(self, z: Array) -> Iterator[Array]:
        table = table_of(z)
        return (part.values(part.request(table, False)) for part in self.parts)

    def __call__(self, z: Array) -> Array:
        return reduce(operator.iadd, self.each(z))


def scaled(sample: Sample, values: Array, log2_scale: float, log: bool, log2_factors: Array | None = None) -> Array:
    """Times 2^log2_scale and 2^log2_factors, as the engine returns sums. It may overwrite them."""
    backend, sums = sample.backend, sample.backend.upload(values)
    shifts = backend.zeros((len(values),)) if log2_factors is None else backend.upload(-log2_factors)
    backend.finish(sums, shifts, None, log2_scale, LEAST_DENSITY, log)
    return backend.array(sums)


def by_classes(model: Model, request: Request, classes: Classes, out: Array) -> None:
    """Fill `out` with what the request asks. Tails that lie under what the nodes resolve go to pairs."""
    sample, locations, sums = model.sample, request.locations, ClassSums(model, classes, whitened_domain(model))
    log2_scale = request.log2_scale + sums.log2_scale
    covered = not request.log and request.atol > 0 and math.log2(request.atol / sums.floor) >= log2_scale
    for start in range(0, locations.n, tuning.BATCH_ROWS):
        x = sample.read(locations, start, min(start + tuning.BATCH_ROWS, locations.n))
        values = sums(whitened_locations(model, x))
        tails = sample.xp.flatnonzero(~(values >= (0 if covered else sums.level)))
        values = scaled(sample, values, log2_scale, request.log)
        if len(tails):
            values[tails] = model.values(request._replace(locations=table_of(x[tails])))
        out[start : start + len(x)] = values


def densities(model: Model, request: Request) -> Array:
    """As `Model.values`, through classes where those are faster."""
    if (classes := plan_classes(model, request)) is None:
        return model.values(request)
    by_classes(model, request, classes, out := model.sample.xp.empty(request.locations.n))
    return out


def _own_terms(model: Model, classes: Classes, domain: Domain | None) -> Array:
    """What each point and its images add to the whitened density at that point."""
    (z, w, widths, rtol, *_), xp, (narrowest, widest) = classes, model.sample.xp, model.spec.factor_range
    terms = (1.0 if w is None else w) / (math.sqrt(2 * math.pi) * widths) ** z.shape[1]
    if domain is not None:
        box = whitened(model, model.sample.points.box, narrowest)
        reach = widest / narrowest * math.sqrt(2 * math.log(1e4 / rtol))
        for k in domain.axes:
            gaps = (((sign - 1) * z[:, k] + offset) / widths for sign, offset in domain.images(k, box, reach))
            terms *= sum(xp.exp(-xp.square(gap) / 2) for gap in gaps)
    return terms


def plan_others(model: Model, request: Request) -> Classes | None:
    """`plan_classes`, with room in the tolerance for taking away each point's own term."""
    return plan_classes(model, request._replace(rtol=min(request.rtol, LOOSEST) * (0.95 - _OWN)))


def others_by_classes(model: Model, request: Request, classes: Classes, out: Array) -> None:
    """As `by_classes`, at the points, with each one's own term taken away. Where that is much of the sum, by pairs."""
    sample, xp, domain = model.sample, model.sample.xp, whitened_domain(model)
    x, own, sums = sample.all_rows()[0], xp.zeros(len(out)), ClassSums(model, classes, domain)
    own[sample.rows().kept] = _own_terms(model, classes, domain)
    values, factors = sums(whitened_locations(model, x)), request.log2_factors
    passes = (values >= sums.level) & (own <= _OWN * values)
    out[:] = scaled(sample, values - own, request.log2_scale + sums.log2_scale, request.log, factors)
    if len(tails := xp.flatnonzero(~passes)):
        # A location leaves out the point of the same number, so these points go first.
        order, w = xp.concatenate([tails, xp.flatnonzero(passes)]), sample.given_weights()
        request = request._replace(
            points=sample.with_rows(x.take(order, axis=0), None if w is None else w[order]).points,
            locations=table_of(x[tails]),
            spec=request.spec._replace(factors=model.factors_at(order)),
            log2_factors=None if factors is None else factors[tails],
            lasting=False,
        )
        out[tails] = model.values(request)
