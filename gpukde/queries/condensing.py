"""Fewer rows to draw resamples from, which give the same distribution of densities to within the tolerance.

The rows in a short cell give way to the two nodes of its Gauss rule. Those have the cell's weight, mean, variance and
skew, so the moments of a drawn kernel's value change only by the fourth power of the cell's length.
"""

import numpy as np

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.reductions import run_sums
from gpukde.engine.sorting import sorting_order
from gpukde.model.estimate import Model

# A cell is replaced only if so many draws fall between one and two widths away, on each side that has no wall. No
# location then depends on its far tail, or on its single rows.
_CROWD = 100


def _gauss_rules(offsets: Array, shares: Array, starts: Array, cells: Array) -> tuple[Array, Array]:
    """For each run of rows, its two nodes and their shares: (2, runs)."""
    xp, totals = namespace(offsets), run_sums(shares, starts)
    means = run_sums(shares * offsets, starts) / totals
    centred = offsets - means[cells]
    variances = run_sums(squares := shares * centred * centred, starts) / totals
    lean = run_sums(squares * centred, starts) / totals / xp.maximum(2 * variances, 1e-300)
    half = xp.sqrt(variances + lean * lean)
    upper = (half - lean) / xp.maximum(2 * half, 1e-300)
    return xp.stack([lean - half, lean + half]) + means, xp.stack([1 - upper, upper]) * totals


@np.errstate(over="ignore", invalid="ignore")
def condensed(model: Model, values: Array, shares: Array, draws: int) -> tuple[Array, Array]:
    """Of the values of a 1-D Gaussian estimate, which so many draws pick with those shares."""
    xp, std, domain = model.sample.xp, float(model.bandwidth.std[0]), model.sample.domain
    length, order = std * (32 * model.sample.options.rtol) ** 0.25, sorting_order(values)
    values, shares, firsts = values[order], shares[order], xp.ones(len(values), bool)
    firsts[1:] = xp.diff(xp.floor(values / length)) != 0
    starts, cells = xp.flatnonzero(firsts), firsts.cumsum() - 1
    origins, totals = values[starts], xp.concatenate([xp.zeros(1), shares.cumsum() * draws])
    offsets, weights = _gauss_rules((values - origins[cells]) / length, shares, starts, cells)

    walls = (-np.inf, np.inf) if domain is None or domain.period[0] else (domain.low[0], domain.high[0])
    crowded = xp.ones(len(starts), bool)
    for wall, side in zip(map(float, walls), (-std, std), strict=True):
        near, far = (totals[values.searchsorted(origins + side * widths)] for widths in (1, 2))
        crowded &= (abs(far - near) >= _CROWD) | (abs(wall - origins) < 2 * std)
    # Tied rows lose nothing, wherever they are.
    merged = (crowded & (offsets[0] < np.inf)) | (offsets[1] == 0)
    rows, runs = xp.flatnonzero(~merged[cells]), xp.flatnonzero(merged)
    nodes = (origins[runs] + offsets[:, runs] * length).clip(values[0], values[-1])
    values, shares = (
        xp.concatenate([old[rows], new.ravel()]) for old, new in ((values, nodes), (shares, weights[:, runs]))
    )
    return values[used := xp.flatnonzero(shares > 0)], shares[used]
