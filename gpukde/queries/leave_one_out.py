"""The density at each point from all the others."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.model.estimate import Model


def _weights_of_others(w: NDArray, total: float) -> NDArray:
    others = total - w
    # That difference cancels for a weight which is nearly all of the total.
    heaviest = np.abs(w).argmax()
    others[heaviest] = np.delete(w, heaviest).sum()
    return others


def leave_one_out(model: Model, log: bool, out: NDArray) -> None:
    """Fill `out`, with NaN for rows that were omitted or whose others have no positive weight."""
    sample = model.sample
    points, w = sample.points, sample.all_rows()[1] if sample.points.weights or sample.points.bad_rows else None
    undefined = np.zeros(len(out), bool)
    if points.bad_rows:
        undefined = ~np.isfinite(sample.all_rows()[0]).all(axis=1) | (w is not None and ~np.isfinite(w))
    request = model.request(sample.data.table, log)._replace(spec=model.spec._replace(skips=True))
    if sample.options.normalize:
        if points.n < 2:
            raise ValueError("leave_one_out needs at least two points that have weight, and there is one.")
        if w is None:
            request = request._replace(log2_scale=request.log2_scale + math.log2(points.n / (points.n - 1)))
        else:
            others = _weights_of_others(np.where(undefined, 0, w), points.total)
            undefined |= others <= 0
            logs = math.log2(points.total) - np.log2(np.where(undefined, points.total, others))
            request = request._replace(log2_factors=logs)
    model.fill(request, Result(out.shape, NUMPY, out, ()))
    out[undefined] = np.nan
