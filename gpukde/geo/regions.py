"""The regions of highest density, as polygons.

They are traced on square tiles of an even mesh. Only the tiles that a region touches are evaluated, so islands that lie
far apart cost no more than neighbours. Draws from the estimate find the first tiles, and the others are next to those.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import contourpy
import geopandas
import numpy as np
import pyproj
import shapely
from numpy.typing import NDArray

from gpukde.backend.notices import warn
from gpukde.geo.rasters import crs_of, on_host
from gpukde.interop.containers import read_probabilities
from gpukde.interop.coordinates import Coordinates
from gpukde.interop.geometry import LONGITUDE_LATITUDE
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.model.estimate import Model
from gpukde.model.kernels import KERNELS
from gpukde.model.overflow import exp_in_range, too_large
from gpukde.queries.footprint import footprint_of
from gpukde.queries.sampling import draws, log_levels

# The cells along a tile's side, and the draws that look for regions.
_CELLS, _DRAWS = 32, 1 << 16
# Cells to a standard deviation: as wished, and the fewest that serve. Each has its most tiles.
_RATE, _LEAST_RATE, _TILES, _MOST_TILES = 8, 1, 2048, 16384
# The share of the mass that may lie in tiles that no draw finds.
_MISSED = 0.005
# Corners are rounded to this share of a cell, so that the parts in two tiles meet exactly. A float64 must hold that.
_GRAIN, _FARTHEST = 2.0**-12, 2.0**34
# Converted corners are rounded to this many degrees, so that the two ends of a turn meet exactly.
_DEGREE_GRAIN = 2.0**-40
_GLOBE = np.array([[-180.0, -90.0], [180.0, 90.0], [360.0, 0.0]])


class _Mesh(NamedTuple):
    """Nodes `step` apart on the scale that is smoothed. Tiles count from the `origin`, and end at the walls.

    Its rows rise by a `slope`, along which a tilted kernel lies.
    """

    origin: NDArray
    step: NDArray
    walls: NDArray
    wraps: NDArray
    coordinates: Coordinates
    slope: float

    @property
    def limits(self) -> NDArray:
        """The first and the last tile on each axis."""
        return np.round((self.walls - self.origin) / self.step / _CELLS) - [[0], [1]]

    def tiles_at(self, places: NDArray) -> NDArray:
        offsets = places - self.origin
        offsets[:, 1] -= self.slope * offsets[:, 0]
        return np.floor(offsets / self.step / _CELLS).clip(*self.limits)

    def beside(self, tiles: NDArray, k: int, side: int) -> NDArray:
        moved, (first, last) = tiles.copy(), self.limits[:, k]
        moved[:, k] = (tiles[:, k] + side) % (last + 1) if self.wraps[k] else (tiles[:, k] + side).clip(first, last)
        return moved

    def in_data_units(self, nodes: NDArray) -> NDArray:
        ends = _CELLS * (self.limits + np.array([[0], [1]]))
        places = np.where(nodes == ends[1], self.walls[1], self.origin + nodes * self.step).clip(*self.walls)
        places[..., 1] += self.slope * self.step[0] * nodes[..., 0]
        return np.stack([self.coordinates.unscaled(k, places[..., k]) for k in range(2)], axis=-1)


def _mesh(model: Model, step: NDArray, middle: NDArray) -> _Mesh:
    coordinates, domain = model.sample.coordinates, model.sample.domain
    std, tilt, slope = model.bandwidth.std, model.bandwidth.tilt, 0.0
    if tilt is not None and domain is None and coordinates.is_identity:
        step, slope = step * [1 / tilt[1, 1], 1], tilt[1, 0] * std[1] / std[0]
    if coordinates.sphere is not None:
        # Edges are straight in degrees, so they must be short to follow the globe.
        (low, high, period), step = _GLOBE, np.minimum(step, 1)
    else:
        low, high, period = np.outer([-np.inf, np.inf, 0], [1, 1]) if domain is None else domain
    origin = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, middle))
    span = np.where(np.isfinite(high - low), high - low, _CELLS * step)
    step = span / np.ceil(span / (_CELLS * step)) / _CELLS
    return _Mesh(origin, step, np.array([low, high]), period > 0, coordinates, slope)


def _keys(tiles: NDArray) -> NDArray:
    return tiles[:, 0] + 1j * tiles[:, 1]


def _nodes(keys: NDArray) -> NDArray:
    """Of some tiles, with shape (tiles, y, x, 2)."""
    within = np.stack(np.meshgrid(*[np.arange(_CELLS + 1)] * 2), axis=-1)
    return _CELLS * np.column_stack([keys.real, keys.imag])[:, None, None] + within


def _flood(model: Model, mesh: _Mesh, keys: NDArray, level: float) -> tuple[NDArray, NDArray] | None:
    """Those tiles and all into which the region goes on, with their log densities. None if they are too many."""
    blocks, new = [], keys
    while len(new):
        if len(keys) > 2 * _MOST_TILES:
            return None
        blocks.append(logs := on_host(model, mesh.in_data_units(_nodes(new)), (len(new), *[_CELLS + 1] * 2), True))
        edges = {(0, -1): logs[:, :, 0], (0, 1): logs[:, :, -1], (1, -1): logs[:, 0], (1, 1): logs[:, -1]}
        tiles = np.column_stack([new.real, new.imag])
        reached = [mesh.beside(tiles[edge.max(axis=1) >= level], *way) for way, edge in edges.items()]
        keys = np.concatenate([keys, new := np.setdiff1d(_keys(np.concatenate(reached)), keys)])
    return keys, np.concatenate(blocks)


def _cover(model: Model, level: float) -> tuple[_Mesh, NDArray, NDArray]:
    """The finest mesh that is affordable, its tiles that hold the region above a level, and their log densities."""
    x = model.answer(Result((_DRAWS, 2), NUMPY, None, ()), partial(draws, np.random.default_rng(0)))
    logs, resolution = on_host(model, x, (_DRAWS,), True), footprint_of(model).resolution
    x = x[logs >= min(level, logs.max())]
    places = np.column_stack([model.sample.coordinates.scaled(k, x[:, k]) for k in range(2)])
    middle, rate = places[np.abs(places - np.median(places, axis=0)).sum(axis=1).argmin()], float(_RATE)
    while True:
        mesh = _mesh(model, resolution / rate, middle)
        near = (np.abs(tiles := mesh.tiles_at(places)) < _FARTHEST).all(axis=1)
        keys, counts = np.unique(_keys(tiles[near]), return_counts=True)
        # Tiles that were found only once tell how much was not found at all.
        whole = (counts == 1).sum() <= _MISSED * _DRAWS and len(keys) > 0
        fits = len(keys) <= (_TILES if rate > 2 * _LEAST_RATE else _MOST_TILES)
        if whole and fits and (found := _flood(model, mesh, keys, level)) is not None:
            break
        rate /= 2
    if rate < _LEAST_RATE or (~near).sum() > _MISSED * _DRAWS:
        warn("the kernel is too narrow for polygons of so wide a region, and they may miss islands. Use a wider bw.")
    return mesh, *found


def _polygons(shapes: Any) -> NDArray:
    """The valid polygons in them, without the lines and points that slivers collapse to."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapes)))
    return parts[shapely.get_type_id(parts) == shapely.GeometryType.POLYGON]


def _as_region(shape: Any) -> Any:
    # GeoJSON's outer rings run anticlockwise, and those of the normal form the other way.
    return shapely.reverse(shapely.normalize(shapely.MultiPolygon(list(_polygons(shape)))))


def _trace(mesh: _Mesh, keys: NDArray, heights: NDArray) -> Any:
    """Where the heights are above 1."""
    touched = heights.max(axis=(1, 2)) > 1
    if not touched.any():
        return shapely.MultiPolygon()
    # The tiles make one column, with a masked row after each.
    rows = np.minimum(np.arange(_CELLS + 2), _CELLS)
    nodes, z = _nodes(keys[touched])[:, rows].reshape(-1, _CELLS + 1, 2), np.ma.array(heights[touched][:, rows])
    z[:, -1] = np.ma.masked
    tracer = contourpy.contour_generator(
        nodes[..., 0],
        nodes[..., 1],
        z.reshape(-1, _CELLS + 1),
        fill_type="ChunkCombinedOffsetOffset",
        corner_mask=False,
    )
    (corners,), (rings,), (outer,) = tracer.filled(1, np.inf)
    corners, offsets = np.round(corners / _GRAIN) * _GRAIN, (rings.astype(np.int64), outer.astype(np.int64))
    whole = shapely.union_all(_polygons(shapely.from_ragged_array(shapely.GeometryType.POLYGON, corners, offsets)))
    return _as_region(shapely.transform(whole, mesh.in_data_units))


def _enclosed(ring: Any) -> Any:
    """What a ring in degrees encloses on the globe, if its longitudes may jump by a turn, cut at the date line."""
    east, north = shapely.get_coordinates(ring).T
    east = np.unwrap(east, period=360)
    if abs(turn := east[-1] - east[0]) > 180:
        # It goes round a pole, which in degrees is an edge. The ring is opened where it comes nearest to that.
        pole = np.copysign(90, north.mean())
        start = (north * pole).argmax()
        east = np.r_[east[start:], east[1 : start + 1] + turn, east[start] + turn, east[start]]
        north = np.r_[north[start:], north[1 : start + 1], pole, pole]
    turns = range(int((east.min() + 180) // 360), int((east.max() + 180) // 360) + 1)
    copies = _polygons([shapely.polygons(np.column_stack([east - 360 * k, north])) for k in turns])
    parts = _polygons(shapely.intersection(copies, shapely.box(*_GLOBE[:2].ravel())))
    return shapely.union_all(parts, grid_size=_DEGREE_GRAIN)


def _cut(region: Any) -> Any:
    """A region whose corners were converted to degrees, with the parts put right that cross the date line."""
    parts = shapely.get_parts(region)
    for k in np.flatnonzero(np.ptp(shapely.bounds(parts)[:, ::2], axis=1) > 180):
        parts[k] = reduce(shapely.difference, map(_enclosed, shapely.get_rings(parts[k])))
    return _as_region(shapely.union_all(_polygons(parts)))


def in_degrees(frame: Any) -> Any:
    """Projected regions in longitude and latitude, or None if they have none. GDAL's conversion can lose a pole."""
    try:
        frame = frame.to_crs(LONGITUDE_LATITUDE)
    except pyproj.exceptions.ProjError:
        return None
    is_finite = np.isfinite(shapely.get_coordinates(frame.geometry)).all()
    return frame.assign(geometry=frame.geometry.map(_cut)) if is_finite else None


def _area(shape: Any, radius: float | None) -> float:
    if radius is None:
        return shape.area
    # Longitude against the sine of latitude keeps areas.
    flat = shapely.transform(shape, lambda x: np.column_stack([np.radians(x[:, 0]), np.sin(np.radians(x[:, 1]))]))
    return radius**2 * flat.area


def read_shares(probabilities: Any) -> NDArray:
    shares = read_probabilities(probabilities, "probabilities").ravel()
    if not len(shares) or not ((shares > 0) & (shares < 1)).all():
        raise ValueError(f"probabilities must be over 0 and under 1, such as [0.5, 0.95], not {probabilities!r}.")
    return shares


def regions(model: Model, probabilities: Any) -> Any:
    """See `KDE.polygons`."""
    shares, coordinates = read_shares(probabilities), model.sample.coordinates
    if model.sample.data.d != 2:
        raise ValueError(f"polygons needs two dimensions, not {model.sample.data.d}. Take the marginal of two columns.")
    if coordinates.clocks:
        raise ValueError("polygons cannot have times as a coordinate. Use to_xarray and levels, or pass numbers.")
    levels = exp_in_range(logs := log_levels(model, shares), too_large("a level"))
    # A plateau at a level belongs to its region, however its values are rounded.
    cuts = logs - 2 * max(model.sample.options.rtol, 1e-12)
    mesh, keys, densities = _cover(model, cuts.min())
    # The uniform kernel makes steps, which lie midway between two nodes at the best guess.
    steps = model.profile == KERNELS["uniform"]
    heights = (2.0 * (densities >= cut) if steps else np.exp(np.minimum(densities - cut, 5)) for cut in cuts)
    shapes = [_trace(mesh, keys, each) for each in heights]
    columns = {"probability": shares, "level": levels, "area": [_area(shape, coordinates.sphere) for shape in shapes]}
    return geopandas.GeoDataFrame(columns, geometry=shapes, crs=crs_of(coordinates))
