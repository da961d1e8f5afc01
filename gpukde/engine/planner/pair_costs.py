"""The cost model: how long each way of summing would take, judged from small samples. Times are nanoseconds."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import NEIGHBOURS, TILE, UNITS
from gpukde.backend.records import GAUSSIAN
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.window import whiten
from gpukde.engine.pairs.sums import PairMethod
from gpukde.engine.products.operands import ProductMethod

# Float32 holds the scales of factors up to this, and down to its inverse.
_FLOAT32_FACTOR = 1e6
# About the relative error that its bound allows for, for each squared bandwidth of distance.
_FLOAT32_DRIFT = 3e-7
# Locations that are farther than so many bandwidths from dense points need ever fewer of them.
_AMONG_REACH = 5
# From so many dimensions on, tiles are loose: so many times as wide as a sampled neighbour is far, and with the points
# that matter spread over so many times the tiles that they would fill.
_MANY_AXES, _TILE_WIDTH, _REDONE_SPREAD = 16, 1.5, 32
# On a CPU, a tile of so many axes has outgrown the first cache, and its pairs take twice as long. In the fallback,
# they take so many times longer.
_CACHED_AXES, _UNCACHED_FALLBACK = 256, 4
# The share of such tiles that float32 is taken to redo, until a probe has looked.
_USUALLY_REDONE = 0.25
# In few dimensions, a pair of the exponential kernel takes so many times as long: in float32, and in float64.
_ROOTED = 3.0, 2.0
# An order of a sample in which its first eighth is a sample too.
_INTERLEAVED = np.arange(tuning.PROBE_POINTS).reshape(-1, 8).T.ravel()


class Probe(NamedTuple):
    """Samples of the points and the locations, raw, and what they show. Lengths are in bandwidths.

    For each sampled location, `distances` is to the nearest sampled point, and `needed` estimates how many of
    all the points matter to it.
    """

    points: NDArray
    # The same points, whitened, as (d, count).
    columns: NDArray
    locations: NDArray
    distances: NDArray
    needed: NDArray
    # A point in the middle of the point set, about the largest sum anywhere, and the point set's typical width.
    middle: NDArray
    peak: float
    width: float
    # Whether float32's error bound would send much of the work to the float64 fallback.
    too_coarse: bool
    # In many dimensions: the share of the tiles whose boxes cannot rule them out, and of those that float32 redoes.
    overlapping: float = 0.0
    redone: float = 0.0


def sampled_points(job: Job, point_set: PointSet, size: int, targets: Targets, count: int) -> NDArray:
    """About so many of them, on the host. A sample of `count` targets comes in the same wait."""
    whole = job.points.is_narrow and point_set.key == point_set.sign
    chunks = job.points.pieces(job.backend, point_set.sign) if whole else point_set.chunks()
    # Each chunk is sampled from another start, or chunks that repeat each other would all give the same points.
    n = point_set.listed or point_set.n
    shares = ((chunk.x[k % len(chunk.x) :], -(-size * len(chunk.x) // n)) for k, chunk in enumerate(chunks))
    return np.concatenate(targets.sample_beside(shares, count), dtype=np.float64)


def _survey_sample(job: Job, point_set: PointSet, targets: Targets) -> tuple[NDArray, NDArray, NDArray, float, float]:
    size, host = tuning.PROBE_POINTS, registry.host(job.backend)
    x = sampled_points(job, point_set, size, targets, tuning.PROBE_LOCATIONS)
    x = x.take(_INTERLEAVED if len(x) == size else _INTERLEAVED * len(x) // size, axis=0)
    z = whiten(job, x, job.whitening.origin)
    columns, few = np.ascontiguousarray(z.T), tuning.PROBE_LOCATIONS
    sums = host.probe(columns, z[: size // 8 : size // 8 // few], 0.0).gaussian_sum
    lower, median, upper = np.sort(columns[:, : size // 4])[:, size // 16 :: size // 16].T
    width = math.exp(np.log(2 * (upper - lower) + 1e-3).sum() / len(median))
    middle = x[np.abs(columns - median[:, None]).max(axis=0).argmin()]
    return x, columns, middle, float(sums.max()) * point_set.weight / size, width


def squared_margin(job: Job) -> float:
    """The squared bandwidths, beyond those to its nearest point, within which points matter to a location."""
    return float(job.spec.squared_reach(math.log2(10 / job.budget.tolerance))) / UNITS**2


def _share_beyond_nearest(job: Job, point_set: PointSet, columns: NDArray, z: NDArray) -> NDArray:
    """The share of the points that matter to each location, if the kernel falls as slowly in its tail as near by."""
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.zeros((len(z), columns.shape[1]))
        for places, column in zip(z.T, columns, strict=True):
            gaps = np.subtract.outer(places, column)
            squares += np.square(gaps, out=gaps)
    to_floor = math.sqrt(job.spec.squared_reach(math.log2(point_set.weight) - job.budget.log2_floor)) / UNITS
    reach = np.minimum(np.sqrt(squares.min(axis=1)) + math.sqrt(squared_margin(job)), to_floor)
    # A few sampled points in a thin tail stand for hardly any others.
    return (
        np.maximum(np.count_nonzero(squares < np.square(reach.clip(max=1e150))[:, None], axis=1) - 4, 0)
        / columns.shape[1]
    )


def probe(job: Job, point_set: PointSet, targets: Targets) -> Probe:
    x, columns, middle, peak, width = job.prepared(
        point_set.key, "sample", lambda: _survey_sample(job, point_set, targets)
    )
    d, tolerance, host = job.points.d, job.budget.tolerance, registry.host(job.backend)
    locations = targets.sample(tuning.PROBE_LOCATIONS)
    z = whiten(job, locations, job.whitening.origin)
    margin = squared_margin(job)
    nearest, count, count_of_few, _, neighbours = host.probe(columns, z, margin)
    # In a tail, more points bring the nearest one closer instead of adding to those that matter.
    sparse = count < np.where(nearest < 1, 8, 32)
    growth = math.log(max(1, count.dot(sparse) / max(1, count_of_few.dot(sparse)))) / math.log(8)
    needed = count * (point_set.n / len(x)) ** np.where(sparse, min(growth, 1), 1)
    # Among sampled points that lie far apart, judge by their density, as far as they are on all sides.
    farther = neighbours.clip(margin, 1e300)
    around = np.square(1 - np.minimum(nearest / farther, 1) ** (d / 2))
    needed = np.maximum(needed, point_set.n / len(x) * NEIGHBOURS * (margin / farther) ** (d / 2) * around)
    needed *= (around > 0.1) | (
        nearest < 2 * math.log(2) * (math.log2(point_set.weight) - job.budget.log2_floor) + margin
    )
    if job.spec.fits_mixture and d <= 3:
        needed = np.maximum(needed, point_set.n * _share_beyond_nearest(job, point_set, columns, z))

    heavy = overlapping = 0.0
    if d > 3 and (drift := 2.0**-24 * (d + 6) * 2.5 * float(np.median(nearest))) > tolerance:
        heavy = float(np.median(host.probe(columns, z, 2 * math.log(drift / tolerance) + 2).near))
    if d >= _MANY_AXES:
        # A tile is about as wide as the distance to a few sampled points.
        reach = np.median((np.sqrt(nearest + margin) + _TILE_WIDTH * np.sqrt(neighbours)) ** 2 - nearest)
        overlapping = float(host.probe(columns, z[::4], float(reach)).near.mean()) / len(x)
    redone = min(_REDONE_SPREAD * heavy / len(x), 0.5) * (d >= _MANY_AXES)
    too_coarse = heavy > tuning.REDONE_SAMPLE
    return Probe(x, columns, locations, np.sqrt(nearest), needed, middle, peak, width, too_coarse, overlapping, redone)


@functools.cache
def _for_card(rate: tuning.Rates, float64_cost: float) -> tuning.Rates:
    shares = tuning.FLOAT64_SHARES.items()
    return rate._replace(**{name: getattr(rate, name) * max(1, share * float64_cost) for name, share in shares})


def rates(job: Job) -> tuning.Rates:
    return tuning.CPU if job.backend.device is None else _for_card(tuning.GPU, job.backend.float64_cost)


class PairCost(NamedTuple):
    """`setup` is for the points, and `each` for all locations, shared out among the sampled ones.

    Where the pairs `among` the points are counted from their side, `each` leaves those out.
    If there is a `product`, it goes first, and the `total` is its own.
    """

    method: PairMethod
    setup: float
    each: NDArray | float
    total: float
    product: ProductMethod | None = None
    among: float = 0.0

    def start_beyond(self, certified: Any, share: Any) -> Any:
        """What the points cost, if a `share` of the locations is left by a lattice that is `certified` so far."""
        return np.sqrt(share) * (self.setup + self.among * np.minimum(_AMONG_REACH / (certified + 1e-9), 1))


def visited_points(job: Job, n: int, m: int, seen: Probe) -> NDArray:
    """How many points pruned pairs visit for each sampled location: whole tiles, for whole groups of locations."""
    d, cut = job.points.d, math.sqrt(squared_margin(job))
    padding = seen.width * ((TILE / n) ** (1 / d) + (TILE / m) ** (1 / d)) / 2
    visited = seen.needed * (1 + min(padding / cut, 1)) ** min(d, 3) + (2 + 2 ** min(d, 4)) * TILE * (seen.needed > 0)
    return np.minimum(np.maximum(visited, seen.overlapping * n), n)


def _redone_points(job: Job, n: int, seen: Probe) -> NDArray:
    """How many points the fallback redoes for each sampled location, in up to 3-D.

    Float32's bound grows with the squared distance. So it fails in the tails, and where the points are so thin that a
    tile is a few bandwidths wide.
    """
    d, reach = job.points.d, math.sqrt(job.budget.tolerance / _FLOAT32_DRIFT)
    in_wide_tiles = np.minimum(3 * seen.needed, min(7 * d * TILE, n / 16)) * (seen.needed < 20 * (32 / reach) ** d)
    return np.maximum(seen.needed * (seen.distances > reach), in_wide_tiles)


def packing_cost(job: Job) -> float:
    """Of whitening one row into a tile."""
    return rates(job).pack * (job.points.d + 2 + job.whitening.matrix.size / 16) / job.backend.power


def ordering(job: Job, count: int, loss: float) -> tuple[float, int]:
    """The cost and the size of the best sample for a tree. Tiles from a sample are looser, which costs `loss`."""
    descending = count * rates(job).order / job.backend.power
    if job.backend.device is not None:
        return descending, count
    costs = []
    for size in tuning.SAMPLE_SIZES:
        rest = descending + loss * (count / size / 16) ** 0.25 if size < count else 0
        costs.append((tuning.TREE * min(size, count) / min(2, job.backend.threads) + rest, size))
    return min(costs)


def pair_cost(job: Job, n: int, m: int, seen: Probe | None, prune: bool | None) -> PairCost:
    """The best way to sum `n` points at `m` locations by pairs. `prune` of None leaves that open."""
    d, rate, power = job.points.d, rates(job), job.backend.power
    packing, spec, moments = packing_cost(job), job.spec, job.spec.moments
    fallback = rate.fallback * (d + 12) / power
    if not spec.is_plain:
        fallback += rate.fallback * (6 + (0 if moments is None else 2 * moments.hermites.size)) / power
    # The fallback reads every tile anew for each location.
    uncached = min(d / _CACHED_AXES, 1) if d >= _MANY_AXES and job.backend.device is None else 0
    in_float32, in_float64 = _ROOTED if spec.fits_mixture and d <= 3 else (1, 1)
    each: NDArray | float = m * (packing + max(n, TILE) * fallback * (in_float64 + _UNCACHED_FALLBACK * uncached))
    plain = PairCost(PairMethod(None, bool(prune)), n * packing, each, rate.latency + n * packing + float(each))
    if plain.total < 4 * rate.latency:
        return plain

    visited: NDArray | float = float(n)
    typical = float(n)
    if seen is not None and prune is not False:
        visited = visited_points(job, n, m, seen)
        typical = float(visited.sum()) / len(visited)
    if prune is None:
        # In few dimensions, boxes rule out more of a few tiles than `visited_points` allows for.
        fewest = typical if seen is None or d > 3 else min(typical, 2 * float(seen.needed.sum()) / len(seen.needed))
        prune = not spec.is_gaussian or (seen is not None and fewest < tuning.PRUNED_SHARE * n)
        visited, typical = (visited, typical) if prune else (float(n), n)
    single = job.budget.tolerance >= tuning.FLOAT32_LEAST_RTOL and n >= tuning.FLOAT32_LEAST_POINTS
    if spec.profile == GAUSSIAN:
        single &= not spec.is_fallback and not (seen and seen.too_coarse)
    else:
        single &= not spec.is_fallback and d <= tuning.FLOAT32_MOST_DIMENSIONS
    single &= max(spec.factor_range[1], 1 / spec.factor_range[0]) <= _FLOAT32_FACTOR
    term = spec.term(d, "float32" if single else "float64")
    pair = fallback if spec.is_fallback else rate.pair * (d + 10) * (1 if single else rate.float64) / power
    pair *= in_float32 if single else in_float64
    if d >= _MANY_AXES and not spec.is_fallback:
        pair *= 1 + uncached / (1 if single else rate.float64)
        pair += single * fallback * (seen.redone if seen else _USUALLY_REDONE)

    if single and seen is not None and d <= 3 and spec.profile == GAUSSIAN:
        visited = visited + _redone_points(job, n, seen) * fallback / pair
        typical = float(visited.mean())

    loss = m * pair * (prune * 32 * TILE + 0.15 * typical)
    sorting, size = ordering(job, n, loss)
    targets_sorting, targets_size = ordering(job, m, loss / 3) if prune or d > 3 else (0.0, 0)
    setup = sorting + 2 * n * packing
    # What a location costs besides its pairs, in tiles of the fallback.
    tiles = 2 + prune * (1 if d <= 3 else 4)
    besides, visit = targets_sorting + m * (packing + fallback * TILE * tiles), m * pair * (1 + 0.2 * prune)
    total = 4 * rate.latency + setup + besides + visit * typical
    tiled = PairCost(PairMethod(term, prune, size, targets_size), setup, besides + visit * visited, total)
    return plain if plain.total < tiled.total else tiled


def culling_cost(job: Job, n: int) -> float:
    """The part of it that does not grow with the `n` points. Few points are never culled."""
    return (n >= tuning.LEAST_CULLED) * tuning.CULLING_CELLS[job.points.d] ** (job.points.d + 1) * tuning.CULLING_TERM


def worth_culling(job: Job, n: int, m: int) -> bool:
    """Whether every pair of `n` points and `m` locations would take longer than finding the points that matter."""
    return 0 < culling_cost(job, n) < pair_cost(job, n, m, None, None).total
