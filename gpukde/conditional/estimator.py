"""The conditional estimator."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import DeviceView
from gpukde.conditional.outcome import ContinuousOutcome
from gpukde.conditional.parts import Layout, Parts, sample_of
from gpukde.conditional.search import CRITERIA, cross_validate
from gpukde.conditional.variables import Variable, describe, encode
from gpukde.interop.columns import CONTINUOUS, Column, read_columns
from gpukde.interop.containers import read, read_probabilities
from gpukde.interop.dask_alignment import collect
from gpukde.interop.grid import Grid
from gpukde.interop.libraries import library_of
from gpukde.interop.options import Options, check_options, choice, whole_number
from gpukde.interop.row_weights import read_row_weights
from gpukde.model.overflow import exp_in_range, too_large
from gpukde.model.states import options_from_state
from gpukde.queries.default_grid import grid_over
from gpukde.queries.footprint import Footprint, footprint_of_rows
from gpukde.saving import Saved

# Numbers that the rows of one batch may take.
_BATCH = 1 << 23
# So many widths beyond the data, only the nearest rows count, however much farther a condition is.
_FAR = 1e5


def _named(columns: list[Column], side: str) -> list[Column]:
    if not columns:
        raise ValueError(f"{side} has no columns.")
    defaults = [side] if len(columns) == 1 else [f"{side}{k}" for k in range(len(columns))]
    return [
        column._replace(name=name if column.name is None else column.name)
        for column, name in zip(columns, defaults, strict=True)
    ]


def _views(*arguments: Any) -> tuple[DeviceView, ...]:
    """That of the first array on a GPU, if there is one. It names no stream, because the estimator outlives that."""
    values = [value for each in arguments for value in (each.values() if isinstance(each, Mapping) else [each])]
    views = (read(value, "x or y").view for value in values if library_of(value).on_gpu)
    return tuple(view._replace(stream=None) for view in views if view)[:1]


def _complete_rows(columns: list[Column], weights: Any, nan_policy: str) -> tuple[list[Column], NDArray | None]:
    """The rows that have weight and lack no value."""
    if len(lengths := {len(column.values) for column in columns}) > 1:
        raise ValueError(
            f"x and y need one row for each observation, and their lengths are {sorted(lengths)}. Is one transposed?"
        )
    if len({column.name for column in columns}) < len(columns):
        raise ValueError(f"the columns of x and y need distinct names, not {[column.name for column in columns]}.")
    places, missing = [f"column {each.name!r}" for each in columns], np.array([each.missing() for each in columns])
    if weights is not None:
        weights = read_row_weights(weights, "weights", missing.shape[1])
        places, missing = [*places, "weights"], np.vstack([missing, np.isnan(weights)])
    bad = np.flatnonzero(missing.any(axis=0))
    if len(bad) and nan_policy == "raise":
        raise ValueError(
            f"{len(bad)} row{'s' * (len(bad) > 1)} of x and y hold{'s' * (len(bad) == 1)} a missing or infinite value; "
            f"the first is row {bad[0]}, in {places[missing[:, bad[0]].argmax()]}. "
            "Pass nan_policy='omit' to leave such rows out."
        )
    kept = ~missing.any(axis=0)
    if weights is not None:
        # Only their ratios matter.
        weights = np.where(kept, weights, 0) / (weights[kept].max(initial=0) or 1)
        weights = weights[kept := weights > 0]
    if not kept.any():
        raise ValueError(
            f"x and y have no row that {'has weight and ' * (weights is not None)}is free of missing values."
        )
    return [column._replace(values=column.values[kept]) for column in columns], weights


def _paired(*tables: NDArray) -> NDArray:
    if len({len(table) for table in tables} - {1}) > 1:
        raise ValueError(
            f"x and y must have as many rows, or one of them a single row, not {[len(t) for t in tables]}."
        )
    m = next((len(table) for table in tables if len(table) != 1), 1)
    return np.hstack([np.broadcast_to(table, (m, table.shape[1])) for table in tables])


class ConditionalKDE(Saved):
    """The density of `y` given `x`, by Hall, Racine and Li (2004).

    Parameters
    ----------
    x, y : data frame, series, mapping of columns, or array
        One row for each observation. Numbers are continuous; text, booleans and categories are unordered, unless their
        type is ordered.
    bw : "cv-ml", "cv-ls" or mapping
        How to cross-validate, or each column's width or lambda, as in `bandwidths`.
    weights : array of shape (n,), optional
        How much each row counts. They must not be negative, and a row whose weight is zero is left out.

    The other parameters are those of `evaluate`. Results are NumPy arrays with one value for each row.

    Examples
    --------
    >>> model = ConditionalKDE([0.0, 1.0, 2.0], ["no", "no", "yes"], bw={"x": 1.0, "y": 0.0})
    >>> model.predict_proba([2.0]).round(3)
    array([[0.426, 0.574]])
    """

    __module__ = "gpukde"
    _unsaved = (
        "_x",
        "_y",
        "_x_named",
        "_y_named",
        "_order",
        "_strengths",
        "_bandwidths",
        "_options",
        "_parts",
        "_prepared_outcome",
    )

    def __init__(
        self,
        x: Any,
        y: Any,
        bw: Any = "cv-ml",
        *,
        weights: Any = None,
        nan_policy: str = "raise",
        rtol: float = 1e-5,
        backend: str | None = None,
        threads: int | None = None,
        progress: bool = True,
    ) -> None:
        given = Options(nan_policy=nan_policy, rtol=rtol, backend=backend, threads=threads, progress=progress)  # type: ignore[arg-type]
        options = check_options(given)
        if not isinstance(bw, Mapping):
            choice(bw, "bw, if it is not a mapping from column names,", CRITERIA)
        x, y, weights = collect(x=x, y=y, weights=weights)
        views = _views(x, y, weights)
        conditions, outcomes = read_columns(x, "x"), read_columns(y, "y")
        self._x_named, self._y_named = (
            all(column.name is not None for column in side) for side in (conditions, outcomes)
        )
        columns, weights = _complete_rows(_named(conditions, "x") + _named(outcomes, "y"), weights, options.nan_policy)
        sides = ["x"] * len(conditions) + ["y"] * len(outcomes)
        variables = list(map(describe, columns, sides))
        self._x, self._y = variables[: len(conditions)], variables[len(conditions) :]
        coordinates = np.column_stack(list(map(Variable.coordinates, variables, columns, sides)))
        self._prepare(coordinates, weights, bw, options, views)

    def _prepare(
        self, coordinates: NDArray, weights: NDArray | None, bw: Any, options: Options, views: tuple[DeviceView, ...]
    ) -> None:
        """`coordinates` has the columns of `x` and then those of `y`."""
        variables, sides = self._x + self._y, ["x"] * len(self._x) + ["y"] * len(self._y)
        self._order = sorted(range(len(sides)), key=lambda k: sides[k] == "y" and variables[k].kind != CONTINUOUS)
        summed = len(self._x) + sum(variable.kind == CONTINUOUS for variable in self._y)
        layout = Layout(tuple(variables[k] for k in self._order), len(self._x), summed)
        # A density is the ratio of two sums.
        self._options, halved = options, options._replace(rtol=options.rtol / 2)
        rows = sample_of(np.asarray(coordinates).take(self._order, axis=1), weights, halved, views)
        if not isinstance(bw, Mapping):
            chosen = dict(zip(self._order, cross_validate(bw, layout, rows).tolist(), strict=True))
            bw = {variable.name: variable.bandwidth(chosen[k]) for k, variable in enumerate(variables)}
        elif set(bw) != {variable.name for variable in variables}:
            raise ValueError(f"bw must have one entry for each of {[each.name for each in variables]}, not {list(bw)}.")
        self._strengths = np.array([variables[k].strength(bw[variables[k].name], sides[k]) for k in self._order])
        self._bandwidths = {variable.name: float(bw[variable.name]) for variable in variables}
        self._parts = Parts(layout, rows._replace(lasting=True))

    def _to_state(self) -> dict[str, Any]:
        return {
            "x": [variable._asdict() for variable in self._x],
            "y": [variable._asdict() for variable in self._y],
            "x_named": self._x_named,
            "y_named": self._y_named,
            "coordinates": self._parts.table.take(np.argsort(self._order), axis=1),
            "weights": self._parts.weights,
            "bandwidths": self._bandwidths,
            "options": self._options._asdict(),
        }

    def _from_state(self, state: dict[str, Any]) -> None:
        self._x, self._y = ([Variable(**fields) for fields in state[side]] for side in "xy")
        self._x_named, self._y_named = state["x_named"], state["y_named"]
        options = options_from_state(state["options"])
        self._prepare(state["coordinates"], state.get("weights"), state["bandwidths"], options, ())

    def __repr__(self) -> str:
        names = (", ".join(repr(variable.name) for variable in side) for side in (self._y, self._x))
        return f"<ConditionalKDE of {' given '.join(names)}, from {len(self._parts.table):,} rows>"

    @property
    def bandwidths(self) -> dict[Any, float]:
        """Each column's width or lambda, by name, with those of `x` first. An infinite width smooths a column away."""
        return dict(self._bandwidths)

    @property
    def feature_names_in_(self) -> NDArray:
        """The names of the columns of `x`."""
        return np.array([variable.name for variable in self._x], object)

    @property
    def classes_(self) -> NDArray:
        """The levels of a categorical `y`, as the columns of `predict_proba`."""
        if len(self._y) > 1 or self._y[0].kind == CONTINUOUS:
            raise AttributeError("classes_ needs y to be one categorical column.")
        levels = self._y[0].levels
        return np.array(levels, None if len(set(map(type, levels))) == 1 else object)

    def _footprints(self) -> list[Footprint]:
        if any(variable.kind != CONTINUOUS for variable in self._x):
            raise ValueError("grid needs every column of x to be continuous.")
        # A column that is smoothed away has an infinite width.
        widths = [min(self._bandwidths[variable.name], variable.scale) for variable in self._x]
        return [footprint_of_rows(self._parts.table[:, : len(self._x)], self._parts.weights, np.array(widths))]

    def grid(self, size: int = 200) -> Grid:
        """A `Grid` over the range of `x`, which must be continuous, without far outliers that make it too coarse.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.grid(3).axes
        (array([ 0.,  5., 10.]),)
        """
        if whole_number(size, "size") < 2:
            raise ValueError(f"size must be at least 2, not {size}.")
        return grid_over(self._footprints(), size)

    def _conditions(self, x: Any) -> NDArray:
        """Their coordinates. Those very far from the data are pulled in, or ratios of sums would lose their digits."""
        rows, count = encode(x, self._x, self._x_named, "x"), len(self._x)
        per_unit = np.sqrt(self._strengths[:count]) / [
            each.scale if each.kind == CONTINUOUS else np.inf for each in self._x
        ]
        with np.errstate(all="ignore"):
            nearest = rows.clip(*self._parts.box[:, :count])
            widths = np.abs(rows - nearest) * per_unit
            pulled = nearest + (rows - nearest) * (_FAR / widths.max(axis=1, keepdims=True, initial=0))
            return np.where(widths > _FAR, pulled, rows)

    def _by_batch(self, work: Callable[[NDArray], NDArray], rows: NDArray, each: tuple[int, ...] = ()) -> NDArray:
        """NaN for the rows where a value is missing, or a condition is infinite."""
        results, step = np.full((len(rows), *each), np.nan), max(1, _BATCH // len(self._parts.groups))
        good = np.flatnonzero(np.isfinite(rows[:, : len(self._x)]).all(axis=1) & ~np.isnan(rows).any(axis=1))
        for start in range(0, len(good), step):
            results[good[start : start + step]] = work(rows[good[start : start + step]])
        return results

    def _group_logs(self, rows: NDArray) -> NDArray:
        """The log of each group's part of the conditional density."""
        parts, (variables, conditions, summed), strengths = self._parts, self._parts.layout, self._strengths
        logs = parts.joint.logs(strengths[:summed], rows[:, :summed])
        if parts.marginal is None:
            logs -= logs.max(axis=0)
            return logs - np.log(np.exp(logs).sum(axis=0))
        height = parts.log_height(strengths) - sum(math.log(each.scale) for each in variables[conditions:summed])
        return logs - parts.marginal.logs(strengths[:conditions], rows[:, :conditions]) + height

    def logpdf(self, x: Any, y: Any) -> NDArray:
        """The log of `pdf`.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.logpdf(10.0, [5.0, 105.0]).round(2).tolist()
        [-0.92, -5000.92]
        """
        parts = self._parts
        matrices = [chances for chances, _ in parts.kernels(self._strengths)]

        def work(rows: NDArray) -> NDArray:
            with np.errstate(divide="ignore"):
                mixing = np.log(parts.mixing(matrices, parts.levels_of(rows)))
            return np.logaddexp.reduce(self._group_logs(rows) + mixing, axis=0)

        return self._by_batch(
            work, _paired(self._conditions(x), encode(y, self._y, self._y_named, "y"))[:, self._order]
        )

    def pdf(self, x: Any, y: Any) -> NDArray:
        """The density, or for categories the probability, of each row of `y` given that of `x`.

        Parameters
        ----------
        x, y : data frame, series, mapping of columns, or array
            With the columns that were fitted. They have as many rows as each other, or one of them has a single row.

        Returns
        -------
        ndarray, ``(m,)``
            Within `rtol`. A row with a missing value gives NaN.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.pdf(10.0, [5.0, 6.0]).round(3)
        array([0.399, 0.242])
        """
        return exp_in_range(self.logpdf(x, y), too_large("a density", "Use logpdf."))

    def predict_proba(self, x: Any) -> NDArray:
        """For a categorical `y`, the probability of each of `classes_`: ``(m, classes)``.

        Examples
        --------
        >>> ConditionalKDE([0.0, 2.0], ["no", "yes"], bw={"x": 1.0, "y": 0.0}).predict_proba([1.0]).round(2)
        array([[0.5, 0.5]])
        """
        if not hasattr(self, "classes_"):
            raise ValueError("predict_proba needs y to be one column of text, booleans or categories. Use pdf.")
        ((chances, _),) = self._parts.kernels(self._strengths)
        return self._by_batch(
            lambda rows: (chances @ np.exp(self._group_logs(rows))).T, self._conditions(x), (len(chances),)
        )

    @cached_property
    def _prepared_outcome(self) -> ContinuousOutcome:
        return ContinuousOutcome(self._parts, self._strengths)

    def _outcome(self, member: str) -> tuple[ContinuousOutcome, Variable]:
        if len(self._y) > 1 or self._y[0].kind != CONTINUOUS:
            raise ValueError(f"{member} needs y to be one continuous column. Use pdf or predict_proba.")
        return self._prepared_outcome, self._y[0]

    def mean(self, x: Any) -> NDArray:
        """The mean of a continuous `y` given each row of `x`.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.mean([0.0, 5.0, 10.0]).round(2)
        array([1., 3., 5.])
        """
        return self._by_batch(self._outcome("mean")[0].mean, self._conditions(x))

    def cdf(self, x: Any, y: Any) -> NDArray:
        """The probability that a continuous outcome is at most `y` given `x`, row by row, to an absolute `rtol`.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.cdf(10.0, [5.0, 6.96]).round(3)
        array([0.5  , 0.975])
        """
        outcome, variable = self._outcome("cdf")
        return self._by_batch(outcome.cdf, _paired(self._conditions(x), encode(y, [variable], self._y_named, "y")))

    def quantile(self, x: Any, p: Any) -> NDArray:
        """The inverse of `cdf`.

        Parameters
        ----------
        x : data frame, series, mapping of columns, or array
            The conditions, in m rows.
        p : number or array
            The probabilities. They broadcast against the rows, so ``[[0.1], [0.9]]`` gives the shape ``(2, m)``.

        Examples
        --------
        >>> model = ConditionalKDE([0.0, 10.0], [1.0, 5.0], bw={"x": 1.0, "y": 1.0})
        >>> model.quantile([0.0, 10.0], 0.975).round(2)
        array([2.96, 6.96])
        """
        outcome, rows, shares = self._outcome("quantile")[0], self._conditions(x), read_probabilities(p, "p")
        if shares.shape[-1:] not in ((), (1,), (len(rows),)) and len(rows) != 1:
            raise ValueError(
                f"p must be a number or one for each of the {len(rows)} rows of x, not of shape {shares.shape}. "
                "For several quantiles of every row, pass a column such as [[0.1], [0.9]]."
            )
        indices, shares = np.broadcast_arrays(np.arange(len(rows)), shares)
        return self._by_batch(outcome.quantile, np.column_stack([rows[indices.ravel()], shares.ravel()])).reshape(
            shares.shape
        )
