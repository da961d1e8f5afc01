"""scikit-learn's `KernelDensity`, with its slow methods on the engine."""

import math
import warnings
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.api.kde import KDE
from gpukde.interop.arguments import MOST_DIMENSIONS
from gpukde.interop.dask_alignment import collect, collect_in_order
from gpukde.interop.extras import needs
from gpukde.saving import Saved

with needs("sklearn", "gpukde.KernelDensity"):
    from sklearn import neighbors
    from sklearn.utils.validation import check_is_fitted, validate_data

_KERNELS = {"tophat": "uniform", "linear": "triangular"}


class _Fitted(NamedTuple):
    """A copy of what `fit` was given, and the settings that scikit-learn's tree would have had then."""

    points: NDArray
    weights: NDArray | None
    algorithm: str
    metric: str
    metric_params: dict[str, Any]

    @property
    def is_euclidean(self) -> bool:
        settings = dict(self.metric_params)
        if self.metric in ("minkowski", "p") and settings.pop("p", 2) == 2:
            return not settings
        return self.metric in ("euclidean", "l2") and not settings


class KernelDensity(Saved, neighbors.KernelDensity):
    """A drop-in for `sklearn.neighbors.KernelDensity`: `bandwidth` is a compact kernel's radius.

    It works to 1e-10 unless given a looser `rtol`. Metrics other than the Euclidean go to scikit-learn.

    Examples
    --------
    >>> KernelDensity(kernel="epanechnikov").fit([[0.0]]).score_samples([[0.0]]).round(6)
    array([-0.287682])
    """

    __module__ = "gpukde"
    _unsaved = "_fitted", "_estimators", "tree_"

    def _to_state(self) -> dict[str, Any]:
        return self._fitted._asdict() if hasattr(self, "_fitted") else {}

    def _from_state(self, state: dict[str, Any]) -> None:
        self._keep(_Fitted(**state))

    def _keep(self, given: _Fitted) -> None:
        weights = None if given.weights is None else np.array(given.weights)
        self._fitted = given._replace(points=np.array(given.points), weights=weights)
        # The parent reads the kernel and its width at each call, so they may change after a fit.
        self._estimators: dict[tuple, KDE] = {}

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "KernelDensity":
        """Check and copy the points. scikit-learn's tree is built only if `tree_` is used."""
        self._validate_params()
        X, sample_weight = collect(X=X, sample_weight=sample_weight)
        # With one leaf, the parent does its checks and no more.
        leaf_size, self.leaf_size = self.leaf_size, 1 << 40  # type: ignore[has-type]
        try:
            super().fit(X, y, sample_weight)
        finally:
            self.leaf_size = leaf_size
        leaf = self.__dict__.pop("tree_")
        algorithm = "kd_tree" if isinstance(leaf, neighbors.KDTree) else "ball_tree"
        self._keep(_Fitted(leaf.data, leaf.sample_weight, algorithm, self.metric, deepcopy(self.metric_params or {})))
        return self

    def _estimator(self) -> KDE:
        kernel, width, rtol = settings = self.kernel, float(self.bandwidth_), min(max(self.rtol, 1e-10), 0.1)
        if (kde := self._estimators.get(settings)) is None:
            points = self._fitted.points
            bw = {"gaussian": width, "exponential": width * math.sqrt(points.shape[1] + 1)}.get(kernel)
            options: dict[str, Any] = {
                "weights": self._fitted.weights,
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
        if name != "tree_" or "_fitted" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        points, weights, algorithm, metric, metric_params = self._fitted
        tree = neighbors.KDTree if algorithm == "kd_tree" else neighbors.BallTree
        self.tree_ = tree(points, leaf_size=self.leaf_size, metric=metric, sample_weight=weights, **metric_params)
        return self.tree_

    def score(self, X: Any, y: Any = None) -> float:
        """The sum of the log densities at the rows of `X`, which need no fixed order."""
        return super().score(*collect(X=X))

    def score_samples(self, X: Any) -> NDArray:
        """The log density at each row of `X`."""
        check_is_fitted(self)
        X = collect_in_order(X, "X")
        if not self._fitted.is_euclidean or self.n_features_in_ > MOST_DIMENSIONS:
            return super().score_samples(X)
        return self._estimator().logpdf(validate_data(self, X, order="C", dtype=np.float64, reset=False))
