"""A few rows that stand for all the points, wherever those are kept."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.engine.points import Points
from gpukde.engine.tables import scattered_rows
from gpukde.model.estimate import Model

_ROWS, _LEAST_ROWS = 1 << 16, 64


class Sketch(NamedTuple):
    """Rows, their `shares` of the absolute weight, and any factors on their width."""

    x: NDArray
    shares: NDArray
    factors: NDArray | None = None


def _culled(n: int, w: NDArray | None, count: int) -> tuple[NDArray, NDArray]:
    """Up to `count` of `n` rows, picked in proportion to their weight, and the weight that each stands for."""
    if w is None:
        return (rows := scattered_rows(n, count)), np.full(len(rows), n / len(rows))
    if n <= count:
        return np.arange(n), np.abs(w)
    ends = np.abs(w).cumsum()
    places = (np.arange(count) + np.random.default_rng(0).random(count)) * (ends[-1] / count)
    return np.minimum(ends.searchsorted(places), n - 1), np.full(count, ends[-1] / count)


def sketch_rows(x: NDArray, w: NDArray | None, factors: NDArray | None = None) -> Sketch:
    rows, weights = _culled(len(x), None if w is None else w / np.abs(w).max(), _ROWS)
    return Sketch(x[rows], weights / weights.sum(), None if factors is None else factors[rows])


def thin_points(points: Points, n: int, weight_scale: float) -> list[tuple[NDArray, NDArray]]:
    """Some rows and their weights, from each chunk of points that are among `n` in all."""
    parts = []
    for sign in points.counts:
        for x, w, *_ in points.chunks(registry.cpu(1), sign):
            count = max(_ROWS * len(x) // n, _LEAST_ROWS)
            rows, weights = _culled(len(x), None if w is None else w * weight_scale, count)
            parts.append((x[rows], weights))
    return parts


def sketch_of(model: Model) -> Sketch:
    """Without factors, the points stay in their file or with their workers."""
    points, factors = model.sample.points, model.spec.factors
    if factors is not None:
        x, w, kept = model.sample.rows()
        return sketch_rows(x, w, factors[kept])
    if model.sample.data.table.lazy:
        parts = [part for each in points.map(thin_points, points.n, points.weight_scale) for part in each]  # type: ignore[attr-defined]
    else:
        parts = thin_points(points, points.n, points.weight_scale)
    x, weights = map(np.concatenate, zip(*parts, strict=True))
    return Sketch(x, weights / weights.sum())
