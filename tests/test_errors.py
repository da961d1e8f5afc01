"""Bad input is refused, with the argument, the cause and the remedy."""

import numpy as np
import pytest

import gpukde

X = np.random.default_rng(0).normal(size=(50, 2))
TALL = np.random.default_rng(0).normal(size=(50_000, 2))
LINE = np.column_stack([X[:, 0], X[:, 1], 1e9 + 2 * X[:, 0]])

REFUSALS = [
    ({"points": TALL.T}, ValueError, "limit is 4096.*transposed\\?"),
    ({"points": X.T}, ValueError, "transposed\\?"),
    ({"grid": X.T}, ValueError, "transposed\\?"),
    ({"points": X.T, "grid": X.T, "bw": None}, ValueError, "Pass a number.*transposed\\?"),
    ({"points": X.T, "grid": X.T, "bw": [1, 2]}, ValueError, "transposed\\?"),
    ({"points": X.T, "grid": X.T, "weights": np.ones(50)}, ValueError, "transposed\\?"),
    ({"points": X.T, "grid": gpukde.Grid([0], [0])}, ValueError, "transposed\\?"),
    ({"points": X[:, 0], "grid": X[None, :, 0]}, ValueError, "transposed\\?"),
    ({"points": tuple(X.T)}, TypeError, "points is a tuple of arrays.*column_stack.*Grid"),
    ({"grid": np.meshgrid([0, 1], [0, 1])}, TypeError, "grid is a tuple of arrays.*column_stack.*Grid"),
    ({"points": np.zeros((2, 2, 2))}, ValueError, "points must have shape"),
    ({"points": 3.0}, ValueError, "points must have shape"),
    ({"points": None}, TypeError, "points is None"),
    ({"points": {"x": [1]}}, TypeError, "points holds dict"),
    ({"points": [[1, 2], [3]]}, ValueError, "points must have rows of one length"),
    ({"points": np.empty((0, 2))}, ValueError, "points is empty"),
    ({"points": X * np.nan, "nan_policy": "omit"}, ValueError, "no row of points"),
    ({"points": [[0, 0], [1, np.inf], [np.nan, 1]]}, ValueError, "2 rows.*first is row 1.*omit"),
    ({"points": np.ma.masked_equal([[0, 0], [1, 9]], 9)}, ValueError, "1 row.*masked.*first is row 1"),
    ({"points": X.astype(str)}, TypeError, "points holds text"),
    ({"points": X * 1j}, TypeError, "points holds complex"),
    ({"grid": np.zeros((1, 2), "datetime64[s]")}, TypeError, "grid holds dates.*seconds"),
    ({"points": X * 1e300, "bw": 1e-20}, ValueError, "bw is too small"),
    ({"points": [0.1] * 7, "grid": 0, "bw": "scott"}, ValueError, "column 0 of points is constant.*number"),
    ({"points": [0.1 + 0.2, 0.3] * 9, "grid": 0, "bw": "scott"}, ValueError, "constant"),
    ({"points": [3], "grid": 0, "bw": "scott"}, ValueError, "constant.*number"),
    ({"points": [[0, 0], [1, 1], [2, 2]], "bw": "scott"}, ValueError, "columns 0, 1 of points are collinear"),
    ({"points": LINE, "grid": LINE, "bw": "silverman"}, ValueError, "columns 0, 2 of points are collinear"),
    (
        {"points": [[-3e38, 0], [0, 0]], "grid": [-3e38, 3], "bw": [[1, 0.7], [0.7, 1]], "method": "direct"},
        ValueError,
        "placeholder",
    ),
    ({"bw": "scot"}, ValueError, "bw.*'scott', 'silverman'"),
    ({"kernel": "tophat"}, ValueError, "kernel must be one of.*'uniform'"),
    ({"kernel": "biweight", "bw": 1, "radius": 1}, ValueError, "bw and radius"),
    ({"bw": None, "radius": 1}, ValueError, "gaussian kernel has no radius"),
    ({"kernel": "biweight", "bw": None, "radius": -1}, ValueError, "radius must be a positive number"),
    ({"bounds": (-9, 9)}, ValueError, "one \\(low, high\\) pair for each of the 2 columns"),
    ({"bounds": [(9, -9), None]}, ValueError, "low < high"),
    ({"bounds": [None, (0, None)]}, ValueError, "column 1 of points is from .* outside its bounds"),
    ({"bounds": [(-9, 9), None], "period": 5}, ValueError, "axis 0 has both"),
    ({"bounds": {"x": (0, 1)}}, ValueError, "bounds names \\['x'\\].*are \\[0, 1\\]"),
    ({"weights": "w"}, TypeError, "the values, not a name"),
    ({"period": [1, 0]}, ValueError, "period must be positive"),
    ({"period": [1, 2, 3]}, ValueError, "period must be a number, or 2"),
    ({"period": "day"}, TypeError, "period must be a number"),
    ({"period": 1, "bw": 5}, ValueError, "over 1,000 images"),
    ({"adaptive": True}, ValueError, "adaptive must be one of"),
    ({"adaptive": "abramson", "bw_factors": np.ones(50)}, ValueError, "adaptive and bw_factors"),
    ({"adaptive": "abramson", "weights": np.arange(50) - 1}, ValueError, "negative.*adaptive"),
    ({"adaptive": "balloon", "neighbors": 50}, ValueError, "under the 50 points"),
    ({"neighbors": 5}, ValueError, "neighbors is for adaptive='balloon'"),
    ({"bw_factors": np.ones(3)}, ValueError, "bw_factors must have shape \\(50,\\)"),
    ({"bw_factors": np.arange(50)}, ValueError, "bw_factors must be positive.*row 0"),
    ({"bw": 0}, ValueError, "bw must be positive"),
    ({"bw": np.nan}, ValueError, "bw must be positive"),
    ({"bw": [1, -1]}, ValueError, "bw must be positive"),
    ({"bw": True}, TypeError, "bw must be a number"),
    ({"bw": [1, 2, 3]}, ValueError, "bw must be a number or have shape"),
    ({"bw": [[1, 0.5], [0, 1]]}, ValueError, "not symmetric"),
    ({"bw": [[1, 1], [1, 1]]}, ValueError, "not positive definite"),
    ({"weights": np.ones((2, 50))}, ValueError, "weights must have shape \\(50,\\)"),
    ({"weights": np.zeros(50)}, ValueError, "positive sum"),
    ({"weights": -np.ones(50)}, ValueError, "positive sum"),
    ({"weights": [1] * 49 + [np.nan]}, ValueError, "weights.*first is row 49"),
    ({"weights": [1] * 49 + [-1], "log": True}, ValueError, "negative.*log"),
    ({"weights": [1] * 49 + [-1], "bw": "scott"}, ValueError, "negative.*number"),
    ({"adjust": 0}, ValueError, "adjust"),
    ({"rtol": 0.5}, ValueError, "rtol"),
    ({"rtol": np.nan}, ValueError, "rtol"),
    ({"rtol": "tight"}, TypeError, "rtol"),
    ({"atol": -1}, ValueError, "atol"),
    ({"threads": 0}, ValueError, "threads"),
    ({"threads": 1.5}, TypeError, "threads"),
    ({"log": "yes"}, TypeError, "log"),
    ({"nan_policy": "drop"}, ValueError, "nan_policy.*'omit'"),
    ({"method": "fft"}, ValueError, "method.*'direct'"),
    ({"backend": "gpu"}, ValueError, "backend.*'cupy'"),
    ({"out": np.empty(49)}, ValueError, "out has shape"),
    ({"out": np.empty(50, int)}, TypeError, "out must be"),
    ({"out": [0.0] * 50}, TypeError, "out must be"),
    ({"out": np.broadcast_to(0.0, 50)}, TypeError, "writable"),
    ({"out": X[:, 0]}, ValueError, "out shares memory"),
    ({"grid": gpukde.Grid(np.arange(1e6), np.arange(1e6))}, ValueError, "8 TB.*out="),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSALS)
def test_refusal(change, error, message):
    with pytest.raises(error, match=message):
        gpukde.evaluate(**{"points": X, "grid": X, "bw": 1.0, **change})


def test_a_selector_names_a_frames_columns():
    frame = pytest.importorskip("pandas").DataFrame({"height": X[:, 0], "year": 2027})
    with pytest.raises(ValueError, match="column 'year' of points is constant"):
        gpukde.KDE(frame)


def test_transposed_points_that_would_work_get_a_warning():
    for call in (lambda: gpukde.evaluate(X.T, X.T, 1), lambda: gpukde.KDE(X.T, 1)):
        with pytest.warns(UserWarning, match="transposed\\?") as caught:
            call()
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gpukde.Grid(*np.meshgrid([0, 1], [0, 1])), "1-D axes"),
        (lambda: gpukde.KDE(X).grid(5, step=1), "not both"),
        (lambda: gpukde.KDE(X).grid(0.1), "whole number"),
        (lambda: gpukde.KDE(X).grid(step=1e-12), "larger step"),
        (lambda: gpukde.KDE(np.eye(9), 1).grid(), "Pass size="),
    ],
)
def test_bad_grids(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gpukde.evaluate([], [0], normalize=False), r"no points.*evaluate\.$"),
        (lambda: gpukde.select_bandwidth([1, 2], weights=[0, 0]), "no points with any weight"),
        (lambda: gpukde.Grid([]).extent, "empty axis"),
    ],
)
def test_nothing_to_work_on(call, words):
    with pytest.raises(ValueError, match=words):
        call()
