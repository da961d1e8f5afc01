"""Chooses how to sum many columns: on a shared lattice, by shared pairs, or one by one. Times are nanoseconds."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpukde.backend.constants import CHANNEL_LANES, TILE
from gpukde.backend.protocol import Backend
from gpukde.engine import accuracy, tuning
from gpukde.engine.cache import chunk_rows
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.payload.columns import Payload
from gpukde.engine.payload.single import column_request, keeps_columns
from gpukde.engine.payload.stages import pair_rounding
from gpukde.engine.planner import payload_costs
from gpukde.engine.planner.choice import choose
from gpukde.engine.planner.lattice_costs import LatticeCost
from gpukde.engine.planner.pair_costs import probe, rates
from gpukde.engine.planner.product_costs import shared_product_cost
from gpukde.engine.products.operands import ProductMethod
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.engine.tables import scattered_rows

# The heights of kernels that share a block are within 2 to this power of 1.
_HEIGHTS = 150


class Sharing(NamedTuple):
    """How a block's channels share a stage: on a `lattice`, by a `product`, or else by pairs.

    A block has at most `width` channels. `tail` is the time of shared pairs at a location that the lattice leaves.
    """

    time: float
    width: int
    prune: bool
    lattice: LatticeCost | None = None
    tail: float = math.inf
    product: ProductMethod | None = None

    @property
    def name(self) -> str:
        return "a lattice" if self.lattice else "a matrix product" if self.product else "pairs"

    @property
    def sample_size(self) -> int:
        """For the CPU's trees. Only pruned pairs need more than an order that pleases a cache."""
        return tuning.SAMPLE_SIZES[0 if self.prune and not self.lattice else -1]


class PayloadChoice(NamedTuple):
    """What gives the time of the columns one by one, the ways of sharing that apply, and the one to take, if any."""

    alone: Callable[[], float]
    ways: tuple[Sharing, ...]
    shared: Sharing | None


def typical_column(payload: Payload) -> int:
    """One with about as many points as most."""
    counts = payload.counts
    return int(np.where(counts, np.abs(counts - counts.mean()), np.inf).argmin())


def _largest_point_set(request: Request, backend: Backend) -> PointSet:
    return max(request.point_sets(backend), key=lambda point_set: point_set.n)


def _time_alone(request: Request, payload: Payload, backend: Backend, targets: Targets) -> float:
    m, rate = request.locations.n, payload_costs.channel_rates(backend)
    single = column_request(request, payload, backend, typical_column(payload))
    scan = 0 if payload.is_sparse else 4 * payload.table.n * rate.entry
    time = payload.k * (rate.column + (scan + m * rate.value) / backend.power)
    if not single.points.n:
        return time
    choice = choose(single.job(backend), _largest_point_set(single, backend), targets, m, request.method, first=True)
    return time + choice.nanoseconds * int(np.count_nonzero([payload.positives, payload.negatives]))


def _share_apart(request: Request, payload: Payload, backend: Backend, targets: Targets, certified: float) -> float:
    """Judged by a few columns, the share of them that are too far from many locations for a lattice to serve."""
    used, apart = np.flatnonzero(payload.counts), []
    for column in used[scattered_rows(len(used), min(1 + len(used) // 8, 4))].tolist():
        single = column_request(request, payload, backend, column)
        seen = probe(single.job(backend), _largest_point_set(single, backend), targets)
        # A sample's points are a little farther away than all of them.
        apart.append(((seen.distances > certified + 2) & (seen.needed > 0)).mean() > tuning.MOST_REDONE)
    return float(np.mean(apart))


def _can_share(payload: Payload, job: Job) -> bool:
    points, tolerance = job.points, job.budget.tolerance
    return (
        bool((payload.fit & (payload.counts > 0)).any())
        and job.spec.caps is None
        and points.table.n <= chunk_rows(job.backend, points.d)
        and points.d * max(abs(math.log2(factor)) for factor in job.spec.factor_range) <= _HEIGHTS
        and pair_rounding(points.n) <= tolerance / 2
        and job.whitening.reach <= accuracy.tilted_limit(job.whitening, tolerance)
    )


def _ways(request: Request, payload: Payload, job: Job, targets: Targets, alone: Callable[[], float]) -> list[Sharing]:
    backend, m, n, most = job.backend, request.locations.n, request.points.n, payload_costs.most_numbers(job.backend)
    rate, latency, (point_set,) = payload_costs.channel_rates(backend), rates(job).latency, request.point_sets(backend)
    channels = payload.k + int(np.count_nonzero(payload.negatives))
    # What packing reads of one column, and so how many columns fit a block.
    read = tuning.SPARSE_COST * max(payload.counts.mean(), n / TILE) if payload.is_sparse else payload.table.n
    fitting = max(int(most // read), 1)
    common = ((n + m) * 2 * rates(job).order + channels * (read * rate.entry + m * rate.value)) / backend.power

    width = min(tuning.PAIR_WIDTH, fitting, channels)
    blocks, pair = -(-channels // width), payload_costs.pair_time(job, payload, width)
    is_long = n * m * blocks * pair > tuning.PROBE_LATENCIES * latency
    least = common + tuning.SHARED_LATENCIES * latency
    if is_long and tuning.SHARED_GAIN * alone() < least:
        return []
    seen = probe(job, point_set, targets) if is_long or request.method == "lattice" else None
    images, ways = payload_costs.count_images(request, payload, job), []
    if request.method != "lattice" and images <= tuning.SHARED_IMAGES:
        prune = {"direct": False, "pruned": True}.get(request.method, seen is not None)
        visited = payload_costs.visited_by_channels(job, min(m, most // width), seen) if prune and seen else n
        each = max(m, rate.group * backend.power) * visited * pair * math.sqrt(images)
        on_host = prune and backend.device is None
        setup = (least if seen else common) + on_host * tuning.TREE * (n + m) / min(2, backend.threads)
        ways.append(Sharing(setup + blocks * (each + 3 * images * latency), min(tuning.PAIR_WIDTH, fitting), prune))

    if cost := shared_product_cost(request, payload, job, point_set, targets, width):
        ways.append(Sharing(common + blocks * cost.total, width, False, product=cost.product))

    fits = request.method in ("auto", "lattice") and job.points.d <= LATTICE_DIMENSIONS and job.spec.fits_lattice
    if seen and fits and (found := payload_costs.shared_lattice_cost(request, payload, job, point_set, targets, seen)):
        lattice, width = found[0], min(found[1], fitting)
        blocks = -(-channels // width)
        time = least + blocks * (-(-channels // blocks // CHANNEL_LANES) * CHANNEL_LANES * lattice.total + 20 * latency)
        if time < alone() and blocks <= tuning.FEW_BLOCKS and lattice.certified < tuning.SHARED_FAR:
            time += alone() * _share_apart(request, payload, backend, targets, lattice.certified)
        tail = payload_costs.tail_time(job, payload) if images <= tuning.SHARED_IMAGES else math.inf
        ways.append(Sharing(time, width, True, lattice, tail))
    return ways


def choose_sharing(request: Request, payload: Payload, backend: Backend) -> PayloadChoice:
    """For a request with at least one location."""
    job, column = request.job(backend), payload_costs.channel_rates(backend).column
    _, targets = next(request.batches(backend, payload_costs.most_numbers(backend) // tuning.LATTICE_WIDTH))
    # Pricing a single column takes about as long as summing a small one, so it is done only if need be.
    alone = cache(partial(_time_alone, request, payload, backend, targets))
    shares = _can_share(payload, job) and not keeps_columns(request, payload)
    ways = _ways(request, payload, job, targets, alone) if shares else []
    best = min(ways, key=lambda way: way.time, default=None)
    pays = best and (best.time < payload.k * column or best.time < tuning.SHARED_GAIN * alone())
    return PayloadChoice(alone, tuple(ways), best if pays else None)
