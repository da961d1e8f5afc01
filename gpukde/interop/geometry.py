"""Reads the points of GeoPandas. It is imported only once a caller has."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpukde.interop.extras import needs
from gpukde.interop.libraries import is_instance

# The names that GeoPandas and rioxarray give to the two coordinates.
COLUMNS = "x", "y"
LONGITUDE_LATITUDE = "EPSG:4326"


def is_geometry(value: Any) -> bool:
    if is_instance(value, "geopandas", "GeoDataFrame"):
        return value.active_geometry_name in value.columns
    if is_instance(value[0] if isinstance(value, list) and value else value, "shapely", "Geometry"):
        return True
    return is_instance(value, "geopandas", "GeoSeries") or is_instance(value, "geopandas.array", "GeometryArray")


def plain_frame(value: Any, name: str, names: tuple, further: Iterable | int, crs: Any = None) -> tuple[Any, Any]:
    """A data frame of the points' coordinates under two `names`, and those `further` columns that there are.

    Also their CRS, which is `crs` if they have one and that is given. `further` may be a number of widths instead:
    then all the other columns are taken if there is a width for each.
    """
    with needs("geo", "a Shapely point"):
        import geopandas
        import pandas
        import shapely

    points = geopandas.GeoSeries(getattr(value, "geometry", value))
    if crs is not None and points.crs is not None:
        points = points.to_crs(crs)
    shapes = np.asarray(points.array)
    if (other := shapely.get_type_id(shapes) > 0).any() and (other := other & ~shapely.is_empty(shapes)).any():
        raise TypeError(
            f"{name} must hold points, and row {other.argmax()} is a {shapes[other.argmax()].geom_type}. "
            "Pass its .centroid, or for several points in a row, .explode()."
        )
    # The corner of a point's bounds is the point, and NaN for one that is missing or empty.
    frame = pandas.DataFrame(shapely.bounds(shapes)[:, :2], columns=list(names))
    others = [key for key in getattr(value, "columns", ()) if key not in (*names, value.active_geometry_name)]
    if isinstance(further, int):
        further = others if further - len(others) == (1 if points.crs and points.crs.is_geographic else 2) else ()
    for column in further:
        if column in others:
            frame[column] = value[column].array
    return frame, points.crs
