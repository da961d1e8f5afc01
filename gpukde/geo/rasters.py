"""Values on a grid as an xarray `DataArray`, laid out as a GIS expects if they are a map."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.coordinates import EARTH, Coordinates
from gpukde.interop.dates import read_column
from gpukde.interop.geometry import LONGITUDE_LATITUDE
from gpukde.interop.grid import Grid
from gpukde.model.estimate import Model
from gpukde.queries.default_grid import covering_grid
from gpukde.queries.density import density, read_call

_DEGREES = (
    {"standard_name": "longitude", "units": "degrees_east"},
    {"standard_name": "latitude", "units": "degrees_north"},
)


def crs_of(coordinates: Coordinates) -> Any:
    """The Earth has one even if the points came without."""
    return LONGITUDE_LATITUDE if coordinates.crs is None and coordinates.sphere == EARTH else coordinates.crs


def geotiff_holds(crs: Any) -> bool:
    """Whether a GeoTIFF gives back a CRS that puts places where this one does. GDAL silently drops or changes some."""
    import pyproj
    import rasterio

    with rasterio.MemoryFile() as memory:
        transform = rasterio.Affine(1, 0, 1, 0, -1, 1)
        memory.open("GTiff", 1, 1, 1, rasterio.CRS.from_wkt(crs.to_wkt()), transform, "uint8").close()
        with rasterio.open(io.BytesIO(memory.read())) as file:
            kept = file.crs and pyproj.CRS(file.crs)
    if not kept or kept.equals(crs, ignore_axis_order=True):
        return bool(kept)
    try:
        moved = pyproj.Transformer.from_crs(crs, kept, always_xy=True).transform(30, 40)
    except pyproj.exceptions.ProjError:
        return False
    return math.dist(moved, (30, 40)) < (1e-7 if crs.is_geographic else 1e-2)


def on_host(model: Model, locations: Any, shape: tuple[int, ...], log: bool) -> NDArray:
    """The density as NumPy's float64, whatever holds the points."""
    density(model, *read_call(model.sample.data, locations, out := np.empty(shape)), log=log)
    return out


def _walls(k: int, coordinates: Coordinates, domain: Domain | None, first: float) -> Sequence[float]:
    """Where column k ends, on the scale that is smoothed. Longitude ends a turn after its `first` node."""
    if coordinates.sphere is not None and k < 2:
        return [(first + 360,), (-90, 90)][k]
    return () if domain is None else (domain.low[coordinates.axis(k)], domain.high[coordinates.axis(k)])


def as_cells(grid: Grid, coordinates: Coordinates, domain: Domain | None) -> Grid:
    """A covering grid has nodes on the walls, the poles and both ends of a period. These cells have edges there."""
    axes = list(grid.axes)
    for k, axis in enumerate(axes):
        first, last = coordinates.scaled(k, read_column(axis[[0, -1]], "grid", coordinates.clocks, k)[0])
        step = (last - first) / len(axis)
        if any(min(abs(wall - first), abs(wall - last)) < step / 4 for wall in _walls(k, coordinates, domain, first)):
            axes[k] = coordinates.column(k, coordinates.unscaled(k, first + step * (np.arange(len(axis)) + 0.5)))
    return Grid(*axes)


def is_even(axis: NDArray) -> bool:
    """Whether it can be a side of a raster: numbers whose steps agree to a hundredth."""
    if axis.dtype.kind != "f" or not len(axis):
        return False
    step = (axis[-1] - axis[0]) / max(len(axis) - 1, 1)
    return len(axis) == 1 or bool(np.abs(axis - np.linspace(axis[0], axis[-1], len(axis))).max() < abs(step) / 100)


def north_up(array: Any, x: str, y: str, crs: Any) -> Any:
    """With rows from north to south and columns from west to east, after any other dimensions."""
    array = array.transpose(..., y, x)
    for name, sign in ((x, 1), (y, -1)):
        if not (np.diff(keys := sign * array[name].values.astype(np.float64)) > 0).all():
            array = array.isel({name: slice(None, None, -1) if (np.diff(keys) < 0).all() else keys.argsort()})
    # By these, rioxarray and GDAL know the two dimensions under any names.
    array[x].attrs["axis"], array[y].attrs["axis"] = "X", "Y"
    if crs is None:
        return array
    import rioxarray  # noqa: F401

    array.rio.write_crs(crs, inplace=True).rio.write_coordinate_system(inplace=True)
    # As an attribute, it lets xarray open a saved file as one array with its CRS.
    array.attrs["grid_mapping"] = array.encoding.pop("grid_mapping")
    return array


def _dimensions(names: Sequence | None, coordinates: Coordinates, d: int) -> list[str]:
    if names is not None and len(set(map(str, names)) - {""}) == d:
        return list(map(str, names))
    plain = ["x", "y", "z", *(f"x{k}" for k in range(3, d))][:d]
    times = [k for k in range(d) if coordinates.clock(k)]
    return ["time" if times == [k] else name for k, name in enumerate(plain)]


def labelled(
    values: NDArray, title: str, grid: Grid, names: Sequence | None, coordinates: Coordinates, bands: dict[str, Any]
) -> Any:
    """`values` have an axis for each of the `bands`, such as groups, and then the grid's."""
    import xarray

    dims = _dimensions(names, coordinates, len(grid.axes))
    bands = {name + "_" * (name in dims): labels for name, labels in bands.items()}
    coords = {**bands, **{name: np.array(axis) for name, axis in zip(dims, grid.axes, strict=True)}}
    array = xarray.DataArray(values, coords, list(coords), title + "_" * (title in coords))
    if coordinates.sphere is None and coordinates.crs is None:
        return array
    for name, attributes in zip(dims, _DEGREES if coordinates.sphere is not None else (), strict=False):
        array[name].attrs.update(attributes)
    return north_up(array, dims[0], dims[1], crs_of(coordinates))


def to_xarray(model: Model, grid: Any) -> Any:
    """See `KDE.to_xarray`."""
    sample, data = model.sample, model.sample.data
    if not isinstance(grid, Grid):
        if grid is not None and np.size(grid) > data.d:
            raise TypeError("grid must be a Grid, or its size. For scattered locations, use pdf.")
        sample.refuse_no_points("for a grid to cover. Make one with gpukde.Grid.")
        sample.check_unchanged()
        grid = as_cells(covering_grid(model._replace(payload=None), grid, None), data.coordinates, sample.domain)
    values, bands = on_host(model, grid, (*grid.shape, *data.each), False), {}
    if columns := data.weight_columns:
        values, bands = np.moveaxis(values, -1, 0), {"weights": list(columns.names or range(len(values.T)))}
    return labelled(values, "density", grid, data.names, data.coordinates, bands)
