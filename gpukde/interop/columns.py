"""Reads a table whose columns may be numbers or categories."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from gpukde.interop.containers import read
from gpukde.interop.frames import as_frame
from gpukde.interop.labels import is_missing
from gpukde.interop.libraries import NUMPY, library_of

CONTINUOUS, UNORDERED, ORDERED = "continuous", "unordered", "ordered"


class Column(NamedTuple):
    """Float64 with NaN for what is missing, or else objects with None. An ordered column lists its `order`."""

    name: Any
    kind: str
    values: NDArray
    order: tuple = ()

    def missing(self) -> NDArray:
        if self.kind == CONTINUOUS:
            return ~np.isfinite(self.values)
        return np.array([value is None for value in self.values], bool)


def _labels(values: list) -> NDArray:
    labels = np.empty(len(values), object)
    labels[:] = [None if is_missing(value) else value for value in values]
    return labels


def _from_array(values: Any, name: Any, what: str) -> Column:
    array = np.asanyarray(values)
    if array.dtype.kind in "USTbO":
        labels = _labels(array.tolist())
        if array.dtype.kind != "O" or any(isinstance(label, str | bytes | bool | np.bool_) for label in labels):
            return Column(name, UNORDERED, labels)
    return Column(name, CONTINUOUS, np.array(read(array, what).to_host(), np.float64))


def _from_series(series: Any, what: str) -> Column:
    name, native = series.name or None, series.to_native()
    if series.dtype in (nw.String, nw.Boolean, nw.Categorical, nw.Enum):
        if series.dtype != nw.String and series.dtype != nw.Boolean and nw.is_ordered_categorical(series):
            return Column(name, ORDERED, _labels(series.to_list()), tuple(series.cat.get_categories().to_list()))
        return Column(name, UNORDERED, _labels(series.to_list()))
    return _from_array(series.to_numpy() if series.dtype == nw.Object else read(native, what).to_host(), name, what)


def read_columns(value: Any, name: str, count: int | None = None) -> list[Column]:
    """The columns of the argument called `name`. A flat sequence is one column, or one row if `count` is over 1."""
    if isinstance(value, Mapping):
        columns = []
        for key, entry in value.items():
            column, *others = read_columns(entry, f"column {key!r} of {name}", 1)
            if others:
                raise ValueError(f"column {key!r} of {name} has {1 + len(others)} columns. Give each its own name.")
            columns.append(column._replace(name=key))
        if len({len(column.values) for column in columns} - {1}) > 1:
            raise ValueError(f"the columns of {name} must have one length.")
        return columns
    frame = as_frame(value)
    if isinstance(frame, nw.Series):
        return [_from_series(frame, name)]
    if frame is not None:
        return [
            _from_series(frame.get_column(key), f"column {key!r} of {name}")._replace(name=key) for key in frame.columns
        ]
    array: Any
    if isinstance(value, list | tuple | str | numbers.Number) and not (
        isinstance(value, tuple) and np.ndim(value[:1]) > 1
    ):
        # As objects, the numbers in a row that also holds text stay numbers.
        array = np.array(value, object)
    else:
        array = (
            value
            if isinstance(value, np.ndarray | np.generic) and library_of(value) is NUMPY
            else read(value, name).to_host()
        )
    if array.ndim > 2:
        raise ValueError(f"{name} must have shape (n, columns) or (n,), not {array.shape}.")
    if array.ndim < 2:
        array = array.reshape((1, -1) if count is not None and count > 1 else (-1, 1))
    return [_from_array(column, None, name) for column in array.T]
