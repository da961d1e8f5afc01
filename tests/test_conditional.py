"""`ConditionalKDE` against R's np and against its definition."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from gpukde import ConditionalKDE
from gpukde.conditional import search
from tests.test_against_r import DATA, FAITHFUL, PIMA, R
from tests.test_gpu import Arrays

MIXED = pd.concat(
    [PIMA[["glu", "bmi"]], PIMA.npreg.astype(pd.CategoricalDtype(ordered=True)), pd.read_csv(DATA / "pima_noise.csv")],
    axis=1,
)
AT = pd.DataFrame({"noise_f": "a", "glu": R["bayes"]["at"], "bmi": 32, "npreg": 2, "noise_u": 0.5})


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
@pytest.mark.parametrize("name", ["glu", "mixed", "faithful"])
def test_against_np(name, selector):
    x, y, at = {
        "glu": (PIMA[["glu"]], PIMA.type, (AT, "Yes")),
        "mixed": (MIXED, PIMA.type, (AT, "Yes")),
        "faithful": (FAITHFUL.waiting, FAITHFUL.eruptions, np.transpose(R["estimates"]["at"])[::-1]),
    }[name]
    model, expected = ConditionalKDE(x, y, selector), R["conditional"]["values"][f"{name} {selector}"]
    np.testing.assert_allclose(list(model.bandwidths.values()), expected["bandwidths"], rtol=1e-4)
    np.testing.assert_allclose(model.pdf(*at), expected["pdf"], rtol=1e-3)
    exact = ConditionalKDE(x, y, dict(zip(model.bandwidths, expected["bandwidths"], strict=True)))
    np.testing.assert_allclose(exact.pdf(*at), expected["pdf"], rtol=1e-8)


def table(rng, n):
    """A continuous, an unordered and an ordered column on each side."""
    a, group, step = rng.normal(size=n), rng.integers(3, size=n), rng.choice([0, 1, 2, 5], n)
    b = a + group + step / 3 + rng.normal(size=n)
    rank = np.digitize(b + rng.normal(size=n), [1, 2.5])
    columns = {
        "a": a * 100 + 1.7e9,
        "group": np.array(["u", "v", "w"])[group],
        "step": pd.Categorical(step, ordered=True),
    }
    return pd.DataFrame(
        {
            **columns,
            "b": b,
            "flag": b + rng.logistic(size=n) > 1,
            "rank": pd.Categorical.from_codes(rank, ["low", "mid", "high"], True),
        }
    )


BW = {"a": 40.0, "group": 0.2, "step": 0.4, "b": 0.5, "flag": 0.1, "rank": 0.3}


def log_kernel(name, bw, data, at):
    """Between each row of `at` and each of `data`. That of a categorical column sums to 1 over its levels."""
    own, other = data[name], at[name].astype(data[name].dtype)
    if own.dtype == float:
        return stats.norm.logpdf(other.to_numpy()[:, None] - own.to_numpy(), scale=bw)
    if name in ("group", "flag"):
        return np.log(np.where(other.to_numpy()[:, None] == own.to_numpy(), 1 - bw, bw / (own.nunique() - 1)))
    own, other = (np.array(column if name == "step" else column.cat.codes, float) for column in (own, other))
    logs = np.abs(other[:, None] - own) * np.log(bw)
    return logs if name == "step" else logs - np.log((bw ** np.abs(np.arange(3)[:, None] - own)).sum(axis=0))


def log_density(data, xs, ys, bw, at, left_out=False):
    weights = sum(log_kernel(name, bw[name], data, at) for name in xs)
    weights += np.log(np.asarray(data.get("weight", 1)))
    if left_out:
        np.fill_diagonal(weights, -np.inf)
    joint = weights + sum(log_kernel(name, bw[name], data, at) for name in ys)
    return special.logsumexp(joint, axis=1) - special.logsumexp(weights, axis=1)


SIDES = [
    (["a"], ["b"]),
    (["a", "group", "step"], ["rank", "b", "flag"]),
    (["step", "a"], ["rank"]),
    (["group"], ["flag"]),
]


@pytest.mark.usefixtures("fast_loops")
@pytest.mark.parametrize("n", [60, 5000])
@pytest.mark.parametrize(("xs", "ys"), SIDES)
def test_densities(backend, rng, xs, ys, n):
    data, at, bw = table(rng, n), table(rng, 450), {name: BW[name] for name in xs + ys}
    at.loc[:3, ["a", "b"]] += [3000, 20]
    model = pickle.loads(pickle.dumps(ConditionalKDE(data[xs], data[ys], bw, backend=backend)))
    np.testing.assert_allclose(
        model.logpdf(at[xs], at[ys]), log_density(data, xs, ys, bw, at), atol=1e-5 if n > 60 else 1e-10
    )


def criterion(selector, data, xs, ys, bw):
    logs = log_density(data, xs, ys, bw, data, left_out=True)
    if selector == "cv-ml":
        return -np.average(logs, weights=data.get("weight"))
    nodes, squares = {"b": np.arange(-8, 14, 0.125), "flag": [False, True], "rank": ["low", "mid", "high"]}, 0
    for outcome in itertools.product(*(nodes[name] for name in ys)):
        at = data.assign(**dict(zip(ys, outcome, strict=True)))
        squares += np.exp(2 * log_density(data, xs, ys, bw, at, left_out=True)) * (0.125 if "b" in ys else 1)
    return np.average(squares - 2 * np.exp(logs), weights=data.get("weight"))


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
@pytest.mark.parametrize(("xs", "ys"), [(["a", "group"], ["b", "flag"]), (["step", "a"], ["rank", "flag"])])
def test_no_bandwidth_nearby_is_better(rng, xs, ys, selector):
    data = table(rng, 90)
    bw = {
        name: np.clip(value, 1e-12, 1e9)
        for name, value in ConditionalKDE(data[xs], data[ys], selector).bandwidths.items()
    }
    best, most = criterion(selector, data, xs, ys, bw), {"a": np.inf, "b": np.inf, "group": 2 / 3, "flag": 0.5}
    for name, factor in itertools.product(bw, (0.99, 1.01)):
        moved = min(bw[name] * factor + 1e-4 * (factor > 1), most.get(name, 1))
        assert criterion(selector, data, xs, ys, {**bw, name: moved}) > best - 1e-9


@pytest.mark.usefixtures("fast_loops")
@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
@pytest.mark.parametrize(("xs", "ys"), SIDES[:3])
def test_criteria_and_their_slopes(backend, rng, xs, ys, selector):
    """At a size where tiles are pruned, and on the CPU where lattices run."""
    cheap = selector == "cv-ml" or "b" not in ys
    data, bw = table(rng, (2500 if backend == "cpu" else 400) if cheap else 30), {name: BW[name] for name in xs + ys}
    data["weight"] = rng.exponential(size=len(data))
    model = ConditionalKDE(data[xs], data[ys], bw, weights=data.weight, backend=backend, rtol=1e-9)

    def judge(strengths):
        return search.CRITERIA[selector](model._parts, strengths)

    (value, slopes), direction = judge(model._strengths), rng.normal(size=len(bw))
    scale = model._parts.layout.variables[len(xs)].scale
    in_units = value + np.log(scale) if selector == "cv-ml" else value / scale
    assert in_units == pytest.approx(criterion(selector, data, xs, ys, bw), abs=1e-7)
    up, down = (judge(model._strengths * np.exp(step * direction))[0] for step in (1e-3, -1e-3))
    assert slopes @ direction == pytest.approx((up - down) / 2e-3, abs=1e-5)


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
@pytest.mark.parametrize(
    ("column", "value", "count"), [("x", -3.4e38, 4), ("y", 9999, 1), ("y", 1e20, 4), ("y", 0, 30)]
)
def test_fill_values_and_point_masses_are_left_out(rng, selector, column, value, count):
    data = pd.DataFrame(rng.normal(size=(100, 2)) @ [[1, 1], [0, 0.5]], columns=["x", "y"])
    data.loc[: count - 1, column] = value
    whole, rest = (ConditionalKDE(rows.x, rows.y, selector).bandwidths for rows in (data, data[count:]))
    assert whole == pytest.approx(rest, rel=1e-3)


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
def test_counts_get_half_their_spacing(rng, selector):
    x = rng.normal(size=150)
    widths = ConditionalKDE(x, rng.poisson(np.exp(x / 2 - 1)), selector).bandwidths
    assert 0.5 <= widths["y"] < 0.5001
    assert widths["x"] > 0.1


@pytest.mark.parametrize(("xs", "ys"), SIDES)
def test_weights_count_as_repeated_rows(backend, rng, xs, ys):
    data, at, bw = table(rng, 200), table(rng, 20), {name: BW[name] for name in xs + ys}
    counts = rng.integers(4, size=200)
    weighted = ConditionalKDE(data[xs], data[ys], bw, weights=counts * 1e300, backend=backend)
    weighted, data = pickle.loads(pickle.dumps(weighted)), data.loc[data.index.repeat(counts)]
    np.testing.assert_allclose(weighted.logpdf(at[xs], at[ys]), log_density(data, xs, ys, bw, at), atol=1e-5)
    if ys == ["b"]:
        repeated = ConditionalKDE(data[xs], data[ys], bw)
        for member, more in (("mean", ()), ("cdf", (at.b,)), ("quantile", (0.3,))):
            found, expected = (getattr(model, member)(at[xs], *more) for model in (weighted, repeated))
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_many_classes_are_columns_of_one_sum(backend, rng):
    x, y, at = rng.normal(size=1500), rng.integers(10, 40, 1500), np.append(rng.normal(size=200), 30)
    shares = special.softmax(stats.norm.logpdf(at[:, None], x, 0.3), axis=1)
    found = ConditionalKDE(x, y.astype(str), {"x": 0.3, "y": 0}, backend=backend).predict_proba(at)
    np.testing.assert_allclose(found, shares @ (y[:, None] == np.arange(10, 40)), rtol=1e-5)


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
@pytest.mark.parametrize(("n", "most"), [(30, 2), (120, 4), (120, 1)])
def test_a_row_is_left_out_with_its_copies(rng, selector, n, most):
    x, y = (rng.normal(size=(n, 2)) @ [[1, 1], [0, 0.5]]).T
    counts = rng.integers(1, most + 1, n) + (np.arange(n) % 10 == 0)
    copied = ConditionalKDE(x.repeat(counts), y.repeat(counts), selector).bandwidths
    assert copied == pytest.approx(ConditionalKDE(x, y, selector, weights=counts).bandwidths, rel=1e-3)
    doubled = ConditionalKDE(np.tile(x, 2), np.tile(y, 2), selector).bandwidths
    assert doubled == pytest.approx(ConditionalKDE(x, y, selector).bandwidths, rel=1e-3)


@pytest.mark.parametrize(("selector", "classes"), [("cv-ml", False), ("cv-ls", False), ("cv-ls", True)])
def test_a_search_on_device_data_fetches_only_its_criterion(gpu, rng, monkeypatch, selector, classes):
    (x, y), put, kinds = (rng.normal(size=(25, 2)) @ [[1, 1], [0, 0.5]]).T.copy(), Arrays(gpu).put, set()
    weights, judge = rng.uniform(1, 2, 25), search.CRITERIA[selector]
    expected = ConditionalKDE(x, y > 0 if classes else y, selector, weights=weights, backend="cpu")
    monkeypatch.setitem(search.CRITERIA, selector, lambda parts, at: kinds.add(type(parts.table)) or judge(parts, at))
    found = ConditionalKDE(put(x), y > 0 if classes else put(y), selector, weights=put(weights), backend=gpu)
    assert found.bandwidths == pytest.approx(expected.bandwidths, rel=1e-3, abs=1e-6)
    assert (np.ndarray in kinds) == (gpu != "cupy")


def test_the_masses_of_a_conditional_cdf_stay_on_the_device(emulator, rng):
    (x, y), at, bw = rng.normal(size=(2, 60)), rng.normal(size=100), {"x": 0.3, "y": 0.1}
    device, host = ConditionalKDE(*map(Arrays("cupy").put, (x, y)), bw), ConditionalKDE(x, y, bw, backend="cpu")
    before = emulator.bytes_in + emulator.bytes_out
    found = device.quantile(at, 0.3)
    # The masses alone would be 80 kB.
    assert emulator.bytes_in + emulator.bytes_out - before < 40_000
    np.testing.assert_allclose([host.cdf(at, found), device.cdf(at, found)], 0.3, atol=2e-5)
    np.testing.assert_allclose(device.mean(at), host.mean(at), atol=1e-5)


def test_many_rows_are_refined_from_a_few(monkeypatch, rng):
    data = table(rng, 1200)
    whole = ConditionalKDE(data[["a", "group"]], data.b).bandwidths
    monkeypatch.setattr(search, "_SEARCH_ROWS", 100)
    assert ConditionalKDE(data[["a", "group"]], data.b).bandwidths == pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize("rtol", [1e-5, 1e-10])
@pytest.mark.parametrize("xs", [["a"], ["a", "step"]])
def test_mean_cdf_and_quantile(rng, xs, rtol):
    data, at, bw = table(rng, 3000), table(rng, 400), {name: BW[name] for name in [*xs, "b"]}
    data.loc[0, "b"], at.loc[0, "a"] = -1e6, 1.7e9 + 5000
    model = ConditionalKDE(data[xs], data.b, bw, rtol=rtol)
    shares = special.softmax(sum(log_kernel(name, bw[name], data, at) for name in xs), axis=1)
    spread = shares @ (data.b - data.b.median()).abs()
    assert (np.abs(model.mean(at[xs]) - shares @ data.b) <= rtol * spread).all()

    def cdf(y):
        return (shares * special.ndtr((np.asarray(y)[..., None] - data.b.to_numpy()) / 0.5)).sum(axis=-1)

    np.testing.assert_allclose(model.cdf(at[xs], at.b), cdf(at.b), atol=rtol, rtol=0)
    p = np.array([[0], [0.01], [0.5], [1]])
    np.testing.assert_allclose(cdf(model.quantile(at[xs], p)), p + np.zeros(400), atol=rtol, rtol=0)
    assert model.quantile(at[xs], 0.5).shape == (400,)


def test_probabilities_sum_to_one_however_far_out(rng):
    data = table(rng, 200)
    model = ConditionalKDE(data.a, data["rank"], {"a": 30, "rank": 0.4})
    chances = model.predict_proba([1.7e9, 0, np.nan])
    assert model.classes_.tolist() == ["low", "mid", "high"]
    np.testing.assert_allclose(chances.sum(axis=1), [1, 1, np.nan])
    np.testing.assert_allclose(model.pdf(1.7e9, model.classes_), chances[0])


def test_containers_and_labels_do_not_matter(rng):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    data = table(rng, 150)[["a", "group", "flag", "rank", "b"]]
    x, y = data.drop(columns="b"), data.b
    model = ConditionalKDE(x, y)
    relabelled = x.assign(
        group=pd.Categorical(x.group.map({"u": 9, "v": 1000, "w": 3})), flag=x.flag.map({True: "a", False: "b"})
    )
    polars = pl.from_pandas(x).with_columns(pl.col("rank").cast(pl.String).cast(pl.Enum(["low", "mid", "high"])))
    for other in (relabelled, polars, pa.table(x), dict(x.items())):
        own = ConditionalKDE(other, y)
        assert own.bandwidths == pytest.approx(model.bandwidths, rel=1e-3, abs=1e-6)
        np.testing.assert_allclose(own.pdf(other, y), model.pdf(x[x.columns[::-1]], y), rtol=1e-3)
    np.testing.assert_allclose(model.pdf(x.iloc[0].tolist(), y[:2]), model.pdf(x.to_numpy()[[0, 0]], y[:2].to_numpy()))
    assert list(ConditionalKDE(rng.normal(size=(30, 2)), rng.normal(size=30)).bandwidths) == ["x0", "x1", "y"]


def test_a_class_with_one_member_and_a_constant_column(rng):
    x = pd.DataFrame({"a": np.append(rng.normal(size=80), 0), "same": 3.0, "one": "k"})
    model = ConditionalKDE(x, ["p" if a < 0 else "q" for a in x.a[:80]] + ["rare"])
    assert model.bandwidths["same"] == np.inf
    assert 0 < model.bandwidths["y"] < 0.1
    assert model.predict_proba(x).argmax(axis=1)[:80].tolist() == (x.a[:80] >= 0).astype(int).tolist()


def test_missing_and_unseen_values(rng):
    data = table(rng, 50)
    x, bw = data[["a", "group", "step"]].copy(), {name: BW[name] for name in ("a", "group", "step", "b")}
    x.loc[7, "group"], x.loc[9, "a"] = None, np.nan
    with pytest.raises(ValueError, match=r"2 rows.*row 7, in column 'group'.*omit"):
        ConditionalKDE(x, data.b, bw)
    model, clean = ConditionalKDE(x, data.b, bw, nan_policy="omit"), x.dropna()
    values = model.pdf(x, data.b)
    assert np.flatnonzero(np.isnan(values)).tolist() == [7, 9]
    np.testing.assert_allclose(
        values[clean.index], ConditionalKDE(clean, data.b[clean.index], bw).pdf(clean, data.b[clean.index])
    )
    with pytest.raises(ValueError, match="column 'group' of x holds 'z', which was never seen"):
        model.mean([1.7e9, "z", 0])
    at = pd.DataFrame({"a": [1.7e9], "group": "u", "step": 4, "b": 1.0})
    wider = data.assign(step=data.step.cat.set_categories([0, 1, 2, 4, 5])).loc[clean.index]
    np.testing.assert_allclose(model.logpdf(at, at.b), log_density(wider, list(x), ["b"], bw, at))


def test_conditions_very_far_out():
    model = ConditionalKDE([0.0, 1, 2], [0.0, 1, 5], {"x": 0.01, "y": 1})
    np.testing.assert_allclose(model.mean([1e3, 1e7, -1e200]), [5, 5, 0], atol=1e-4)
    np.testing.assert_allclose(model.pdf([1e3, 1e7], 5), 0.398942, rtol=1e-5)


def test_text_in_any_container():
    text = pd.Series(["a", "b", "a", "b"])
    for y in (text.values, pd.Index(text), text.tolist(), text.to_numpy(str), pd.Categorical(text)):
        assert ConditionalKDE([0.0, 1, 2, 3], y, {"x": 1, "y": 0}).classes_.tolist() == ["a", "b"]


X, Y = np.arange(12.0), np.arange(12.0) ** 2 % 7 + np.arange(12) / 30


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ConditionalKDE(X, Y[:5]), "lengths are"),
        (lambda: ConditionalKDE(X, Y, "scott"), "'cv-ml', 'cv-ls'"),
        (lambda: ConditionalKDE(X, Y, {"x": 1}), "one entry for each"),
        (lambda: ConditionalKDE(X, Y, {"x": 0, "y": 1}), "positive width"),
        (lambda: ConditionalKDE(X, Y > 2, {"x": 1, "y": 0.6}), "from 0 to 0.5"),
        (lambda: ConditionalKDE({"a": X}, {"a": Y}), "distinct names"),
        (lambda: ConditionalKDE(X, (Y > 2) * 1), "ties.*make it categorical"),
        (lambda: ConditionalKDE(X, Y * 0), "constant"),
        (lambda: ConditionalKDE(X[:2], Y[:2]), "at least 3 rows"),
        (lambda: ConditionalKDE({"a": np.c_[X, X]}, Y), "has 2 columns"),
        (lambda: ConditionalKDE({"a": X}, {"b": Y}).pdf({"b": 1}, {"a": 1}), "lacks the columns"),
        (lambda: ConditionalKDE([], []), "no row"),
        (lambda: ConditionalKDE(X, Y, weights=X - 1), "negative.*row 0"),
        (lambda: ConditionalKDE(X, Y, weights=X * 0), "every weight"),
        (lambda: ConditionalKDE(X, Y, weights=np.c_[X, X]), r"\(12,\).*\(12, 2\)"),
        (lambda: ConditionalKDE(X, Y, weights=np.where(X == 3, np.nan, 1)), "row 3, in weights.*omit"),
        (lambda: ConditionalKDE(X.astype("datetime64[D]"), Y), "dates"),
        (lambda: ConditionalKDE((X, X), Y), "tuple of arrays"),
        (lambda: ConditionalKDE(X, Y).predict_proba(X), "predict_proba needs"),
        (lambda: ConditionalKDE(X, Y > 2).mean(X), "mean needs"),
        (lambda: ConditionalKDE(X, Y).pdf(X, Y[:2]), "as many rows"),
        (lambda: ConditionalKDE(X, Y).pdf(["a"], 1), "fitted as numbers"),
        (lambda: ConditionalKDE(X, Y).quantile(X, [0.1, 0.9]), "pass a column"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
