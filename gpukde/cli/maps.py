"""Results for a GIS: GeoTIFF, NetCDF and GeoJSON.

Each is made in memory and then written, because GDAL and HDF5 may pass over a full disk in silence.
"""

import io
import itertools
import warnings
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pandas
import pyproj
import rioxarray  # noqa: F401
import xarray
from numpy.typing import NDArray
from rasterio.transform import from_bounds

from gpukde.backend.notices import warn
from gpukde.cli.outcomes import Outcome, plain_labels, unused_name
from gpukde.geo.rasters import crs_of, geotiff_holds, is_even, labelled, north_up
from gpukde.interop.coordinates import PLAIN_COLUMNS
from gpukde.interop.grid import Grid

_MOST_BANDS = 65535


def read_crs(text: str) -> Any:
    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        raise ValueError(f"--crs {text} is not a known coordinate system. Pass a code such as EPSG:4326.") from None


def check_geotiff_crs(text: str) -> None:
    if not geotiff_holds(read_crs(text)):
        raise ValueError(f"a GeoTIFF cannot hold --crs {text}, so a GIS would misplace it. Write .nc, which can.")


def _array(outcome: Outcome) -> Any:
    assert isinstance(outcome.locations, Grid)
    values, bands = outcome.values, {}
    if outcome.labels is not None:
        bands = {outcome.by.replace("/", "_") or "group": plain_labels(outcome.labels)}
    elif outcome.weights:
        values, bands = np.moveaxis(values, -1, 0), {"weights": np.array(outcome.weights)}
    # To NetCDF, a slash would start a group.
    names = [name.replace("/", "_") for name in outcome.names]
    return labelled(values, outcome.title, outcome.locations, names, outcome.coordinates, bands)


def write_netcdf(stream: IO[bytes], outcome: Outcome) -> None:
    array = _array(outcome)
    for name in array.dims:
        axis = array[name]
        axis.encoding["_FillValue"] = None
        if axis.dtype.kind == "M":
            # Few programs but xarray know the nanoseconds that it would choose.
            axis.encoding.update(units=f"seconds since {axis.values.min().astype('M8[D]')}", dtype="float64")
    array.to_netcdf(memory := io.BytesIO(), engine="h5netcdf")
    stream.write(memory.getbuffer())


def write_geotiff(stream: IO[bytes], outcome: Outcome) -> None:
    """With a band for each group or column of weights, and each node of any further column."""
    array = _array(outcome._replace(coordinates=PLAIN_COLUMNS))
    x, y = array.dims[-len(outcome.names) :][:2]
    array = north_up(array, x, y, None)
    if not (is_even(array[x].values) and is_even(array[y].values)):
        raise ValueError(
            f"a GeoTIFF needs evenly spaced numbers in {x!r} and {y!r}. Put the columns of the map first, give each a "
            "--grid LOW:HIGH:SIZE, or write .nc."
        )
    values = array.values.reshape(-1, *array.shape[-2:])
    if len(values) > _MOST_BANDS:
        raise ValueError(f"a GeoTIFF holds up to {_MOST_BANDS} bands, not {len(values)}. Write .nc instead.")
    labels = itertools.product(*(array.indexes[name].astype(str) for name in array.dims[:-2]))
    titles = tuple(", ".join(label) or outcome.title for label in labels)
    raster = xarray.DataArray(values, dims=("band", "y", "x"), attrs={"long_name": titles})
    west, east, south, north = Grid(array[x].values, array[y].values[::-1]).extent
    raster.rio.write_transform(from_bounds(west, south, east, north, *values.shape[:0:-1]), inplace=True)
    if (crs := crs_of(outcome.coordinates)) is not None:
        raster.rio.write_crs(crs, inplace=True)
    raster.rio.write_nodata(np.nan, inplace=True).rio.to_raster(
        memory := io.BytesIO(), driver="GTiff", recalc_transform=False
    )
    stream.write(memory.getbuffer())


def write_geojson(stream: IO[bytes], frames: dict[int, Any], keys: Sequence[tuple[str, NDArray]]) -> None:
    """`frames` has the polygons of each group, and `keys` the labels of all the groups."""
    from gpukde.geo.regions import in_degrees

    frame = pandas.concat(frames.values(), ignore_index=True)
    groups = np.repeat(list(frames), list(map(len, frames.values())))
    for name, labels in reversed(keys):
        frame.insert(0, unused_name(name, list(frame)) if name in frame else name, plain_labels(labels)[groups])
    if frame.crs is None:
        warn("the polygons have no coordinate system, so a GIS will take them for degrees. To name one, pass --crs.")
    elif not frame.crs.is_geographic:
        name, frame = frame.crs.name, in_degrees(frame)
        if frame is None:
            raise ValueError(
                f"GeoJSON holds longitude and latitude on the Earth, and {name} cannot be changed to those. "
                "Leave out --crs to keep the coordinates as they are."
            )
    elif "id" not in frame.crs.to_json_dict() and frame.crs.ellipsoid.name != "WGS 84":
        warn("GeoJSON can name a coordinate system only by its code, so a GIS will take this one for WGS 84.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        frame.to_file(memory := io.BytesIO(), driver="GeoJSON", layer="regions", engine="pyogrio")
    stream.write(memory.getbuffer())
