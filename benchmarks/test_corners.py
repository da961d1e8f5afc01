"""The features that lag furthest, each beside the plain density of the same job."""

import numpy as np
import pytest
from scipy.special import ndtr

import gpukde
from benchmarks import jobs
from benchmarks.goals import MEMBER_JOBS
from tests.mixture import Mixture
from tests.reference import grid_rows

# Points, dimensions, and the size of a grid or None for the points themselves.
CORNERS = {
    "epanechnikov, 1e6 → 4,096": (10**6, 1, 4096),
    "epanechnikov, 1e6 1-D at themselves": (10**6, 1, None),
    "epanechnikov, 1e6 2-D at themselves": (10**6, 2, None),
    "cosine, 1e6 2-D at themselves": (10**6, 2, None),
    "raised-cosine, 1e6 2-D at themselves": (10**6, 2, None),
    "tricube, 1e6 2-D at themselves": (10**6, 2, None),
    "triangular, 1e6 2-D at themselves": (10**6, 2, None),
    "biweight, 1e6 → 128³": (10**6, 3, 128),
    "tricube, 1e6 → 128³": (10**6, 3, 128),
    "exponential, 1e5 → 256²": (10**5, 2, 256),
    "exponential, 1e6 → 512²": (10**6, 2, 512),
    "exponential, 1e6 2-D at themselves": (10**6, 2, None),
    "abramson, 1e5 → 256²": (10**5, 2, 256),
    "abramson, 1e6 1-D at themselves": (10**6, 1, None),
    "abramson, 1e6 2-D at themselves": (10**6, 2, None),
    "balloon, 1e5 → 256²": (10**5, 2, 256),
    "cdf, 1e5 → 48³": (10**5, 3, 48),
    "gradient, 20,000 8-D at themselves": (20_000, 8, None),
}


@pytest.mark.parametrize("who", ["gpukde", "pdf"])
@pytest.mark.parametrize("job", CORNERS)
def test_corners(measure, job, who):
    (n, d, size), feature = CORNERS[job], job.partition(",")[0] if who == "gpukde" else "pdf"
    points, bw, *_ = case = jobs.shaped(n, d)
    at, member = jobs.grid_over(case, size) if size else points, feature if hasattr(gpukde.KDE, feature) else "pdf"
    options = {} if feature == member else {"adaptive" if feature in ("abramson", "balloon") else "kernel": feature}

    def estimate():
        return gpukde.KDE(points, bw, backend="cpu", **options)

    values = measure(f"corner: {job}", who, lambda: getattr(estimate(), member)(at))
    nodes = grid_rows(at) if size else at
    rows = np.linspace(0, len(nodes) - 1, 12, dtype=int)[1:-1]
    values, nodes = values.reshape(len(nodes), -1)[rows], nodes[rows]
    if feature == "cdf":
        np.testing.assert_allclose(
            values[:, 0], ndtr((nodes[:, None] - points) / bw).prod(axis=2).mean(axis=1), 0, 1e-5
        )
    elif feature == "balloon":
        # Each value gives away its width, at which a plain estimate must have that value too.
        for node, value in zip(nodes, values[:, 0], strict=True):
            width = (n**-0.5 / value) ** (1 / d) / np.sqrt(2 * np.pi)
            np.testing.assert_allclose(Mixture(points, width).pdf(node[None]), value, rtol=1e-3)
    else:
        mixture = Mixture(points, bw, options.get("kernel", "gaussian"), bw_factors=estimate().bw_factors)
        judge = mixture.at(nodes, feature == "gradient")
        (judge.check_gradient if feature == "gradient" else judge.check)(values)


@pytest.mark.parametrize(("job", "who"), [(job, who) for job, own in MEMBER_JOBS.items() for who in ("pdf", *own[-1])])
def test_members(measure, job, who):
    """At the points themselves. Adaptive widths are found beforehand, as they would add the same to every member."""
    n, d, kernel, adaptive, _ = MEMBER_JOBS[job]
    points, bw, *_ = jobs.shaped(n, d)
    shape = {"kernel": kernel, "bw_factors": gpukde.KDE(points, bw, kernel=kernel, adaptive=adaptive).bw_factors}
    at, rows = () if who == "leave_one_out" else (points,), np.arange(0, n, n // 5)
    values = measure(job, who, lambda: getattr(gpukde.KDE(points, bw, backend="cpu", **shape), who)(*at), 0)[rows]
    if who == "cdf":
        direct = gpukde.KDE(points, bw, method="direct", rtol=1e-9, **shape).cdf(points[rows])
        np.testing.assert_allclose(values, direct, 0, 1e-5)
    else:
        judge = Mixture(points, bw, **shape).at(points[rows], who == "gradient", None if at else rows)
        (judge.check_gradient if who == "gradient" else judge.check)(values)
