"""Reads `transform` and `sphere`, and widths in the terms of the columns."""

import math
from collections.abc import Mapping
from typing import Any

from gpukde.interop.arguments import Data
from gpukde.interop.coordinates import DEGREE, EARTH
from gpukde.interop.dates import SPANS, is_time, parse_span
from gpukde.interop.domains import by_column, for_each, items, labelled, length, read_bounds
from gpukde.interop.options import choice, number
from gpukde.interop.weight_columns import listed


def _read_logs(transform: Any, data: Data) -> list[int]:
    if len(given := for_each(by_column(transform, "transform", data.names, data.d), data.d)) != data.d:
        raise ValueError(f"transform must be 'log', or {data.d} values with None for plain columns.{data.hint}")
    return [k for k, value in enumerate(given) if value is not None and choice(value, "transform", ["log"])]


def _read_sphere(sphere: Any, data: Data) -> float | None:
    if (crs := data.coordinates.crs) is not None:
        if crs.is_geographic and not math.isclose(crs.axis_info[0].unit_conversion_factor, DEGREE):
            raise ValueError(f"the CRS of points, {crs.name}, is not in degrees. Pass points.to_crs(4326).")
        if not crs.is_geographic and sphere is not None:
            raise ValueError(
                f"sphere needs longitude and latitude, and the CRS of points, {crs.name}, is projected. "
                "Leave sphere out, or pass points.to_crs(4326)."
            )
        if crs.is_geographic and sphere is None:
            radius = (2 * crs.ellipsoid.semi_major_metre + crs.ellipsoid.semi_minor_metre) / 3000
            # The Earth's many ellipsoids all give one answer, and another planet's gives its own mean radius.
            sphere = "earth" if abs(radius / EARTH - 1) < 0.01 else radius
    if sphere is None:
        return None
    radius = EARTH if isinstance(sphere, str) and choice(sphere, "sphere, if it is no radius,", ["earth"]) else sphere
    if not 0 < (radius := number(radius, "sphere")) < math.inf:
        raise ValueError(f"sphere must be 'earth' or a positive radius, not {sphere!r}.")
    if data.d < 2:
        raise ValueError(f"sphere needs longitude and latitude as the first two columns, and points has {data.d}.")
    return radius


def transformed(data: Data, transform: Any, sphere: Any, bounds: Any) -> Data:
    """The data, with their table in the engine's coordinates."""
    if transform is None and sphere is None and data.coordinates.crs is None:
        return data
    coordinates, columns = data.coordinates._replace(sphere=_read_sphere(sphere, data)), _read_logs(transform, data)
    for k in columns:
        if coordinates.kind(k) != "plain" and (coordinates.clock(k) or [None])[0] != SPANS:
            raise ValueError(
                f"{data.columns([k])} {'dates' if coordinates.clock(k) else 'on the sphere'}, and can have no "
                "transform. Give transform for each column, or as a mapping such as {'income': 'log'}."
            )
    walls = read_bounds(bounds, data) if columns else []
    if wrong := [k for k in columns if walls[k][1] <= 0]:
        raise ValueError(f"{data.columns(wrong)} on a log scale, so the upper bound must be positive.")
    coordinates = coordinates._replace(logs={k: walls[k] for k in columns})
    return data._replace(table=coordinates.engine_table(data.table, "points", True), coordinates=coordinates)


def is_selector(bw: Any) -> bool:
    return isinstance(bw, str) and (bw[:1].isalpha() or parse_span(bw) is None)


def _named_widths(widths: Mapping, name: str, data: Data) -> list:
    """On a sphere, the length may stand under longitude, latitude or both."""
    given = by_column(widths, name, data.names, data.d)
    keys = list(data.names or range(data.d))
    if selectors := [width for width in given if is_selector(width) and width[:1].isalpha()]:
        raise ValueError(
            f"a selector chooses for all the columns at once. Pass bw={selectors[0]!r}, or a width for each."
        )
    if data.coordinates.sphere is not None:
        if len({length for length in given[:2] if length is not None}) > 1:
            raise ValueError(f"on a sphere, {name} is one length for both longitude and latitude, not {given[:2]}.")
        given, keys = [given[1] if given[0] is None else given[0], *given[2:]], [keys[0], *keys[2:]]
    if missing := [key for key, width in zip(keys, given, strict=True) if width is None]:
        raise ValueError(f"{name} needs a width for every column of points, and has none for {missing}.")
    return given


def read_widths(widths: Any, name: str, data: Data) -> Any:
    """`bw` or `radius` without names or time spans. On a sphere, the first serves longitude and latitude."""
    coordinates = data.coordinates
    if isinstance(widths := labelled(widths, data.names), Mapping):
        widths = _named_widths(widths, name, data)
    if coordinates.sphere is None and not coordinates.clocks:
        for width in widths if isinstance(widths, list | tuple) else [widths]:
            if is_time(width) or (isinstance(width, str) and not is_selector(width)):
                raise TypeError(f"{name} holds the time span {width!r}, but no column of points holds times.")
        return widths
    columns = range(coordinates.extra, data.d)
    given = for_each(widths, len(columns))
    if any(items(width) is not None for width in given):
        what = "on a sphere" if coordinates.sphere is not None else "with times"
        raise ValueError(f"{what}, {name} cannot be a matrix. Give a width for each column, or a selector's name.")
    if len(given) != len(columns):
        each = "one length, and then a width for each further column" if coordinates.extra else "one for each column"
        hint = " To use further columns of a GeoDataFrame, name them: {'geometry': 50, 'time': '3d'}."
        raise ValueError(
            f"{name} must be {each}: {len(columns)} in all, not {widths!r}.{hint * (coordinates.crs is not None)}"
        )
    return [
        length(width, f"{name} for {listed([k], data.names)}", coordinates.kind(k) == "time")
        for k, width in zip(columns, given, strict=True)
    ]
