"""Chooses between the routes by which a feature can be put as requests. Times are nanoseconds.

Most of them trade pairs for regular nodes, which stand in for many points. A route's rates are those of two CPU cores,
and a GPU shortens all but its fixed costs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.engine import tuning
from gpukde.engine.request import LATTICE_DIMENSIONS, Request

# A class of widths is a run of at most so many rungs.
_MOST_RUNGS = 10
# The exponential kernel's gradient takes about as long as so many of the Gaussian's.
_MIXED_SLOPES = 50
# A map's tails take about this share of its time without nodes.
MAP_TAILS = 0.1


def speedup(backend: Backend, float64: bool = False) -> float:
    """How many times as fast as the routes' rates a back end is."""
    return 1.0 if backend.device is None else backend.power / 2 / (backend.float64_cost if float64 else 1)


def slopes_by_axis(request: Request) -> bool:
    """Whether a lattice is likely to serve a gradient. With a tilt, that takes a request for each axis."""
    spec, pairs = request.spec, request.points.n * request.locations.n * (request.method == "auto")
    if request.points.d > LATTICE_DIMENSIONS:
        return False
    if spec.fits_mixture:
        return pairs > _MIXED_SLOPES * tuning.LEAST_SLOPE_LATTICE
    return spec.is_gaussian and (pairs > tuning.LEAST_SLOPE_LATTICE or request.method == "lattice")


def groups_together(counts: Array, m: int, d: int) -> Array:
    """Which groups, of so many points each, are too small for a request of their own at `m` locations."""
    return (counts <= tuning.GROUP_ROWS) & (counts * m <= tuning.GROUP_PAIRS) & (d <= tuning.GROUP_DIMENSIONS)


def groups_may_be_columns(counts: NDArray) -> NDArray:
    """Which groups are so small that a request of their own would be mostly its fixed cost."""
    return (counts > 0) & (counts <= tuning.GROUP_ROWS)


def groups_as_columns(m: int) -> int:
    """How many groups make one request at `m` locations. Every column looks at every tile, so more would not pay."""
    return max(1, min(tuning.GROUP_COLUMNS, tuning.BLOCK_ENTRIES // max(m, 1)))


def masses_cost(backend: Backend, n: int, d: int, boxes: int) -> float:
    """Of the masses in boxes, pair by pair."""
    return n * boxes * tuning.MASS_PAIR * d / speedup(backend, float64=True)


def most_table_nodes(backend: Backend, n: int, d: int, boxes: int, corners: int, forced: bool) -> float:
    """Up to how many nodes a table of the distribution function is faster than pairs. It may be negative."""
    speed = speedup(backend, float64=True)
    by_pairs = math.inf if forced else masses_cost(backend, n, d, boxes)
    spare = (by_pairs - tuning.MASS_TABLE) * speed / tuning.MASS_ROW - (n + boxes * corners / 2**d)
    return min(spare / 2, tuning.MASS_NODES + n)


def splits_table(nodes: float, most_nodes: float, boxes: int) -> bool:
    """Whether a table costs more for its nodes than a second one would for its start and its boxes."""
    return nodes > min(most_nodes, 2 * tuning.MASS_TABLE / tuning.MASS_ROW + boxes)


def nodes_may_pay(n: float, m: int) -> bool:
    """Whether there are enough pairs of `n` points and `m` locations to look for nodes."""
    return n * m >= tuning.COARSE_PAIRS


def selector_nodes_pay(n: int, nodes: float) -> bool:
    """Whether a selector's sums are faster over so many nodes than over the `n` points."""
    return n >= tuning.SELECTOR_POINTS and nodes <= tuning.SELECTOR_NODES * n


def balloon_nodes_pay(backend: Backend, n: int, m: int) -> bool:
    """Whether one more set of nodes spares enough pairs at the `m` locations that it would serve."""
    return n * m >= tuning.COARSE_PAIRS * speedup(backend) + tuning.COARSE_ROW * n


def most_balloon_nodes(n: int) -> float:
    return tuning.COARSE_NODES * n


def least_map_cost(backend: Backend, n: int, nodes: int) -> float:
    """About the least in which `n` points are laid flat, and summed at so many of a map's `nodes`."""
    return 30 * (n + nodes) / speedup(backend)


def map_zone_cost(backend: Backend, products: float, entries: float, values: int) -> float:
    """What it costs to fit a zone of a map, to fill so many `entries` of its bands, and to apply those."""
    return 1e6 + 8 * entries + (products * tuning.CPU.product / 2 + 10 * values) / speedup(backend, float64=True)


def map_time_cost(backend: Backend, values: int, nodes: int) -> float:
    """What it costs to take sums at so many `nodes` in time to a map's `values`."""
    return values * (5 + nodes / 20) / speedup(backend, float64=True)


class Rung(NamedTuple):
    """The `rows` of the points that have about this `width`, their box, and the share of locations that one reaches.

    Lengths are in units of the narrowest kernel.
    """

    width: float
    rows: Array
    box: NDArray
    reached: float

    @property
    def second(self) -> float:
        """The width of the second Gaussian: half the variance, so that no first Gaussian is narrower."""
        return self.width / math.sqrt(2)


def class_cost(d: int, rows: float, m: int, speed: float) -> float:
    """What a class of widths costs apart from its pairs."""
    return tuning.CLASS_START + tuning.CLASS_ROW[d] * (rows + m / 4) / speed


def _run_cost(rungs: Sequence[Rung], step: float, m: int, speed: float) -> float:
    step *= rungs[0].second
    ends = np.array([rung.box for rung in rungs])
    sides = ends[:, 1].max(axis=0) - ends[:, 0].min(axis=0) + 3 * tuning.CLASS_REACH * rungs[-1].width
    nodes, n, d = float(np.prod(sides / step)), sum(len(rung.rows) for rung in rungs), len(sides)
    if nodes > tuning.CLASS_NODES + tuning.COARSE_NODES * n:
        return math.inf
    pairs = sum(len(rung.rows) * min(nodes, (2 * tuning.CLASS_REACH * rung.width / step) ** d) for rung in rungs)
    return class_cost(d, n + 3 * nodes, m, speed) + tuning.CLASS_PAIR * pairs / speed


def cheapest_classes(rungs: Sequence[Rung], step: float, m: int, speed: float) -> tuple[float, list[Sequence[Rung]]]:
    """The least time, and the runs of rungs that go through nodes to reach it. The other rungs stay with pairs."""
    best: list[tuple[float, list[Sequence[Rung]]]] = [(0.0, [])]
    for stop, rung in enumerate(rungs, 1):
        options = [(best[-1][0] + len(rung.rows) * m * rung.reached * tuning.CLASS_PAIR / speed, best[-1][1])]
        for start in range(max(stop - _MOST_RUNGS, 0), stop):
            cost, runs = best[start]
            options.append((cost + _run_cost(rungs[start:stop], step, m, speed), [*runs, rungs[start:stop]]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1]
