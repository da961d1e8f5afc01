"""Kernels, walls, members, selectors and scikit-learn's class, beside a rival or beside the plain density."""

import functools

import numpy as np
import pytest

import gpukde
from benchmarks import jobs
from benchmarks.goals import SELECTORS
from tests.mixture import Mixture
from tests.reference import grid_rows

KDE = functools.partial(gpukde.KDE, backend="cpu")
evaluate = functools.partial(gpukde.evaluate, backend="cpu")
ROWS = np.arange(0, 10**5, 12_501)


@pytest.mark.parametrize("who", ["gpukde", "scikit-learn at 1 location in 10"])
def test_kernel_density(measure, monkeypatch, who):
    monkeypatch.setenv("GPUKDE_BACKEND", "cpu")
    (points, bw, *_), module = (
        jobs.shaped(10**5, 2),
        gpukde if who == "gpukde" else pytest.importorskip("sklearn.neighbors"),
    )
    estimator = module.KernelDensity(bandwidth=bw)
    locations = points if who == "gpukde" else points[::10]
    logs = measure(
        "KernelDensity, 1e5 at themselves",
        who,
        lambda: estimator.fit(points).score_samples(locations),
        warm=who == "gpukde",
    )
    jobs.check(np.exp(logs), points, locations, bw, rtol=1e-10 if who == "gpukde" else 1e-5)


@pytest.mark.parametrize("who", ["gpukde", "KDEpy"])
def test_biweight(measure, who):
    case, job = jobs.shaped(10**6, 2), "biweight, 1e6 → 512²"
    nodes = grid_rows(grid := jobs.grid_over(case, 512))
    if who == "KDEpy":
        rival = pytest.importorskip("KDEpy").FFTKDE
        assert measure(job, who, lambda: rival("biweight", case.bw).fit(case.points).evaluate(nodes)).max() > 0
        return
    values = measure(job, who, lambda: evaluate(case.points, grid, case.bw, kernel="biweight")).ravel()
    rows = values.argsort()[::-12_501]
    Mixture(case.points, case.bw, "biweight").at(nodes[rows]).check(values[rows])


@pytest.mark.parametrize("who", ["pdf", "walls", "period", "gradient", "log gradient", "leave_one_out", "levels"])
def test_members(measure, who):
    points, bw, *_ = jobs.shaped(10**6, 2)
    options = {
        "walls": {"bounds": list(zip(points.min(axis=0), points.max(axis=0), strict=True))},
        "period": {"period": np.ptp(points, axis=0).round(1).tolist()},
    }.get(who, {})
    ask = {
        "gradient": lambda kde: kde.gradient(points),
        "log gradient": lambda kde: kde.gradient(points, log=True),
        "leave_one_out": lambda kde: kde.leave_one_out(),
        "levels": lambda kde: kde.levels([0.68, 0.95]),
    }.get(who, lambda kde: kde.pdf(points))
    values = measure("1e6 2-D points", who, lambda: ask(KDE(points, bw, **options)))
    if who == "levels":
        assert values[0] > values[1] > 0
        return
    rows = np.append(ROWS[:3], points.argmin(axis=0))
    judge = Mixture(points, bw, cells=1, **options).at(
        points[rows], "gradient" in who, rows if who == "leave_one_out" else None
    )
    (judge.check_gradient if "gradient" in who else judge.check)(values[rows], log="log" in who)


@pytest.mark.parametrize("who", ["pruned", "abramson"])
def test_abramson(measure, who):
    (points, bw, *_), options = jobs.shaped(10**5, 2), {"adaptive": who} if who == "abramson" else {"method": who}
    values = measure("1e5 2-D points", who, lambda: evaluate(points, points, bw, **options))
    Mixture(points, bw, bw_factors=KDE(points, bw, **options).bw_factors).at(points[ROWS]).check(values[ROWS])


@pytest.mark.parametrize("who", ["gpukde", "statsmodels"])
def test_cross_validation(measure, who):
    points, job = jobs.shaped(2000, 2).points, "cv-ml, 2,000 2-D points"
    ours = functools.partial(gpukde.select_bandwidth, points, "cv-ml", backend="cpu")
    if who == "gpukde":
        assert (measure(job, who, ours).std > 0).all()
        return
    rival = pytest.importorskip("statsmodels.nonparametric.kernel_density").KDEMultivariate
    np.testing.assert_allclose(
        measure(job, who, lambda: rival(points, "cc", "cv_ml").bw, warm=False), ours().std, rtol=0.01
    )


@pytest.mark.parametrize(("d", "who"), [(d, who) for d, names in SELECTORS.items() for who in ("pdf", *names)])
def test_selectors(measure, d, who):
    (points, bw, *_), job = jobs.shaped(10**6, d), f"selectors, 1e6 {d}-D points"
    if who == "pdf":
        jobs.check(measure(job, who, lambda: evaluate(points, points, bw)), points, points, bw)
    else:
        std = measure(job, who, lambda: gpukde.select_bandwidth(points, who, backend="cpu"), 0.3).std
        assert ((bw / 10 < std) & (std < bw * 2)).all()
