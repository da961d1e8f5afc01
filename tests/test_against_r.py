"""Real data against R. r_values.json names the call behind each value."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpukde

R = json.loads(Path(__file__).with_name("r_values.json").read_text())
DATA = Path(__file__).parents[1] / "examples" / "data"
FAITHFUL, PIMA = pd.read_csv(DATA / "faithful.csv"), pd.read_csv(DATA / "pima.csv")
COLUMNS = {
    "pima_glu": PIMA.glu,
    "pima_glu_yes": PIMA.glu[PIMA.type == "Yes"],
    "pima_glu_no": PIMA.glu[PIMA.type == "No"],
    "faithful_eruptions": FAITHFUL.eruptions,
    "faithful_waiting": FAITHFUL.waiting,
}


@pytest.mark.parametrize("kernel", R["kernels"]["values"])
def test_kernels(backend, kernel):
    for weights, expected in zip((None, FAITHFUL.waiting), R["kernels"]["values"][kernel], strict=True):
        values = gpukde.evaluate(
            FAITHFUL.eruptions, R["kernels"]["at"], 0.2, kernel=kernel, weights=weights, backend=backend
        )
        np.testing.assert_allclose(values, expected, rtol=1e-9)


def test_density_gradient_and_distribution(backend):
    expected = R["estimates"]
    kde = gpukde.KDE(FAITHFUL, expected["H"], rtol=1e-10, backend=backend)
    for member in ("pdf", "gradient", "cdf"):
        np.testing.assert_allclose(getattr(kde, member)(expected["at"]), expected[member], rtol=1e-9)


@pytest.mark.parametrize(("selector", "rtol"), [("nrd0", 1e-9), ("nrd", 1e-9), ("sj", 1e-5), ("cv-ls", 1e-4)])
@pytest.mark.parametrize("column", COLUMNS)
def test_selectors(column, selector, rtol):
    std = gpukde.select_bandwidth(COLUMNS[column], selector).std
    np.testing.assert_allclose(std, [R["selectors"]["values"][column][selector]], rtol=rtol)


@pytest.mark.parametrize("selector", ["sj", "isj", "plugin", "cv-ml", "cv-ls"])
def test_half_the_spacing_outranks_r(selector):
    assert gpukde.select_bandwidth(PIMA.npreg, selector).std == pytest.approx(0.5)


@pytest.mark.parametrize(("selector", "rtol"), [("silverman", 1e-9), ("plugin", 0.02)])
def test_matrices(backend, selector, rtol):
    covariance = gpukde.select_bandwidth(FAITHFUL, selector, backend=backend).covariance
    np.testing.assert_allclose(covariance, R[selector]["value"], rtol=rtol)


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
def test_cross_validation_of_tied_columns(selector):
    std = gpukde.select_bandwidth(FAITHFUL, selector).std
    np.testing.assert_allclose(std, R["cross_validation"]["values"][selector], rtol=1e-4)
