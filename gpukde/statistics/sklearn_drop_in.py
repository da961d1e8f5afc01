"""scikit-learn's `KernelDensity`, with its slow methods on the engine."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.inputs.alignment import collect, collect_in_order
from gpukde.inputs.arguments import MOST_DIMENSIONS
from gpukde.inputs.extras import needs
from gpukde.statistics.estimator import KDE

with needs("sklearn", "gpukde.KernelDensity"):
    from sklearn import neighbors
    from sklearn.utils.validation import check_is_fitted, validate_data

_KERNELS = {"tophat": "uniform", "linear": "triangular"}


class KernelDensity(neighbors.KernelDensity):
    """A drop-in for `sklearn.neighbors.KernelDensity`: `bandwidth` is a compact kernel's radius.

    It works to 1e-10 unless given a looser `rtol`. Metrics other than the Euclidean go to scikit-learn.

    Examples
    --------
    >>> KernelDensity(kernel="epanechnikov").fit([[0.0]]).score_samples([[0.0]]).round(6)
    array([-0.287682])
    """

    def _is_euclidean(self) -> bool:
        settings = dict(self.metric_params or {})
        if self.metric in ("minkowski", "p") and settings.pop("p", 2) == 2:
            return not settings
        return self.metric in ("euclidean", "l2") and not settings

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KernelDensity":
        """Check and keep the points. scikit-learn's tree is built only if `tree_` is used."""
        self._validate_params()
        X, sample_weight = collect(X=X, sample_weight=sample_weight)
        self._leaf: Any = None
        if not self._is_euclidean():
            return super().fit(X, y, sample_weight)
        # With one leaf, the parent does its checks and no more.
        leaf_size, self.leaf_size = self.leaf_size, 1 << 40  # type: ignore[has-type]
        try:
            super().fit(X, y, sample_weight)
        finally:
            self.leaf_size = leaf_size
        self._leaf = self.__dict__.pop("tree_")
        # The parent reads these at each call, so they may change after a fit.
        self._estimators: dict[tuple, KDE] = {}
        return self

    def _estimator(self, leaf: Any) -> KDE:
        kernel, width, rtol = settings = self.kernel, float(self.bandwidth_), min(max(self.rtol, 1e-10), 0.1)
        if (kde := self._estimators.get(settings)) is None:
            points, weights = (
                np.asarray(leaf.data),
                None if leaf.sample_weight is None else np.asarray(leaf.sample_weight),
            )
            bw = {"gaussian": width, "exponential": width * math.sqrt(points.shape[1] + 1)}.get(kernel)
            options: dict[str, Any] = {
                "weights": weights,
                "kernel": _KERNELS.get(kernel, kernel),
                "radius": None if bw else width,
            }
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*transposed")
                kde = KDE(points, bw, rtol=rtol, **options)
            self._estimators.clear()
            self._estimators[settings] = kde
        return kde

    def __getattr__(self, name: str) -> Any:
        if name != "tree_" or (leaf := vars(self).get("_leaf")) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.tree_ = type(leaf)(np.asarray(leaf.data), leaf_size=self.leaf_size, sample_weight=leaf.sample_weight)
        return self.tree_

    def score(self, X: Any, y: Any = None) -> float:
        """The sum of the log densities at the rows of `X`, which need no fixed order."""
        return super().score(*collect(X=X))

    def score_samples(self, X: Any) -> NDArray:
        """The log density at each row of `X`."""
        check_is_fitted(self)
        X = collect_in_order(X, "X")
        if self._leaf is None or self.n_features_in_ > MOST_DIMENSIONS:
            return super().score_samples(X)
        return self._estimator(self._leaf).logpdf(validate_data(self, X, order="C", dtype=np.float64, reset=False))
