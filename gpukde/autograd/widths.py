"""The gradient in the kernel's width, and through Scott's and Silverman's rules in the points and their weights.

It is carried as the *stretch*: twice the gradient in the kernel's covariance, with each row and column multiplied by
that axis's standard deviation. That (d, d) matrix has no units, so it stays in range where a covariance would not.
"""

from typing import NamedTuple

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.engine.boundaries.domain import wrap
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.model.estimate import Model
from gpukde.selectors.problem import checked_size, circular_mean
from gpukde.selectors.rules import FACTORS

RULES = "scott", "silverman"
# A second moment is as good as the plain sum times a squared distance, which is up to about this where terms matter.
_SQUARED_REACH = 30
# So many second moments go in one request, which bounds its memory.
_MOST_MOMENTS = 64
# About the relative rounding of a gradient that is summed in float64.
_ROUNDING = 1e-14


class Width(NamedTuple):
    """How the caller gave it: by a `rule`, or as an array of `ndim` axes. A rule's is a matrix."""

    rule: str | None
    ndim: int

    @property
    def is_matrix(self) -> bool:
        return self.ndim == 2


def lever(model: Model) -> float | None:
    """By how much `stretch_from_slopes` magnifies the errors of the slopes, or None if moments are the better way.

    Slopes cost d terms a pair where second moments cost d^2 / 2. But they cancel, and they know nothing of images.
    """
    sample, (std, unmix, _) = model.sample, model.bandwidth.whitening()
    if sample.domain is not None or sample.points.d <= LATTICE_DIMENSIONS:
        return None
    radii = (sample.points.box[1] / 2 - sample.points.box[0] / 2) / std / model.spec.factor_range[0]
    factor = 2 + float((radii if unmix is None else np.abs(unmix) @ radii).max())
    return factor if factor * _ROUNDING <= sample.options.rtol else None


def stretch_from_slopes(model: Model, by_points: Array, y: Array, by_locations: Array, mass: Array) -> Array:
    """Stretching the kernel does what shrinking the points and the locations `y` does, and lowers the density.

    `mass` is the sum of the densities, each times the loss's gradient in it.
    """
    sample, xp, (std, unmix, _) = model.sample, model.sample.xp, model.bandwidth.whitening()
    (x, _, kept), centre, std = sample.rows(), xp.asarray((sample.points.box / 2).sum(axis=0)), xp.asarray(std)
    moved = sum((slopes * std).T @ ((at - centre) / std) for slopes, at in ((by_points[kept], x), (by_locations, y)))
    stretch = -moved - mass * xp.asarray(np.eye(len(std)))
    if unmix is not None:
        stretch = stretch @ xp.asarray(unmix.T @ unmix)
    return (stretch + stretch.T) / 2


def stretch_from_moments(model: Model, request: Request, g: Array, matrix: bool) -> Array:
    """From the second moments of the differences, for a loss with the gradient `g`. Only a `matrix` needs them all."""
    xp, d, unmix = model.sample.xp, request.points.d, model.bandwidth.whitening()[1]
    rows, columns = np.triu_indices(d) if matrix else np.diag_indices(d)
    hermites = np.ones((len(rows), 2, 2), np.int32)
    hermites[:, 0, 0], hermites[:, 1, 0] = rows, columns
    if gaussian := model.spec.is_gaussian:
        # A lattice knows only Hermite polynomials. The one of order 2 has the fall in the kernel's height built in.
        hermites[rows == columns, :, 1] = 2, 0

    def weighed(batch: slice, results: list[Array]) -> Array:
        plain, *moments = (xp.where(g[batch] == 0, 0.0, g[batch] * values).sum() for values in results)
        return xp.stack([g[batch].sum() if request.log else plain, *moments])

    stretch = xp.zeros((d, d))
    for start in range(0, len(rows), _MOST_MOMENTS):
        some = slice(start, start + _MOST_MOMENTS)
        spec = request.spec._replace(moments=Moments(hermites[some], np.zeros(len(hermites[some]))))
        sums: Array = sum(model.moments(request._replace(spec=spec, rtol=request.rtol / _SQUARED_REACH), weighed))
        stretch[rows[some], columns[some]] = stretch[columns[some], rows[some]] = sums[1:]
    if not gaussian:
        stretch -= sums[0] * xp.asarray(np.eye(d))
    return stretch if unmix is None else xp.asarray(unmix.T) @ stretch @ xp.asarray(unmix)


def in_given_form(model: Model, width: Width, stretch: Array) -> Array:
    """The gradient in a `bw` that was given as a number, as one for each axis, or as a covariance."""
    xp, d = model.sample.xp, len(stretch)
    given = xp.asarray(model.bandwidth.std / model.sample.options.adjust)
    if width.is_matrix:
        return stretch / 2 / given / given[:, None]
    by_axis = stretch[np.arange(d), np.arange(d)] / given
    return by_axis if width.ndim else by_axis.sum()


def through_rule(model: Model, width: Width, stretch: Array) -> dict[str, Array]:
    """What the points and their weights do to the loss by way of the rule's covariance."""
    assert width.rule is not None
    sample, xp, points, tilt = model.sample, model.sample.xp, model.sample.points, model.bandwidth.tilt
    (x, w), d, size = sample.all_rows(), points.d, checked_size(width.rule, sample, model.sample_size)
    counts = xp.isfinite(x).all(axis=1) & (w is None or xp.isfinite(w))
    shares = xp.where(counts, 1.0 if w is None else w, 0.0) / points.total
    x = xp.where(counts[:, None], x, xp.asarray(points.box[0]))
    for k, period in enumerate(sample.domain.period.tolist() if sample.domain else ()):
        if period:
            x[:, k] = wrap(x[:, k], circular_mean(x[:, k], shares, period), period)
    z = (x - xp.asarray((points.box / 2).sum(axis=0))) / xp.asarray(model.bandwidth.std)
    z -= shares @ z
    # The covariance is this multiple of the points' mean square about their mean.
    multiple = (sample.options.adjust * FACTORS[width.rule](size, d)) ** 2 * size / (size - 1)
    pulls = multiple * (z @ stretch)
    found = {"points": shares[:, None] * pulls / xp.asarray(model.bandwidth.std)}
    if w is not None:
        # Twice the gradient in the log of a factor on the whole covariance.
        overall = (stretch * xp.asarray(np.eye(d) if tilt is None else tilt @ tilt.T)).sum()
        by_weights = ((z * pulls).sum(axis=1) - overall) / 2
        if model.sample_size is None:
            # Weights also set the effective size, and the multiple falls as this power of it.
            by_weights -= overall * (2 / (d + 4) + 1 / (size - 1)) * (1 - size * shares)
        found["weights"] = xp.where(counts, by_weights * (points.weight_scale / points.total), 0.0)[:, None]
    return found
