"""Chooses the strengths of a conditional density by cross-validation, from several starts."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.reductions import distinct_rows, sums_by_key
from gpukde.conditional import criteria
from gpukde.conditional.parts import Layout, Parts, sample_of
from gpukde.engine.tables import scattered_rows
from gpukde.interop.columns import CONTINUOUS
from gpukde.model.sample import Sample
from gpukde.selectors.descent import minimise
from gpukde.selectors.screening import Screened, kept_shares, screen

CRITERIA = {"cv-ml": criteria.likelihood, "cv-ls": criteria.squares}
# The search runs in log(strength + _SOFTENING), so that it can reach a strength of zero and come back.
_SOFTENING = 0.1
# The starts are tried on so many rows. The best one is then refined on this many times as many, until it has them all.
_SEARCH_ROWS, _GROWTH = 1500, 8
_RTOL = 1e-8
# A search stops once it is this near to where another one ended.
_SAME_OPTIMUM = 0.3
# Beside ties that do not come from rounding, rows are copies if under this share of them are distinct.
_MOST_DISTINCT = 0.8


class _Optimum(NamedTuple):
    value: float
    place: NDArray


class _Space:
    """The limits of the strengths on some rows."""

    def __init__(self, layout: Layout, table: NDArray, columns: Sequence[Screened]) -> None:
        variables, self._conditions, _ = layout
        self.continuous = np.array([variable.kind == CONTINUOUS for variable in variables])
        self.outcome, self._n = np.arange(len(variables)) >= self._conditions, len(table)
        self.ranges = np.ptp(table, axis=0) / [variable.scale for variable in variables]
        # Under half of the spacing of rounded values, a kernel sees only its ties.
        steps = np.array([column.spacing / variable.scale for column, variable in zip(columns, variables, strict=True)])
        # That half is a fair width for counts, but not for an outcome with two values.
        self.rounded = np.array([column.rounded for column in columns]) & (self.ranges > 1.5 * steps)
        # A summed category's slope must stay above the tolerance.
        least = np.where(self.continuous, 1e-8, np.where(self.outcome, 1e-10, 1e-5))
        most = np.where(self.continuous, (4 - 1e-13) / np.maximum(steps, 1e-12) ** 2, 1 - 1e-9)
        self.limits = np.array([least, np.where(self.ranges > 0, most, least)])
        self.bounds = np.log(self.limits + _SOFTENING)

    def strengths(self, place: NDArray) -> NDArray:
        return np.clip(np.exp(place) - _SOFTENING, *self.limits)

    def place(self, strengths: NDArray) -> NDArray:
        return np.clip(np.log(strengths + _SOFTENING), *self.bounds)

    def starts(self) -> Iterator[NDArray]:
        """A rule of thumb, and then others around it. More columns call for more of them, and few rows allow more."""
        count, rng = len(self.continuous), np.random.default_rng(0)
        usual = self._n ** (2 / (4 + self.continuous.sum())) / 1.06**2
        yield self.place(np.where(self.continuous, usual, np.where(self.outcome, 0.05, 0.3)))
        more = math.ceil(min(count - 1, 6) * np.clip((1000 / self._n) ** 2, 1, 3))
        for shares in (rng.permuted(np.tile(np.arange(more), (count, 1)), axis=1).T + 0.5) / more:
            categorical = np.where(self.outcome, 0.2, 1) * shares
            yield self.place(np.where(self.continuous, usual * 64 ** (shares - 0.5), categorical))

    def floored(self, place: NDArray) -> NDArray:
        return self.continuous & self.outcome & (place >= self.bounds[1] - 1e-9)

    def collapsed(self, place: NDArray) -> NDArray:
        return self.floored(place) & ~self.rounded

    def settled(self, place: NDArray) -> NDArray:
        """The strengths, with those at a limit that stands for 0 or 1 made so."""
        strengths = self.strengths(place)
        weakest = (place <= self.bounds[0] + 1e-9) & ~(self.continuous & (self.outcome | (self.ranges > 1000)))
        return np.where(weakest, 0, np.where(~self.continuous & (place >= self.bounds[1] - 1e-9), 1, strengths))


def _descend(
    judge: Callable[[NDArray], tuple[float, NDArray]], space: _Space, start: NDArray, known: list[_Optimum]
) -> _Optimum:
    def function(place: NDArray) -> tuple[float, NDArray]:
        strengths = space.strengths(place)
        value, slopes = judge(strengths)
        return value, slopes * (strengths + _SOFTENING) / strengths

    def stop_if_known(intermediate_result: Any) -> None:
        if any(
            np.abs(intermediate_result.x - other.place).max() < _SAME_OPTIMUM and intermediate_result.fun > other.value
            for other in known
        ):
            raise StopIteration

    found = minimise(
        function, start, space.bounds.T, stop_if_known, ftol=1e-13, gtol=1e-7, maxls=8, maxcor=20, maxiter=300
    )
    return _Optimum(found.fun, found.x)


def _grown(strengths: NDArray, continuous: NDArray, growth: float) -> NDArray:
    """Widths shrink as n^(-1 / (4 + d)), and the smoothing of a category that matters as their squares."""
    factor = growth ** (2 / (4 + continuous.sum()))
    return np.where(continuous, strengths * factor, strengths / (strengths + (1 - strengths) * factor))


def _columns(layout: Layout, table: NDArray, weights: NDArray | None) -> list[Screened]:
    """Point masses count only in an outcome. Those in a condition do no harm."""
    return [
        screen(column, weights, masses=k >= layout.conditions)
        if variable.kind == CONTINUOUS
        else Screened(0, False, 0, None)
        for k, (column, variable) in enumerate(zip(table.T, layout.variables, strict=True))
    ]


def _screened(
    layout: Layout, table: NDArray, weights: NDArray | None
) -> tuple[NDArray, NDArray | None, list[Screened]]:
    """The rows without outliers and point masses, and their weights."""
    columns = _columns(layout, table, weights)
    if (shares := kept_shares(columns)) is None:
        return table, weights, columns
    # Shares of rows add up to whole ones.
    kept = np.diff(np.floor(shares.cumsum() + 0.5), prepend=0) > 0
    return table[kept], None if weights is None else weights[kept], columns


def _with_copies_merged(
    layout: Layout, table: NDArray, weights: NDArray | None, columns: list[Screened]
) -> tuple[NDArray, NDArray | None, list[Screened]]:
    """Copies of a row would predict each other, so they are left out together. Rounded rows that coincide are not."""
    tied = [k for k, column in enumerate(columns) if column.spacing > 0]
    if not tied or len((found := distinct_rows(table))[0]) == len(table):
        return table, weights, columns
    distinct, places = found
    totals = sums_by_key(places, np.ones(len(table)) if weights is None else weights, len(distinct))
    after, many = _columns(layout, distinct, totals), len(distinct) < _MOST_DISTINCT * len(table)
    if any(after[k].spacing == 0 or (many and not columns[k].rounded) for k in tied):
        return distinct, totals, after
    return table, weights, columns


def _optima(selector: str, layout: Layout, space: _Space, starts: list[NDArray], rows: Sample) -> list[_Optimum]:
    judge, found = partial(CRITERIA[selector], Parts(layout, rows)), list[_Optimum]()
    for start in starts:
        found.append(_descend(judge, space, start, found))
    return found


def cross_validate(selector: str, layout: Layout, given: Sample) -> NDArray:
    """The strengths."""
    table, weights, columns = _screened(layout, *given.all_rows())
    aside = " without outliers and point masses" * (len(table) < given.points.n)
    table, weights, columns = _with_copies_merged(layout, table, weights, columns)
    n, names, options = len(table), [variable.name for variable in layout.variables], given.options._replace(rtol=_RTOL)
    if n < 3:
        raise ValueError(
            f"bw={selector!r} needs at least 3 rows that differ, and there are {n}{aside}. "
            "Pass a bandwidth for each column."
        )
    levels = math.ceil(math.log(n / _SEARCH_ROWS, _GROWTH)) if n > 2 * _SEARCH_ROWS else 0
    carried: NDArray | None = None
    for size in np.geomspace(_SEARCH_ROWS if levels else n, n, levels + 1).round().astype(int).tolist():
        space = _Space(layout, some := table[rows := scattered_rows(n, size)], columns)
        starts = list(space.starts()) if carried is None else [space.place(carried)]
        sample = sample_of(some, None if weights is None else weights[rows], options, given.views)
        found = sample.resident(partial(_optima, selector, layout, space, starts))
        best = min(
            found,
            key=lambda candidate: (
                space.collapsed(candidate.place).any(),
                space.floored(candidate.place).any(),
                candidate.value,
            ),
        )
        carried = _grown(space.strengths(best.place), space.continuous, (n / _SEARCH_ROWS) ** (1 / max(levels, 1)))
    if (collapsed := space.collapsed(best.place)).any():
        k = int(collapsed.argmax())
        cause = "so full of ties that the best width is zero" if space.ranges[k] else "constant"
        raise ValueError(
            f"bw={selector!r} cannot be worked out: column {names[k]!r} of y is {cause}{aside}. "
            "If it holds classes or counts, make it categorical. Otherwise pass a bandwidth for each column."
        )
    return space.settled(best.place)
