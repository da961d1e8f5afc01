"""The gradient of an estimate, or of its log."""

from collections.abc import Iterator

import numpy as np

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import DECAY, UNITS
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.planner import routes
from gpukde.engine.request import Request
from gpukde.model.estimate import Model, single_axis_moments
from gpukde.model.sample import Sample


def _requests(request: Request) -> Iterator[Request]:
    """One for all the axes, or where a lattice may serve, one for each."""
    whitening, d, spec = request.whitening, request.points.d, request.spec
    tilted = not whitening.is_diagonal
    lengths = np.hypot.reduce(np.abs(whitening.matrix), axis=0) if tilted else whitening.matrix[:, 0]
    log2_scales = np.log2(lengths / UNITS)
    if not routes.slopes_by_axis(request):
        mix = (whitening.matrix / lengths).T if tilted else None
        moments = Moments(single_axis_moments(range(d), 1), log2_scales, tuple(range(d)), mix)
        yield request._replace(spec=spec._replace(moments=moments))
        return
    for k in range(d):
        moments = Moments(single_axis_moments([0 if tilted else k], 1), log2_scales[k : k + 1], (k,))
        along = request._replace(spec=spec._replace(moments=moments), lasting=request.lasting or not tilted)
        if tilted:
            # Whitened space is turned so that raw axis k moves along its first axis alone.
            turn, first = np.linalg.qr(whitening.matrix[:, k : k + 1] / lengths[k], mode="complete")
            matrix = np.sign(first[0, 0]) * turn.T @ whitening.matrix
            matrix[1:, k] = 0
            along = along._replace(whitening=whitening._replace(matrix=matrix), tag=k)
        yield along


def _refuse_lost_slopes(sample: Sample, request: Request, rows: slice, slopes: Array) -> None:
    """A kernel that never ends has a log with a slope at every location within the walls, unless distances overflow."""
    lost = sample.xp.isnan(slopes)
    if not lost.any():
        return
    x = sample.read(request.locations, rows.start, rows.stop)[lost]
    x = x[sample.xp.isfinite(x).all(axis=1)]
    if (domain := request.domain) is not None:
        for k in domain.axes:
            x = x[~domain.fold(k, x[:, k], request.points.box)[1]]
    if len(x):
        raise ValueError(
            f"the location {to_host(x[0])} is so many bandwidths from the points that even the log density overflows, "
            "and has no gradient. Replace placeholder values in grid with NaN."
        )


def gradient(request: Request, model: Model, flat: Array, logs: Array | None = None) -> None:
    """Fill `flat` with a row of d slopes for each location. Those of a log can leave the log densities in `logs`."""
    everywhere = request.log and model.profile.family == DECAY and request.points.n
    out = flat.reshape(request.locations.n, request.points.d)
    for along in _requests(request):

        def keep(rows: slice, results: list[Array], axes: tuple[int, ...] = along.spec.slopes) -> None:
            for k, values in zip(axes, results[1:], strict=True):
                out[rows, k] = values
            if logs is not None:
                logs[rows] = results[0]
            if everywhere:
                _refuse_lost_slopes(model.sample, request, rows, results[1])

        model.moments(along, keep)
