"""Selectors on a sphere, which give one length and then a width for each further column."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import to_host
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.coordinates import DEGREE, Coordinates
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.sample import Sample
from gpukde.selectors.cross_validation import Trial, cross_validate
from gpukde.selectors.preparation import Prepared, prepare
from gpukde.selectors.problem import around_circular_means, check_weights, failure
from gpukde.selectors.rules import FACTORS

ON_SPHERE = "scott", "silverman", "cv-ml"


def _rule_of_thumb(selector: str, sample: Sample, sample_size: float | None) -> NDArray:
    """The sphere's spread is that of the chords, shared between two axes. On a small map it is the mean of theirs."""
    check_weights(selector, sample)
    data, points = sample.data, around_circular_means(sample).points
    if (size := sample_size or points.total**2 / points.squares) < 1 + 1e-12:
        raise failure(selector, "one point has all the weight", data)
    spread, scale = sample.beside_data(points.covariance)
    std, roundings = np.sqrt(abs(spread.diagonal())) / scale, np.spacing(abs(points.box).max(axis=0))
    std[:3], roundings[:3] = math.hypot(*std[:3]) / math.sqrt(2), roundings[:3].max()
    if len(constant := np.flatnonzero(std < 2 * roundings)):
        raise failure(selector, f"{data.columns(constant.tolist())} constant", data)
    return std[2:] * math.sqrt(size / (size - 1)) * FACTORS[selector](size, data.d)


def _after(first: Domain, domain: Domain | None, start: int, d: int) -> Domain:
    """The axes of `first`, and then those of `domain` from `start` on, which are d."""
    rest = np.outer([-np.inf, np.inf, 0], np.ones(d)) if domain is None else np.array(domain)[:, start:]
    return Domain(*np.hstack([np.array(first), rest]))


def _prepare(sample: Sample, sample_size: float | None) -> tuple[Prepared, float]:
    """Screened in degrees, with its limits for each of the widths. Also the radius in its units."""
    check_weights("cv-ml", sample)
    (z, w, _), xp, further = sample.rows(), sample.xp, sample.data.d - 2
    sphere = Coordinates(sphere=(radius := sample.coordinates.sphere or 0.0))
    globe = Domain(np.array([-180, -np.inf]), np.array([180, np.inf]), np.array([360.0, 0]))
    in_degrees = sample.with_rows(sphere.unrolled(z), w, _after(globe, sample.domain, 3, further))
    names = sample.data.names or tuple(range(sample.data.d))
    flat = prepare("cv-ml", in_degrees._replace(data=in_degrees.data._replace(names=names)), sample_size)

    (x, w, _), std = flat.problem.sample.rows(), flat.problem.spread.std
    z = sphere.to_engine(x[:, :2])
    z -= z[0].copy()
    spans = to_host(z.max(axis=0) - z.min(axis=0))
    lengths = std[:2] * radius * DEGREE * [math.cos(float(abs(x[:, 1]).mean()) * DEGREE), 1]
    unit = math.hypot(*lengths) / math.sqrt(2)
    # The last of the three axes sets the widest kernel that is tried.
    z = xp.column_stack([z[:, spans.argsort().tolist()] / unit, *([flat.x[:, 2:]] if further else [])])
    domain = _after(Domain(*np.outer([-np.inf, np.inf, 0], np.ones(3))), flat.domain, 2, further)
    standard = flat.sample.with_rows(z, w, domain if domain.axes else None)

    def with_length(values: NDArray, pick: Callable) -> NDArray:
        return np.append(pick(values[:2] * lengths) / unit, values[2:])

    data = flat.problem.data._replace(names=names[1:])
    problem = flat.problem._replace(spread=Bandwidth(np.append(unit, std[2:])), data=data)
    shares = xp.full(len(z), 1 / len(z)) if w is None else w / w.sum()
    floor, cap = with_length(flat.floor, np.max), np.append(np.inf, flat.cap[2:])
    rounded, local_scale = np.append(flat.rounded[:2].all(), flat.rounded[2:]), with_length(flat.local_scale, np.min)
    return Prepared(problem, standard, z, shares, domain, floor, cap, rounded, local_scale), radius / unit


def _on_sphere(radius: float, judge: Callable[[NDArray], Trial], widths: NDArray) -> Trial:
    """From the likelihood in space: a kernel there is one width lower, and not divided by its mass on the sphere."""
    trial = judge(np.append([widths[0]] * 2, widths))
    exponent = min(2 * (radius / math.exp(widths[0])) ** 2, 700)
    slope = trial.slopes[:3].sum() - 1 - 2 * exponent / math.expm1(exponent)
    value = trial.value - widths[0] + math.log(-math.expm1(-exponent))
    return Trial(widths, value, np.append(slope, trial.slopes[3:]))


def spherical_widths(selector: str, sample: Sample, sample_size: float | None) -> Bandwidth:
    """For the engine's axes."""
    if selector != "cv-ml":
        return Bandwidth(sample.coordinates.engine_widths(_rule_of_thumb(selector, sample, sample_size)))
    points, radius = _prepare(sample, sample_size)
    chosen = points.finish(cross_validate(points, partial(_on_sphere, radius)))
    return Bandwidth(sample.coordinates.engine_widths(chosen.std))
