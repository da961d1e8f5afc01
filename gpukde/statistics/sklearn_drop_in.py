"""scikit-learn's `KernelDensity`, with its slow methods on the engine."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
        self._kde: KDE | None = None
        if not self._is_euclidean():
            return super().fit(X, y, sample_weight)
        # With one leaf, the parent does its checks and no more.
        leaf_size, self.leaf_size = self.leaf_size, 1 << 40  # type: ignore[has-type]
        try:
            super().fit(X, y, sample_weight)
        finally:
            self.leaf_size = leaf_size
        self._leaf = self.__dict__.pop("tree_")
        points, weights = np.asarray(self._leaf.data), self._leaf.sample_weight
        width: dict[str, Any] = {"radius": self.bandwidth_}
        if self.kernel in ("gaussian", "exponential"):
            width = {"bw": self.bandwidth_ * (1 if self.kernel == "gaussian" else math.sqrt(points.shape[1] + 1))}
        self._kde = KDE(
            points,
            weights=None if weights is None else np.asarray(weights),
            kernel=_KERNELS.get(self.kernel, self.kernel),
            rtol=min(max(self.rtol, 1e-10), 0.1),
            **width,
        )
        return self

    def __getattr__(self, name: str) -> Any:
        if name != "tree_" or (leaf := vars(self).get("_leaf")) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.tree_ = type(leaf)(np.asarray(leaf.data), leaf_size=self.leaf_size, sample_weight=leaf.sample_weight)
        return self.tree_

    def score_samples(self, X: Any) -> NDArray:
        """The log density at each row of `X`."""
        check_is_fitted(self)
        if self._kde is None:
            return super().score_samples(X)
        return self._kde.logpdf(validate_data(self, X, order="C", dtype=np.float64, reset=False))
