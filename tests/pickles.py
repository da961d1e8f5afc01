"""The objects whose pickles are kept in `data/pickles`, one file for each class and format.

Each file holds pairs of an object and what it answered when it was saved. To add the files of a new format, run
`python -m tests.pickles`. Those of older formats are never written again.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import gpukde

FOLDER = Path(__file__).parent / "data" / "pickles"
X = np.random.default_rng(0).random((8, 2))
W = np.linspace(1, 2, 8)
FRAME = pd.DataFrame(X, columns=["a", "b"])
LABELS = list("ppqqpqpq")
AT = np.array([[0.3, 0.4], [0.8, 0.1], [0.0, 0.95]])
CONDITIONS = {"a": X[:, 0], "size": pd.Categorical([1, 2, 4, 4, 2, 1, 1, 2], ordered=True)}


def _with_a_missing_row():
    return gpukde.KDE(np.vstack([X, [np.nan, 0]]), "silverman", nan_policy="omit", adaptive="abramson", adjust=0.8)


MAKERS = {
    "KDE": [
        lambda: gpukde.KDE(FRAME, weights=W, bounds={"a": (0, None)}, period={"b": 1}, normalize=False),
        _with_a_missing_row,
        lambda: gpukde.KDE(X[:, 0], kernel="uniform", radius=0.3, rtol=1e-7, threads=1),
        lambda: gpukde.KDE(X, 0.2, adaptive="balloon", neighbors=3),
        lambda: gpukde.KDE(FRAME - 0.5, 0.1, period=1, bw_factors=W).marginal("b"),
        lambda: gpukde.KDE(X[:, 0], 0.4, transform="log", bounds=(0, 1), sample_size=5),
        lambda: gpukde.KDE(X, 50, sphere="earth", adaptive="abramson"),
    ],
    "gaussian_kde": [lambda: gpukde.gaussian_kde(X.T, "silverman", W, rtol=1e-8)],
    "KernelDensity": [
        lambda: gpukde.KernelDensity(kernel="linear", bandwidth=0.9).fit(X, sample_weight=W),
        lambda: gpukde.KernelDensity(metric="minkowski", metric_params={"p": 3}).fit(X),
        lambda: gpukde.KernelDensity(bandwidth=2.0),
    ],
    "KDEClassifier": [lambda: gpukde.KDEClassifier(priors=[0.3, 0.7]).fit(X, LABELS)],
    "ConditionalKDE": [
        lambda: gpukde.ConditionalKDE(CONDITIONS, {"b": X[:, 1]}, {"a": 0.3, "size": 0.4, "b": 0.2}),
        lambda: gpukde.ConditionalKDE(X[:, 0], {"kind": LABELS, "b": X[:, 1]}, {"x": 0.3, "kind": 0.1, "b": 0.2}),
    ],
    "Bandwidth": [lambda: gpukde.select_bandwidth(X)],
    "Grid": [lambda: gpukde.Grid([0, 1, 3], [5, 6])],
    "Plan": [lambda: gpukde.Plan("cpu", "direct", "float64", 4096, 0.25, ("Job: small.",))],
    "GroupEstimates": [lambda: gpukde.evaluate_groups(X, LABELS, gpukde.Grid([0, 1], [0.5]))],
    "BackendError": [lambda: gpukde.BackendError("no driver was found")],
    "BackendStatus": [lambda: type(gpukde.backends()["cpu"])(False, "no driver was found")],
}


def _kde_answers(kde):
    d, factors = len(kde.grid(2).axes), kde.bw_factors
    at = AT if d == 2 else AT[:, 0]
    found = [kde.pdf(at), kde.logpdf(at), kde.bandwidth.covariance, np.zeros(0) if factors is None else factors]
    return found + ([kde.cdf(at), kde.sample(2, 0)] if d == 1 else [])


def _conditional_answers(model):
    if "size" in model.bandwidths:
        x = {"size": [1, 3, 4], "a": AT[:, 0]}
        return [model.pdf(x, AT[:, 1]), model.mean(x), repr(model), list(model.bandwidths.values())]
    return [model.pdf(AT[:, 0], {"b": AT[:, 1], "kind": LABELS[:3]}), repr(model)]


ANSWERS = {
    "KDE": _kde_answers,
    "gaussian_kde": lambda kde: [kde(AT.T), kde.weights, kde.neff, kde.covariance_factor(), kde.inv_cov, kde.rtol],
    "KernelDensity": lambda model: (
        [model.score_samples(AT), model.tree_.query(AT)[0]] if hasattr(model, "bandwidth_") else [model.bandwidth]
    ),
    "KDEClassifier": lambda model: [model.predict_proba(AT), model.predict(AT), model.priors],
    "ConditionalKDE": _conditional_answers,
    "Bandwidth": lambda bw: [bw.std, bw.covariance],
    "Grid": lambda grid: [*grid.axes, grid.extent],
    "Plan": lambda plan: [repr(plan), plan.seconds],
    "GroupEstimates": lambda found: [found.labels, found.density, found.covariances, *found.locations.axes],
    "BackendError": lambda error: [str(error)],
    "BackendStatus": lambda status: [bool(status), status.available, status.detail],
}


def write(number):
    for name, makers in MAKERS.items():
        pairs = [(made, ANSWERS[name](made)) for made in (make() for make in makers)]
        with (FOLDER / f"{name}.{number}.pickle").open("xb") as file:
            pickle.dump(pairs, file, protocol=4)


if __name__ == "__main__":
    from gpukde.saving import FORMAT

    write(FORMAT)
