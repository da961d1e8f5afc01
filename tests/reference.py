"""The plain float64 sum that judges every back end and method. It shares no code with gpukde."""

import numpy as np
from scipy.linalg import solve_triangular


def as_rows(values):
    values = np.asarray(values, np.float64)
    return values.reshape(-1, 1) if values.ndim < 2 else values.reshape(-1, values.shape[-1])


def grid_rows(grid):
    return np.stack(np.meshgrid(*grid.axes, indexing="ij"), axis=-1).reshape(-1, len(grid.axes))


class Reference:
    """The exact density of `points` at `locations`, and the error that the promise allows around it."""

    def __init__(self, points, locations, bw, weights=None, normalize=True):
        points, locations, bw = as_rows(points), as_rows(locations), np.asarray(bw, np.float64)
        n, d = points.shape
        std = np.sqrt(np.diag(bw)) if bw.ndim == 2 else np.full(d, bw)
        factor = np.linalg.cholesky(bw / std / std[:, None]) if bw.ndim == 2 else None
        weights = np.ones(n) if weights is None else np.asarray(weights, np.float64)
        points, weights = points[weights != 0], weights[weights != 0]
        log_weights = np.log(np.abs(weights))
        log_height = -np.log(std).sum() - d / 2 * np.log(2 * np.pi)
        if factor is not None:
            log_height -= np.log(np.diag(factor)).sum()
        if normalize:
            largest = np.abs(weights).max()
            log_weights -= np.log(largest) + np.log((weights / largest).sum())

        top, signed, total, exponent = np.empty((4, len(locations)))
        step = max(1, 200_000 // points.size)
        for start in range(0, len(locations), step):
            rows = slice(start, start + step)
            # Raw coordinates are subtracted first: whitening first would lose digits to offsets.
            gaps = (locations[rows].T[:, :, None] - points.T[:, None, :]) / std[:, None, None]
            if factor is not None:
                gaps = solve_triangular(factor, gaps.reshape(d, -1), lower=True).reshape(gaps.shape)
            q = np.einsum("kij,kij->ij", gaps, gaps) / 2
            logs = log_weights - q
            dominant = np.arange(len(q)), logs.argmax(axis=1)
            top[rows], exponent[rows] = logs[dominant], q[dominant]
            terms = np.exp(np.maximum(logs - top[rows, None], -700))
            signed[rows], total[rows] = (terms * np.sign(weights)).sum(axis=1), terms.sum(axis=1)

        self.log_magnitude = top + np.log(total) + log_height
        self.magnitude = np.exp(self.log_magnitude)
        self.density = self.magnitude * signed / total
        self.rounding = 1e-14 * (1 if factor is None else np.linalg.cond(factor) ** 2) * (d + exponent)

    def excess(self, values, rtol=1e-5, atol=0.0, log=False):
        """Each value's error, as a share of what is allowed."""
        values = np.asarray(values, np.float64).reshape(-1)
        assert values.shape == self.density.shape
        if log:
            return np.abs(values - self.log_magnitude) / (rtol + self.rounding)
        error = np.abs(values - self.density)
        error[(values == 0) & (np.abs(self.density) < 1e-300)] = 0
        return error / np.maximum((rtol + self.rounding) * self.magnitude + atol, 5e-324)

    def check(self, values, rtol=1e-5, atol=0.0, log=False):
        excess = self.excess(values, rtol, atol, log)
        worst = np.argmax(np.where(np.isnan(excess), np.inf, excess))
        assert excess[worst] <= 1, f"value {worst} is off by {excess[worst]:.3g} times what is allowed"
        if not log and (self.density >= 0).all() and (self.density == self.magnitude).all():
            assert (np.asarray(values) >= 0).all()
