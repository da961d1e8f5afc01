"""What a picture shows: points on the host, their names, and an estimate for each class."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.api.kde import KDE
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.containers import Array, read
from gpukde.interop.dask_alignment import collect
from gpukde.interop.frames import as_frame
from gpukde.interop.labels import read_labels
from gpukde.interop.libraries import NUMPY
from gpukde.interop.weight_columns import one_column_error, read_weights
from gpukde.queries.footprint import Footprint, footprint_of
from gpukde.queries.sampling import fold_into

_FOR_EACH_POINT = "weights", "bw_factors"


class Subject(NamedTuple):
    """The estimate of one class, whose `name` may be None, and its complete rows, which `rows` marks among all.

    Rows that weigh nothing are among them.
    """

    name: Any
    kde: KDE
    x: NDArray = np.empty((0, 2))
    weights: NDArray | None = None
    rows: NDArray | slice = slice(None)

    def footprint(self) -> Footprint:
        self.kde._model.sample.refuse_no_points("to draw.")
        return footprint_of(self.kde._model)


def _on_host(value: Any, name: str) -> NDArray:
    return np.asarray(read(value, name).to_host(), np.float64)


class PictureData:
    """The `points` of a picture in one of these `dimensions`, and their classes: `by` holds them, or names a column.

    `options` are those of `KDE`.
    """

    def __init__(
        self, points: Any, by: Any, options: dict[str, Any], dimensions: tuple[int, ...], picture: str
    ) -> None:
        points, by, *each = collect(points=points, by=by, **{name: options.get(name) for name in _FOR_EACH_POINT})
        self._options = options | dict(zip(_FOR_EACH_POINT, each, strict=True))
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

    def subjects(self, bw: Any) -> list[Subject]:
        options = self._options
        if options["weights"] is not None and len(shape := read_weights(options["weights"]).shape) == 2:
            raise one_column_error("a plot", shape)
        each = {name: _on_host(options[name], name) for name in _FOR_EACH_POINT if options[name] is not None}
        if wrong := [name for name, values in each.items() if values.shape != (len(self.x),)]:
            raise ValueError(f"{wrong[0]} must have shape ({len(self.x)},), one for each point.")
        subjects = []
        for name, rows in self._classes(options.get("nan_policy") == "omit"):
            x, own = self.x[rows], {option: values[rows] for option, values in each.items()}
            try:
                kde = KDE(Array(x, NUMPY, names=self.columns), bw, **{**options, **own})
            except ValueError as error:
                raise (error if name is None else ValueError(f"for class {name!r}: {error}")) from None
            weights, domain = own.get("weights"), kde._model.sample.domain
            good = np.asarray(np.isfinite(x).all(axis=1) & (weights is None or np.isfinite(weights)))
            x = x[good]
            if domain is not None:
                # Only periods: a row that weighs nothing may lie beyond a wall.
                low, high = np.where(domain.period > 0, [domain.low, domain.high], [[-np.inf], [np.inf]])
                fold_into(Domain(low, high, domain.period), x)
            subjects.append(Subject(name, kde, x, None if weights is None else weights[good], good))
        return subjects
