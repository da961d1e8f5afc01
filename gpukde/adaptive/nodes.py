"""Regular nodes that stand in for many points, in sums of Gaussians that are wide beside the points' spacing.

A Gaussian is the blur of two narrower ones. The first takes the points to the nodes, which then are weighted points
for the second. The sum over nodes stands for the integral between the two, and is right to a share of each term.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import UNITS
from gpukde.backend.records import GAUSSIAN
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import GridTable
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model
from gpukde.model.sample import Sample
from gpukde.model.stretches import covering_nodes

# The share of the tolerance for the nodes' spacing, and as much again for rounding.
_SPACING = 1 / 100


def nodes_serve(model: Model) -> bool:
    sample = model.sample
    return model.profile == GAUSSIAN and sample.options.method == "auto" and sample.points.d <= LATTICE_DIMENSIONS


def whitened(model: Model, x: NDArray, width: float = 1.0) -> NDArray:
    """Rows in units of `width` bandwidths, and within 1e150."""
    z = registry.cpu(model.sample.threads).whiten_sample(x, model.whitening)
    return np.divide(z, UNITS * width, out=z).clip(-1e150, 1e150, out=z)


def keeps_digits(model: Model, width: float, rtol: float) -> bool:
    """Whether `whitened` rows are precise enough for a Gaussian of `width` bandwidths."""
    return model.whitening.reach * 2.0**-46 <= rtol * _SPACING * width


def node_step(d: int, rtol: float) -> float:
    """The nodes' spacing, in widths of the narrower Gaussian."""
    return math.pi / math.sqrt(math.log(2 * d / (rtol * _SPACING)))


def node_grid(z: NDArray, step: float, width: float, beyond: float) -> GridTable:
    """Nodes that take all but the share `beyond` of first Gaussians up to this width."""
    reach = width * math.sqrt(2 * math.log(2 * z.shape[1] / beyond))
    return GridTable(tuple(covering_nodes(column, step, reach) for column in z.T), tuple(range(z.shape[1])))


def gaussians(sample: Sample, width: float, factors: NDArray | None = None) -> Model:
    return make_model(sample, Bandwidth(np.full(sample.points.d, width)), GAUSSIAN).with_factors(factors)


def node_masses(first: Model, grid: GridTable, step: float, left_out: float) -> tuple[NDArray, NDArray]:
    """The nodes that count and their masses. Besides `first`'s rtol, those are off by twice `left_out` in all."""
    least, request = left_out / grid.n, first.request(grid, False)
    masses = first.on_host(request._replace(log2_scale=request.log2_scale + grid.d * math.log2(step), atol=least))
    kept = np.flatnonzero(masses > least)
    return grid.sample(kept), masses[kept]
