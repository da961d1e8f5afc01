"""The rules of thumb for many groups at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.selectors import rules


class Runs(NamedTuple):
    """Rows in the order of their groups, none of which is empty. Each group starts at its entry in `starts`."""

    x: NDArray
    w: NDArray | None
    starts: NDArray
    counts: NDArray

    def sums(self, values: NDArray) -> NDArray:
        return np.add.reduceat(values, self.starts)


def _ranges(runs: Runs, shares: NDArray | None, sizes: NDArray) -> NDArray:
    values = runs.x[:, 0]
    order = values.argsort()
    groups = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))).repeat(runs.counts)
    order = order[groups[order].argsort(kind="stable")]
    return rules.interquartile_ranges(values[order], None if shares is None else shares[order], runs.counts, sizes)


def grouped_rule(rule: str, runs: Runs) -> tuple[NDArray, NDArray | None]:
    """Each group's widths, and the Cholesky factors of their correlations. NaN marks groups that need a closer look."""
    x, w, _, counts = runs
    d, shares, sizes = x.shape[1], None, counts.astype(np.float64)
    with np.errstate(all="ignore"):
        if w is not None:
            shares = np.where(w > 0, w / runs.sums(w).repeat(counts), np.nan)
            sizes = 1 / runs.sums(shares * shares)

        def mean(values: NDArray) -> NDArray:
            return runs.sums(values) / counts if shares is None else runs.sums(values * shares)

        means = [mean(column) for column in x.T]
        centred = [column - centre.repeat(counts) for column, centre in zip(x.T, means, strict=True)]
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
            safe = None if shares is None else np.nan_to_num(shares)
            std = rules.narrower(std[:, 0], _ranges(runs, safe, np.nan_to_num(sizes)) / rules.NORMAL_RANGE)[:, None]
        std *= rules.FACTORS[rule](sizes, d)[:, None]
    return np.where(plain[:, None], std, np.nan), np.linalg.cholesky(correlations) if d > 1 else None
