"""The highest-density region of a 1-D estimate.

The line is cut into cells, and the densest of them are taken until they hold the mass. Cells in which the density may
cross the level are split, round after round. The cdf measures what was taken, and the next round makes up its error.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import to_host
from gpukde.backend.constants import DECAY
from gpukde.backend.records import GAUSSIAN
from gpukde.engine.accuracy import LEAST_RTOL
from gpukde.interop.containers import read_probabilities
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model
from gpukde.model.kernels import reach_of
from gpukde.model.stretches import stretches
from gpukde.queries.cdf import Distribution
from gpukde.queries.density import flat_density
from gpukde.queries.sampling import fold_into

# The first cells to a standard deviation, and the parts that a cell is split into.
_RATE, _PARTS = 4, 8
_MOST_CELLS, _MOST_ROUNDS = 1 << 24, 100
# The kinks of up to so many kernels are edges of cells from the start. Those of more are too slight to hide much mass.
_MOST_KINKS = 1 << 16


def _check_cells(count: float) -> None:
    if not count <= _MOST_CELLS:
        raise ValueError(
            f"intervals would need over {_MOST_CELLS:,} cells, because the kernel is far narrower than the points are "
            "spread out. Use a wider bw."
        )


def _first_edges(model: Model, reach: float, every_kink: bool) -> NDArray:
    """They resolve each kernel, out to `reach` times its standard deviation."""
    sample, std, xp = model.sample, float(model.bandwidth.std[0]), model.sample.xp
    (x, _, kept), (narrowest, widest) = sample.rows(), model.spec.factor_range
    values, factors, parts = x[:, 0], model.factors_at(kept), list[NDArray]()
    # Kernels that are within a factor of two in width share their edges.
    for factor in narrowest * 2.0 ** np.arange(int(math.log2(widest / narrowest)) + 1):
        alike = values if factors is None else values[(factors >= factor) & (factors <= 2.001 * factor)]
        if len(alike):
            padding = reach * std * min(2 * factor, widest)
            firsts, lasts = stretches(alike, 2 * padding)
            counts = np.ceil((lasts - firsts + 2 * padding) / (std * factor) * _RATE)
            _check_cells(counts.sum() + sum(part.size for part in parts))
            parts += [_divided(firsts - padding, lasts + padding, counts.astype(np.int64)), lasts + padding]
    if model.profile != GAUSSIAN:
        values = xp.unique(values) if factors is None else values
        if every_kink or len(values) <= _MOST_KINKS:
            rim = reach * std * (1.0 if factors is None else factors)
            parts += [to_host(values + side * rim) for side in (-1, 0, 1)]
    edges = np.concatenate(parts)
    if sample.domain is not None:
        fold_into(sample.domain, edges[:, None])
        walls = np.concatenate([sample.domain.low, sample.domain.high])
        edges = np.append(edges, walls[np.isfinite(walls)])
    edges = np.unique(edges)
    # Rounding parts rims that meet, and the sliver between them would be taken for a gap or a peak.
    least = np.maximum(4 * np.spacing(abs(edges[1:])), 1e-13 * std * narrowest)
    edges = np.append(edges[:1], np.append(edges[1:][np.diff(edges) > least][:-1], edges[-1]))
    if edges[0] == edges[-1]:
        raise ValueError("bw is too narrow for float64 to tell its ends apart. Subtract an offset from the points.")
    return edges


def _divided(starts: NDArray, stops: NDArray, counts: NDArray) -> NDArray:
    """The starts of so many equal parts of each stretch."""
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return starts.repeat(counts) + within * ((stops - starts) / counts).repeat(counts)


def _runs(edges: NDArray, taken: NDArray) -> NDArray:
    """The ends of each run of cells."""
    return edges[np.flatnonzero(np.diff(taken, prepend=False, append=False))].reshape(-1, 2)


def _densest(
    edges: NDArray, logs: NDArray, masses: NDArray, mass: float, tie: float, crumb: float
) -> tuple[NDArray, float]:
    """The ends of the densest cells that hold `mass`, to within a `crumb`, and the log of the level.

    Cells within `tie` of the level are a plateau. It is taken outwards from what is above it, and cut.
    """
    order = (-logs).argsort()
    level = logs[order[min(masses[order].cumsum().searchsorted(mass), np.count_nonzero(masses) - 1)]]
    taken, tied = logs > level + tie, np.flatnonzero(abs(logs - level) <= tie)
    if len(ends := _runs(edges, taken).ravel()):
        middles = edges[tied] / 2 + edges[tied + 1] / 2
        beside = ends[(ends.searchsorted(middles) - [[1], [0]]).clip(0, len(ends) - 1)]
        tied = tied[abs(beside - middles).min(axis=0).argsort(kind="stable")]
    whole = masses[tied].cumsum().searchsorted(mass - masses[taken].sum() + crumb)
    taken[tied[:whole]] = True
    if whole < len(tied) and (rest := mass - masses[taken].sum()) > crumb:
        cell, around = tied[whole], np.pad(taken, 1)
        from_right = bool(around[cell + 2] and not around[cell])
        cut = edges[cell + from_right] + (1 - 2 * from_right) * rest / masses[cell] * (edges[cell + 1] - edges[cell])
        edges, taken = np.insert(edges, cell + 1, cut), np.insert(taken, cell + from_right, True)
    return _runs(edges, taken), level


def _may_cross(logs: NDArray, level: float, tie: float) -> NDArray:
    """The cells that are nearer to the level than they differ from a neighbour, unless both are on a plateau."""
    heights = np.exp(np.minimum(logs - level, 50))
    steps = np.pad(abs(np.diff(heights)), 1)
    change = np.maximum(steps[:-1], steps[1:])
    return (abs(heights - 1) <= 2 * change) & (change > tie)


def _region(probability: float, log_axis: bool, model: Model) -> NDArray:
    sample, std = model.sample, float(model.bandwidth.std[0])
    # Tighter in the tails, where an absolute error would say little about the place.
    tolerance = max(min(sample.options.rtol, probability / 1000, (1 - probability) / 1000), 1e-12)
    # Per unit of the data, the peak of a kernel on a log axis lies lower by the square of its width.
    shift = 2 * std * model.spec.factor_range[1] * (log_axis and model.profile == GAUSSIAN)
    edges = _first_edges(model, reach_of(model.profile, 1, tolerance / 1000) + shift, probability == 1)
    options = sample.options._replace(rtol=max(sample.options.rtol * 1e-5, LEAST_RTOL), atol=0.0)
    exact, tie = model._replace(sample=sample._replace(options=options)), 4 * options.rtol
    shortest, region = tolerance * std * model.spec.factor_range[0] / 4, np.empty((0, 2))
    logs, lacking, distribution = np.full(len(edges) - 1, np.nan), probability, None
    for _ in range(_MOST_ROUNDS):
        middles, lengths, new = edges[:-1] / 2 + edges[1:] / 2, np.diff(edges), np.isnan(logs)
        if new.any():
            logs[new] = to_host(flat_density(exact, table_of(middles[new, None]), True))
        if probability == 1:
            return _runs(edges, logs > -np.inf)
        masses = np.exp(logs - logs.max()) * (lengths / std)
        masses /= masses.sum()
        held = np.diff(np.interp(region, edges, np.append(0, masses.cumsum()))).sum()
        heights = logs - middles * log_axis
        region, level = _densest(edges, heights, masses, held + lacking, tie, tolerance / 8)
        if len(region):
            # Each end errs by itself.
            distribution = distribution or Distribution(model, max(tolerance / len(edges), 1e-13), 16 * len(region))
            low, high = ([sample.array(np.ascontiguousarray(ends))] for ends in region.T)
            lacking = probability - float(distribution.shares(low, high, len(region)).sum())
        else:
            lacking = probability
        split = _may_cross(heights, level, tie) & (
            lengths > np.maximum(shortest, 4 * _PARTS * np.spacing(abs(middles)))
        )
        if not split.any() and abs(lacking) <= tolerance / 2:
            break
        counts = np.where(split, _PARTS, 1)
        _check_cells(counts.sum())
        edges = np.append(_divided(edges[:-1], edges[1:], counts), edges[-1])
        logs = np.where(split, np.nan, logs).repeat(counts)
    return region


def intervals(model: Model, probability: Any, log_axis: bool = False) -> NDArray:
    """The (k, 2) ends, in the model's coordinates. On a `log_axis`, cells are ranked by the density of the values."""
    share, domain, d = read_probabilities(probability, "probability"), model.sample.domain, model.sample.data.d
    if share.ndim:
        raise ValueError(f"probability must be one number, not of shape {share.shape}. Call intervals once for each.")
    if d > 1:
        raise ValueError(
            f"intervals needs one dimension, not {d}. Use marginal(axis).intervals(probability), or levels."
        )
    if share == 0:
        return np.empty((0, 2))
    if share == 1 and model.profile.family == DECAY:
        return np.array([[-np.inf, np.inf] if domain is None else [domain.low[0], domain.high[0]]])
    return model.resident(lambda model: _region(float(share), log_axis, model))
