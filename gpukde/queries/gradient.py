"""The gradient of an estimate, or of its log."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.class_slopes import plan_slopes, slopes_by_classes, turn_to
from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import DECAY, UNITS
from gpukde.backend.records import Whitening
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.planner import routes
from gpukde.engine.request import Request
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model, single_axis_moments
from gpukde.model.sample import Sample


def _lengths(whitening: Whitening) -> NDArray:
    """Of each raw axis's unit, once it is whitened."""
    return whitening.matrix[:, 0] if whitening.is_diagonal else np.hypot.reduce(np.abs(whitening.matrix), axis=0)


def _requests(request: Request) -> Iterator[Request]:
    """One for all the axes, or where a lattice may serve a tilted kernel, one for each."""
    whitening, d, spec = request.whitening, request.points.d, request.spec
    tilted, lengths = not whitening.is_diagonal, _lengths(whitening)
    log2_scales = np.log2(lengths / UNITS)
    if not (tilted and routes.slopes_by_axis(request)):
        mix = (whitening.matrix / lengths).T if tilted else None
        moments = Moments(single_axis_moments(range(d), 1), log2_scales, tuple(range(d)), mix)
        yield request._replace(spec=spec._replace(moments=moments))
        return
    for k in range(d):
        # Whitened space is turned so that raw axis k moves along its first axis alone.
        matrix = turn_to(whitening.matrix[:, k] / lengths[k]) @ whitening.matrix
        matrix[1:, k] = 0
        moments = Moments(single_axis_moments([0], 1), log2_scales[k : k + 1], (k,))
        yield request._replace(spec=spec._replace(moments=moments), whitening=whitening._replace(matrix=matrix), tag=k)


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


def _by_engine(request: Request, model: Model, out: Array, logs: Array | None) -> None:
    everywhere = request.log and model.profile.family == DECAY and request.points.n
    for along in _requests(request):

        def keep(rows: slice, results: list[Array], axes: tuple[int, ...] = along.spec.slopes) -> None:
            for k, values in zip(axes, results[1:], strict=True):
                out[rows, k] = values
            if logs is not None:
                logs[rows] = results[0]
            if everywhere:
                _refuse_lost_slopes(model.sample, request, rows, results[1])

        model.moments(along, keep)


def gradient(request: Request, model: Model, flat: Array, logs: Array | None = None) -> None:
    """Fill `flat` with a row of d slopes for each location. Those of a log can leave the log densities in `logs`."""
    sample, out = model.sample, flat.reshape(request.locations.n, request.points.d)
    if (classes := plan_slopes(model, request)) is None:
        _by_engine(request, model, out, logs)
    elif len(left := slopes_by_classes(model, request, classes, _lengths(request.whitening), out, logs)):
        slopes, left_logs = sample.xp.empty((len(left), out.shape[1])), sample.xp.empty(len(left))
        _by_engine(request._replace(locations=table_of(sample.read(request.locations)[left])), model, slopes, left_logs)
        out[left] = slopes
        if logs is not None:
            logs[left] = left_logs
