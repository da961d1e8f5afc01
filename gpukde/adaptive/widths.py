"""Widths that follow the density: one for each point, or one for each location."""

import math

import numpy as np

from gpukde.adaptive.balloon_nodes import Coarsening
from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import POWER
from gpukde.backend.reductions import extremes, weighted_mean
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.request import Request
from gpukde.engine.tables import Table, scattered_rows
from gpukde.interop.tables import table_of
from gpukde.model.estimate import LARGEST_FACTOR, Model
from gpukde.model.overflow import exp_in_range
from gpukde.model.roots import solve

_LIMIT = math.log(LARGEST_FACTOR)
# Locations whose widths are searched for together.
_BATCH = 1 << 20


def abramson_factors(model: Model) -> Array:
    """For each row, 1 / sqrt of the fixed-width estimate there, scaled to a geometric mean of 1."""
    sample, xp = model.sample, model.sample.xp
    x, w, kept = sample.rows()
    table = sample.data.table if isinstance(kept, slice) else table_of(x)
    logs = model.values(model.request(table, True)._replace(method="auto", lasting=False))
    factors = xp.full(sample.data.table.n, np.nan)
    factors[kept] = xp.exp(((weighted_mean(logs, w) - logs) / 2).clip(-_LIMIT, _LIMIT))
    return factors


def balloon_request(model: Model, locations: Table, factors: Array) -> Request:
    """For the log of the sum with those factors on the width, before it is divided by their volume."""
    least, largest = extremes(factors)
    factor_range = min(least, LARGEST_FACTOR), max(largest, 1 / LARGEST_FACTOR)
    spec = model.spec._replace(location_factors=factors, factor_range=factor_range)
    return model.request(locations, True)._replace(spec=spec, lasting=True, rtol=model.sample.options.rtol / 2)


def _log_sums(model: Model, x: Array, factors: Array) -> Array:
    return model.values(balloon_request(model, table_of(x), factors))


def first_guess(model: Model, neighbors: float) -> float:
    """The log factor that would do if the points filled their quartiles evenly."""
    n, d = model.sample.points.n, model.sample.points.d
    some = model.sample.resident(lambda sample: to_host(sample.rows().x[scattered_rows(n, 1024)]))
    lower, upper = np.quantile(some, [0.25, 0.75], axis=0)
    spreads = np.log((upper - lower)[upper > lower]) - np.log(model.bandwidth.std[upper > lower])
    return float(spreads.sum() / max(len(spreads), 1) + math.log(neighbors / n) / d)


def _balloon_logs(model: Model, coarsening: Coarsening, x: Array, neighbors: float, guess: float) -> Array:
    xp = model.sample.xp
    points, (adjust, rtol) = model.sample.points, (model.sample.options.adjust, model.sample.options.rtol)
    # What the engine gives where the kernel weights sum to `neighbors`.
    wanted = (model.log2_scale + math.log2(points.total * neighbors / points.n)) * math.log(2)
    level, tolerance = wanted, rtol / 4
    if model.profile.family == POWER and model.profile.b == 0:
        # A count rises in steps, and the first step that reaches `neighbors` is the root.
        level += -rtol if points.weights is not None else math.log((math.ceil(neighbors) - 0.5) / neighbors)
        tolerance = 0

    def excess(log_factors: Array, rows: Array) -> Array:
        sums = xp.empty(len(rows))
        for share in coarsening.shares(x[rows], xp.exp(log_factors)):
            sums[share.rows] = _log_sums(share.model, share.x, share.factors) + share.log_gain
        # Levels off where the sum vanishes, which keeps secants of use.
        return xp.logaddexp(sums - level, -5.0) - np.logaddexp(0, -5)

    # With images, a step far beyond the root would need too many of them.
    steps = 1.0, math.inf if model.sample.domain is None else 0.7
    start = xp.full(len(x), min(max(guess, -_LIMIT), _LIMIT))
    log_factors = solve(excess, start, points.d, (-_LIMIT, _LIMIT), steps, rtol / 4 / points.d, tolerance)
    tied = log_factors <= -_LIMIT
    logs = xp.where(log_factors < _LIMIT, wanted, -np.inf)
    if adjust != 1:
        log_factors = (log_factors + math.log(adjust)).clip(-_LIMIT, _LIMIT)
        logs = _log_sums(model, x, xp.exp(log_factors))
    return xp.where(tied, np.inf, logs - model.log_volumes(log_factors))


def balloon(model: Model, locations: Table, log: bool, out: Array) -> None:
    """Fill `out` with the estimate whose width at each location makes the kernel weights sum to `neighbors`."""
    assert model.neighbors is not None
    sample, xp, guess = model.sample, model.sample.xp, first_guess(model, model.neighbors)
    coarsening, domain = Coarsening(model, sample.points.total * model.neighbors / sample.points.n), sample.domain
    for start in range(0, locations.n, _BATCH):
        x = sample.read(locations, start, min(start + _BATCH, locations.n))
        inside = xp.isfinite(x).all(axis=1)
        if domain is not None:
            for k in domain.axes:
                inside &= ~domain.fold(k, x[:, k], sample.points.box)[1]
        values, rows = xp.where(xp.isnan(x).any(axis=1), np.nan, -np.inf), xp.flatnonzero(inside)
        values[rows] = _balloon_logs(model, coarsening, x[rows], model.neighbors, guess)
        if not log:
            values = exp_in_range(values)
            xp.copyto(values, 0.0, where=values < LEAST_DENSITY)
        out[start : start + len(x)] = values
