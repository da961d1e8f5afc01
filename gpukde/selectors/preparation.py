"""What the data-driven selectors share: the rows that they see, in standard units, and the limits on their widths."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.records import GAUSSIAN
from gpukde.backend.reductions import dot
from gpukde.engine.boundaries.domain import MOST_IMAGES, Domain
from gpukde.engine.kernel_spec import KernelSpec
from gpukde.engine.request import Request
from gpukde.model.bandwidth import Bandwidth, from_covariance
from gpukde.model.estimate import Model, make_model
from gpukde.model.sample import Sample
from gpukde.selectors.problem import Problem, around_circular_means, checked_size, failure, pose
from gpukde.selectors.screening import Screened, kept_shares, screen

# On the CPU, more points are sorted by cell, so that the many passes over them find their lattices in a cache.
_UNSORTED = 100_000
# Every trial costs a sum for each mirror image. Where walls make more than these, the trials do without walls.
_MOST_MIRRORS = 81


class Prepared(NamedTuple):
    """The points of a `problem`, in units of their standard deviations, with `shares` of the weight that sum to 1.

    Each axis's width belongs between its `floor` and its `cap`. `rounded` and `local_scale` are as in `Screened`.
    """

    problem: Problem
    sample: Sample
    x: Array
    shares: Array
    domain: Domain
    floor: NDArray
    cap: NDArray
    rounded: NDArray
    local_scale: NDArray

    def trial(self, bandwidth: Bandwidth, spec: KernelSpec, log: bool, rtol: float) -> tuple[Model, Request]:
        """Sums at the points themselves."""
        model = make_model(self.sample, bandwidth, GAUSSIAN)
        request = model.request(self.sample.data.table, log)
        return model, request._replace(spec=spec, rtol=rtol)

    def finish(self, chosen: Bandwidth) -> Bandwidth:
        """Within the limits, and in the caller's units."""
        capped = Bandwidth(np.minimum(chosen.std, self.cap), chosen.tilt)
        if capped.tilt is not None and (capped.std < self.floor).any():
            # Stretching an axis would keep its correlations, and so leave the kernel as thin across them.
            capped = from_covariance(capped.covariance + np.diag(np.maximum(self.floor**2 - capped.std**2, 0)))
        # The last digits go up, so that rounding cannot take a width under its floor.
        return Bandwidth(np.maximum(capped.std, self.floor * (1 + 1e-15)) * self.problem.spread.std, capped.tilt)


def _screened(selector: str, sample: Sample, sample_size: float | None) -> tuple[Problem, list[Screened]]:
    """The problem for the rows that are neither outliers nor in a point mass."""
    data, size, xp = sample.data, checked_size(selector, sample, sample_size), sample.xp
    # The rows are read once, since reading may mean a transfer or a Dask graph.
    x, w, _ = around_circular_means(sample).rows()
    counts = None if w is None or sample_size is None else xp.maximum(w * (size / w.sum()), 1)
    columns, aside = [screen(column, w, counts) for column in x.T], ""
    if (kept := kept_shares(columns)) is not None:
        names = data.columns(k for k, column in enumerate(columns) if column.kept is not None)
        aside = f"{names} cleared of outliers and point masses first, and then "
        if (kept.sum() if counts is None else dot(kept, counts)) <= x.shape[1]:
            raise failure(selector, f"{aside}too few rows are left", data)
        before = xp.ones(len(x)) if w is None else w
        after, rows = kept * before, xp.flatnonzero(kept > 0)
        size = float(after.sum() * (after.sum() / dot(after, before) if sample_size is None else size / before.sum()))
        x, w = x.take(rows, axis=0), None if w is None and kept[rows].min() == 1 else after[rows]
    problem = pose(selector, sample.with_rows(x, w, sample.domain), size, data, aside)
    return problem._replace(given=sample_size is not None), columns


def widest_kernels(domain: Domain) -> NDArray:
    """A kernel of half a period, or half the distance between two walls, is as good as flat.

    With many such axes it has to be narrower, or the estimate would need too many images.
    """
    lengths = domain.high - domain.low
    closed = int(np.isfinite(lengths).sum())
    images = MOST_IMAGES * 0.5 ** (len(domain.axes) - closed)
    return lengths * np.clip((int(images ** (1 / max(closed, 1))) - 1) / 16, 0.05, 0.5)


@np.errstate(over="ignore")
def standard_domain(domain: Domain | None, origin: NDArray, std: NDArray) -> Domain:
    if domain is None:
        return Domain(np.full(len(std), -np.inf), np.full(len(std), np.inf), np.zeros(len(std)))
    period = domain.period / std
    low, high = ((end - origin) / std for end in (domain.low, domain.high))
    return Domain(np.where(period > 0, 0, low), np.where(period > 0, period, high), period)


def with_walls_that_matter(domain: Domain, box: NDArray) -> Domain:
    """No kernel reaches a wall that is farther from the points than they are spread out."""
    (first, last), wraps = box, domain.period > 0
    near = np.array([first - domain.low, domain.high - last]) < last - first
    if np.log(1 + near.sum(axis=0)[~wraps]).sum() > np.log(_MOST_MIRRORS + 0.5):
        near[:] = False
    low, high = np.where(near | wraps, [domain.low, domain.high], [[-np.inf], [np.inf]])
    return Domain(low, high, domain.period)


def prepare(selector: str, sample: Sample, sample_size: float | None) -> Prepared:
    problem, columns = _screened(selector, sample, sample_size)
    (x, w, _), std, xp = problem.sample.rows(), problem.spread.std, sample.xp
    # A typical point as the origin costs the others no digits.
    origin = np.median(to_host(x[:: len(x) // 101 + 1]), axis=0)
    x = (x - xp.asarray(origin)) / xp.asarray(std)
    if sample.gpu is None and len(std) == 2 and len(x) > _UNSORTED:
        cells = (x * 32 + 128).clip(0, 255).astype(np.uint16)
        order = (cells[:, 0] << 8 | cells[:, 1]).argsort(kind="stable")
        x, w = x.take(order, axis=0), None if w is None else w[order]
    whole = standard_domain(sample.domain, origin, std)
    domain = with_walls_that_matter(whole, (problem.sample.points.box - origin) / std)
    standard = sample.with_rows(x, w, domain if domain.axes else None, normalize=True, atol=0.0, method="auto")
    spacing, rounded, local_scale = map(np.array, zip(*(column[:3] for column in columns), strict=True))
    # Under half of the spacing of rounded values, a kernel sees only its ties.
    floor = spacing / 2 / std
    shares = xp.full(len(x), 1 / len(x)) if w is None else w / w.sum()
    return Prepared(
        problem,
        standard,
        x,
        shares,
        domain,
        floor,
        np.maximum(widest_kernels(whole), floor),
        rounded,
        local_scale / std,
    )
