"""SciPy's `gaussian_kde`, with its slow methods on the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from gpukde.inputs.alignment import collect, collect_in_order
from gpukde.inputs.options import check_rtol
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.calls import evaluate

# Up to so many pairs, SciPy is as fast.
_TINY = 10_000


class gaussian_kde(stats.gaussian_kde):
    """A drop-in for `scipy.stats.gaussian_kde`: data are ``(d, n)``, and `bw_method` is a factor on their spread.

    People difference and optimise through this class, so it works to `rtol` = 1e-10 unless given another.

    Examples
    --------
    >>> gaussian_kde([0.0, 1.0, 3.0])([0.0]).round(6)
    array([0.191656])
    """

    # For subclasses that do not call this constructor.
    rtol = 1e-10

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None, *, rtol: float = 1e-10) -> None:
        self.rtol = check_rtol(rtol)
        dataset, weights = collect(dataset=dataset, weights=weights)
        super().__init__(dataset, bw_method, weights)

    def _sum(self, locations: Any, factor: NDArray, log: bool = False) -> NDArray | None:
        """The estimate with the Cholesky `factor` as its kernel, or None where SciPy should answer, or refuse."""
        at = np.atleast_2d(np.asarray(locations))
        if at.shape == (1, self.d):
            at = at.T
        if at.ndim != 2 or len(at) != self.d or self.n * at.shape[1] <= _TINY or at.dtype.kind not in "iuf":
            return None
        # For one plain density, getting the points ready takes as long as SciPy's sum.
        if at.shape[1] == 1 and not log:
            return None
        if np.common_type(self.covariance, at) is not np.float64 or not np.isfinite(at).all():
            return None
        std = np.hypot.reduce(np.abs(factor), axis=1, dtype=np.float64)
        bw = Bandwidth(std, factor / std[:, None] if self.d > 1 else None)
        weights = None if self.weights.min() == self.weights.max() else self.weights
        return evaluate(self.dataset.T, at.T, bw, weights=weights, log=log, rtol=self.rtol)

    def evaluate(self, points: Any) -> NDArray:
        """The density at the columns of `points`."""
        points = collect_in_order(points, "points")
        density = self._sum(points, self.cho_cov)
        return super().evaluate(points) if density is None else density

    __call__ = evaluate

    def logpdf(self, x: Any) -> NDArray:
        """The log density at the columns of `x`."""
        x = collect_in_order(x, "x")
        logs = self._sum(x, self.cho_cov, log=True)
        return super().logpdf(x) if logs is None else logs

    def integrate_kde(self, other: Any) -> float:
        """The integral of the product of this estimate and another."""
        if other.d == self.d:
            overlaps = self._sum(other.dataset, np.linalg.cholesky(self.covariance + other.covariance))
            if overlaps is not None:
                return overlaps.dot(other.weights)
        return super().integrate_kde(other)

    def marginal(self, dimensions: Any) -> "gaussian_kde":
        """The estimate over some of the dimensions."""
        marginal = super().marginal(dimensions)
        return gaussian_kde(marginal.dataset, marginal.factor, marginal.weights, rtol=self.rtol)
