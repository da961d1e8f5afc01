"""Bayes' rule on one density for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.api.kde import KDE
from gpukde.interop.containers import Array, read
from gpukde.interop.dask_alignment import collect, collect_in_order
from gpukde.interop.extras import needs
from gpukde.interop.frames import as_frame
from gpukde.interop.grid import Grid
from gpukde.interop.labels import is_missing
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import check_rtol
from gpukde.interop.row_weights import read_row_weights
from gpukde.queries.default_grid import grid_over
from gpukde.queries.footprint import Footprint, footprint_of
from gpukde.saving import Saved

with needs("sklearn", "gpukde.KDEClassifier"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data


def _numbers(X: Any) -> Any:
    """scikit-learn would take dates for numbers, and look through a mask."""
    if as_frame(X) is not None or (isinstance(X, np.ndarray) and X.dtype.kind in "Mm"):
        read(X, "X")
    return read(X, "X").values if np.ma.isMaskedArray(X) else X


class KDEClassifier(Saved, ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier with one kernel density estimate, and one bandwidth, for each class.

    Parameters
    ----------
    bw : as in `evaluate`, or a mapping from each class to such a value
        A selector chooses for each class separately.
    priors : one number for each of `classes_`, or a mapping from each class to one
        The classes' probabilities before the features are seen. The default is their shares of the rows or the weight.

    The other parameters are those of `evaluate`. `estimators_` holds each class's `KDE`, and `class_prior_` its prior.

    Examples
    --------
    >>> model = KDEClassifier(bw=1.0).fit([[0.0], [1.0], [2.0]], ["no", "no", "yes"])
    >>> model.predict_proba([[2.0], [1000.0]]).round(3)
    array([[0.426, 0.574],
           [0.   , 1.   ]])
    """

    __module__ = "gpukde"

    def __init__(
        self,
        bw: Any = "scott",
        priors: Any = None,
        *,
        adjust: float = 1.0,
        kernel: str = "gaussian",
        bounds: Any = None,
        period: Any = None,
        adaptive: str | None = None,
        rtol: float = 1e-5,
        backend: str | None = None,
        method: str = "auto",
        threads: int | None = None,
        progress: bool = True,
    ) -> None:
        self.bw, self.priors, self.adjust, self.kernel = bw, priors, adjust, kernel
        self.bounds, self.period, self.adaptive, self.rtol = bounds, period, adaptive, rtol
        self.backend, self.method, self.threads, self.progress = backend, method, threads, progress

    def _for_each_class(self, value: Mapping, name: str) -> list:
        value = dict(value.items())
        if set(value) != set(labels := self.classes_.tolist()):
            raise ValueError(f"{name} must have one entry for each of the classes {labels}, not {list(value)}.")
        return [value[label] for label in labels]

    def _priors(self, counts: NDArray) -> NDArray:
        if self.priors is None:
            return counts / counts.sum()
        given = self._for_each_class(self.priors, "priors") if hasattr(self.priors, "items") else self.priors
        priors = np.array(read(given, "priors").to_host(), np.float64)
        if priors.shape != counts.shape or not (priors >= 0).all() or not abs(priors.sum() - 1) < 1e-6:
            raise ValueError(
                f"priors must be {len(counts)} numbers that are not negative and sum to 1, not {self.priors!r}."
            )
        return priors / priors.sum()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "KDEClassifier":
        """Estimate the density of each class.

        Parameters
        ----------
        X : array or data frame, ``(n, d)``
            The features, which are numbers.
        y : array, ``(n,)``
            The class of each row.
        sample_weight : array, ``(n,)``, optional
            How much each row counts in its class's density, and in the default priors. A row whose weight is zero is
            left out, and so is a class that has only such rows.

        Examples
        --------
        >>> KDEClassifier(bw=1.0).fit([[0.0], [1.0]], ["no", "yes"], sample_weight=[3, 1]).class_prior_
        array([0.75, 0.25])
        """
        X, y, sample_weight = collect(X=X, y=y, sample_weight=sample_weight)
        if isinstance(y, list | tuple) or hasattr(as_frame(y), "dtype"):
            labels = y if isinstance(y, list | tuple) else as_frame(y).to_list()
            if (
                row := next(
                    (k for k, label in enumerate(labels) if not isinstance(label, np.ndarray) and is_missing(label)),
                    None,
                )
            ) is not None:
                raise ValueError(f"y is missing in row {row}. Leave such rows out.")
        X, y = validate_data(self, _numbers(X), y, dtype=[np.float64, np.float32, np.float16])
        check_classification_targets(y)
        weights = None if sample_weight is None else read_row_weights(sample_weight, "sample_weight", len(X))
        if weights is not None:
            if len(missing := np.flatnonzero(np.isnan(weights))):
                raise ValueError(f"sample_weight is missing or infinite in row {missing[0]}. Leave such rows out.")
            X, y, weights = (array[weights > 0] for array in (X, y, weights))
        self.classes_, membership, counts = np.unique(y, return_inverse=True, return_counts=True)
        self.class_prior_ = self._priors(
            counts if weights is None else np.bincount(membership, weights / weights.max())
        )
        widths = self._for_each_class(self.bw, "bw") if isinstance(self.bw, Mapping) else [self.bw] * len(counts)
        options = {name: value for name, value in self.get_params().items() if name not in ("bw", "priors")}
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        # A probability is the ratio of two sums.
        options["rtol"], estimators = check_rtol(self.rtol) / 2, []
        for k, (label, bw, count) in enumerate(zip(self.classes_.tolist(), widths, counts.tolist(), strict=True)):
            options["weights"] = None if weights is None else weights[membership == k]
            try:
                estimators.append(KDE(Array(X[membership == k], NUMPY, names=names), bw, **options))
            except ValueError as error:
                raise ValueError(f"for class {label!r}, which has {count} sample{'s' * (count > 1)}: {error}") from None
        self.estimators_ = estimators
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimators_")

    def _footprints(self) -> list[Footprint]:
        check_is_fitted(self)
        return [footprint_of(kde._model) for kde in self.estimators_]

    def grid(self, size: int = 200) -> Grid:
        """A `Grid` that covers every class's estimate, but not far outliers that would make it too coarse."""
        return grid_over(self._footprints(), size)

    def predict_log_proba(self, X: Any) -> NDArray:
        """The log probability of each class. Where every density is exactly zero, it is the prior."""
        check_is_fitted(self)
        X = validate_data(self, _numbers(collect_in_order(X, "X")), dtype=np.float64, order="C", reset=False)
        logs = np.column_stack([kde.logpdf(X) for kde in self.estimators_])
        logs[:, self.class_prior_ == 0] = -np.inf
        top = logs.max(axis=1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The largest is taken out first, or far in the tails it would swallow the priors.
            logs = np.where(logs == top, 0, logs - top) + np.log(self.class_prior_)
        return logs - np.logaddexp.reduce(logs, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> NDArray:
        """The probability of each of `classes_`: ``(m, classes)``."""
        return np.exp(self.predict_log_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows of `X` whose class in `y` is the most probable one."""
        return super().score(*collect(X=X, y=y, sample_weight=sample_weight))

    def predict(self, X: Any) -> NDArray:
        """The most probable class."""
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
