"""What the product method would cost in each format, judged from the exponents of a sample of pairs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.products import FLOAT16, FLOAT64, INT8, INT16, INT16_LENGTH, INT24, PRODUCT_ROUNDINGS, Format
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.payload.columns import Payload
from gpukde.engine.planner.pair_costs import PairCost, pair_cost, rates, sampled_points
from gpukde.engine.products import tuning
from gpukde.engine.products.operands import ProductMethod, axis_scales, margins
from gpukde.engine.products.passes import fits_products, moment_order
from gpukde.engine.request import Request


class _Sample(NamedTuple):
    """Whitened rows about a centre, with their squared lengths and their largest coordinates."""

    z: NDArray
    squares: NDArray
    peaks: NDArray


def _upright(job: Job, x: NDArray) -> NDArray:
    return x if job.whitening.is_diagonal else registry.host(job.backend).whiten_sample(x, job.whitening)


@np.errstate(over="ignore")
def _about(job: Job, upright: NDArray, centre: NDArray) -> _Sample:
    z = np.fmax(np.fmin((upright - centre) * axis_scales(job), 1e15), -1e15)
    return _Sample(z, np.einsum("ij,ij->i", z, z), np.abs(z).max(axis=1))


def _survey_points(job: Job, point_set: PointSet, targets: Targets) -> tuple[NDArray, _Sample]:
    size = min(tuning.PRODUCT_PROBE[0], 64 + point_set.n // 16)
    x = _upright(job, sampled_points(job, point_set, size, targets, tuning.PRODUCT_PROBE[1]))
    # A mean that a few outliers do not move.
    ordered = np.sort(x[:: -(-len(x) // 128)].T)
    cut = ordered.shape[1] // 32
    middle = ordered[:, cut : ordered.shape[1] - cut]
    centre = (middle / middle.shape[1]).sum(axis=1).clip(middle[:, 0], middle[:, -1])
    return centre, _about(job, x, centre)


def _measures(format: Format, rows: _Sample) -> NDArray:
    """About what `pack_rows` would give."""
    d, squares, unit = rows.z.shape[1], rows.squares, np.finfo(format.real).eps / 2
    if format in (INT8, INT24):
        lost = (rows.peaks / 127) ** 2 * d / 12
        if format == INT24:
            return np.array([squares, lost / 256**4, lost / 128 + 4 * unit * squares])
        return np.array([squares, lost, 2 * unit * squares])
    if format == INT16:
        return np.array([squares, squares * d / 12 / INT16_LENGTH**2, 2 * unit * squares])
    roundings = 10 * d if format == FLOAT16 else min(d, 32) / 2 + min(d, 256) / 64 + 2
    return np.array([squares, squares * (0.22 * np.finfo(format.dtype).eps.item()) ** 2, roundings * unit * squares])


def _exponents(job: Job, points: _Sample, at: _Sample) -> NDArray:
    # NumPy's matrix product would start threads of its own.
    exponents = 2 * np.einsum("ik,jk->ij", at.z, points.z) - at.squares[:, None] - points.squares
    # A point at the location itself adds nothing to a slope, and seldom to a sum that leaves it out.
    absent = job.spec.skips or job.spec.slopes
    return np.where(exponents > -1e-9 * at.squares[:, None], -1e300, exponents) if absent else exponents


def _uncertified(job: Job, format: Format, errors: NDArray, exponents: NDArray, squares: NDArray, n: int) -> float:
    """The share of the sampled locations whose sum would not fit the bound, given each pair's error in its exponent."""
    real, top = np.finfo(format.real), exponents.max(axis=1)
    terms = np.exp2(exponents - top[:, None])
    error = math.log(2) * (terms * errors.clip(0, 1e9)).sum(axis=1) / terms.sum(axis=1)
    fits = error + PRODUCT_ROUNDINGS * real.eps / 2 + n * 2.0**-53 < 0.97 * job.budget.tolerance
    return 1 - float((fits & (np.abs(top + squares) < real.maxexp - 40 - math.log2(n / exponents.shape[1]))).mean())


def _log2_limits(job: Job, exponents: NDArray, n: int, depth: float) -> NDArray:
    """What a term must reach to pass a filter at each sampled location, if outputs lie so many bits under the sum."""
    ordered, more, (tolerance, log2_floor) = np.sort(exponents)[:, -2:], n / exponents.shape[1], job.budget
    top = ordered[:, -1:]
    # A filter judges by the sums so far. Where one sampled term makes up a sum, more points bring larger ones: by about
    # the usual gap between the two largest, each time that there are four times as many.
    sums = top + np.log2(np.exp2(exponents - top).sum(axis=1, keepdims=True) * more / 4)
    nearer = np.minimum(top + np.median(np.ptp(ordered, axis=1)) * math.log(more, 4), 0)
    return np.maximum(np.maximum(sums, nearer) + math.log2(tolerance) - depth, log2_floor) - math.log2(n)


def product_cost(
    job: Job,
    point_set: PointSet,
    targets: Targets,
    m: int,
    prune: bool | None,
    tiles: PairCost,
    columns: int = 0,
    depth: float = 0,
    failed: Format | None = None,
) -> PairCost | None:
    """The best format for a whole point set, if any may beat the `tiles`. It must be surer than one that has `failed`.

    With so many `columns` of weights, one of their sums may lie `depth` bits under the sum with their largest weight.
    """
    backend, n, d = job.backend, point_set.n, job.points.d
    if d < tuning.PRODUCT_DIMENSIONS[0] or not backend.products.formats:
        return None
    rate, latency = tuning.CPU_PRODUCTS if backend.device is None else tuning.GPU_PRODUCTS, rates(job).latency
    fixed = tuning.PRODUCT_LATENCIES * latency + rate.look * d
    if tiles.total < 2 * fixed or not fits_products(job, n, columns > 0):
        return None
    order, slow = moment_order(job) or 0, max(1, backend.float64_cost * rate.float64_share)
    centre, points = job.prepared(point_set.key, "products", lambda: _survey_points(job, point_set, targets))
    at = _about(job, _upright(job, targets.sample(tuning.PRODUCT_PROBE[1])), centre)
    exponents, carried, costs = _exponents(job, points, at), columns + order * d, list[PairCost]()
    limits = _log2_limits(job, exponents, n, depth + tuning.SLOPE_DEPTH * (order == 1))
    packing = rate.pack * slow * (d + 16 + 8 * carried) + rates(job).pack * job.whitening.matrix.size / 16
    # What a sum cannot certify goes to a filter or to a finer sum. Those are priced before it.
    for format in sorted(backend.products.formats, key=lambda format: (format.sums, -format.itemsize)):
        if format == failed:
            break
        if format.sums == prune or (format.sums and carried and format != FLOAT64):
            continue
        measures, axis = _measures(format, points), rate.axis[format.name]
        balance = max(math.sqrt(np.median(measures[1] / np.maximum(measures[0], 1e-300))), 2.0**-60)
        method = ProductMethod(format, tuple(centre.tolist()), balance, kept=failed is None)
        errors = margins(method, measures) + margins(method, _measures(format, at))[:, None]
        if format.sums:
            redone = _uncertified(job, format, errors, exponents, at.squares, n)
            time = n * max(m, rate.group) * axis * (d + rate.sum_axes + carried)
            # Columns are redone one at a time.
            again = [tuning.REDONE_COST * tiles.total, *(cost.total for cost in costs if not columns)]
            time += redone * min(again) * backend.power + (redone > 0) * (fixed * backend.power + n * packing)
        else:
            redone = float((exponents + errors > limits).mean())
            refine = rate.refine * slow * (d + rate.refine_axes + rate.feature_axes * (columns + bool(order) * d))
            time = n * max(m, rate.group) * axis * (d + rate.filter_axes)
            time += m * min(redone * n + tuning.FIRST_PAIRS, n) * refine
        total = fixed + (time + (n + m) * packing) / backend.power
        costs.append(tiles._replace(total=total, product=method._replace(redone=redone)))
    return min(costs, key=lambda cost: cost.total, default=None)


def shared_product_cost(
    request: Request, payload: Payload, job: Job, point_set: PointSet, targets: Targets, width: int
) -> PairCost | None:
    """For a block of so many channels."""
    if payload.is_sparse or request.domain is not None:
        return None
    n, m, prune = point_set.n, request.locations.n, {"direct": False, "pruned": True}.get(request.method)
    # A location's nearest points may all lack a weight of one sign, in a channel that few points have.
    counts = np.concatenate([payload.positives, payload.negatives])
    depth = tuning.CHANNEL_DEPTH * n / counts[counts > 0].min()
    tiles = pair_cost(job, n, m, None, prune)
    return product_cost(job, point_set, targets, m, prune, tiles._replace(total=tiles.total * width), width, depth)
