"""Sums a compact kernel as a polynomial within its rim, in 2-D and 3-D. docs/methods.md has the theory.

Points are sorted into strips. Those that a whole group of locations reaches count through running sums of their
moments, and only those near the rim are summed pair by pair.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpukde.backend.constants import UNITS
from gpukde.backend.records import Buffer, Certificate, Mesh, Report
from gpukde.backend.strips import GROUP, LIGHTEST_DOUBLE, LIGHTEST_SINGLE, Layout, Polynomial, Rounding, Slope, Sorted
from gpukde.engine import tuning
from gpukde.engine.cache import Cache
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.lattice.window import Window
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.points import Chunk
from gpukde.engine.sweeps.polynomials import Fit, expand, heights
from gpukde.engine.sweeps.remainders import Remainder, add_remainder

# A block is two radii long, which is so many bandwidths.
BLOCK = 2 / UNITS
# So many points share a piece of a strip that is as long as it is wide.
POINTS_A_SQUARE = 32
# Into how many cells such a piece is cut, for points and for locations.
_POINT_CELLS, _LOCATION_CELLS = 3, 16
# Each is summed in turn. No term inside the rim underflows with the least weight and the least blur.
_PASSES = Rounding("float32", LIGHTEST_SINGLE, 2.0**-27), Rounding("float64", LIGHTEST_DOUBLE, 0.0)


class StripMethod(NamedTuple):
    """Strips in blocks over a `window`. Locations fail where points beyond it may count.

    They sum the kernel's `fit`, at the rim first in `precision`. A kernel with a cusp leaves a `remainder`.
    """

    window: Window
    precision: str
    fit: Fit
    remainder: Remainder | None


class _Output(NamedTuple):
    """The totals of this `number` take `gain` times the sums, or with a `slope` times those slopes."""

    number: int
    slope: Slope | None
    gain: float


def _mesh(job: Job, window: Window) -> Mesh:
    sizes = np.ceil(np.subtract(window.high, window.low) / BLOCK).astype(int) + 2
    transform = np.vstack([window.anchor, 1 - np.array(window.low) / BLOCK, job.to_bandwidths / BLOCK])
    return Mesh(transform, tuple(sizes.tolist()))


def _sort(job: Job, mesh: Mesh, x: Buffer, w: Buffer | None, are_points: bool) -> Sorted:
    """Each block gets as many strips as suit the rows in it."""
    backend, d = job.backend, len(mesh.sizes)
    counts = backend.lattice.weigh_cells(backend.lattice.cells(x, mesh), None, 1.0, math.prod(mesh.sizes))
    share, fineness = (POINTS_A_SQUARE, _POINT_CELLS) if are_points else (GROUP, _LOCATION_CELLS)
    used, blocks = np.flatnonzero(counts), np.zeros((len(counts), 2), np.int32)
    across = np.maximum((counts[used] / share) ** (1 / d) + 0.5, 1).astype(np.int32)
    strips = np.append(0, np.repeat(fineness * across + 1, across ** (d - 1)).cumsum()).astype(np.int32)
    blocks[used] = np.column_stack([strips[np.cumsum(across ** (d - 1)) - across ** (d - 1)], across])
    has_outliers = counts.reshape(mesh.sizes)[(slice(2, -2),) * d].sum() < len(x)
    layout = Layout(mesh, blocks, strips, fineness, not are_points, bool(has_outliers))
    return backend.strips.sort_into_strips(x, w, job.points.weight_scale, layout)


def _sources(job: Job, mesh: Mesh, chunk: Chunk, polynomial: Polynomial) -> tuple[Sorted, Buffer]:
    sources = _sort(job, mesh, chunk.x, chunk.w, True)
    return sources, job.backend.strips.strip_moments(sources, polynomial)


def _outputs(job: Job, fit: Fit, point_set: PointSet, tolerance: float) -> list[_Output]:
    """The plain sum, unless only a gradient is wanted, and each slope. Those of a flat kernel are zero."""
    moments, d, power = job.spec.moments, job.points.d, fit.power
    outputs = [_Output(0, None, point_set.sign * fit.gain)] if job.log or moments is None else []
    for k in range(len(job.spec.slopes) if power else 0):
        assert moments is not None
        directions = np.eye(d)[moments.hermites[:, 0, 0]]
        slope = Slope(directions[k] if moments.mix is None else moments.mix[k] @ directions, tolerance)
        outputs.append(_Output(k + 1, slope, job.sign(point_set, k) * 2 * power * UNITS * fit.gain))
    return outputs


def _own(job: Job, fit: Fit, gain: float, targets: Targets) -> Buffer:
    """What each target's own point adds. Its rounding is far under what the sum's bound allows for that term."""
    xp, (terms, offsets) = job.backend.xp, own_terms(job, 1 if gain > 0 else -1, targets)
    if offsets is not None:
        terms = terms * heights(job.spec.profile, (offsets * offsets).sum(axis=1) * UNITS**2)
    return job.backend.upload(xp.zeros(targets.size) + terms / fit.gain)


def _certify(
    job: Job, fit: Fit, sums: list[tuple], adding: float, targets: Targets, totals: Sequence[Totals]
) -> Buffer:
    """Add the values of each output at the targets where all of them pass. Return the other targets' indices."""
    backend, (tolerance, log2_floor) = job.backend, job.budget
    failed, found = backend.zeros((targets.size,), np.int32) if len(sums) > 1 else None, backend.empty((0,), np.int32)
    for is_trial in [True, False] if len(sums) > 1 else [False]:
        for (number, slope, gain), values, uppers in sums:
            own = _own(job, fit, gain, targets) if job.spec.skips else None
            floor, share = 2**log2_floor / abs(gain), job.image.share / abs(gain) if job.image else 0.0
            call = Certificate(tolerance, adding, floor, share, 0.0, slope is not None), own, failed, targets.rows
            bounds = uppers if is_trial or len(sums) < 2 else None
            found = backend.lattice.certify(values, bounds, *call, 0.0 if is_trial else gain, *totals[number])
    return found


def add_strips(
    job: Job, method: StripMethod, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report
) -> Buffer:
    """Add the point set's sums to the totals wherever they can be certified. Return the other targets' indices."""
    backend, d = job.backend, job.points.d
    mesh, polynomial = _mesh(job, method.window), expand(method.fit, d)
    # A position's rounding grows with the raw distances that go into it.
    blur = 64 * d * UNIT * float((np.abs(mesh.transform[2:]).dot(method.window.raw_extent(job)) + mesh.sizes).max())
    # A second pass needs the same sources, but many chunks of them would take too much memory.
    kept, failures = job._replace(cache=job.cache or Cache(tuning.CACHE_SHARE)), None
    for rounding in _PASSES if method.precision == "float32" else _PASSES[1:]:
        left = targets if failures is None else targets.subset(failures)
        sorted_targets, done = _sort(job, mesh, left.x(), None, False), 0
        # Horner's rule rounds twice for each coefficient of the series.
        misfit = method.fit.error + float(np.finfo(rounding.precision).eps) * (len(method.fit.series) - 1)
        # The polynomial of a kernel with a cusp may be steeper than the kernel, so its slopes earn no tolerance.
        outputs = _outputs(
            job, method.fit, point_set, 0.0 if method.remainder else job.budget.tolerance - 1.01 * misfit
        )
        sums = [(each, backend.zeros((left.size,)), backend.zeros((left.size,))) for each in outputs]
        for chunks, chunk in enumerate(point_set.chunks(), 1):  # noqa: B007
            make = functools.partial(_sources, job, mesh, chunk, polynomial)
            holder = kept if len(chunk.x) == point_set.n else job
            sources = holder.prepared(chunk.key, (method.window, method.fit), make)
            blurred = rounding._replace(blur=rounding.blur + blur)
            for output, values, uppers in sums:
                backend.strips.sum_strips(*sources, sorted_targets, polynomial, blurred, output.slope, values, uppers)
            if failures is None:
                report((done := done + len(chunk.x)) / point_set.n)
        if rest := method.remainder:
            sums = [(each, *add_remainder(kept, rest, point_set, left, each.slope, blur, *two)) for each, *two in sums]
        found = _certify(job, method.fit, sums, 1.01 * misfit + 4 * UNIT * chunks, left, totals)
        failures = found if failures is None else backend.take(failures, found)
        if not len(failures):
            break
    return failures
