"""One width for every axis, by leave-one-out likelihood. No column is judged by itself, so any may be constant."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.records import GAUSSIAN
from gpukde.backend.reductions import dot, fetch, run_sums, values_at_shares
from gpukde.engine.kernel_spec import KernelSpec
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import scattered_rows
from gpukde.interop.tables import table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import make_model
from gpukde.model.sample import Sample
from gpukde.selectors.preparation import standard_domain, widest_kernels, with_walls_that_matter
from gpukde.selectors.problem import check_weights, failure

# An outlier is so many times as far from the median as that share of the rows are.
_FAR, _BULK = 20, 0.9
# Where no lattice serves, the likelihood is a mean over as many rows as so many multiplications allow, or the least.
_PRODUCTS, _LEAST_JUDGED = 1 << 33, 2048
# The scan halves the width at most so often.
_MOST_HALVINGS = 48


def _squares(x: Array) -> Array:
    return namespace(x).einsum("ij,ij->i", x, x)


def _merged(x: Array, w: Array | None) -> tuple[Array, Array]:
    """The distinct rows and their weights. Sorting by one projection is far faster than by each of many columns."""
    xp = namespace(x)
    direction = xp.asarray(np.random.default_rng(0).uniform(1, 2, x.shape[1]) / (2 * x.shape[1]))
    order = xp.einsum("ij,j->i", x, direction).argsort()
    x, firsts = x.take(order, axis=0), xp.ones(len(x), bool)
    firsts[1:] = (x[1:] != x[:-1]).any(axis=1)
    starts = xp.flatnonzero(firsts)
    return x.take(starts, axis=0), run_sums(xp.ones(len(x)) if w is None else w[order], starts)


def _likelihood(sample: Sample, x: Array, shares: Array) -> Callable[[float], float]:
    """Minus the mean log density of each row from the others, up to a constant, as a function of the log width."""
    (n, d), xp = x.shape, sample.xp
    m = n if d <= LATTICE_DIMENSIONS else min(n, max(_PRODUCTS // (n * d), _LEAST_JUDGED))
    if m < n:
        # Location i leaves out row i, so the rows that are judged come first.
        later = xp.ones(n)
        later[scattered_rows(n, m)] = 0
        x, shares = x.take(order := later.argsort(), axis=0), shares[order]
    # The optimum is the sharper the more dimensions there are.
    sample = sample.with_rows(x, shares, sample.domain, rtol=min(1e-7 * d * d, 1e-4))
    judged = sample.data.table if m == n else table_of(x[:m])

    @cache
    def criterion(log_width: float) -> float:
        model = make_model(sample, Bandwidth(np.full(d, math.exp(log_width))), GAUSSIAN)
        logs = model.values(model.request(judged, True)._replace(spec=KernelSpec(skips=True)))
        return -float(dot(shares[:m], logs))

    return criterion


def _minimum(criterion: Callable[[float], float], widest: float) -> float:
    """Halve the width until that has failed twice in a row, and then search beside the best one."""
    from scipy.optimize import minimize_scalar

    step, best = math.log(2), 0
    for count in range(1, _MOST_HALVINGS):
        if criterion(widest - count * step) < criterion(widest - best * step):
            best = count
        elif count == best + 2:
            break
    bounds = widest - (best + 1) * step, widest - max(best - 1, 0) * step
    return float(minimize_scalar(criterion, bounds=bounds, method="bounded", options={"xatol": 1e-4}).x)


def isotropic_width(sample: Sample, sample_size: float | None) -> Bandwidth:
    """A row is left out together with its copies, which would otherwise pull the width to zero."""
    check_weights("isotropic", sample)
    xp, d, (x, w) = sample.xp, sample.points.d, _merged(*sample.rows()[:2])
    if len(x) < 2:
        raise failure("isotropic", f"{sample.data.columns(range(d))} constant", sample.data)
    # Around a typical point and in units of the bulk, squares stay in range and keep their digits.
    origin = np.median(to_host(x[:: len(x) // 101 + 1]), axis=0)
    x = x - xp.asarray(origin)
    unit = float(values_at_shares(abs(x).max(axis=1), np.array([_BULK]), None)[0])
    with np.errstate(over="ignore"):
        squares = _squares(x := x / unit)
    kept = xp.flatnonzero(squares <= _FAR**2 * float(values_at_shares(squares, np.array([_BULK]), None)[0]))
    x, shares = x.take(kept, axis=0), w[kept] / w[kept].sum()

    whole = standard_domain(sample.domain, origin, np.full(d, unit))
    domain = with_walls_that_matter(whole, (sample.points.box - origin) / unit)
    standard = sample._replace(
        domain=domain if domain.axes else None, options=sample.options._replace(normalize=True, atol=0.0, method="auto")
    )
    # At an optimum, d times the squared width is a mean of squared distances between rows.
    cap, spread = float(widest_kernels(whole).min()), fetch(squares[kept].mean(), dot(shares, squares[kept])).max()
    widest = min(2 * math.sqrt(spread / d), cap)
    width = math.exp(_minimum(_likelihood(standard, x, shares), math.log(widest)))
    if sample_size is not None:
        width = min(width * (sample_size * float(dot(shares, shares))) ** (-1 / (d + 4)), cap)
    return Bandwidth(np.full(d, width * unit))
