"""A map in time through regular nodes, where its grid is finer than they are. Lengths are in bandwidths.

The sum has four axes, so no lattice serves it. But a Gaussian is the blur of two narrower ones: the first takes the
points to the nodes, and the second takes those to the grid. docs/maps.md gives the method.
"""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.nodes import node_step
from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.records import GAUSSIAN
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.payload.columns import Payload
from gpukde.engine.planner import routes
from gpukde.engine.planner.explain import make_plan
from gpukde.engine.request import Request
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.coordinates import DEGREE, Coordinates
from gpukde.interop.tables import ChangedTable, stored, table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model

# The width of each Gaussian, and that of their product, which lies midway between a point and a location.
_HALF, _PRODUCT = math.sqrt(0.5), 0.5
# Shares of the tolerance. The first Gaussian has most, so that it can be summed in float32. Each of six other errors
# has a small one: the nodes' spacing, their ends, their layers, the second Gaussian, far terms, and rounding.
_FIRST, _SMALL = 0.7, 0.04
# The nodes serve locations that have a point of mean weight within this distance.
_SERVED = 6.0
_MOST_LAYERS, _MOST_NODES = 4, 1 << 25


class MapNodes(NamedTuple):
    """Nodes at every combination of `places` in space and `times`. `first` asks for the sums there.

    The places stand for those `volumes`, or if that is None, they are the grid's own. Terms that add up to at most
    `floor` may be missed.
    """

    first: Request
    places: NDArray
    volumes: NDArray | None
    times: NDArray
    step: float
    floor: float
    nanoseconds: float


def _near(axis: NDArray, step: float, margin: float) -> NDArray:
    """Which multiples of `step` lie within `margin` of the axis."""
    steps, nearest = math.ceil(margin / step), np.unique(np.rint(axis / step))
    return np.unique(nearest[:, None] + np.arange(-steps, steps + 1))


def _layers(radius: float, far: float, error: float) -> tuple[NDArray, NDArray] | None:
    """The radii and weights of the shortest Gauss-Hermite rule that serves the middle of every chord up to `far`."""
    middles = np.linspace(math.sqrt(radius**2 - (far / 2) ** 2), radius, 9)[:, None]
    for count in range(1, _MOST_LAYERS + 1):
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
        radii, weights = middles[4] + _PRODUCT * nodes, weights * np.exp(nodes**2 / 2) / weights.sum()
        if abs((radii / middles * np.exp(-(((radii - middles) / _PRODUCT) ** 2) / 2)) @ weights - 1).max() <= error:
            return radii, weights
    return None


def _on_unit_sphere(longitudes: NDArray, latitudes: NDArray) -> NDArray:
    places = GridTable((longitudes, latitudes), (0, 1))
    return Coordinates(sphere=1.0).to_engine(places.rows(registry.cpu(1), 0, places.n))


def _shells(
    grid: GridTable, radius: float, step: float, far: float, margin: float, error: float
) -> tuple[NDArray, NDArray] | None:
    """Places in layers around the sphere, and their volumes. None near a pole, or if the grid has fewer."""
    arc, farthest = 1.05 * margin / radius, float(abs(grid.axes[1]).max()) * DEGREE
    if arc > 0.25 or farthest + 1.5 * arc > math.pi / 2 or (layers := _layers(radius, far, error)) is None:
        return None
    radii, weights = layers
    north_step = step / radii.max()
    north = _near(grid.axes[1] * DEGREE, north_step, arc) * north_step
    east_step = 2 * math.pi / (count := math.ceil(2 * math.pi * np.cos(north).max() / north_step))
    east = np.unique(_near(grid.axes[0] % 360 * DEGREE, east_step, math.asin(arc / math.cos(farthest))) % count)
    if len(radii) * len(east) * len(north) > len(grid.axes[0]) * len(grid.axes[1]):
        return None
    directions = _on_unit_sphere(east * east_step / DEGREE, north / DEGREE)
    areas = np.tile(np.cos(north), len(east)) * east_step * north_step / (2 * math.pi * _PRODUCT**2)
    return np.multiply.outer(radii, directions).reshape(-1, 3), np.outer(weights * radii**2, areas).ravel()


def _times(request: Request, grid: GridTable) -> NDArray:
    """The grid's last axis, in the engine's coordinates."""
    return request.locations.rows(registry.cpu(1), 0, len(grid.axes[2]))[:, 3]


def _nodes(model: Model, request: Request, grid: GridTable, radius: float) -> MapNodes | None:
    """In space and time, or else in time alone. None if neither is coarser than the grid."""
    points, std, times = request.points, model.bandwidth.std, _times(request, grid)
    error, step = _SMALL * request.rtol, _HALF * node_step(3, 100 * _SMALL * request.rtol)
    # Terms from beyond `far` add up to at most the floor. Each other term lies within `reach` of its middle.
    far = math.sqrt(_SERVED**2 + 2 * math.log(3 * points.n / error))
    reach, floor = _PRODUCT * math.sqrt(2 * math.log(6 / error)), points.total * math.exp(-(far**2) / 2)
    if not (radius / std[0] + abs(times).max() / std[3]) * far * 2.0**-50 < error:
        return None
    nodes = _near(times / std[3], step, far / 2 + reach) * step
    low, high = (points.box[:, 3] + [times.min(), times.max()]) / 2 / std[3]
    nodes = nodes[(nodes >= low - reach - step) & (nodes <= high + reach + step)] * std[3]
    if shells := _shells(grid, radius / std[0], step, far, far / 2 + reach, error):
        places, volumes, widths = shells[0] * std[0], shells[1], std * _HALF
    elif len(nodes) < len(times):
        places, volumes, widths = _on_unit_sphere(*grid.axes[:2]) * radius, None, std * [1, 1, 1, _HALF]
    else:
        return None
    if not 0 < max(len(places), len(times)) * len(nodes) <= _MOST_NODES:
        return None

    def locate(x: Array) -> Array:
        xp = namespace(x)
        return xp.column_stack([xp.asarray(places).take(x[:, 0].astype(np.int64), axis=0), x[:, 1]])

    first = request._replace(
        whitening=make_model(model.sample, Bandwidth(widths), GAUSSIAN).whitening,
        log2_scale=0.0,
        locations=ChangedTable(GridTable((np.arange(float(len(places))), nodes), (0, 1)), locate, 4),
        log=False,
        rtol=_FIRST * request.rtol,
        atol=floor / 50,
        lasting=False,
    )
    second = routes.map_blur_cost(model.sample.backend, grid.n // len(times), len(nodes), len(times), bool(shells))
    return MapNodes(
        first, places, volumes, nodes, step, floor, 1e9 * make_plan(first, model.sample.backend).seconds + second
    )


def is_map_in_time(model: Model, locations: Table) -> bool:
    """Whether the locations are a grid on a sphere with one further column, and the kernels a Gaussian of one width."""
    is_grid = locations.d == 4 and isinstance(stored(locations), GridTable)
    return is_grid and model.sample.coordinates.sphere is not None and model.spec.is_plain


def plan_map(model: Model, request: Request) -> MapNodes | None:
    """The nodes, if the request is for a map in time and they are faster than its pairs."""
    if not is_map_in_time(model, request.locations) or request.method != "auto" or request.payload or request.domain:
        return None
    points, grid = request.points, stored(request.locations)
    if NEGATIVE in points.counts or not grid.is_finite() or not routes.nodes_may_pay(points.n, grid.n):
        return None
    nodes = _nodes(model, request, grid, cast(float, model.sample.coordinates.sphere))
    limit = tuning.LATER_GAIN * 1e9 * make_plan(request, model.sample.backend).seconds
    return nodes if nodes and nodes.nanoseconds < limit else None


def by_map_nodes(model: Model, request: Request, nodes: MapNodes, out: Array) -> None:
    """Fill `out` with what the request asks. Tails that lie under what the nodes resolve go to pairs."""
    sample, std, grid, error = model.sample, model.bandwidth.std, stored(request.locations), _SMALL * request.rtol
    backend, xp, times = sample.backend, sample.xp, _times(request, grid)
    sums = model.values(nodes.first).reshape(len(nodes.places), len(nodes.times))
    gaps = (nodes.times[:, None] - times) / (_HALF * std[3])
    blur = xp.asarray(np.exp(-np.minimum(gaps**2 / 2, 300)) * nodes.step / (math.sqrt(2 * math.pi) * _PRODUCT))
    places = Coordinates(sphere=sample.coordinates.sphere).engine_table(GridTable(grid.axes[:2], (0, 1)), "grid")
    if nodes.volumes is not None:
        masses = xp.where(sums > nodes.first.atol, sums * xp.asarray(nodes.volumes)[:, None], 0.0)
        rows = sample.with_rows(xp.asarray(nodes.places), None, normalize=False, rtol=error, atol=nodes.first.atol)
        payload = Payload.of(table_of(masses), rows.data.table, backend)
        second = make_model(rows, Bandwidth(std[:3] * _HALF), GAUSSIAN)._replace(log2_scale=0.0, payload=payload)
    for start in range(0, places.n, step := max(1, tuning.BATCH_ROWS // max(len(times), len(nodes.times)))):
        x = sample.read(places, start, stop := min(start + step, places.n))
        columns = sums[start:stop] if nodes.volumes is None else second.values(second.request(table_of(x), False))
        values = (columns @ blur).ravel()
        tails, shifts = xp.flatnonzero(values < 3 * nodes.floor / error), backend.zeros((len(values),))
        backend.finish(backend.upload(values), shifts, None, request.log2_scale, LEAST_DENSITY, request.log)
        if len(tails):
            at = xp.column_stack([x.take(tails // len(times), axis=0), xp.asarray(times)[tails % len(times)]])
            values[tails] = model.values(model.request(table_of(at), request.log))
        out[start * len(times) : stop * len(times)] = values
