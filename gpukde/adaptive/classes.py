"""Gaussians with a width for each point, in time that grows as points plus locations.

Points of about one width make a class. What sets their widths apart goes into the first Gaussian, which takes them to
nodes, so the second has one width and runs on a lattice. Lengths are in units of the narrowest kernel.
"""

import math
from collections.abc import Iterator

import numpy as np

from gpukde.adaptive.nodes import gaussians, node_grid, node_masses, node_step, whitened
from gpukde.adaptive.rungs import Classes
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


def _whitened_domain(model: Model) -> Domain | None:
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


def _whitened_locations(model: Model, x: Array) -> Array:
    """NaN for those beyond a wall, which rounding might put on it."""
    if (domain := model.sample.domain) is None:
        return whitened(model, x, model.spec.factor_range[0])
    folded, outside = zip(*(domain.fold(k, x[:, k], model.sample.points.box) for k in range(x.shape[1])), strict=True)
    xp = model.sample.xp
    z = whitened(model, xp.column_stack(folded), model.spec.factor_range[0])
    xp.copyto(z, np.nan, where=xp.stack(outside).any(axis=0)[:, None])
    return z


def by_classes(model: Model, request: Request, classes: Classes, out: Array) -> None:
    """Fill `out` with what the request asks. Tails that lie under what the nodes resolve go to pairs."""
    points, locations, (narrowest, widest) = request.points, request.locations, model.spec.factor_range
    backend, xp, root = model.sample.backend, model.sample.xp, math.sqrt(2 * math.pi) / narrowest
    # Under the peak of the widest kernel of mean weight, so that few of the points themselves are in the tails.
    level = points.total / points.n / (root * widest) ** points.d / tuning.CLASS_DEPTH
    parts = list(_parts(model.sample, _whitened_domain(model), classes, level * classes.rtol * _LEFT_OUT))
    log2_scale = request.log2_scale + points.d * math.log2(root)
    for start in range(0, locations.n, tuning.BATCH_ROWS):
        rows = locations.rows(backend, start, min(start + tuning.BATCH_ROWS, locations.n))
        x = backend.array(rows)
        table, values = table_of(_whitened_locations(model, x)), xp.zeros(len(x))
        for part in parts:
            values += part.values(part.request(table, False))
        tails = xp.flatnonzero(~(values >= level))
        backend.finish(backend.upload(values), backend.zeros((len(x),)), rows, log2_scale, LEAST_DENSITY, request.log)
        if len(tails):
            values[tails] = model.values(model.request(table_of(x[tails]), request.log))
        out[start : start + len(x)] = values
