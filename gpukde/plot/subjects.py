"""What a picture shows: points on the host, their names, and an estimate for each class."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.inputs.containers import Array, read
from gpukde.inputs.frames import as_frame
from gpukde.inputs.grid import Grid
from gpukde.inputs.labels import read_labels
from gpukde.inputs.libraries import NUMPY
from gpukde.statistics.drawing import fold_into
from gpukde.statistics.estimator import KDE

# For each dimension, the fewest and the most nodes on an axis.
_SIZES = {1: (512, 8192), 2: (160, 512)}
# So much of the weight, at each end, is left out of a picture that it would make over three times as wide.
_FRINGE = 0.005


class Subject(NamedTuple):
    """The rows that count in one class, whose `name` may be None, and their estimate. `rows` marks them in it."""

    name: Any
    x: NDArray
    weights: NDArray | None
    kde: KDE
    rows: NDArray


def _on_host(value: Any, name: str) -> NDArray:
    return np.asarray(read(value, name).to_host(), np.float64)


class PictureData:
    """The `points` of a picture in one of these `dimensions`, and their classes: `by` holds them, or names a column."""

    def __init__(self, points: Any, by: Any, dimensions: tuple[int, ...], picture: str) -> None:
        frame, self.by_name, self._labels = as_frame(points), None, None
        if isinstance(by, str):
            if by not in getattr(frame, "columns", ()):
                raise ValueError(f"by={by!r} must be a column of points, or else a class for each point.")
            points, by = frame.drop(by).to_native(), frame.get_column(by).to_native()
        array = read(points, "points")
        x = np.asarray(array.to_host(), np.float64)
        self.x = x[:, None] if x.ndim == 1 else x
        if self.x.ndim != 2 or self.x.shape[1] not in dimensions:
            raise ValueError(
                f"{picture} draws points of {' or '.join(map(str, dimensions))} columns, not of shape {x.shape}. "
                "Pick the columns to draw, or are they transposed?"
            )
        self.columns = array.names
        self.names = array.names or (getattr(frame, "name", None) or None, None)
        if by is not None:
            self.by_name, self._labels = getattr(as_frame(by), "name", None) or None, read_labels(by, "by", len(x))

    def _classes(self, omit: bool) -> Iterator[tuple[Any, NDArray | slice]]:
        if self._labels is None:
            yield None, slice(None)
            return
        labels, codes = self._labels
        if codes.min(initial=0) < 0 and not omit:
            raise ValueError(f"by is missing in row {codes.argmin()}. Pass nan_policy='omit' to leave such rows out.")
        if len(bad := np.flatnonzero(~np.isfinite(self.x).all(axis=1))) and not omit:
            raise ValueError(f"points is missing in row {bad[0]}. Pass nan_policy='omit' to leave such rows out.")
        if not len(labels):
            raise ValueError("by has no class for any point.")
        for code, name in enumerate(labels.astype(str) if labels.dtype.kind in "Mm" else labels.tolist()):
            yield name, codes == code

    def subjects(self, bw: Any, options: dict[str, Any]) -> list[Subject]:
        each = {
            name: _on_host(options[name], name) for name in ("weights", "bw_factors") if options.get(name) is not None
        }
        if wrong := [name for name, values in each.items() if values.shape != (len(self.x),)]:
            raise ValueError(f"{wrong[0]} must have shape ({len(self.x)},), one for each point.")
        subjects = []
        for name, rows in self._classes(options.get("nan_policy") == "omit"):
            x, own = self.x[rows], {option: values[rows] for option, values in each.items()}
            try:
                kde = KDE(Array(x, NUMPY, names=self.columns), bw, **{**options, **own})
            except ValueError as error:
                raise (error if name is None else ValueError(f"for class {name!r}: {error}")) from None
            weights, sample = own.get("weights"), kde._model.sample
            good = np.zeros(len(x), bool)
            good[sample.rows().kept] = True
            x = x[good]
            if sample.domain is not None:
                fold_into(sample.domain, x)
            subjects.append(Subject(name, x, None if weights is None else weights[good], kde, good))
        return subjects


def picture_grid(subjects: list[Subject], grid: Any) -> Grid:
    """`grid` is a `Grid`, or its size. By default it covers the estimates, but not far outliers."""
    d = subjects[0].x.shape[1]
    if isinstance(grid, Grid):
        if len(grid.axes) != d:
            raise ValueError(f"grid has {len(grid.axes)} axes, but points has {d} columns.")
        return grid
    ends = []
    for _, x, weights, kde, _ in subjects:
        whole, std = np.transpose(kde.grid(2).axes), kde.bandwidth.std
        rows = slice(None, None, 1 if weights is not None else len(x) // 20_000 + 1)
        masses = None if weights is None else np.abs(weights)
        core = np.quantile(x[rows], [_FRINGE, 1 - _FRINGE], 0, method="inverted_cdf", weights=masses) + np.outer(
            [-4, 4], std
        )
        outlying = np.ptp(whole, axis=0) > 3 * np.ptp(core, axis=0)
        ends.append(np.where(outlying, core.clip(*whole), whole))
    low, high = np.min(ends, axis=(0, 1)), np.max(ends, axis=(0, 1))
    finest = np.min([subject.kde.bandwidth.std for subject in subjects], axis=0)
    sizes = np.clip(3 * (high - low) / finest, *_SIZES[d]) if grid is None else subjects[0].kde.grid(grid).shape
    return Grid(*(np.linspace(first, last, int(size)) for first, last, size in zip(low, high, sizes, strict=True)))
