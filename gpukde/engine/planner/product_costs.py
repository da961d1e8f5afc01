"""What the product method would cost in each format, judged from the exponents of a sample of pairs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.products import FLOAT16, INT8, INT16, INT16_LENGTH, INT24, PRODUCT_ROUNDINGS, Format
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.planner.pair_costs import PairCost, rates, sampled_points
from gpukde.engine.products import tuning
from gpukde.engine.products.operands import ProductMethod, margins
from gpukde.engine.products.sums import fits_products, moment_order


class _Sample(NamedTuple):
    """Whitened rows about a centre, with their squared lengths and their largest coordinates."""

    z: NDArray
    squares: NDArray
    peaks: NDArray


def _about(job: Job, x: NDArray, centre: NDArray) -> _Sample:
    whiten = registry.host(job.backend).whiten_sample
    z = (
        whiten(x, job.whitening._replace(origin=centre))
        if job.whitening.is_diagonal
        else whiten(x, job.whitening) - centre
    )
    z = z.clip(-1e15, 1e15)
    return _Sample(z, np.einsum("ij,ij->i", z, z), np.abs(z).max(axis=1))


def _survey_points(job: Job, point_set: PointSet, targets: Targets) -> tuple[NDArray, _Sample]:
    x = sampled_points(job, point_set, tuning.PRODUCT_PROBE[0], targets, tuning.PRODUCT_PROBE[1])
    upright = x if job.whitening.is_diagonal else registry.host(job.backend).whiten_sample(x, job.whitening)
    # A mean that a few outliers do not move.
    ordered, cut = np.sort(upright[:: -(-len(x) // 128)].T), min(len(x), 128) // 32
    middle = ordered[:, cut : ordered.shape[1] - cut]
    centre = (middle / middle.shape[1]).sum(axis=1).clip(middle[:, 0], middle[:, -1])
    return centre, _about(job, x, centre)


def _measures(format: Format, rows: _Sample) -> NDArray:
    """About what `pack_rows` would give."""
    d, squares, unit = rows.z.shape[1], rows.squares, np.finfo(format.real).eps / 2
    if format in (INT8, INT24):
        lost = (rows.peaks / 127) ** 2 * d / 12
        if format == INT24:
            return np.array([squares, lost / 256**4, lost / 128 + 5 * unit * squares])
        return np.array([squares, lost, 3 * unit * squares])
    if format == INT16:
        return np.array([squares, squares * d / 12 / INT16_LENGTH**2, 3 * unit * squares])
    roundings = 10 * d if format == FLOAT16 else min(d, 32) / 2 + min(d, 256) / 64 + 3
    return np.array([squares, squares * (0.22 * np.finfo(format.dtype).eps.item()) ** 2, roundings * unit * squares])


def _exponents(job: Job, points: _Sample, at: _Sample) -> NDArray:
    # NumPy's matrix product would start threads of its own.
    exponents = 2 * np.einsum("ik,jk->ij", at.z, points.z) - at.squares[:, None] - points.squares
    # A point at the location itself adds nothing to a slope, and seldom to a sum that leaves it out.
    absent = job.spec.skips or job.spec.slopes
    return np.where(exponents > -1e-9 * at.squares[:, None], -1e300, exponents) if absent else exponents


def product_cost(
    job: Job, point_set: PointSet, targets: Targets, m: int, prune: bool | None, tiles: PairCost
) -> PairCost | None:
    """The best format for a whole point set, if any may beat the `tiles`."""
    backend, n, d, (tolerance, log2_floor) = job.backend, point_set.n, job.points.d, job.budget
    rate, latency = tuning.CPU_PRODUCTS if backend.device is None else tuning.GPU_PRODUCTS, rates(job).latency
    fixed = tuning.PRODUCT_LATENCIES * latency + rate.look * d
    if tiles.total < 2 * fixed or not backend.formats or not fits_products(job, n):
        return None
    order, slow = moment_order(job), max(1, backend.float64_cost * rate.float64_share)
    formats = [f for f in backend.formats if f.sums != prune and not (f.sums and order)]
    centre, points = job.prepared(point_set.key, "products", lambda: _survey_points(job, point_set, targets))
    at = _about(job, targets.sample(tuning.PRODUCT_PROBE[1]), centre)
    exponents, scale = _exponents(job, points, at), n / len(points.z)
    top = exponents.max(axis=1)
    terms = np.exp2(exponents - top[:, None])
    sums = terms.sum(axis=1)
    # A filter judges by the sums so far. Where one sampled term makes up a sum, more points bring larger ones.
    limits = np.maximum(top + np.log2(sums * tolerance * scale / 4), log2_floor) - math.log2(n) - 4 * (order == 1)
    fixed += (n + m) * (rate.pack * slow * (d + 16) + rates(job).pack * job.whitening.matrix.size / 16) / backend.power
    refine = rate.refine * slow * (d * (3 if order else 1) + rate.refine_axes)
    costs = []
    for format in formats:
        own = _measures(format, points)
        balance = max(math.sqrt(np.median(own[1] / np.maximum(own[0], 1e-300))), 2.0**-60)
        method = ProductMethod(format, tuple(centre.tolist()), balance)
        sources, locations = margins(method, own), margins(method, _measures(format, at))
        time = (
            n * max(m, rate.group) * rate.axis[format.name] * (d + (rate.sum_axes if format.sums else rate.filter_axes))
        )
        if format.sums:
            real = np.finfo(format.real)
            error = math.log(2) * (terms * sources.clip(0, 1e9)).sum(axis=1) / sums + math.log(2) * locations
            fits = error + PRODUCT_ROUNDINGS * real.eps / 2 < 0.97 * tolerance
            redone = 1 - float((fits & (np.abs(top + at.squares) < real.maxexp - 40 - math.log2(scale))).mean())
            time += redone * tiles.total * backend.power
        else:
            redone = float((exponents + sources + locations[:, None] > limits[:, None]).mean())
            time += m * min(redone * n + tuning.FIRST_PAIRS, n) * refine
        costs.append(tiles._replace(total=fixed + time / backend.power, product=method._replace(redone=redone)))
    return min(costs, key=lambda cost: cost.total, default=None)
