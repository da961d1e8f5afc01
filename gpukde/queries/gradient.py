"""The gradient of an estimate, or of its log."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import DECAY, UNITS
from gpukde.engine import tuning
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.model.estimate import Model, single_axis_moments


def _requests(request: Request) -> Iterator[Request]:
    """One for all the axes, or where a lattice may serve, one for each."""
    whitening, d, spec = request.whitening, request.points.d, request.spec
    tilted = not whitening.is_diagonal
    lengths = np.hypot.reduce(np.abs(whitening.matrix), axis=0) if tilted else whitening.matrix[:, 0]
    log2_scales = np.log2(lengths / UNITS)
    large = request.method == "auto" and request.points.n * request.locations.n > tuning.LEAST_SLOPE_LATTICE
    if not (spec.is_gaussian and d <= LATTICE_DIMENSIONS and (large or request.method == "lattice")):
        mix = (whitening.matrix / lengths).T if tilted else None
        moments = Moments(single_axis_moments(range(d), 1), log2_scales, tuple(range(d)), mix)
        yield request._replace(spec=spec._replace(moments=moments))
        return
    for k in range(d):
        moments = Moments(single_axis_moments([0 if tilted else k], 1), log2_scales[k : k + 1], (k,))
        own = request._replace(spec=spec._replace(moments=moments), lasting=request.lasting or not tilted)
        if tilted:
            # Whitened space is turned so that raw axis k moves along its first axis alone.
            turn, first = np.linalg.qr(whitening.matrix[:, k : k + 1] / lengths[k], mode="complete")
            matrix = np.sign(first[0, 0]) * turn.T @ whitening.matrix
            matrix[1:, k] = 0
            own = own._replace(whitening=whitening._replace(matrix=matrix), tag=k)
        yield own


def _refuse_lost_slopes(request: Request, rows: slice, slopes: NDArray) -> None:
    """A kernel that never ends has a log with a slope at every location within the walls, unless distances overflow."""
    lost = np.isnan(slopes)
    if not lost.any():
        return
    x = request.locations.rows(registry.cpu(request.threads), rows.start, rows.stop)[lost]
    x = x[np.isfinite(x).all(axis=1)]
    if (domain := request.domain) is not None:
        for k in domain.axes:
            x = x[~domain.fold(k, x[:, k], request.points.box)[1]]
    if len(x):
        raise ValueError(
            f"the location {x[0]} is so many bandwidths from the points that even the log density overflows, and has "
            "no gradient. Replace placeholder values in grid with NaN."
        )


def gradient(model: Model, request: Request, out: NDArray) -> None:
    """Fill `out`, which is (locations, d)."""
    everywhere = request.log and model.profile.family == DECAY and request.points.n
    for own in _requests(request):

        def keep(rows: slice, results: list[NDArray], axes: tuple[int, ...] = own.spec.slopes) -> None:
            for k, values in zip(axes, results[1:], strict=True):
                out[rows, k] = values
            if everywhere:
                _refuse_lost_slopes(request, rows, results[1])

        model.moments(own, keep)
