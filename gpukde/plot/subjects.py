"""What a picture shows: the chosen columns on the host, their names, and an estimate for each class."""

import copy
import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from gpukde.api.kde import KDE
from gpukde.backend import registry
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import read_data
from gpukde.interop.containers import Array, read, read_points
from gpukde.interop.coordinates import Coordinates
from gpukde.interop.dask_alignment import collect
from gpukde.interop.frames import as_frame
from gpukde.interop.geometry import is_geometry
from gpukde.interop.labels import read_labels
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import number
from gpukde.interop.transforms import transformed
from gpukde.interop.weight_columns import one_column_error, read_weights
from gpukde.model.bandwidth import Bandwidth, given_bandwidth
from gpukde.model.sample import NoEstimateError
from gpukde.plot.scales import Scales
from gpukde.queries.footprint import Footprint, footprint_of
from gpukde.queries.sampling import fold_into

_FOR_EACH_POINT = "weights", "bw_factors"
_FOR_EACH_COLUMN = "bw", "radius", "bounds", "period", "transform", "truths"
_OF_THE_ESTIMATE = frozenset(inspect.signature(KDE).parameters)


class Rows(NamedTuple):
    """The complete rows, as a mesh would have them. `kept` marks them among all. Some may weigh nothing."""

    x: NDArray
    weights: NDArray | None
    kept: NDArray


class Subject(NamedTuple):
    """The estimate of one class, whose `name` may be None."""

    name: Any
    kde: KDE

    def scales(self, log_axes: bool = True) -> Scales:
        return Scales(self.kde._model.sample.coordinates, log_axes)

    def footprint(self) -> Footprint:
        self.kde._model.sample.refuse_no_points("to draw.")
        return footprint_of(self.kde._model)

    def rows(self) -> Rows:
        sample = self.kde._model.sample
        x, weights, domain = sample.all_rows()[0], sample.given_weights(), sample.domain
        kept = np.isfinite(x).all(axis=1) & (weights is None or np.isfinite(weights))
        x = x[kept].astype(np.float64, copy=False)
        if domain is not None:
            # Only periods: a row that weighs nothing may lie beyond a wall.
            low, high = np.where(domain.period > 0, [domain.low, domain.high], [[-np.inf], [np.inf]])
            fold_into(Domain(low, high, domain.period), x)
        return Rows(sample.coordinates.unrolled(x), None if weights is None else weights[kept], kept)


def split_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that `KDE` takes, and the others, which are for Matplotlib."""
    options = {name: value for name, value in keywords.items() if name in _OF_THE_ESTIMATE}
    return options, {name: value for name, value in keywords.items() if name not in options}


def given_columns(**columns: Any) -> list[tuple[str, Any]]:
    return [(name, column) for name, column in columns.items() if column is not None]


def _key(column: Any, keys: Sequence, what: str) -> Any:
    """A column's name, from that or from its position."""
    if isinstance(column, str | numbers.Real | tuple) and column in keys:
        return column
    if isinstance(column, numbers.Integral) and -len(keys) <= int(column) < len(keys):
        return keys[int(column)]
    shown = repr(column) if np.ndim(column) == 0 else f"a {type(column).__name__}"
    raise ValueError(f"{what} must be a column of points, by name or by position, not {shown}. It has {list(keys)}.")


def _rekeyed(value: Any, name: str, keys: Sequence, chosen: Sequence, named: bool) -> Any:
    """A mapping from any of the `keys`, for the `chosen` ones alone. Unless they are `named`, they are renumbered."""
    if not isinstance(value, Mapping):
        return value
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"{name} names {unknown}, but the columns of points are {list(keys)}.")
    return {key if named else k: value[key] for k, key in enumerate(chosen) if key in value} or None


def _categories(series: Any) -> list:
    """In their own order, if a column has a list of them. Polars shares its plain categories between columns."""
    dtype = getattr(series, "dtype", None)
    listed = dtype == nw.Enum or (dtype == nw.Categorical and series.implementation.is_pandas_like())
    return series.cat.get_categories().to_list() if listed else []


class PictureData:
    """The points `x` of a picture, class after class, and the `options` of their `KDE`, among which is `bw`.

    `by`, `weights` and `bw_factors` may name columns. `columns` lists those to draw, each after its argument's name.
    The default is all that are left. `classes` has the rows of each class, which may be none.
    """

    def __init__(
        self, points: Any, options: dict[str, Any], by: Any = None, columns: Sequence[tuple[str, Any]] = ()
    ) -> None:
        each = {"by": by} | {name: options.get(name) for name in _FOR_EACH_POINT}
        points, *values = collect(points=points, **each)
        each, self.options = dict(zip(each, values, strict=True)), dict(options)
        self._read_points(points, each, columns)
        if each["weights"] is not None and len(shape := read_weights(each["weights"]).shape) == 2:
            raise one_column_error("a plot", shape)
        for name in _FOR_EACH_POINT:
            if each[name] is not None:
                self.options[name] = np.asarray(read(each[name], name).to_host(), np.float64)
                if self.options[name].shape != (len(self.x),):
                    raise ValueError(f"{name} must have shape ({len(self.x)},), one for each point.")
        self.by_name = getattr(as_frame(each["by"]), "name", None) or None
        self.classes: dict[Any, slice] = {None: slice(0, len(self.x))} if by is None else self._sort(each["by"])

    def _read_points(self, points: Any, each: dict[str, Any], columns: Sequence[tuple[str, Any]]) -> None:
        """Also replace the names in `each` by their columns."""
        frame = as_frame(points)
        keys, taken = list(getattr(frame, "columns", ())), set()
        for name, value in each.items():
            if isinstance(value, str):
                if value not in keys:
                    raise ValueError(f"{name}={value!r} must be a column of points, or else a value for each point.")
                each[name] = frame.get_column(value).to_native()
                taken.add(value)
        chosen = [_key(column, keys, what) for what, column in columns if keys] or [k for k in keys if k not in taken]
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"the columns to draw must differ, and are {chosen}.")
        mapped = not columns and is_geometry(points)
        array = read_points(points) if mapped else read(points, "points", tuple(chosen) if keys else None, None)
        self._array = Array(None, NUMPY, None, array.names, clocks=array.clocks, crs=array.crs)
        x = np.asarray(array.to_host(), np.float64)
        x = x[:, None] if x.ndim == 1 else x
        if x.ndim != 2:
            raise ValueError(f"points must have shape (n, columns) or (n,), not {x.shape}.")
        self.x, self.names = x, array.names or (getattr(frame, "name", None) or None,) * x.shape[1]
        if mapped:
            return
        if not keys:
            keys = chosen = list(range(x.shape[1]))
            if columns:
                self._keep(chosen := [_key(column, keys, what) for what, column in columns])
        for name in self.options.keys() & _FOR_EACH_COLUMN:
            self.options[name] = _rekeyed(self.options[name], name, keys, chosen, bool(self.columns))

    @property
    def columns(self) -> tuple | None:
        """The names of a data frame's."""
        return self._array.names

    def _keep(self, axes: list[int]) -> None:
        self.x, self.names = np.column_stack([self.x[:, k] for k in axes]), tuple(self.names[k] for k in axes)
        clocks = tuple(self._array.clocks[k] for k in axes) if self._array.clocks else ()
        self._array = self._array._replace(names=self.columns and self.names, clocks=clocks if any(clocks) else ())

    def coordinates(self) -> Coordinates:
        given = (self.options.get(name) for name in ("transform", "sphere", "bounds"))
        return transformed(read_data(self._array._replace(values=self.x[:1]), None), *given).coordinates

    def _sort(self, by: Any) -> dict[Any, slice]:
        labels, codes = read_labels(by, "by", len(self.x))
        if self.options.get("nan_policy") != "omit":
            given = {"points": self.x} | self._for_each_point()
            for name, bad in ("by", codes < 0), *((name, ~np.isfinite(array)) for name, array in given.items()):
                if bad.any():
                    row = np.argwhere(bad)[0, 0]
                    raise ValueError(f"{name} is missing in row {row}. Pass nan_policy='omit' to leave such rows out.")
        if not len(labels):
            raise ValueError("by has no class for any point.")
        counts, order = registry.cpu(1).sort_by_key(codes, len(labels))
        if order is not None:
            self.x = self.x.take(order, axis=0)
            self.options |= {name: values[order] for name, values in self._for_each_point().items()}
        names, ends = (labels.astype(str) if labels.dtype.kind in "Mm" else labels).tolist(), counts.cumsum().tolist()
        found = dict(zip(names, map(slice, [0, *ends], ends), strict=False))
        listed = dict.fromkeys(_categories(as_frame(by)), slice(0, 0))
        return listed | found if found.keys() <= listed.keys() else found

    def _for_each_point(self) -> dict[str, NDArray]:
        return {name: self.options[name] for name in _FOR_EACH_POINT if self.options.get(name) is not None}

    def need_columns(self, picture: str, counts: tuple[int, ...], advice: str = "Pick the columns to draw") -> None:
        if self.x.shape[1] not in counts:
            raise ValueError(
                f"{picture} draws points of {' or '.join(map(str, counts))} column{'s' * (counts != (1,))}, not of "
                f"shape {self.x.shape}. {advice}, or are they transposed?"
            )

    def _picked(self, name: str, axes: list[int]) -> Any:
        """An option for some of the columns."""
        value, d = self.options[name], self.x.shape[1]
        if isinstance(value, Mapping):
            keys = self.columns or range(d)
            return _rekeyed(value, name, keys, [keys[k] for k in axes], bool(self.columns))
        if isinstance(value, Bandwidth) or (name == "bw" and np.ndim(value) == 2):
            return given_bandwidth(value, d, "").marginal(axes)
        if d == 1 or not (isinstance(value, list | tuple) or np.ndim(value)):
            return value
        if len(value) != d:
            raise ValueError(f"{name} must have one entry for each of the {d} columns, or map their names to entries.")
        return [list(value)[k] for k in axes]

    def only(self, axes: list[int]) -> "PictureData":
        """Some of the columns, by position."""
        fewer = copy.copy(self)
        fewer._keep(axes)
        fewer.options = self.options | {
            name: self._picked(name, axes) for name in self.options.keys() & _FOR_EACH_COLUMN
        }
        return fewer

    def arguments(self, rows: NDArray | slice) -> dict[str, Any]:
        """Those of `KDE`, for some rows."""
        points = self._array._replace(values=self.x[rows])
        return (
            self.options | {name: values[rows] for name, values in self._for_each_point().items()} | {"points": points}
        )

    def subject(self, name: Any, **changes: Any) -> Subject:
        """The classes share a `sample_size` by their weights, as in `evaluate_groups`."""
        rows, size, weights = self.classes[name], self.options.get("sample_size"), self.options.get("weights")
        if size is not None and name is not None:
            weights = np.ones(len(self.x)) if weights is None else np.nan_to_num(weights, posinf=0, neginf=0)
            changes["sample_size"] = number(size, "sample_size") * weights[rows].sum() / weights.sum()
        try:
            return Subject(name, KDE(**self.arguments(rows) | changes))
        except ValueError as error:
            kind = NoEstimateError if isinstance(error, NoEstimateError) else ValueError
            raise (error if name is None else kind(f"for class {name!r}: {error}")) from None

    def subjects(self) -> list[Subject]:
        """A category that no row has is left out."""
        return [self.subject(name) for name, rows in self.classes.items() if name is None or rows.stop]
