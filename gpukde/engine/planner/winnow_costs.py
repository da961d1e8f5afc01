"""Prices winnowing. Rates are nanoseconds on one core."""

import numpy as np

from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.pairs.sums import PairMethod
from gpukde.engine.planner.pair_costs import PairCost, Probe, rates
from gpukde.engine.winnowing import can_winnow

# By dimension: a point, beside a grid's nodes and beside scattered locations; a location; and a point that it needs.
_GRID_POINT, _SCATTERED_POINT = {1: 40, 2: 120, 3: 150}, {1: 60, 2: 300, 3: 700}
_LOCATION, _NEEDED = {1: 10, 2: 12, 3: 40}, {1: 0.5, 2: 1.0, 3: 2.0}
# Beyond so many points, each stays in the lists for longer, by this power of their number.
_MANY, _GROWTH = 1e4, 0.3
# Winnowing may take so many latencies longer than pairs, which take a first call several times as long to compile.
_FAVOUR = 3
# A point that is looked at once, and a pair.
_ROW, _PAIR = 20, 0.3


def winnowing_or(pairs: PairCost, job: Job, point_set: PointSet, targets: Targets, seen: Probe | None) -> PairCost:
    """Winnowing, if it can serve the targets and should be faster than `pairs`."""
    d, n, m, power = min(job.points.d, 3), point_set.n, targets.size, job.backend.power
    point = (_GRID_POINT if targets.within else _SCATTERED_POINT)[d] * max(n / _MANY, 1) ** _GROWTH
    setup = n * min(point, _ROW + _PAIR * m) / power
    each = m * (_LOCATION[d] + (n * _PAIR if seen is None else (seen.needed * _NEEDED[d]).clip(0, n * _PAIR))) / power
    total = rates(job).latency + setup + float(np.mean(each))
    if total < pairs.total + _FAVOUR * rates(job).latency and can_winnow(job, point_set, targets):
        return PairCost(PairMethod(None, True, winnows=True), setup, each, total)
    return pairs
