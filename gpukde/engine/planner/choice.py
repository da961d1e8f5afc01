"""Picks the method for each stage of a job."""

from typing import Any, NamedTuple

import numpy as np

from gpukde.backend.products import Format
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.pairs.sums import PairMethod
from gpukde.engine.planner.brick_costs import brick_cost
from gpukde.engine.planner.lattice_costs import LatticeCost, lattice_cost
from gpukde.engine.planner.mixture_costs import mixture_cost
from gpukde.engine.planner.pair_costs import PairCost, Probe, pair_cost, probe, rates
from gpukde.engine.planner.product_costs import product_cost
from gpukde.engine.planner.strip_costs import strip_cost
from gpukde.engine.planner.sweep_costs import sweep_cost
from gpukde.engine.planner.winnow_costs import winnowing_or
from gpukde.engine.products.tuning import UNPROBED_PRODUCT
from gpukde.engine.request import LATTICE_DIMENSIONS

# Locations within so many bandwidths of a wall need its image. It takes so many latencies to start on one.
_WALL_REACH, _IMAGE_LATENCIES = 4, 6
# Above 1-D a lattice seldom passes everywhere. It takes about so long to plan for what it leaves, and to start on that.
_NEXT_LATENCIES = 12


class Choice(NamedTuple):
    """The best pairs and the best lattice, if one was considered, and whether the lattice won."""

    pairs: PairCost
    lattice: LatticeCost | None
    by_lattice: bool

    @property
    def stage(self) -> Any:
        """The method of the lattice, the strips or the mixture that goes before pairs, or None."""
        return self.lattice.method if self.lattice and self.by_lattice else None

    @property
    def nanoseconds(self) -> float:
        return self.lattice.total if self.lattice and self.by_lattice else self.pairs.total


def _brief(job: Job) -> float:
    """Pairs that take less time are not worth a look at the points."""
    # A look costs more in many dimensions, and a lattice more for each moment.
    effort = max(job.points.d / 4, 1 if job.spec.moments is None else 1 + len(job.spec.moments.hermites) / 2)
    return tuning.PROBE_LATENCIES * effort * rates(job).latency


def is_brief(job: Job, n: int, m: int) -> bool:
    return pair_cost(job, n, m, None, None).total < _brief(job)


def _with_images(job: Job, pairs: PairCost, seen: Probe) -> PairCost:
    """Pairs take the images beyond walls one by one, where a lattice folds them into its bands."""
    if job.walls is None:
        return pairs
    low, high, period = job.walls
    with np.errstate(over="ignore", invalid="ignore"):
        # Locations are wrapped into the period around the points.
        ends = job.points.box.mean(axis=0) + np.outer([-0.5, 0.5], period)
        low, high = np.where(period > 0, ends, [low, high])
        gaps = np.array([seen.locations - low, high - seen.locations]) * job.to_bandwidths.diagonal()
    # Locations that lay beyond a wall are now on it, and need no images.
    near = (gaps < _WALL_REACH) & (gaps > 0).all(axis=(0, 2))[:, None]
    times, images = (1 + near.sum(axis=0)).prod(axis=1), (1 + near.any(axis=1).sum(axis=0)).prod() - 1
    more = float(np.mean((times - 1) * pairs.each)) + images * _IMAGE_LATENCIES * rates(job).latency
    return pairs._replace(each=times * pairs.each, total=pairs.total + more)


def _instead_of(
    tiles: PairCost, job: Job, point_set: PointSet, targets: Targets, m: int, seen: Probe, first: bool, enough: float
) -> PairCost:
    """Winnowing, bricks or a sweep, if one is faster than `tiles`. The search ends at a time that is short `enough`."""
    best = tiles if first else winnowing_or(tiles, job, point_set, targets, seen)
    if best.method.winnows and best.total < enough:
        return best
    if bricks := brick_cost(job, point_set.n, targets, m, seen, tiles):
        best = bricks if first else winnowing_or(bricks, job, point_set, targets, seen)
    if sweep := sweep_cost(job, point_set, targets, m, best.total):
        return PairCost(PairMethod(None, True, sweeps=True), sweep, 0.0, sweep)
    return best


def choose(
    job: Job, point_set: PointSet, targets: Targets, m: int, method: str, first: bool, failed: Format | None = None
) -> Choice:
    """Plan for `m` locations like the targets. After the `first` stage, they are those that a lattice left, or a
    matrix product in the `failed` format."""
    prune = {"direct": False, "pruned": True}.get(method)
    pairs = pair_cost(job, point_set.n, m, None, prune)
    forced, brief = first and method == "lattice", _brief(job)
    product = product_cost(job, point_set, targets, m, prune, pairs, failed=failed) if first or failed else None
    if product and product.total < min(pairs.total, UNPROBED_PRODUCT * brief):
        return Choice(product, None, False)
    if not forced and pairs.total < brief:
        may_winnow = not first and prune is not False
        return Choice(winnowing_or(pairs, job, point_set, targets, None) if may_winnow else pairs, None, False)
    seen = probe(job, point_set, targets)
    pairs = pair_cost(job, point_set.n, m, seen, prune)
    if product and product.total < pairs.total:
        pairs = product
    if prune is not False:
        pairs = _instead_of(pairs, job, point_set, targets, m, seen, first, 3 * brief)
    if pairs.method.winnows and pairs.total < 3 * brief:
        return Choice(pairs, None, False)
    if prune is None and first and (strips := strip_cost(job, point_set, targets, m, seen, pairs)):
        return Choice(pairs, strips, strips.total < pairs.total)

    def price(term: Job) -> float:
        return choose(term, point_set, targets, m, "auto", term.spec.is_gaussian).nanoseconds

    if prune is None and first and not job.shared and (mixture := mixture_cost(job, point_set, m, seen, pairs, price)):
        return Choice(pairs, mixture, mixture.total < pairs.total)
    if prune is not None or job.points.d > LATTICE_DIMENSIONS or not job.spec.fits_lattice:
        return Choice(pairs, None, False)
    rival = _with_images(job, pairs, seen)
    lattice = lattice_cost(job, point_set, targets, m, seen, rival, first, forced)
    if forced and lattice is None:
        raise ValueError("method='lattice' does not fit the memory that is free. Use method='auto'.")
    # A GPU's lattices are priced with their next stage.
    next_stage = max(_NEXT_LATENCIES * rates(job).latency - rates(job).stage, 0) * (job.points.d > 1)
    limit = rival.total - next_stage if first else rival.total * tuning.LATER_GAIN
    return Choice(pairs, lattice, lattice is not None and (forced or lattice.total < limit))
