"""Checks the shapes of points, weights and locations against each other."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import DeviceView
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.containers import as_stored, read, read_points
from gpukde.interop.coordinates import PLAIN_COLUMNS, Coordinates, check_latitudes
from gpukde.interop.dask_alignment import unordered_error
from gpukde.interop.dates import read_column
from gpukde.interop.geometry import COLUMNS, LONGITUDE_LATITUDE, is_geometry, plain_frame
from gpukde.interop.grid import Grid
from gpukde.interop.libraries import DASK, NUMPY, Library, is_dask
from gpukde.interop.tables import CallersTable, HostTable
from gpukde.interop.weight_columns import WeightColumns, listed, one_column_error, read_weights, weight_columns

MOST_DIMENSIONS = 4096


class Data(NamedTuple):
    """The points and their weights. `names` are the columns of a data frame, and `flat` points came as (n,).

    Rows that went through a Dask shuffle are not `ordered`: the caller cannot tell which is which. The `table` is in
    the engine's coordinates, and `coordinates` says how those come from the caller's columns.
    """

    table: CallersTable
    weights: CallersTable | None
    library: Library
    names: tuple | None
    flat: bool
    ordered: bool = True
    # In place of `weights`, if they came as (n, k).
    weight_columns: WeightColumns | None = None
    coordinates: Coordinates = PLAIN_COLUMNS

    @property
    def d(self) -> int:
        """The number of the caller's columns."""
        return self.table.d if self.coordinates.sphere is None else self.table.d - 1

    @property
    def any_weights(self) -> Any:
        """The table of the weights, whatever their shape, or None."""
        return self.weight_columns.table if self.weight_columns else self.weights

    @property
    def each(self) -> tuple[int, ...]:
        """The shape of the density at one location."""
        return (self.weight_columns.table.d,) if self.weight_columns else ()

    def refuse_columns(self, what: str, *remedy: str) -> None:
        if self.weight_columns:
            raise one_column_error(what, (self.table.n, *self.each), *remedy)

    @property
    def views(self) -> tuple[DeviceView, ...]:
        if self.weights is None and self.weight_columns is None:
            return self.table.views
        return self.table.views + self.any_weights.views

    @property
    def hint(self) -> str:
        """A sentence for any error that SciPy's (d, n) layout may have caused."""
        n, d = self.table.n, self.d
        return f" points has {n} rows of {d} columns: transposed? Pass one row for each point." if 0 < n < d else ""

    def columns(self, axes: Iterable[int]) -> str:
        """The start of a sentence about the columns that give some of the engine's axes, up to its verb."""
        axes = list(dict.fromkeys(max(k - self.coordinates.extra, 0) for k in axes))
        return f"{listed(axes, self.names)} of points {'is' if len(axes) == 1 else 'are'}"


class Locations(NamedTuple):
    """Where to evaluate, and the result's shape. A `library` of None leaves the choice to the points.

    The `table` is in the engine's coordinates, and the `given` one in the data's units.
    """

    table: Table
    shape: tuple[int, ...]
    library: Library | None
    views: tuple[DeviceView, ...]
    lazy: bool = False
    given: Table | None = None


def host_data(x: NDArray, w: NDArray | None) -> Data:
    """For rows that gpukde made itself."""
    return Data(HostTable(x), None if w is None else HostTable(w.reshape(len(w), 1)), NUMPY, None, False)


def _are_plain_rows(value: Any) -> bool:
    """The usual input, which needs no reading. That is a tenth of a small call's time."""
    return type(value) is np.ndarray and value.ndim == 2 and value.dtype.kind == "f"


def read_data(points: Any, weights: Any, further: Iterable | int = ()) -> Data:
    """In the data's units, which `transformed` then changes. For `further`, see `geometry.plain_frame`."""
    if weights is None and _are_plain_rows(points) and 0 < points.shape[1] <= MOST_DIMENSIONS:
        return Data(HostTable(points), None, NUMPY, None, False)
    if is_dask(points) or is_dask(weights):
        from gpukde.interop.dask_tables import read_partitions

        points, weights = read_partitions({"points": points, "weights": weights}, clocks=None)
    array = read_points(as_stored(points, "points"), further)
    if len(array.shape) not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"points must have shape (n, d), or (n,) in 1-D, not {array.shape}.")
    n, d = (*array.shape, 1)[:2]
    data = Data(array.table(n, d), None, array.library, array.names, len(array.shape) == 1, array.ordered)
    if array.clocks or array.crs is not None:
        data = data._replace(coordinates=Coordinates(clocks=array.clocks, crs=array.crs, frames=array.frames))
    if d > MOST_DIMENSIONS:
        raise ValueError(f"points has {d} dimensions, and the limit is {MOST_DIMENSIONS}.{data.hint}")
    if weights is None:
        return data
    if isinstance(weights, str):
        raise TypeError(f"weights must be the values, not a name: pass frame[{weights!r}], and leave it out of points.")
    given = read_weights(weights)
    if given.shape == (n,):
        return data._replace(weights=given.table(n, 1))
    if len(given.shape) != 2 or given.shape[0] != n or not given.shape[1]:
        hint = " Is it transposed?" if given.shape[1:] == (n,) else ""
        raise ValueError(
            f"weights must have shape ({n},), or ({n}, k) for k columns, because points has shape {array.shape}; "
            f"it has shape {given.shape}.{data.hint or hint}"
        )
    return data._replace(weight_columns=weight_columns(given))


def _grid_table(grid: Grid, data: Data, name: str) -> GridTable:
    if len(grid.axes) != data.d:
        raise ValueError(f"{name} has {len(grid.axes)} axes, but points has {data.d} columns.{data.hint}")
    clocks = data.coordinates.clocks
    axes = tuple(read_column(axis, f"axis {k} of {name}", clocks, k)[0] for k, axis in enumerate(grid.axes))
    if data.coordinates.sphere is not None:
        check_latitudes(axes[1], name)
    return GridTable(axes, tuple(range(data.d)))


def _without_geometry(grid: Any, data: Data, name: str) -> Any:
    """In the CRS of the points, and under their names."""
    crs, names = data.coordinates.crs, data.names or COLUMNS
    if crs is None and data.coordinates.sphere is not None:
        crs = LONGITUDE_LATITUDE
    return plain_frame(grid, name, names[:2] if len(names) > 1 else COLUMNS, names[2:], crs)[0]


def read_locations(grid: Any, data: Data, name: str = "grid", lazy: bool = False) -> Locations:
    """With `lazy`, the result for a Dask array will be a part of that array's graph, and so share its order."""
    d, coordinates = data.d, data.coordinates
    if coordinates is PLAIN_COLUMNS and _are_plain_rows(grid) and grid.shape[1] == d:
        return Locations(rows := HostTable(grid), grid.shape[:1], NUMPY, (), False, rows)
    if isinstance(grid, Grid):
        nodes = _grid_table(grid, data, name)
        return Locations(coordinates.engine_table(nodes, name), grid.shape, None, (), False, nodes)
    if not isinstance(grid, np.ndarray) and is_geometry(grid):
        grid = _without_geometry(grid, data, name)
    array = read(as_stored(grid, name), name, data.names, coordinates.clocks)
    if not array.ordered and not (lazy and array.library is DASK):
        raise unordered_error(name)
    if array.shape == (0,) or (d == 1 and len(array.shape) < 2):
        shape = array.shape
    elif array.shape[-1:] == (d,):
        shape = array.shape[:-1]
    else:
        raise ValueError(
            f"{name} must have shape (..., {d}), one row for each location, because points has shape "
            f"({data.table.n}, {d}); it has shape {array.shape}. Is one of them transposed?"
        )
    table = array.table(math.prod(shape), d)
    plain = isinstance(grid, list | tuple | range | int | float)
    library = None if plain else array.library
    return Locations(coordinates.engine_table(table, name), shape, library, table.views, table.lazy, table)
