"""`KDEClassifier`."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

from gpukde import KDEClassifier
from tests.test_against_r import PIMA, R


def test_the_posterior_of_r(backend):
    model = KDEClassifier("nrd0", backend=backend).fit(PIMA[["glu"]].to_numpy(), PIMA.type)
    np.testing.assert_allclose(model.predict_proba(np.c_[R["bayes"]["at"]])[:, 1], R["bayes"]["value"], rtol=1e-9)
    far = model.predict_proba([[-1e4], [5000], [1e200]])
    np.testing.assert_allclose(far.sum(axis=1), 1)
    assert far[:2].tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("priors", [None, [0.2, 0.3, 0.5], {"c": 0.9, "a": 0.1, "b": 0}])
def test_against_scipy_where_the_fast_paths_run(backend, rng, priors):
    y = rng.choice(["a", "b", "c"], 9000, p=[0.5, 0.3, 0.2])
    x, at = rng.normal(size=(9000, 4)) * (1 + (y == "b"))[:, None] + (y == "c")[:, None], rng.normal(size=(600, 4)) * 3
    model = KDEClassifier(priors=priors, backend=backend).fit(x, y)
    shares = [priors[c] for c in "abc"] if isinstance(priors, dict) else priors or [np.mean(y == c) for c in "abc"]
    logs = np.column_stack([stats.gaussian_kde(x[y == c].T).logpdf(at.T) for c in "abc"])
    expected = special.softmax(logs + special.xlogy(1, shares), axis=1)
    np.testing.assert_allclose(model.predict_proba(at), expected, rtol=1e-5, atol=1e-300)
    assert (model.predict(at) == np.array(["a", "b", "c"])[expected.argmax(axis=1)]).all()


@pytest.mark.parametrize("bw", ["scott", 1.0])
def test_check_estimator(bw):
    results = check_estimator(KDEClassifier(bw), on_fail=None, on_skip=None)
    failed = [(result["check_name"], str(result["exception"])) for result in results if result["status"] == "failed"]
    # Some checks of weights have classes that are too flat for Scott's rule.
    assert [own for own in failed if not ("sample_weight" in own[0] and "bw='scott' cannot" in own[1])] == []


def test_weights(rng):
    x, y, weights = rng.normal(size=(200, 2)), rng.choice(["a", "b", "c"], 200), rng.exponential(size=200)
    weights[y == "c"], weights[y == "b"], at = 0, 3 * weights[y == "b"], rng.normal(size=(9, 2))
    model = KDEClassifier().fit(x, y, sample_weight=pd.Series(weights))
    joint = [stats.gaussian_kde(x[y == c].T, weights=weights[y == c])(at.T) * weights[y == c].sum() for c in "ab"]
    assert model.classes_.tolist() == ["a", "b"]
    np.testing.assert_allclose(model.predict_proba(at), np.transpose(joint / sum(joint)), rtol=1e-9)
    for wrong, message in ((-weights, "negative"), (weights * np.nan, "row 0"), (weights[1:], r"\(200,\).*\(199,\)")):
        with pytest.raises(ValueError, match=message):
            model.fit(x, y, wrong)


def test_a_grid_search(rng):
    x = rng.uniform(size=(300, 1))
    assert GridSearchCV(KDEClassifier(), {"adjust": [0.2, 30]}).fit(x, np.sin(20 * x[:, 0]) > 0).best_params_ == {
        "adjust": 0.2
    }


def test_a_class_with_one_member():
    x, y = [[0.0], [1], [3], [9]], ["a", "a", "a", "lone"]
    with pytest.raises(ValueError, match=r"class 'lone', which has 1 sample.*Pass a number"):
        KDEClassifier().fit(x, y)
    assert KDEClassifier({"a": "scott", "lone": 1.0}).fit(x, y).predict([[2], [8]]).tolist() == ["a", "lone"]


def test_beyond_every_compact_kernel_the_priors_remain():
    model = KDEClassifier(1.0, kernel="biweight").fit([[0.0], [1], [9]], [0, 0, 1])
    np.testing.assert_allclose(model.predict_proba([[100], [9]]), [[2 / 3, 1 / 3], [0, 1]])


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [({"priors": [0.5, 0.6]}, 1, "sum to 1"), ({"bw": {0: 1}}, 1, "each of the classes"), ({}, np.nan, "NaN")],
)
def test_errors(options, x, message):
    with pytest.raises(ValueError, match=message):
        KDEClassifier(**options).fit([[0], [x], [2], [5]], [0, 0, 1, 1])


def test_what_scikit_learn_would_misread():
    x, y = np.arange(4.0)[:, None], list("aabb")
    assert KDEClassifier(priors=pd.Series({"b": 0.8, "a": 0.2})).fit(x, y).class_prior_.tolist() == [0.2, 0.8]
    dates = pd.DataFrame({"t": pd.date_range("2020", periods=4)})
    for features, labels, message in (
        (np.ma.masked_equal(x, 1), y, "NaN"),
        (x, [*y[:3], np.nan], "row 3"),
        (dates, y, "dates"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            KDEClassifier(1.0).fit(features, labels)
