"""SciPy's `gaussian_kde`, with its slow methods on the engine."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from gpukde.api.evaluate import evaluate
from gpukde.interop.dask_alignment import collect, collect_in_order
from gpukde.interop.options import check_rtol
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.overflow import exp_in_range, too_large
from gpukde.saving import Saved

# Up to so many pairs, SciPy is as fast.
_TINY = 10_000


def _integral_in_range(integrate: Callable[..., float], *arguments: Any) -> float:
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        integral = integrate(*arguments)
    if not np.isfinite(integral):
        remedy = "gpukde.evaluate gives the logs of such terms, with log=True and the sum of the covariances as bw."
        raise ValueError(too_large("a term of the integral", remedy).format("float64"))
    return integral


class gaussian_kde(Saved, stats.gaussian_kde):
    """A drop-in for `scipy.stats.gaussian_kde`: data are ``(d, n)``, and `bw_method` is a factor on their spread.

    Parameters
    ----------
    dataset, bw_method, weights
        As in SciPy.
    rtol : float
        The relative error allowed. The default is tight enough for finite differences, and a looser one is faster.

    Examples
    --------
    >>> gaussian_kde([0.0, 1.0, 3.0])([0.0]).round(6)
    array([0.191656])
    """

    __module__ = "gpukde"
    # SciPy's private attributes, and the rule for `factor`, which is often a lambda.
    _unsaved = "_weights", "_neff", "_data_covariance", "_data_cho_cov", "_bw_method", "covariance_factor"
    # For subclasses that do not call this constructor.
    rtol = 1e-10

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None, *, rtol: float = 1e-10) -> None:
        self.rtol = check_rtol(rtol)
        dataset, weights = collect(dataset=dataset, weights=weights)
        # SciPy would keep the caller's array, and mix its later values with the widths of its earlier ones.
        super().__init__(np.array(dataset), bw_method, weights)

    def _to_state(self) -> dict[str, Any]:
        attributes = vars(self)
        return {"weights": attributes.get("_weights"), "fixed_factor": "covariance_factor" in attributes}

    def _from_state(self, state: dict[str, Any]) -> None:
        # A loader may hand out read-only views of its file, which SciPy's loops refuse.
        for name in vars(self).keys() & {"dataset", "covariance", "cho_cov"}:
            setattr(self, name, np.array(getattr(self, name)))
        if state["weights"] is not None:
            self._weights = np.array(state["weights"])
        if state["fixed_factor"]:
            factor = self.factor
            self.covariance_factor = lambda: factor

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
        if density is None:
            density = super().evaluate(points)
            # Once the kernel's height overflows, SciPy has no value even where the density is small.
            if not np.isfinite(density).all():
                return exp_in_range(self.logpdf(points), too_large("a density", "Use logpdf."))
        return density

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
        return _integral_in_range(super().integrate_kde, other)

    def integrate_gaussian(self, mean: Any, cov: Any) -> float:
        """The integral of the product of this estimate and a Gaussian."""
        return _integral_in_range(super().integrate_gaussian, mean, cov)

    def marginal(self, dimensions: Any) -> "gaussian_kde":
        """The estimate over some of the dimensions."""
        marginal = super().marginal(dimensions)
        return gaussian_kde(marginal.dataset, marginal.factor, marginal.weights, rtol=self.rtol)
