"""Reads data frames and series through Narwhals."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from gpukde.interop.dates import Clocks, UtcTimes, as_times, read_array, read_column
from gpukde.interop.libraries import is_dask, is_instance
from gpukde.interop.numbers import refusal


def series_values(series: Any, name: str, text: bool = False) -> NDArray:
    """As numbers, times or objects. It may hold `text` only where times are expected."""
    dtype = series.dtype
    if getattr(dtype, "time_zone", None):
        return as_times(series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), name).view(UtcTimes)
    if dtype in (nw.Categorical, nw.Enum):
        raise refusal(name, "categories")
    if dtype == nw.String and not text:
        raise refusal(name, "text")
    if dtype in (nw.Boolean, nw.Decimal, nw.Int128):
        series = series.cast(nw.Float64)
    return series.to_numpy()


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
    elif is_instance(value, "xarray", "DataArray") and getattr(value.dtype, "tz", None):
        # As an array, it would lose its zone.
        value = value.to_series()
    elif is_dask(value):
        value = value.compute()
    frame = nw.from_native(value, allow_series=True, pass_through=True)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    return frame if isinstance(frame, nw.Series | nw.DataFrame) else None


def frames_of(value: Any) -> str:
    """The library in which to give data frames to a caller who passed this one."""
    package = type(value).__module__.partition(".")[0]
    return package if package in ("polars", "pyarrow") else "pandas"


def read_frame(
    value: Any, name: str, wanted: tuple | None, clocks: Clocks | None = ()
) -> tuple[NDArray, tuple | None, Clocks] | None:
    """The values, column names and clocks of a frame or series, or None for anything else. See `containers.read`."""
    frame = as_frame(value)
    if frame is None:
        return None
    if isinstance(frame, nw.Series):
        name = f"{name} (column {frame.name!r})" if frame.name else name
        values, clocks = read_array(series_values(frame, name, bool(clocks and all(clocks))), name, clocks)
        return values, None, clocks
    columns = tuple(frame.columns) if wanted is None else wanted
    if missing := [column for column in columns if column not in frame.columns]:
        raise ValueError(
            f"{name} lacks the columns {missing} of points; it has {frame.columns}. Two data frames are matched "
            f"by name: rename the columns, or pass {name}.to_numpy() to match by position."
        )
    array, found = np.empty((len(frame), len(columns))), []
    for axis, column in enumerate(columns):
        title = f"column {column!r} of {name}"
        values = series_values(frame.get_column(column), title, bool(clocks and any(clocks[axis : axis + 1])))
        values, clock = read_column(values, title, clocks, axis)
        if values.ndim != 1:
            raise refusal(title, "arrays")
        array[:, axis] = values
        found.append(clock)
    return array, columns, tuple(found) if any(found) else ()
