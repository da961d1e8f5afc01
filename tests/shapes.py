"""Kinds of data that strain an estimator. Each gives a case of about `n` points in `d` dimensions."""

from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    """`box` is where to look: the lowest and the highest coordinate on each axis."""

    points: np.ndarray
    bw: Any
    box: np.ndarray
    weights: np.ndarray | None = None


def usual_bw(points):
    n, d = points.shape
    return float(points.std(axis=0).mean() * n ** (-1 / (d + 4)))


def padded(points, bw, pad=3):
    std = np.sqrt(np.diag(bw)) if np.ndim(bw) == 2 else bw
    return Case(points, bw, np.array([points.min(axis=0) - pad * std, points.max(axis=0) + pad * std]))


def clusters(rng, n, d):
    centres, widths, member = 3 * rng.normal(size=(8, d)), rng.uniform(0.3, 1.2, 8), rng.integers(8, size=n)
    points = centres[member] + widths[member, None] * rng.normal(size=(n, d))
    return padded(points, usual_bw(points))


def heavy_tails(rng, n, d):
    points = rng.standard_t(2, size=(n, d))
    return padded(points, usual_bw(points))


def cauchy_core(rng, n, d):
    return Case(rng.standard_cauchy((n, d)), 1.5 * n ** (-1 / (d + 4)), np.outer([-20.0, 20], np.ones(d)))


def outlier(rng, n, d):
    case = clusters(rng, n, d)
    case.points[n // 3] += 1e9 * case.bw
    return case


def hard_edges(rng, n, d):
    points = rng.uniform(size=(n, d))
    return padded(points, usual_bw(points), pad=12)


def curve(rng, n, d):
    angle = rng.uniform(0, 2 * np.pi, (n, 1))
    points = np.cos(angle * (1 + np.arange(d) // 2) - np.pi / 2 * (np.arange(d) % 2))
    return padded(points, usual_bw(points))


def ties(rng, n, d):
    points = np.round(clusters(rng, n, d).points / 2) * 2
    return padded(points, usual_bw(points))


def sorted_input(rng, n, d):
    case = clusters(rng, n, d)
    return case._replace(points=case.points[np.argsort(case.points[:, 0])])


def correlated(rng, n, d):
    correlation = np.full((d, d), 0.999) + 0.001 * np.eye(d)
    points = rng.normal(size=(n, d)) @ np.linalg.cholesky(correlation).T
    return padded(points, correlation * n ** (-2 / (d + 4)))


def wild_weights(rng, n, d):
    return clusters(rng, n, d)._replace(weights=10 ** rng.uniform(-15, 15, n))


def narrow(rng, n, d):
    case = clusters(rng, n, d)
    return padded(case.points, case.bw / 100)


def wide(rng, n, d):
    case = clusters(rng, n, d)
    return padded(case.points, case.bw * 100)


def zoomed(rng, n, d):
    case = clusters(rng, n, d)
    low, high = case.box
    return case._replace(box=np.array([low + 0.1 * (high - low), low + 0.2 * (high - low)]))


def far_wider(rng, n, d):
    case = clusters(rng, n, d)
    return case._replace(box=case.box.mean(axis=0) + 10 * (case.box - case.box.mean(axis=0)))


def offset(rng, n, d):
    """Epoch seconds and map coordinates, each axis in its own units."""
    case, units = clusters(rng, n, d), 10.0 ** (np.arange(d) % 3 * 2 - 2)
    return Case(case.points * units + 1.7e9, case.bw * units, case.box * units + 1.7e9)


def signed_weights(rng, n, d):
    return clusters(rng, n, d)._replace(weights=np.round(rng.normal(0.5, 1, n), 1))


CLIFFS = [heavy_tails, cauchy_core, outlier, hard_edges, curve, ties, sorted_input, correlated, wild_weights]
CLIFFS += [narrow, wide, zoomed, far_wider]
SHAPES = [clusters, *CLIFFS, offset, signed_weights]


def locations(rng, case, m):
    """A third on points, a third near points and a third anywhere in the box."""
    points = case.points[rng.integers(len(case.points), size=m)]
    std = np.sqrt(np.diag(case.bw)) if np.ndim(case.bw) == 2 else case.bw
    near = points + 3 * std * rng.normal(size=points.shape)
    return np.choose(np.arange(m)[:, None] % 3, [points, near, rng.uniform(*case.box, size=points.shape)])


class Generated:
    """A shape that a seed makes up: a mixture of blobs, tails, boxes and curves, which may then be rounded, strewn
    with outliers, sorted, weighted, or put in other units."""

    def __init__(self, seed):
        self._seed, self.__name__ = seed, f"seed_{seed}"

    def __call__(self, rng, n, d):
        # The seed alone decides what the shape is, whatever its size.
        picks = np.random.default_rng([self._seed, d])
        shares = picks.dirichlet(np.ones(picks.integers(1, 9)))
        apart, counts = 10 ** picks.uniform(0, 1.3), rng.multinomial(n, shares)
        points = np.vstack([self._part(picks, rng, count, d) + apart * picks.normal(size=d) for count in counts])
        points = rng.permutation(points)
        low, middle, high = np.quantile(points[:10_000], [0.05, 0.5, 0.95], axis=0)
        bw = float((high - low).mean() / 3.3 * n ** (-1 / (d + 4)) * 10 ** picks.uniform(-1, 0.3))
        low, high = np.quantile(points[:10_000], [0.001, 0.999], axis=0)
        box = middle + (np.array([low - 3 * bw, high + 3 * bw]) - middle) * 10 ** picks.uniform(-0.3, 0.3)
        rounded, strewn, filled, ordered, weighted, moved = picks.random(6) < 0.2
        if rounded:
            points = np.round(points / (spacing := bw * 10 ** picks.uniform(-1, 0.7))) * spacing
        if strewn:
            points[: n // 1000 + 1] *= 10 ** rng.uniform(0, 4, (n // 1000 + 1, 1))
        if filled:
            points[-(n // 50) :, 0] = -9999
        if ordered:
            points = points[np.argsort(points[:, 0])]
        weights = np.exp(picks.uniform(0.5, 4) * rng.normal(size=n)) if weighted else None
        units, origin = (10 ** picks.uniform(-2, 2, d), 10 ** picks.uniform(3, 8)) if moved else (1.0, 0.0)
        return Case(points * units + origin, bw * units, box * units + origin, weights)

    @staticmethod
    def _part(picks, rng, n, d):
        kind, mixing = picks.integers(5), (np.eye(d) + 0.5 * picks.normal(size=(d, d))) * 10 ** picks.uniform(-1, 0.3)
        if kind == 0:
            return rng.standard_t(picks.uniform(1, 5), (n, d)) @ mixing
        if kind == 1:
            return rng.uniform(-2, 2, (n, d)) @ mixing
        if kind == 2:
            path = 3 * np.sin(rng.uniform(0, 6, (n, 1)) * picks.uniform(0.3, 2, d) + picks.uniform(0, 6, d))
            return (path + 10 ** picks.uniform(-3, -0.5) * rng.normal(size=(n, d))) @ mixing
        return (rng.lognormal(size=(n, d)) if kind == 3 else rng.normal(size=(n, d))) @ mixing
