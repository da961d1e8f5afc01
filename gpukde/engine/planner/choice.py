"""Picks the method for each stage of a job."""

from typing import Any, NamedTuple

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
    forced = first and method == "lattice"
    # A look at the points costs more in many dimensions, and a lattice more for each moment.
    effort = max(job.points.d / 4, 1 if job.spec.moments is None else 1 + len(job.spec.moments.hermites) / 2)
    brief = tuning.PROBE_LATENCIES * effort * rates(job).latency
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
    lattice = lattice_cost(job, point_set, targets, m, seen, pairs, first, forced)
    if forced and lattice is None:
        raise ValueError("method='lattice' does not fit the memory that is free. Use method='auto'.")
    return Choice(
        pairs,
        lattice,
        lattice is not None and (forced or lattice.total < pairs.total * (1 if first else tuning.LATER_GAIN)),
    )
