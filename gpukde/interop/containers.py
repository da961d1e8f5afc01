"""Reads any container of real numbers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import DeviceView
from gpukde.interop.dates import Clocks, read_array
from gpukde.interop.geometry import COLUMNS, is_geometry, plain_frame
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
from gpukde.interop.tables import Bfloat16Table, CallersTable, DeviceTable, HostTable


class Array(NamedTuple):
    """A caller's values: a NumPy array, or with a `view`, their own array on a GPU. `names` are a frame's columns.

    A `lazy` one holds a Dask array, which is not `ordered` if its rows went through a shuffle. Columns that have
    `clocks` hold days. `crs` is pyproj's, for the first two columns. `frames` names the library of a frame with times.
    """

    values: Any
    library: Library
    view: DeviceView | None = None
    names: tuple | None = None
    lazy: bool = False
    ordered: bool = True
    clocks: Clocks = ()
    crs: Any = None
    frames: str | None = None
    # Whether the values are only the bits of bfloat16. See `as_stored`.
    bfloat16: bool = False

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
        table = (
            HostTable(self.values.reshape(n, d)) if self.view is None else DeviceTable(self.view, self.to_host, n, d)
        )
        return Bfloat16Table(table) if self.bfloat16 else table


def read_sequence(value: Any, name: str) -> NDArray:
    if isinstance(value, tuple) and value and not isinstance(value[0], tuple) and np.ndim(value[0]) > 0:
        raise TypeError(
            f"{name} is a tuple of arrays, such as (x, y) or what meshgrid returns. Pass np.column_stack([x, y]) "
            "for one row each, or as the grid gpukde.Grid(x, y) with one axis each."
        )
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    # NumPy would turn the numbers beside a time span or a date's text into more of those, and give all dates the
    # finest unit among them, which may not reach the others.
    return (
        np.array(value, object)
        if (array.dtype.kind in "mU" or array.dtype == "M8[ns]") and array.ndim and not isinstance(value[0], np.ndarray)
        else array
    )


def _on_clocks(array: Array, name: str, clocks: Clocks | None) -> Array:
    """Days that were counted from other origins, from those of `clocks`. Without clocks of its own, it is on those."""
    if not (clocks and array.clocks) or clocks == array.clocks:
        return array._replace(clocks=array.clocks or clocks or ())
    if [clock is None for clock in clocks] != [clock is None for clock in array.clocks]:
        raise TypeError(f"{name} must hold times in the same columns as points.")
    offsets = [
        clock.offset(other, name) if clock and other else 0 for clock, other in zip(clocks, array.clocks, strict=True)
    ]
    return array._replace(values=array.values + np.array(offsets), clocks=clocks)


def _from_host(values: NDArray, name: str, clocks: Clocks | None, library: Library = NUMPY) -> Array:
    values, clocks = read_array(values, name, clocks)
    return Array(values, library, clocks=clocks)


def read(value: Any, name: str, columns: tuple | None = None, clocks: Clocks | None = ()) -> Array:
    """Read the argument called `name`. From a data frame, take `columns` if they are given.

    The columns that have `clocks` must hold times, and no others may. With None, any column may.
    """
    if isinstance(value, np.ndarray):
        plain = value.dtype.kind == "f" and not clocks
        return Array(real_array(value, name), NUMPY) if plain else _from_host(value, name, clocks)
    if isinstance(value, Array):
        value = _on_clocks(value, name, clocks)
        return value if value.lazy or value.view else value._replace(values=real_array(value.values, name))
    if isinstance(value, list | tuple | range | int | float | np.generic):
        return _from_host(read_sequence(value, name), name, clocks)
    if value is None:
        raise TypeError(f"{name} is None; pass an array of numbers.")
    if is_dask(value):
        from gpukde.interop.dask_tables import read_partitions

        return read_partitions({name: value}, columns, clocks)[0]
    library = library_of(value)
    if library is NUMPY:
        from gpukde.interop.frames import frames_of, read_frame

        if frame := read_frame(value, name, columns, clocks):
            return Array(
                frame[0], NUMPY, names=frame[1], clocks=frame[2], frames=frames_of(value) if frame[2] else None
            )
        library = library_of(value := from_protocol(value, name))
    value = library.readable(value, name)
    if not library.on_gpu:
        return _from_host(library.to_host(value), name, clocks, library)
    if clocks:
        raise TypeError(f"{name} must hold times where points does, and an array on a GPU holds only numbers.")
    view = library.view(value)
    check_dtype(view.dtype, name)
    return Array(value, library, view)


def as_stored(value: Any, name: str) -> Any:
    """Rows of bfloat16 as an `Array` that serves only for its `table`, which spares a copy. Anything else as it is."""
    dtype = getattr(value, "dtype", None) if getattr(value, "ndim", None) == 2 else None
    if getattr(dtype, "itemsize", None) != 2 or is_dask(value) or not str(dtype).endswith("bfloat16"):
        return value
    if not is_instance(value, "torch", "Tensor"):
        return read(value.view(np.int16), name)._replace(bfloat16=True)
    import torch

    return value if value.requires_grad else read(value.resolve_neg().view(torch.int16), name)._replace(bfloat16=True)


def read_points(points: Any, further: Iterable | int = ()) -> Array:
    """They may hold times or geometry. `further` says which of a GeoDataFrame's other columns count."""
    if isinstance(points, np.ndarray) or not is_geometry(points):
        return read(points, "points", clocks=None)
    frame, crs = plain_frame(points, "points", COLUMNS, further)
    return read(frame, "points", clocks=None)._replace(crs=crs)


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
