"""The rules of thumb for many groups at once."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.runs import Runs
from gpukde.engine.sorting import sorting_order
from gpukde.selectors import rules


def _ranges(runs: Runs, values: Array, shares: Array | None, sizes: NDArray) -> NDArray:
    order = sorting_order(values)
    order = order[runs.xp.argsort(runs.keys[order], kind="stable")]
    return rules.interquartile_ranges(values[order], None if shares is None else shares[order], runs.counts, sizes)


def grouped_rule(rule: str, runs: Runs, x: Array, w: Array | None) -> tuple[NDArray, NDArray | None]:
    """Each group's widths, and the Cholesky factors of their correlations. NaN marks groups that need a closer look."""
    counts, xp = runs.counts, runs.xp
    d, shares, sizes = x.shape[1], None, counts.astype(np.float64)
    with np.errstate(all="ignore"):
        if w is not None:
            shares = xp.where(w > 0, w / runs.repeat(runs.sums(w)), np.nan)
            sizes = 1 / runs.sums(shares * shares)

        def mean(values: Array) -> NDArray:
            return runs.sums(values) / counts if shares is None else runs.sums(values * shares)

        means = [mean(column) for column in x.T]
        centred = [runs.repeat(-centre) for centre in means]
        for k in range(d):
            centred[k] += x[:, k]
        # What rounding left of the means is taken out of the squares.
        rests, covariances = [mean(column) for column in centred], np.empty((len(counts), d, d))
        for i, j in zip(*np.tril_indices(d), strict=True):
            covariances[:, i, j] = covariances[:, j, i] = mean(centred[i] * centred[j]) - rests[i] * rests[j]
        std = np.sqrt(np.einsum("gii->gi", covariances))
        plain = (counts > d) & (sizes > 1.001) & ((std > 1e-11 * np.abs(means).T + 1e-140) & (std < 1e140)).all(axis=1)
        correlations = np.where(plain[:, None, None], covariances / std[:, None] / std[:, :, None], np.eye(d))
        if d > 1:
            plain &= np.linalg.eigvalsh(correlations)[:, 0] > 1e-3
            correlations[~plain] = np.eye(d)
        std *= np.sqrt(sizes / (sizes - 1))[:, None]
        if rule in rules.ROBUST:
            safe = None if shares is None else xp.nan_to_num(shares)
            middles = _ranges(runs, x[:, 0], safe, np.nan_to_num(sizes)) / rules.NORMAL_RANGE
            std = rules.narrower(std[:, 0], middles)[:, None]
        std *= rules.FACTORS[rule](sizes, d)[:, None]
    return np.where(plain[:, None], std, np.nan), np.linalg.cholesky(correlations) if d > 1 else None
