"""Options that a seed draws together, with the planner left alone, on jobs that are large enough for every method.

Each method has its own tests. These are for where two of them meet. GPUKDE_TEST_SEEDS=100:900 runs other seeds.
"""

import os

import numpy as np
import pytest

import gpukde
from gpukde.engine import tuning
from tests import shapes
from tests.mixture import KERNELS, Mixture
from tests.reference import grid_rows

SEEDS = range(*map(int, os.environ.get("GPUKDE_TEST_SEEDS", "0:24").split(":")))
JUDGED = 24


def draw_domain(rng, points, std):
    """Walls and periods, each so long that the next images are all that count."""
    bounds, period = [], []
    for low, high, width in zip(points.min(axis=0), points.max(axis=0), std, strict=True):
        high, kind = max(high + width / 10, low + 60 * width), rng.integers(5)
        bounds.append([None, None, (low, None), (low, high), None][kind])
        period.append((high - low) * rng.uniform(1, 1.2) if kind == 4 else None)
    return {"bounds": bounds, "period": period}


def draw_estimate(rng):
    d, n = rng.choice([1, 2, 2, 3, 3, 5]), int(10 ** rng.uniform(3.5, 5.5))
    shape = shapes.Generated(rng.integers(200)) if rng.random() < 0.6 else rng.choice(shapes.SHAPES[:-1])
    case, options = shape(rng, n, d), {"kernel": "gaussian" if rng.random() < 0.65 else rng.choice(KERNELS)}
    std = np.sqrt(np.diag(case.bw)) if np.ndim(case.bw) == 2 else np.full(d, case.bw)
    if d > 1 and rng.random() < 0.15:
        case = case._replace(bw=np.outer(std, std) * (0.5 + 0.5 * np.eye(d)))
    elif d < 4 and np.ndim(case.bw) < 2 and rng.random() < 0.4:
        options |= draw_domain(rng, case.points, std)
    if rng.random() < 0.1:
        options["bw_factors"] = 2 ** rng.uniform(-2, 1, n)
    if rng.random() < 0.15:
        case = case._replace(weights=rng.normal(1, 1, n) * (rng.random(n) < 0.8))
    return case, options


def draw_locations(rng, case, is_plain):
    """Fewer of them where the time is quadratic."""
    (n, d), most = case.points.shape, 3e5 if is_plain else 1e9 / len(case.points)
    m, kind = int(most * 10 ** rng.uniform(-1, 0)), rng.integers(4)
    if kind < 2 and d < 4:
        grid = gpukde.Grid(*(np.linspace(*ends, int(m ** (1 / d) * rng.uniform(0.6, 1.2))) for ends in case.box.T))
        return grid, grid_rows(grid)
    return (case.points if kind == 2 and n <= most else shapes.locations(rng, case, m),) * 2


def telling_rows(rng, values):
    """Some rows of every size of value, from the least to the largest, since tails are where methods fail."""
    sizes = np.abs(values).reshape(len(values), -1).max(axis=1)
    order = np.argsort(sizes)[np.count_nonzero(sizes == 0) :] if sizes.any() else np.arange(len(sizes))
    ranks = np.geomspace(1, len(order), JUDGED // 2).astype(int) - 1
    return np.concatenate([order[ranks], rng.integers(len(values), size=JUDGED // 2)])


@pytest.mark.parametrize("seed", SEEDS)
def test_options_that_meet(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    case, options = draw_estimate(rng)
    (n, d), weights = case.points.shape, case.weights
    is_plain = d < 4 and options["kernel"] == "gaussian" and "bw_factors" not in options
    locations, rows = draw_locations(rng, case, is_plain)
    member, is_signed = (
        rng.choice(["pdf", "pdf", "pdf", "gradient", "others", "columns"]),
        np.any(np.less(0 if weights is None else weights, 0)),
    )
    log, rtol = bool(rng.random() < 0.35 and not is_signed), rng.choice([1e-2, 1e-5, 1e-5, 1e-5, 1e-9])
    if rng.random() < 0.15:
        monkeypatch.setattr(tuning, "CHUNK_ROWS", n // 3 + 1)
        monkeypatch.setattr(tuning, "BATCH_ROWS", len(rows) // 2 + 1)
    if member == "columns":
        weights = rng.lognormal(size=(n, 6)) * (rng.random((n, 6)) < 0.3) * 10.0 ** rng.integers(-15, 15, 6)
        weights[:, 0] *= case.points[:, 0] <= np.median(case.points[:, 0])
    kde = gpukde.KDE(case.points, case.bw, weights=weights, rtol=rtol, backend="cpu", **options)
    atol = 0.0
    if member == "pdf" and not log and rng.random() < 0.3:
        atol = float(np.abs(kde.pdf(case.points[:200])).max()) * 10 ** rng.uniform(-9, -2)
        kde = gpukde.KDE(case.points, case.bw, weights=weights, rtol=rtol, atol=atol, backend="cpu", **options)

    def judge(weights, picked, **how):
        if any(options.get("period", ())):
            # The plain sum takes its images from where the points are.
            lengths, low = np.array(options["period"], float), case.points.min(axis=0)
            picked = picked - np.nan_to_num(np.floor((picked - low) / lengths) * lengths)
        return Mixture(case.points, case.bw, weights=weights, cells=1, **options).at(picked, **how)

    if member == "gradient":
        values = kde.gradient(locations, log=log).reshape(-1, d)
        picks = telling_rows(rng, values)
        judge(weights, rows[picks], slopes=True).check_gradient(values[picks], rtol, log=log)
    elif member == "others" and (is_plain or n < 30_000):
        values = kde.leave_one_out(log=log)
        picks = telling_rows(rng, values)
        judge(weights, case.points[picks], own=picks).check(values[picks], rtol, log=log)
    else:
        values = (kde.logpdf if log else kde.pdf)(locations).reshape(len(rows), -1)
        for column in range(min(values.shape[1], 2)):
            picks, each = telling_rows(rng, values[:, column]), weights[:, column] if member == "columns" else weights
            judge(each, rows[picks]).check(values[picks, column], rtol, atol, log)
