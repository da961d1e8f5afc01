"""Widths that follow the density: one for each point, or one for each location."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.balloon_nodes import Coarsening
from gpukde.backend import registry
from gpukde.backend.constants import POWER
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.request import Request
from gpukde.engine.tables import Table, scattered_rows
from gpukde.interop.tables import HostTable
from gpukde.model.estimate import LARGEST_FACTOR, Model
from gpukde.model.overflow import exp_in_range
from gpukde.model.roots import solve

_LIMIT = math.log(LARGEST_FACTOR)
# Locations whose widths are searched for together.
_BATCH = 1 << 20


def abramson_factors(model: Model) -> NDArray:
    """For each row, 1 / sqrt of the fixed-width estimate there, scaled to a geometric mean of 1."""
    sample = model.sample
    x, w, kept = sample.rows()
    table = sample.data.table if isinstance(kept, slice) else HostTable(x)
    logs = model.on_host(model.request(table, True)._replace(method="auto", lasting=False))
    factors = np.full(sample.data.table.n, np.nan)
    factors[kept] = np.exp(np.clip((np.average(logs, weights=w) - logs) / 2, -_LIMIT, _LIMIT))
    return factors


def balloon_request(model: Model, locations: Table, factors: NDArray) -> Request:
    """For the log of the sum with those factors on the width, before it is divided by their volume."""
    extremes = float(factors.min(initial=LARGEST_FACTOR)), float(factors.max(initial=1 / LARGEST_FACTOR))
    spec = model.spec._replace(location_factors=factors, factor_range=extremes)
    return model.request(locations, True)._replace(spec=spec, lasting=True, rtol=model.sample.options.rtol / 2)


def _log_sums(model: Model, x: NDArray, factors: NDArray) -> NDArray:
    return model.on_host(balloon_request(model, HostTable(x), factors))


def first_guess(model: Model, neighbors: float) -> float:
    """The log factor that would do if the points filled their quartiles evenly."""
    x, d = model.sample.rows().x, model.sample.points.d
    lower, upper = np.quantile(x[scattered_rows(len(x), 1024)], [0.25, 0.75], axis=0)
    spreads = np.log((upper - lower)[upper > lower]) - np.log(model.bandwidth.std[upper > lower])
    return float(spreads.sum() / max(len(spreads), 1) + math.log(neighbors / len(x)) / d)


def _balloon_logs(model: Model, coarsening: Coarsening, x: NDArray, neighbors: float, guess: float) -> NDArray:
    points, (adjust, rtol) = model.sample.points, (model.sample.options.adjust, model.sample.options.rtol)
    # What the engine gives where the kernel weights sum to `neighbors`.
    wanted = (model.log2_scale + math.log2(points.total * neighbors / points.n)) * math.log(2)
    level, tolerance = wanted, rtol / 4
    if model.profile.family == POWER and model.profile.b == 0:
        # A count rises in steps, and the first step that reaches `neighbors` is the root.
        level += -rtol if points.weights is not None else math.log((math.ceil(neighbors) - 0.5) / neighbors)
        tolerance = 0

    def excess(log_factors: NDArray, rows: NDArray) -> NDArray:
        sums = np.empty(len(rows))
        for share in coarsening.shares(x[rows], np.exp(log_factors)):
            sums[share.rows] = _log_sums(share.model, share.x, share.factors) + share.log_gain
        # Levels off where the sum vanishes, which keeps secants of use.
        return np.logaddexp(sums - level, -5) - np.logaddexp(0, -5)

    # With images, a step far beyond the root would need too many of them.
    steps = 1.0, math.inf if model.sample.domain is None else 0.7
    start = np.full(len(x), np.clip(guess, -_LIMIT, _LIMIT))
    log_factors = solve(excess, start, points.d, (-_LIMIT, _LIMIT), steps, rtol / 4 / points.d, tolerance)
    tied = log_factors <= -_LIMIT
    logs = np.where(log_factors < _LIMIT, wanted, -np.inf)
    if adjust != 1:
        log_factors = np.clip(log_factors + math.log(adjust), -_LIMIT, _LIMIT)
        logs = _log_sums(model, x, np.exp(log_factors))
    return np.where(tied, np.inf, logs - points.d * log_factors)


def balloon(model: Model, locations: Table, log: bool, out: NDArray) -> None:
    """Fill `out` with the estimate whose width at each location makes the kernel weights sum to `neighbors`."""
    assert model.neighbors is not None
    domain, guess = model.sample.domain, first_guess(model, model.neighbors)
    coarsening = Coarsening(model, model.sample.points.total * model.neighbors / model.sample.points.n)
    for start in range(0, locations.n, _BATCH):
        x = locations.rows(registry.cpu(model.sample.threads), start, min(start + _BATCH, locations.n))
        inside = np.isfinite(x).all(axis=1)
        if domain is not None:
            inside &= ((domain.period > 0) | ((domain.low <= x) & (x <= domain.high))).all(axis=1)
        values = np.where(np.isnan(x).any(axis=1), np.nan, -np.inf)
        values[inside] = _balloon_logs(model, coarsening, x[inside], model.neighbors, guess)
        if not log:
            values = exp_in_range(values)
            values[values < LEAST_DENSITY] = 0
        out[start : start + len(x)] = values
