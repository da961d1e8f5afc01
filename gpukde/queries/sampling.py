"""Random draws from an estimate, and the levels that they give."""

import numpy as np
from numpy.typing import NDArray

from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.tables import HostTable
from gpukde.model.estimate import Model
from gpukde.model.kernels import draw
from gpukde.queries.density import flat_density

# So many draws put the standard error of a share under 0.2% of the mass.
_LEVEL_DRAWS = 1 << 16


def fold_into(domain: Domain, x: NDArray) -> None:
    """Reflect rows at the walls and wrap them into the period, in place."""
    for k in domain.axes:
        low, high, length, values = domain.low[k], domain.high[k], domain.length(k), x[:, k]
        beyond = (values < low) | (values > high)
        if domain.period[k]:
            folded = low + np.mod(values[beyond] - low, length)
        elif length < np.inf:
            folded = high - np.abs(np.mod(values[beyond] - low, 2 * length) - length)
        else:
            folded = 2 * (low if np.isfinite(low) else high) - values[beyond]
        values[beyond] = np.clip(folded, low, high)


def _around(model: Model, shares: NDArray, rng: np.random.Generator) -> NDArray:
    """A draw from the kernel of each point that lies at those shares of the total weight."""
    x, w, kept = model.sample.rows()
    if w is None:
        rows = np.minimum(shares * len(x), len(x) - 1).astype(np.int64)
    else:
        ends = w.cumsum()
        rows = np.minimum(ends.searchsorted(shares * ends[-1], "right"), len(x) - 1)
    places = model.bandwidth.colour(draw(model.profile, len(rows), x.shape[1], rng))
    if model.spec.factors is not None:
        places *= model.spec.factors[kept][rows, None]
    places += x.take(rows, axis=0)
    if model.sample.domain is not None:
        fold_into(model.sample.domain, places)
    return places


def draws(model: Model, size: int, rng: np.random.Generator) -> NDArray:
    return _around(model, rng.random(size), rng)


def log_levels(model: Model, probabilities: NDArray) -> NDArray:
    """The share of the mass above a level is the chance that the density at a draw is above it."""
    rng = np.random.default_rng(0)
    places = _around(model, (np.arange(_LEVEL_DRAWS) + rng.random(_LEVEL_DRAWS)) / _LEVEL_DRAWS, rng)
    logs = np.sort(flat_density(model, HostTable(places), True))
    ranks = np.minimum((1 - probabilities) * _LEVEL_DRAWS, _LEVEL_DRAWS - 1).astype(np.int64)
    return np.where(probabilities < 1, logs[ranks], -np.inf)
