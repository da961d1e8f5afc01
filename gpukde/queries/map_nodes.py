"""A `Grid` on a sphere, through regular nodes. Lengths are in bandwidths.

To the engine, such a grid is scattered locations with one axis more. But a Gaussian is the blur of two narrower ones.
The operator sums the first at regular nodes, in space or in time, and matrices take those sums to the grid. Values that
are too small for that go back to the operator. docs/maps.md gives the method.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import BAND, NEGATIVE, UNITS
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Band
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY, make_whitening
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.job import Targets
from gpukde.engine.planner import routes
from gpukde.engine.planner.choice import choose
from gpukde.engine.points import Points
from gpukde.engine.request import Request
from gpukde.engine.tables import GridTable, Table, scattered_rows
from gpukde.interop.coordinates import DEGREE, Coordinates
from gpukde.interop.tables import ChangedTable, stored, table_of, worked_out
from gpukde.model.estimate import Model
from gpukde.model.zones import Zone, Zones, node_spacing, widening

# Shares of the tolerance. The sums at the nodes have most, so that they can be in float32. The matrices have two small
# ones, because their error is measured on a sample, and the floor has one.
_FIRST, _SMALL = 0.7, 0.08
# The nodes serve locations that have a point of mean weight within this distance.
_SERVED = 6.0
# A zone is of no use if it cannot serve values down to this share of all the weight.
_USEFUL = 1e-6
# The most nodes, or numbers in any other array, and the usual numbers in a block of work.
_MOST_NODES, _BLOCK = 1 << 25, 1 << 21


class MapNodes(NamedTuple):
    """A route that starts with the `first` request, at nodes. `fill` takes it, and puts the results in a flat array."""

    first: Request
    nanoseconds: float
    fill: Callable[[Array], None]


class _Map:
    """A request at a `grid` in degrees and then in the engine's coordinates, and what the two routes share.

    The sums may be off by `floor`, as they are if each term is off by `term_floor`.
    """

    def __init__(self, model: Model, request: Request, grid: GridTable) -> None:
        self.model, self.grid, self.backend, self.error = model, grid, model.sample.backend, _SMALL * request.rtol
        self.sphere = Coordinates(sphere=model.sample.coordinates.sphere)
        self.std = UNITS / request.whitening.matrix[:, 0]
        self.request, domain = request._replace(locations=self.sphere.engine_table(grid, "grid")), request.domain
        # The most that the points add up to, with their images.
        self.weight = sum(points.weight for points in request.point_sets(self.backend))
        self.weight *= math.prod(2 + 3 * self.std[k] / domain.length(k) for k in domain.axes) if domain else 1
        floor = self.error * self.weight * math.exp(-(_SERVED**2) / 2) / request.points.n
        bits = -math.inf if request.log or not request.atol else math.log2(request.atol) - 2 - request.log2_scale
        # An atol that is not far under the floor takes its place, and then there are no tails.
        self.has_tails = bits < math.log2(floor) - 10
        self.floor = floor if self.has_tails else 2 ** min(bits, math.log2(_USEFUL * self.error * self.weight))
        self.term_floor = self.floor / self.weight / 4

    def cost(self, request: Request, at: Table, m: int) -> float:
        """The planner's time for `m` locations like those `at`."""

        def plan(backend: Backend) -> float:
            job = request.job(backend)
            targets = Targets(backend, at if isinstance(at, GridTable) else at.rows(backend, 0, at.n))
            return sum(choose(job, each, targets, m, "auto", True).nanoseconds for each in request.point_sets(backend))

        return self.model.sample.fastest(plan, request, dry=True)

    def direct_cost(self, share: float = 1) -> float:
        """Of a share of the grid, without nodes."""
        few = self.sphere.to_engine(self.grid.sample(scattered_rows(self.grid.n, tuning.PROBE_LOCATIONS)))
        return self.cost(self.request, table_of(few), math.ceil(share * self.grid.n))

    def first(self, points: Points, std: NDArray, gain: float) -> Request:
        """For the sums at nodes whose weights in a result add up to at most `gain`."""
        request = self.request._replace(points=points, whitening=make_whitening(points.box, std, None), lasting=False)
        return request._replace(log2_scale=0.0, log=False, rtol=_FIRST * request.rtol, atol=self.floor / gain / 2)

    def finished(self, sums: Array, term_floor: float = 0.0) -> Array:
        """As results, with NaN where they are too small to be sure of. The terms may have missed their floor."""
        backend, request = self.backend, self.request
        if self.has_tails or term_floor > self.term_floor:
            least = self.floor * max(term_floor / self.term_floor, 1) / self.error
            backend.xp.copyto(sums, math.nan, where=abs(sums) < least)
        elif NEGATIVE not in request.points.counts:
            # Some of the matrices' entries are negative.
            backend.xp.maximum(sums, 0.0, out=sums)
        flat = backend.upload(sums.reshape(-1))
        backend.finish(flat, backend.zeros((sums.size,)), None, request.log2_scale, LEAST_DENSITY, request.log)
        return backend.array(flat).reshape(sums.shape)

    def fill_rest(self, out: Array) -> None:
        """Have the operator sum what is NaN. So far from the points, float32 would have to redo most of its tiles."""
        request = self.request._replace(first=False, rtol=min(self.request.rtol, tuning.FLOAT32_LEAST_RTOL))
        backend, xp = self.backend, self.backend.xp
        for start in range(0, len(out), step := 2 * tuning.BATCH_ROWS):
            if len(left := xp.flatnonzero(xp.isnan(part := out[start : start + step]))):
                rows = table_of(backend.array(self.grid.nodes(backend, start, backend.upload(left.astype(np.int32)))))
                part[left] = self.model.values(request._replace(locations=self.sphere.engine_table(rows, "grid")))


def _flattened(radius: float, middle: float, z: Array) -> Array:
    """The engine's rows as y, any further columns, and x from the meridian `middle`. What is not finite stays so."""
    xp, cos, sin = namespace(z), math.cos(middle), math.sin(middle)
    with np.errstate(invalid="ignore"):
        east, ahead = z[:, 1] * cos - z[:, 0] * sin, z[:, 0] * cos + z[:, 1] * sin
        y = xp.arctan2(z[:, 2], xp.sqrt(east * east + ahead * ahead)) * radius + 0 * z[:, 2]
    return xp.column_stack([y, z[:, 3:], xp.arctan2(east, ahead) * radius])


def _band(backend: Backend, firsts: NDArray, matrices: NDArray) -> Band:
    """A block of outputs reads from each of `firsts` on. The blocks take the `matrices`, of (nodes, BAND), in turn."""
    (count, length, _), firsts = matrices.shape, firsts.ravel()
    blocks = np.column_stack([firsts, firsts + length, np.arange(len(firsts)) % count * length]).astype(np.int64)
    return Band(BAND * len(firsts), backend.upload(blocks), backend.upload(matrices.reshape(-1, BAND).copy()))


class _InSpace:
    """Nodes in longitude and latitude, where the sum is flat. `model/zones.py` has the mathematics, and says what x is.

    The grid's columns lie at `x`, in a row for each block of a band. There are `width` nodes in x, from `low` on.
    """

    def __init__(self, job: _Map) -> None:
        self.job, self.radius = job, cast(float, job.sphere.sphere) / job.std[0]
        self.zones = Zones(job.grid.axes[1] * DEGREE * self.radius, self.radius, job.error, job.term_floor)
        longitudes = np.unwrap(job.grid.axes[0] % 360, period=360)
        self.layers = math.prod(map(len, job.grid.axes[2:]))
        self.middle = (longitudes.min() + longitudes.max()) / 2
        x, step = (longitudes - self.middle) * DEGREE * self.radius, self.zones.x_step
        padded, pitch = np.pad(x, (0, -len(x) % BAND), "edge"), (x[-1] - x[0]) / max(len(x) - 1, 1)
        even, span = x[0] + pitch * np.arange(len(padded)), abs(pitch) * BAND
        # If each block spans the same whole number of nodes, one matrix serves them all.
        self.is_even = span > 3 * step and abs(even[: len(x)] - x).max() < job.error / 100
        self.x = (even if self.is_even else padded).reshape(-1, BAND)
        self.step, self.span = span / math.ceil(span / step) if self.is_even else step, np.ptp(self.x, axis=1).max()
        margin = max(map(self.zones.window, self.zones.all), default=0) + 3 * self.step
        self.low = self.x.min() - margin
        self.width = math.ceil((self.x.min(axis=1).max() + self.span + margin - self.low) / self.step)

    def _length(self, zone: Zone) -> int:
        """How many nodes in x a block of columns reads."""
        return math.ceil((self.span + 2 * self.zones.window(zone)) / self.step) + 2

    def _left_out(self, zones: list[Zone]) -> float:
        """The share of the grid's rows that are in none of the zones."""
        return 1 - sum(len(zone.y) for zone in zones) / len(self.job.grid.axes[1])

    def _cost(self, zones: list[Zone], direct: float) -> float:
        """Of all but the sums at the nodes."""
        total = self.job.direct_cost(left) if (left := self._left_out(zones)) else routes.MAP_TAILS * direct
        for zone in zones:
            count, lines, along = len(zone.variances), len(zone.y) * self.layers, self._length(zone) * self.x.size
            products = count * lines * (len(zone.nodes) * self.width + along)
            entries = count * along / (len(self.x) if self.is_even else 1)
            if max(entries, count * len(zone.y) * self.width) > _MOST_NODES:
                return math.inf
            total += routes.map_zone_cost(self.job.backend, products, entries, lines * self.x.size)
        return total

    def _first(self, nodes: range) -> Request:
        job, zones, given, turn = self.job, self.zones, self.job.request.points, 2 * math.pi * self.radius
        table = ChangedTable(given.table, partial(_flattened, self.radius, self.middle * DEGREE), given.d - 1)
        points = job.model.sample.beside_data(
            lambda backend: Points(worked_out(table, backend), given.weights, backend)
        )
        axes = np.array(nodes) * zones.y_step, *job.grid.axes[2:], self.low + np.arange(self.width) * self.step
        std = np.array([math.sqrt(zones.y_variance), *job.std[3:], math.sqrt(zones.x_variance)])
        gain = 2 * math.sqrt(max(zone.variances.max() for zone in zones.all)) / std[0] / std[-1]
        domain = Domain(*(walls := np.outer([-np.inf, np.inf, 0], np.ones(points.d))))
        if job.request.domain:
            walls[:, 1:-1] = np.array(job.request.domain)[:, 3:]
        if abs(self.x).max() + max(zone.reach for zone in zones.all) > turn / 2:
            walls[:, -1] = -turn / 2, turn / 2, turn
        locations = GridTable(axes, tuple(range(points.d)))
        return job.first(points, std, gain)._replace(locations=locations, domain=domain if domain.axes else None)

    def plan(self, direct: float, limit: float) -> MapNodes | None:
        """If it should take under `limit`. Each step is dearer than the last."""
        if not (zones := self.zones.all) or (rest := self._cost(zones, direct)) > limit:
            return None
        nodes = range(min(zone.nodes.start for zone in zones), max(zone.nodes.stop for zone in zones))
        size = len(nodes) * self.layers * self.width
        least = routes.least_map_cost(self.job.backend, self.job.request.points.n, size)
        if size > _MOST_NODES or least + rest > limit:
            return None
        first = self._first(nodes)
        if (flat := self.job.cost(first, first.locations, size)) + rest > limit:
            return None
        fits = [(zone, *fit) for zone in zones if (fit := self.zones.fit(zone))[1] < _USEFUL * self.job.error]
        if len(fits) < len(zones) and flat + (rest := self._cost([fit[0] for fit in fits], direct)) > limit:
            return None
        return MapNodes(first, flat + rest, partial(self._fill, first, nodes, fits))

    def _along(self, zone: Zone) -> tuple[NDArray, NDArray]:
        """Each block's first node in x, and the matrices of (nodes x Gaussians, BAND) that the blocks take in turn."""
        starts = (self.x.min(axis=1) - self.zones.window(zone) - self.low) // self.step
        if self.is_even:
            starts = starts[0] + np.rint((self.x[:, 0] - self.x[0, 0]) / self.step)
        blocks = slice(1 if self.is_even else None)
        places = self.low + (starts[blocks, None] + np.arange(self._length(zone))) * self.step
        matrices = self.zones.along(zone, places[:, :, None] - self.x[blocks, None], self.step)
        return starts, matrices.reshape(len(places), -1, BAND)

    def _fill(self, first: Request, nodes: range, fits: list[tuple[Zone, NDArray, float]], out: Array) -> None:
        job, backend, xp, width = self.job, self.job.backend, self.job.backend.xp, self.width
        sums = job.model.values(first).reshape(len(nodes), self.layers, width)
        # Bands skip zeros.
        xp.copyto(sums, 0.0, where=abs(sums) < first.atol)
        if self._left_out([fit[0] for fit in fits]):
            out[:] = math.nan
        values = out.reshape(len(job.grid.axes[0]), -1, self.layers)
        for zone, weights, floor in fits:
            (_, count, rows), (starts, matrices) = weights.shape, self._along(zone)
            blocks = np.pad(weights.reshape(len(weights), -1), ((0, 0), (0, -count * rows % BAND)))
            blocks = blocks.reshape(len(weights), -1, BAND).swapaxes(0, 1)
            across = _band(backend, np.zeros(len(blocks)), blocks)._replace(outputs=count * rows)
            read = sums[zone.nodes.start - nodes.start : zone.nodes.stop - nodes.start]
            for start in range(0, self.layers, step := max(1, _BLOCK // (rows * max(width * count, self.x.size)))):
                part = xp.ascontiguousarray(read[:, start : start + step])
                along = _band(backend, count * (width * np.arange(part.shape[1])[:, None] + starts), matrices)
                # From (y, layer, x) to (layer, x, Gaussian, row), and on to (row, layer, column).
                part = backend.lattice.band(backend.upload(part.reshape(len(part), -1)), across)
                part = backend.array(backend.lattice.band(part.reshape(part.size // rows, rows), along))
                part = job.finished(part, floor).reshape(rows, -1, self.x.size)
                values[:, zone.rows, start : start + step] = part[:, :, : len(values)].transpose(2, 0, 1)
        job.fill_rest(out)


def _in_time(job: _Map) -> MapNodes | None:
    """Nodes along the one further column, if the grid is finer than they are. Their sums may go through space's."""
    request, std, step = job.request, job.std[3], node_spacing(job.error, 0.5)
    times, far = job.grid.axes[2] / std, math.sqrt(2 * math.log(4 / job.term_floor))
    if not abs(times).max() * far * 2.0**-50 < job.error:
        return None
    margin, places = math.ceil(far * math.sqrt(0.5) / step), job.grid.n // len(times)
    nodes = step * np.unique(np.unique(np.rint(times / step))[:, None] + np.arange(-margin, margin + 1))
    # The nodes that count lie about midway between a point and a location.
    low, high = (request.points.box[:, 3] / std + [times.min(), times.max()]) / 2
    nodes = nodes[abs(nodes - (low + high) / 2) < (high - low) / 2 + math.sqrt(math.log(2 / job.error) / 2) + step]
    if not 0 < len(nodes) < len(times) or max(places, len(times)) * len(nodes) > _MOST_NODES:
        return None
    first = job.first(request.points, job.std * [1, 1, 1, math.sqrt(0.5)], 2.0)
    inner = _Map(job.model, first, GridTable((*job.grid.axes[:2], nodes * std), (0, 1, 2)))
    in_space = _InSpace(inner).plan(cost := inner.direct_cost(), tuning.LATER_GAIN * cost)

    def fill(out: Array) -> None:
        xp = job.backend.xp
        if in_space:
            in_space.fill(sums := xp.empty(inner.grid.n))
        else:
            sums = job.model.values(inner.request)
        sums, blur = sums.reshape(places, -1), xp.asarray(widening(nodes[:, None] - times, step, 0.5))
        for start in range(0, places, rows := max(1, _BLOCK // len(times))):
            out.reshape(places, -1)[start : start + rows] = job.finished(sums[start : start + rows] @ blur)
        job.fill_rest(out)

    rest = routes.map_time_cost(job.backend, job.grid.n, len(nodes))
    first, cost = (in_space.first, in_space.nanoseconds) if in_space else (inner.request, cost)
    return MapNodes(first, cost + rest, fill)


def is_map(model: Model, locations: Table) -> bool:
    """Whether the locations are a grid on a sphere, and the kernels a Gaussian of one width with one weight each."""
    sample, is_plain = model.sample, model.spec.is_plain and model.payload is None and model.neighbors is None
    is_grid = isinstance(stored(locations), GridTable)
    return is_grid and is_plain and sample.coordinates.sphere is not None and not sample.data.table.lazy


def plan_map(model: Model, request: Request) -> MapNodes | None:
    """The nodes, if the request is for a map and they are faster than the engine alone."""
    if not is_map(model, request.locations) or request.method != "auto":
        return None
    given, radius = stored(request.locations), cast(float, model.sample.coordinates.sphere) / model.bandwidth.std[0]
    shape = [len(axis) for axis in given.axes[2:]]
    # On a sphere of very many bandwidths, places are rounded by more than the nodes may be off.
    is_precise = 1 < radius < _SMALL * request.rtol * 2.0**46
    if not (is_precise and routes.nodes_may_pay(request.points.n, given.n) and math.prod(shape) < tuning.BATCH_ROWS):
        return None
    layers = request.locations.rows(registry.cpu(1), 0, math.prod(shape))
    further = (layers[:: math.prod(shape[k + 1 :]), 3 + k][:size].copy() for k, size in enumerate(shape))
    if not (grid := GridTable((*given.axes[:2], *further), given.columns)).is_finite():
        return None
    job = _Map(model, request, grid)
    limit = tuning.LATER_GAIN * (direct := job.direct_cost())
    in_time = _in_time(job) if grid.d == 3 and request.domain is None else None
    if in_time and in_time.nanoseconds < direct:
        return _InSpace(job).plan(direct, min(in_time.nanoseconds / tuning.LATER_GAIN, limit)) or in_time
    return _InSpace(job).plan(direct, limit)
