"""Reads data frames and series through Narwhals."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from gpukde.interop.libraries import is_dask, is_instance
from gpukde.interop.numbers import real_array, refusal


def _column(series: Any, name: str) -> NDArray:
    dtype = series.dtype
    if dtype.is_temporal():
        raise refusal(name, "durations" if dtype == nw.Duration else "dates")
    if dtype in (nw.Categorical, nw.Enum):
        raise refusal(name, "categories")
    if dtype == nw.String:
        raise refusal(name, "text")
    if dtype in (nw.Boolean, nw.Decimal, nw.Int128):
        series = series.cast(nw.Float64)
    return real_array(series.to_numpy(), name)


def as_frame(value: Any) -> Any:
    """A Narwhals frame or series, or None for anything else."""
    if is_instance(value, "pyarrow", "RecordBatch"):
        import pyarrow

        value = pyarrow.table(value)
    elif is_instance(value, "pyarrow", "Array"):
        import pyarrow

        value = pyarrow.chunked_array([value])
    elif is_instance(value, "pandas", "Index") or is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        import pandas

        value = pandas.Series(value)
    elif is_dask(value):
        value = value.compute()
    frame = nw.from_native(value, allow_series=True, pass_through=True)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    return frame if isinstance(frame, nw.Series | nw.DataFrame) else None


def read_frame(value: Any, name: str, wanted: tuple | None) -> tuple[NDArray, tuple | None] | None:
    """The values and column names of a frame or series, or None for anything else. `wanted` picks columns."""
    frame = as_frame(value)
    if frame is None:
        return None
    if isinstance(frame, nw.Series):
        return _column(frame, f"{name} (column {frame.name!r})" if frame.name else name), None
    columns = tuple(frame.columns) if wanted is None else wanted
    if missing := [column for column in columns if column not in frame.columns]:
        raise ValueError(
            f"{name} lacks the columns {missing} of points; it has {frame.columns}. Two data frames are matched "
            f"by name: rename the columns, or pass {name}.to_numpy() to match by position."
        )
    array = np.empty((len(frame), len(columns)))
    for axis, column in enumerate(columns):
        values = _column(frame.get_column(column), f"column {column!r} of {name}")
        if values.ndim != 1:
            raise refusal(f"column {column!r} of {name}", "arrays")
        array[:, axis] = values
    return array, columns
