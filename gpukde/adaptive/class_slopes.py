"""The gradient of Gaussians with a width for each point, through the nodes of their classes.

A slope is held to the tolerance times its *magnitude*, which is the sum of its terms' sizes. That of the nodes exceeds
that of the points by up to the density over the second Gaussian's width. So nodes get a tighter tolerance, and a slope
counts only if a lower bound on the points' magnitude covers the excess. Lengths are in units of the narrowest kernel.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.classes import ClassSums, scaled, whitened_domain, whitened_locations
from gpukde.adaptive.rungs import LOOSEST, Classes, plan_classes
from gpukde.backend.arrays import Array
from gpukde.backend.constants import UNITS
from gpukde.engine import tuning
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.request import Request
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model, single_axis_moments

# For any t, 1 - exp(-t^2 / 2) is at most this times |t|.
_CHORD = 0.452
# The nodes' tolerance is tighter by the first, times the largest ratio of a width to its class's second Gaussian.
_TIGHTER, _LARGEST_RATIO = 6, 50


def plan_slopes(model: Model, request: Request) -> Classes | None:
    """`plan_classes`, for a gradient."""
    if request.spec is not model.spec or request.points is not model.sample.points or request.log2_factors is not None:
        return None
    rtol = min(request.rtol, LOOSEST) / _TIGHTER
    if (classes := plan_classes(model, request._replace(rtol=rtol / _LARGEST_RATIO))) is None:
        return None
    ratio = max(float(classes.widths[rows].max()) / second for rows, second in classes.members)
    return classes._replace(rtol=rtol / min(ratio, _LARGEST_RATIO))


def turn_to(direction: NDArray) -> NDArray:
    """An orthogonal matrix that takes a unit vector to the first axis."""
    turn, first = np.linalg.qr(direction[:, None], mode="complete")
    return np.sign(first[0, 0]) * turn.T


def _stretched(model: Model, z: Array, direction: NDArray) -> Array:
    """By the root of 2 along a unit vector."""
    along: Array = sum(z[:, k] * share for k, share in enumerate(direction.tolist()) if share)
    return z + along[:, None] * model.sample.array((math.sqrt(2) - 1) * direction)


class _Magnitudes:
    """Lower bounds on the magnitudes of the slopes along some unit vectors.

    A term's slope is the term times t / width, at t widths from its point. The term less one that is narrower by
    the root of 2 in that direction is the term times 1 - exp(-t^2 / 2), so two rough densities give the bound.
    """

    def __init__(self, model: Model, classes: Classes, domain: Domain | None, directions: NDArray) -> None:
        rough = classes._replace(w=(1.0 if classes.w is None else classes.w) / classes.widths, rtol=LOOSEST)
        self._model, self._directions, self._whole = model, directions, ClassSums(model, rough, domain)
        self._narrow = [
            ClassSums(
                model,
                rough._replace(z=_stretched(model, classes.z, direction)),
                domain and Domain(*(ends * math.sqrt(2) ** direction for ends in domain)),
            )
            for direction in directions
        ]

    def least(self, z: Array) -> Array:
        """The least among the directions."""
        xp, narrow = self._model.sample.xp, self._model.sample.xp.zeros(len(z))
        for sums, direction in zip(self._narrow, self._directions, strict=True):
            narrow = xp.maximum(narrow, sums(_stretched(self._model, z, direction)))
        floor = self._whole.floor
        return ((self._whole(z) - floor) / (1 + LOOSEST) - (narrow + floor) / (1 - LOOSEST)) / _CHORD


def _add_slopes(part: Model, z: Array, k: int, direction: NDArray | None, out: Array) -> None:
    """Along whitened axis k, or else along the `direction`."""
    request, scale = part.request(table_of(z), False), part.whitening.matrix[:1, 0]
    if direction is not None:
        request = request._replace(whitening=part.whitening._replace(matrix=turn_to(direction) * scale))
    moments = Moments(single_axis_moments([k if direction is None else 0], 1), np.log2(scale / UNITS), (k,))
    slopes = part.sample.xp.empty(len(z))
    part.moments(request._replace(spec=part.spec._replace(moments=moments)), partial(_keep, slopes))
    out += slopes


def _keep(slopes: Array, rows: slice, results: list[Array]) -> None:
    slopes[rows] = results[1]


def slopes_by_classes(
    model: Model, request: Request, classes: Classes, lengths: NDArray, out: Array, logs: Array | None
) -> Array:
    """As `queries.gradient`. Whitening gives the raw axes these `lengths`. Return the rows that are left to pairs."""
    sample, xp, (m, d), tilted = model.sample, model.sample.xp, out.shape, not model.whitening.is_diagonal
    directions, domain = (model.whitening.matrix / lengths).T if tilted else np.eye(d), whitened_domain(model)
    sums, magnitudes = ClassSums(model, classes, domain), _Magnitudes(model, classes, domain, directions)
    log2_scale, log2_lengths = request.log2_scale + sums.log2_scale, np.log2(lengths / UNITS)
    log2_lengths += (0 if request.log else log2_scale) - math.log2(model.spec.factor_range[0])
    # The rest is for errors that go with the points' own magnitude, and in a log with the density.
    spare, left = 0.9 * min(request.rtol, LOOSEST) - 2 * classes.rtol, []
    for start in range(0, m, tuning.BATCH_ROWS):
        rows = slice(start, min(start + tuning.BATCH_ROWS, m))
        z = whitened_locations(model, sample.read(request.locations, rows.start, rows.stop))
        values, excess = xp.zeros(len(z)), xp.zeros(len(z))
        for part, density in zip(sums.parts, sums.each(z), strict=True):
            values += density
            excess += density / float(part.bandwidth.std[0])
        passes = (values >= sums.level) & (classes.rtol * excess + 2 * sums.floor <= spare * magnitudes.least(z))
        left.append(start + xp.flatnonzero(~passes))
        values = xp.where(passes, values, 1.0)
        for k in range(d):
            slopes = xp.zeros(len(z))
            for part in sums.parts:
                _add_slopes(part, z, k, directions[k] if tilted else None, slopes)
            out[rows, k] = scaled(sample, slopes / values if request.log else slopes, float(log2_lengths[k]), False)
        if logs is not None:
            logs[rows] = scaled(sample, values, log2_scale, request.log)
    return xp.concatenate(left)
