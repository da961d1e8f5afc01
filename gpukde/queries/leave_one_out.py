"""The density at each point from all the others."""

import math

import numpy as np

from gpukde.adaptive.classes import others_by_classes, plan_others
from gpukde.backend.arrays import Array
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.model.estimate import Model


def _weights_of_others(w: Array, total: float) -> Array:
    """It overwrites the heaviest of `w`."""
    others = total - w
    # That difference cancels for a weight which is nearly all of the total.
    heaviest = abs(w).argmax()
    w[heaviest] = 0
    others[heaviest] = w.sum()
    return others


def leave_one_out(log: bool, model: Model, out: Array) -> None:
    """Fill `out`, with NaN for rows that were omitted or whose others have no positive weight."""
    sample, points, xp = model.sample, model.sample.points, model.sample.xp
    w, undefined = None, None
    if points.weights or points.bad_rows:
        given, undefined = sample.given_weights(), xp.zeros(len(out), bool)
        w = None if given is None else given * points.weight_scale
        if points.bad_rows:
            undefined = ~xp.isfinite(sample.read(sample.data.table)).all(axis=1) | (w is not None and ~xp.isfinite(w))
    request = model.request(sample.data.table, log)._replace(spec=model.spec._replace(skips=True))
    if sample.options.normalize:
        if points.n < 2:
            raise ValueError("leave_one_out needs at least two points that have weight, and there is one.")
        if w is None:
            request = request._replace(log2_scale=request.log2_scale + math.log2(points.n / (points.n - 1)))
        else:
            others = _weights_of_others(xp.where(undefined, 0.0, w), points.total)
            undefined |= others <= 0
            logs = math.log2(points.total) - xp.log2(xp.where(undefined, points.total, others))
            request = request._replace(log2_factors=logs)
    if classes := plan_others(summed := model.as_summed(), request):
        others_by_classes(summed, request, classes, out)
    else:
        model.fill(request, Result(out.shape, NUMPY, out, ()))
    if undefined is not None:
        xp.copyto(out, np.nan, where=undefined)
