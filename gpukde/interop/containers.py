"""Reads any container of real numbers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import DeviceView
from gpukde.interop.libraries import (
    DASK,
    NUMPY,
    Library,
    from_protocol,
    is_dask,
    is_instance,
    library_named,
    library_of,
)
from gpukde.interop.numbers import check_dtype, real_array
from gpukde.interop.tables import CallersTable, DeviceTable, HostTable


class Array(NamedTuple):
    """A caller's values: a NumPy array, or with a `view`, their own array on a GPU. `names` are a frame's columns.

    A `lazy` one holds a Dask array, which is not `ordered` if its rows went through a shuffle.
    """

    values: Any
    library: Library
    view: DeviceView | None = None
    names: tuple | None = None
    lazy: bool = False
    ordered: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape if self.view is None else self.view.shape

    def to_host(self) -> NDArray:
        if self.lazy:
            return real_array(DASK.to_host(self.values), "a Dask array")
        return self.values if self.view is None else self.library.to_host(self.values)

    def table(self, n: int, d: int) -> CallersTable:
        """The values as `n` rows of `d`."""
        if self.lazy:
            from gpukde.interop.dask_tables import DaskTable

            return DaskTable(self.values, n, d, self.ordered)
        if self.view is None:
            return HostTable(self.values.reshape(n, d))
        return DeviceTable(self.view, self.to_host, n, d)


def _read_sequence(value: Any, name: str) -> NDArray:
    if isinstance(value, tuple) and value and not isinstance(value[0], tuple) and np.ndim(value[0]) > 0:
        raise TypeError(
            f"{name} is a tuple of arrays, such as (x, y) or what meshgrid returns. Pass np.column_stack([x, y]) "
            "for one row each, or as the grid gpukde.Grid(x, y) with one axis each."
        )
    try:
        return np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None


def read(value: Any, name: str, columns: tuple | None = None) -> Array:
    """Read the argument called `name`. From a data frame, take `columns` if they are given."""
    if isinstance(value, np.ndarray):
        return Array(real_array(value, name), NUMPY)
    if isinstance(value, Array):
        return value if value.lazy else value._replace(values=real_array(value.values, name))
    if isinstance(value, list | tuple | range | int | float | np.generic):
        return Array(real_array(_read_sequence(value, name), name), NUMPY)
    if value is None:
        raise TypeError(f"{name} is None; pass an array of numbers.")
    if is_dask(value):
        from gpukde.interop.dask_tables import read_partitions

        return read_partitions({name: value}, columns)[0]
    library = library_of(value)
    if library is NUMPY:
        from gpukde.interop.frames import read_frame

        if frame := read_frame(value, name, columns):
            return Array(frame[0], NUMPY, names=frame[1])
        library = library_of(value := from_protocol(value, name))
    value = library.readable(value, name)
    if not library.on_gpu:
        return Array(real_array(library.to_host(value), name), library)
    view = library.view(value)
    check_dtype(view.dtype, name)
    return Array(value, library, view)


def portable(value: Any) -> tuple[Any, str]:
    """For a pickle: an array of any library as NumPy's, and that library's name. Other values stay as they are."""
    library = DASK if is_instance(value, "dask.array", "Array") else library_of(value)
    host = value if library is NUMPY else library.to_host(library.readable(value, "an array"))
    return host, library.portable_name


def restored(value: Any, library: str) -> Any:
    """The inverse of `portable`."""
    return value if library == "numpy" else library_named(library).from_host(np.array(value))


def read_per_axis(value: Any, name: str, d: int, hint: str = "") -> NDArray:
    """A positive number, or one for each axis."""
    values = np.asarray(read(value, name).to_host(), np.float64)
    if values.shape not in ((), (d,)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"{name} must be a positive number, or {d} of them, not {value!r}.{hint}")
    return np.full(d, values)


def read_probabilities(value: Any, name: str) -> NDArray:
    values = np.asarray(read(value, name).to_host(), np.float64)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} must be from 0 to 1, such as 0.95 for 95%, not {value!r}.")
    return values
