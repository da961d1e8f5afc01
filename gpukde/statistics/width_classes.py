"""Gaussians with a width for each point, in time that grows as points plus locations.

Points of about one width make a class. What sets their widths apart goes into the first Gaussian, which takes them to
nodes, so the second has one width and runs on a lattice. Lengths are in units of the narrowest kernel.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.request import Request
from gpukde.inputs.tables import HostTable
from gpukde.statistics.model import Model
from gpukde.statistics.nodes import gaussians, node_grid, node_masses, node_step, whitened
from gpukde.statistics.sample import Sample
from gpukde.statistics.width_plan import Classes

# Shares of the tolerance: for each of the two Gaussians, and for all that is left out.
_EACH, _LEFT_OUT = 0.45, 0.05


def _parts(sample: Sample, classes: Classes, floor: float) -> Iterator[Model]:
    """Models whose sum is the whitened density, with errors of at most `floor` besides the tolerance."""
    (z, w, widths, rtol, members), d = classes, sample.points.d
    atol, left = floor / (4 * len(members) + 1), np.ones(len(z), bool)

    def part(x: NDArray, w: NDArray | None, share: float, width: float, factors: NDArray | None = None) -> Model:
        return gaussians(sample.with_rows(x, w, normalize=False, rtol=rtol * share, atol=atol), width, factors)

    for rows, second in members:
        own, first, step = z.take(rows, axis=0), np.sqrt(widths[rows] ** 2 - second**2), second * node_step(d, rtol)
        # No mass adds more to a density than it does at the second Gaussian's centre.
        left_out = atol * (2 * math.pi * second**2) ** (d / 2)
        grid = node_grid(own, step, first.max(), min(left_out / sample.points.total, 0.1))
        nodes = node_masses(part(own, w if w is None else w[rows], _EACH, 1, first), grid, step, left_out)
        yield part(*nodes, _EACH, second)
        left[rows] = False
    if left.any():
        yield part(z[left], w if w is None else w[left], 2 * _EACH, 1, widths[left])


def by_classes(model: Model, request: Request, classes: Classes, out: NDArray) -> None:
    """Fill `out` with what the request asks. Tails that lie under what the nodes resolve go to pairs."""
    points, locations, (narrowest, widest) = request.points, request.locations, model.summand.factor_range
    cpu, root = registry.cpu(request.threads), math.sqrt(2 * math.pi) / narrowest
    # Under the peak of the widest kernel of mean weight, so that few of the points themselves are in the tails.
    level = points.total / points.n / (root * widest) ** points.d / tuning.CLASS_DEPTH
    parts = list(_parts(model.sample, classes, level * classes.rtol * _LEFT_OUT))
    log2_scale = request.log2_scale + points.d * math.log2(root)
    for start in range(0, locations.n, tuning.BATCH_ROWS):
        x = locations.rows(cpu, start, min(start + tuning.BATCH_ROWS, locations.n))
        table, values = HostTable(whitened(model, x, narrowest)), np.zeros(len(x))
        for part in parts:
            values += part.on_host(part.request(table, False))
        tails = np.flatnonzero(~(values >= level))
        cpu.finish(values, np.zeros(len(x)), x, log2_scale, LEAST_DENSITY, request.log)
        if len(tails):
            values[tails] = model.on_host(model.request(HostTable(x[tails]), request.log))
        out[start : start + len(x)] = values
