"""Random draws from an estimate, and the levels that they give."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.tables import table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.kernels import draw
from gpukde.model.sphere import moved
from gpukde.queries.density import flat_density

# So many draws put the standard error of a share under 0.2% of the mass.
_LEVEL_DRAWS = 1 << 16


def fold_into(domain: Domain, x: Array) -> None:
    """Reflect rows at the walls and wrap them into the period, in place."""
    ends = np.array([domain.low, domain.high])
    for k in domain.axes:
        (low, high), values = ends[:, k].tolist(), x[:, k]
        if len(beyond := namespace(x).flatnonzero((values < low) | (values > high))):
            values[beyond] = domain.bring_in(k, values[beyond], ends).clip(low, high)


def generator_for(xp: Any, rng: "np.random.Generator") -> Any:
    """The caller's generator, or one on the GPU that it seeds. Of CuPy's kinds, Philox is the quickest to start."""
    return rng if xp is np else xp.random.default_rng(xp.random.Philox4x3210(int(rng.integers(1 << 63))))


def _around(model: Model, shares: Array, generator: Any) -> Array:
    """A draw from the kernel of each point that lies at those shares of the weight, in the engine's coordinates."""
    (x, w, kept), xp = model.sample.rows(), model.sample.xp
    if w is None:
        rows = xp.minimum(shares * len(x), len(x) - 1).astype(np.int64)
    else:
        ends = w.cumsum()
        rows = xp.minimum(ends.searchsorted(shares * ends[-1], "right"), len(x) - 1)
    radius, bandwidth, centres = model.sample.coordinates.sphere, model.bandwidth, x.take(rows, axis=0)
    # On a sphere, the step is drawn in a plane.
    flat = bandwidth if radius is None else Bandwidth(bandwidth.std[1:])
    places = flat.colour(draw(model.profile, len(rows), model.sample.data.d, generator))
    if (factors := model.factors_at(kept)) is not None:
        places *= factors[rows, None]
    if radius is None:
        places += centres
    else:
        widths = float(flat.std[0]) * (xp.ones(len(rows)) if factors is None else factors[rows])
        ends = moved(model.profile, centres[:, :3], places, radius, widths, generator)
        places = xp.column_stack([ends, places[:, 2:] + centres[:, 3:]])
    if model.sample.domain is not None:
        fold_into(model.sample.domain, places)
    return places


def draws(rng: "np.random.Generator", model: Model, flat: Array) -> None:
    """Fill `flat` with a row of d numbers for each draw, in the data's units."""
    if size := len(flat) // model.sample.data.d:
        generator = generator_for(model.sample.xp, rng)
        flat[:] = model.sample.coordinates.from_engine(_around(model, generator.random(size), generator)).ravel()


def log_levels(model: Model, probabilities: NDArray) -> NDArray:
    """The share of the mass above a level is the chance that the density at a draw is above it."""
    ranks = np.minimum((1 - probabilities.ravel()) * _LEVEL_DRAWS, _LEVEL_DRAWS - 1).astype(np.int64)

    def ranked_logs(model: Model) -> NDArray:
        xp = model.sample.xp
        generator = generator_for(xp, np.random.default_rng(0))
        places = _around(model, (xp.arange(_LEVEL_DRAWS) + generator.random(_LEVEL_DRAWS)) / _LEVEL_DRAWS, generator)
        return to_host(xp.sort(flat_density(model, table_of(places), True))[ranks])

    return np.where(probabilities < 1, model.resident(ranked_logs).reshape(probabilities.shape), -np.inf)
