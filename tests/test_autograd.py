"""Gradients beside PyTorch's own of the plain float64 formula, and the adapter under PyTorch's transforms."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gpukde
from tests.mixture import COMPACT, KERNELS, Mixture, constants

torch = pytest.importorskip("torch")

NAMES = "points", "grid", "weights", "bw"
PROFILES = {name: formulas[0] for name, formulas in COMPACT.items()} | {
    "uniform": torch.ones_like,
    "cosine": lambda r: torch.cos(math.pi * r / 2),
    "raised-cosine": lambda r: torch.cos(math.pi * r / 2) ** 2,
}


def tracked(*values, dtype=torch.float64):
    return [torch.tensor(value, dtype=dtype, requires_grad=True) for value in values]


def formula(x, y, w, bw, log=False, normalize=True, kernel="gaussian", bw_factors=None, **domain):
    """The densities, and for each argument the tensors that hold a copy of it for every term."""
    (n, d), m, one = x.shape, len(y), np.ones(x.shape[1])
    choices = Mixture(one[None], 1.0, cells=3, **domain).images
    images = x.new_tensor([[choices[k][i] for k, i in enumerate(at)] for at in np.ndindex(*map(len, choices))])
    terms, (units, log_mass) = (len(images), m, n), constants(kernel, d)
    xs, ys, ws, totals = x.expand(*terms, d), y[:, None].expand(*terms, d), w.expand(terms), w.expand(m, n)
    widths, heights = bw.expand(*terms, *bw.shape), bw.expand(m, *bw.shape)
    gaps = ys * images[:, None, None, :, 0] + images[:, None, None, :, 1] - xs
    if bw.ndim == 2:
        squares = (gaps * torch.linalg.solve(widths, gaps[..., None])[..., 0]).sum(-1)
        log_volumes = torch.logdet(heights) / 2
    else:
        squares = (gaps / widths.reshape(*terms, -1)).square().sum(-1)
        log_volumes = heights.reshape(m, -1).log().mean(-1) * d
    factors = torch.as_tensor(np.ones(n) if bw_factors is None else bw_factors)
    squares = squares * (units / factors) ** 2
    r = (squares + 1e-300).sqrt()
    if kernel in PROFILES:
        top, values = x.new_zeros(m), torch.where(r < 1, PROFILES[kernel](r), 0)
    else:
        exponents = -squares / 2 if kernel == "gaussian" else -r
        top = torch.where(w != 0, exponents, -math.inf).amax((0, 2)).detach()
        values = (exponents - top[:, None]).clamp(max=700).exp()
    sums = (ws * values / factors**d).sum((0, 2)) / (totals.sum(1) if normalize else 1)
    scales = top + d * math.log(units) - log_mass - log_volumes
    return sums.log() + scales if log else sums * scales.exp(), ([xs], [ys], [ws, totals], [widths, heights])


def check(arrays, rtol=1e-5, method="auto", dtype=torch.float64, wanted=NAMES, **options):
    """Each gradient of a signed sum of the densities is within `rtol` of the sum of its terms' magnitudes."""
    ours = dict(zip(NAMES, tracked(*arrays, dtype=dtype), strict=True))
    exact = [tensor.detach().double().requires_grad_() for tensor in ours.values()]
    given = {name: tensor if name in wanted else tensor.detach() for name, tensor in ours.items()}
    values, (expected, copies) = (
        gpukde.evaluate(**given, rtol=rtol, method=method, **options),
        formula(*exact, **options),
    )
    upstream = torch.as_tensor(np.random.default_rng(0).normal(size=len(values)) + 0.5)
    np.testing.assert_allclose(values.detach(), expected.detach(), rtol * 10, rtol * expected.abs().max().item())
    values.backward(upstream)
    for name, tensor, own in zip(NAMES, exact, copies, strict=True):
        if name in wanted:
            gradient, *parts = torch.autograd.grad(expected, [tensor, *own], upstream, True, materialize_grads=True)
            sizes = [part.abs().sum(2) if name == "grid" else part.abs() for part in parts]
            magnitude = sum(size.reshape(-1, *tensor.shape).sum(0) for size in sizes)
            assert ours[name].grad.dtype == dtype
            allowed = rtol * magnitude + torch.finfo(dtype).eps * gradient.abs() + 1e-300
            assert ((ours[name].grad - gradient).abs() / allowed).max() <= 1, name


def problem(rng, d, form, n=60, m=50):
    tilt = np.eye(d) + np.tril(rng.uniform(-0.6, 0.6, (d, d)), -1)
    bw = [0.3 * math.sqrt(d), rng.uniform(0.2, 0.4, d) * math.sqrt(d), 0.1 * d * tilt @ tilt.T][form]
    return [rng.normal(size=(n, d)), rng.normal(size=(m, d)), rng.uniform(0.2, 2, n), bw]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("d", "form"), [(1, 0), (2, 1), (2, 2), (6, 0), (6, 2)])
def test_every_form_of_width(rng, d, form, log):
    check(problem(rng, d, form), 1e-11, log=log, normalize=bool(form))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("method", "d", "form"),
    [("direct", 2, 0), ("pruned", 2, 1), ("lattice", 2, 1), ("lattice", 2, 2), ("pruned", 8, 1)],
)
@pytest.mark.usefixtures("fast_loops")
def test_every_method_at_an_offset_with_zero_weights_and_coincident_points(rng, method, d, form, log):
    x, y, w, bw = problem(rng, d, form, 300, 200)
    x[:20], y[:40], w[::7] = x[20:40], x[:40], 0
    check([x + 1e6, y + 1e6, w, bw * 0.6], method=method, log=log)


@pytest.mark.parametrize(
    ("method", "d", "kernel"),
    [("auto", 2, "gaussian"), ("lattice", 2, "gaussian"), ("pruned", 5, "gaussian"), ("pruned", 1, "exponential")],
)
@pytest.mark.usefixtures("fast_loops")
def test_locations_far_out(rng, method, d, kernel):
    x, y, w, _ = problem(rng, d, 0, 200, 200)
    y[:70] *= rng.uniform(20, 100, (70, 1)) * (10 if d == 1 else 1) / np.linalg.norm(y[:70], axis=1, keepdims=True)
    check([x, y, w, 0.5], method=method, log=True, kernel=kernel)


def test_a_point_without_weight_beside_a_far_location():
    x, w = tracked([0.0, 100.0], [1.0, 0.0])
    gpukde.evaluate(x, [100.0], 1, weights=w, log=True).sum().backward()
    np.testing.assert_allclose(x.grad, [100, 0], 1e-10)
    np.testing.assert_allclose(w.grad, [0, np.inf], atol=1e-10)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS[1:] if kernel != "uniform"])
def test_every_kernel(rng, kernel):
    for d, form, log in ((2, 2, False), (4, 1, True)):
        x, y, w, bw = problem(rng, d, form)
        check([x, x[:50] + y / 10, w, bw], 1e-9, kernel=kernel, log=log)


@pytest.mark.parametrize("method", ["auto", "lattice"])
@pytest.mark.parametrize("form", [1, 2])
@pytest.mark.parametrize(
    "domain",
    [
        {"bounds": [(0, 2), (None, 2)]},
        {"period": [2, None], "bounds": [None, (0, None)]},
        {"bounds": [(0, None), None]},
    ],
)
def test_walls_and_periods(rng, domain, form, method):
    x, y = rng.uniform(0, 2, (40, 2)), rng.uniform(0, 2, (30, 2))
    y[:5, 0] += 2 * ("period" in domain)
    check([x, y, *problem(rng, 2, form, 40)[2:]], 1e-9 if method == "auto" else 1e-5, method, log=form == 2, **domain)


def test_signed_and_extreme_weights_and_fixed_factors(rng):
    x, y, w, bw = problem(rng, 2, 1)
    check([x, y, w - 0.6, bw], 1e-11)
    check([x, y, w * 1e-200, bw], 1e-11, log=True)
    check([x, y, w * 1e200, bw], 1e-11, normalize=False)
    for d, form in ((2, 2), (5, 0)):
        check(problem(rng, d, form), 1e-10, log=True, bw_factors=rng.uniform(0.5, 2, 60))
    check([x, y, w, bw], 1e-11, wanted=["weights"], kernel="uniform")


@pytest.mark.parametrize("name", NAMES)
def test_one_float32_argument(rng, name):
    check(problem(rng, 5, 1), dtype=torch.float32, wanted=[name], log=True)


def test_the_forward_pass_leaves_the_slopes_for_the_backward_pass(rng, stages):
    x, y, w, bw = problem(rng, 2, 1, 300, 200)
    check([x, 3 * y, w, bw], method="lattice", wanted=["points", "grid"], log=True)
    (at,) = tracked(y)
    logs = gpukde.evaluate(x, at, bw, log=True, method="lattice")
    assert stages
    stages.clear()
    logs.sum().backward()
    assert not stages


def test_one_tensor_as_points_and_grid(rng):
    (x,), w, bw = tracked(rng.normal(size=(50, 2))), torch.ones(50), torch.tensor(0.4, dtype=torch.float64)
    (ours,) = torch.autograd.grad(gpukde.evaluate(x, x, 0.4, log=True).sum(), x)
    np.testing.assert_allclose(ours, torch.autograd.grad(formula(x, x, w, bw, True)[0].sum(), x)[0], 0, 1e-11)


@pytest.mark.parametrize(
    ("d", "options"),
    [
        (1, {}),
        (2, {"bw": "silverman", "log": True, "adjust": 0.7}),
        (2, {"period": [3, None], "bounds": [None, (-9, 9)]}),
        (4, {"bw": "scott", "log": True}),
        (2, {"radius": 3.0, "kernel": "biweight"}),
    ],
)
def test_gradcheck_through_rules(rng, d, options):
    inputs = tracked(rng.normal(size=(9, d)), rng.normal(size=(3, d)), rng.uniform(0.5, 2, 9))
    assert torch.autograd.gradcheck(lambda x, y, w: gpukde.evaluate(x, y, weights=w, **options), inputs, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"transform": "log"},
        {"transform": [None, "log"], "bounds": [None, (0.5, None)], "log": True, "sample_size": 5},
        {"sphere": 3, "bw": 0.3},
        {"sphere": "earth", "radius": 2000, "kernel": "biweight", "log": True},
    ],
)
def test_gradcheck_in_other_coordinates(rng, options):
    inputs = tracked(rng.uniform(1, 9, (9, 2)), rng.uniform(1, 9, (3, 2)), rng.uniform(0.5, 2, (9, 2)))
    for columns in (0, slice(None)):
        assert torch.autograd.gradcheck(
            lambda x, y, w, k=columns: gpukde.evaluate(x, y, weights=w[:, k], **options), inputs, rtol=1e-6, atol=1e-8
        )


def test_no_gradient_in_a_width_on_a_sphere():
    x, bw = tracked([[0.0, 0], [1, 5], [4, 2], [3, 3]], 500.0)
    for points, width in ((x, "scott"), (x.detach(), bw)):
        with pytest.raises(ValueError, match=r"gradient in bw.*sphere"):
            gpukde.evaluate(points, [0, 0], width, sphere="earth").backward()


def test_columns_of_weights_on_a_grid(rng):
    x, w, bw = tracked(rng.normal(size=(6, 2)), rng.uniform(0.5, 2, (6, 2)), [0.8, 1.1])
    grid = gpukde.Grid([0, 1], [-1, 0, 2])
    assert torch.autograd.gradcheck(lambda x, w, bw: gpukde.evaluate(x, grid, bw, weights=w, log=True), (x, w, bw))
    assert torch.autograd.gradcheck(lambda x, w: gpukde.evaluate(x, grid, weights=w, normalize=False), (x, w))
    sparse = scipy.sparse.csr_array([[1.0, 0], [0, 2], [3, 0], [0, 0], [1, 1], [0, 4]])
    assert torch.autograd.gradcheck(lambda x: gpukde.evaluate(x, grid, 1, weights=sparse), x)


@pytest.mark.parametrize("options", [{"log": True, "period": 5}, {"bounds": [(-9, 0.5), None]}, {"normalize": False}])
def test_columns_of_weights_alone_share_one_sum(rng, options):
    x, y, w = tracked(
        -rng.uniform(0, 2, (40, 2)), rng.normal(size=(30, 2)), rng.uniform(0.5, 2, (40, 3)) * [1, 1e30, 1e-9]
    )
    together, each = (gpukde.evaluate(x.detach(), at, 0.5, weights=w, **options) for at in (y.detach(), y))
    upstream = torch.as_tensor(rng.normal(size=(30, 3)))
    np.testing.assert_allclose(*(torch.autograd.grad(values, w, upstream)[0] for values in (together, each)), 1e-9)


def test_a_grid_that_reaches_far_into_the_tails(rng, stages):
    """The lattice takes the near locations, and the far ones come on top."""
    x, _, w, _ = problem(rng, 1, 0, 600, 0)
    check([x, np.linspace(-15, 15, 400)[:, None], w, 0.2], method="lattice", log=True)
    assert any(stage.n < 200 and stage.left < stage.m / 10 for stage in stages)


def test_omitted_rows_get_zeros(rng):
    x, y, w, _ = problem(rng, 2, 0)
    clean, holed = tracked(x[2:], w[2:]), tracked(np.vstack([[np.nan, 0], x[1:]]), np.append([1, np.nan], w[2:]))
    for points, weights in (clean, holed):
        gpukde.evaluate(points, y, weights=weights, nan_policy="omit").square().sum().backward()
    for few, all_rows in zip(clean, holed, strict=True):
        np.testing.assert_allclose(all_rows.grad[2:], few.grad, 1e-9)
        assert not all_rows.grad[:2].any()


def test_a_log_of_zero_counts_only_if_the_loss_uses_it():
    x, y, bw = inputs = tracked([0.0, 0.5], [0.2, 9.0, math.nan], 1.0)
    logs = gpukde.evaluate(x, y, bw, kernel="biweight", log=True)
    alone = torch.autograd.grad(gpukde.evaluate(x, y[:1], bw, kernel="biweight", log=True), inputs)
    torch.testing.assert_close(torch.autograd.grad(logs[0], inputs, retain_graph=True), alone)
    by_points, by_grid, by_bw = torch.autograd.grad(logs[:2].sum(), inputs)
    assert by_points.isnan().all()
    assert by_bw.isnan()
    assert by_grid.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("container", [np.array, list, np.ma.array])
def test_arrays_that_change_before_the_backward_pass(container):
    (y,), points = tracked([1.0]), container([0.0])
    logs = gpukde.evaluate(points, y, 1, log=True)
    points[0] = 5
    assert torch.autograd.grad(logs.mul_(2), y)[0].item() == pytest.approx(-2)


@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_log_that_the_caller_takes_stays_on_the_lattice(rng, stages, columns):
    x, y = rng.normal(size=600), np.append(rng.normal(size=400), 7)
    (w,) = tracked(rng.uniform(1, 2, (600, *columns)))
    densities, logs = (gpukde.evaluate(x, y, 0.2, weights=w, log=log, method="lattice") for log in (False, True))
    expected = torch.autograd.grad(logs.sum(), w)
    stages.clear()
    torch.testing.assert_close(torch.autograd.grad(densities.log().sum(), w), expected, rtol=1e-4, atol=1e-4)
    assert all(stage.left < stage.m / 10 for stage in stages if stage.n > 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bw": "cv-ml"}, "bw='cv-ml' cannot"),
        ({"bw": "nrd0"}, "bw='nrd0' cannot"),
        ({"adaptive": "abramson"}, "adaptive cannot"),
        ({"kernel": "uniform"}, "uniform"),
        ({"out": np.empty(5)}, "out cannot"),
        *(({name: None}, f"{name} cannot") for name in ("radius", "bounds", "period", "bw_factors", "adjust")),
    ],
)
def test_refusals(options, message):
    (x, other) = tracked([0.0, 1, 3, 4, 7], 2.0)
    with pytest.raises(ValueError, match=message):
        gpukde.evaluate(x, x, **{name: other if value is None else value for name, value in options.items()})


@pytest.mark.parametrize("name", ["bw", "bounds", "weights"])
def test_a_tensor_in_a_list_is_not_taken_for_a_constant(name):
    (ends,) = tracked([0.5, 2])
    with pytest.raises(TypeError, match=f"{name} cannot be traced"):
        gpukde.evaluate([0.6, 1], [1], **{name: [ends] if name == "bounds" else [*ends]})


def test_other_derivatives_are_refused():
    (x,) = tracked([0.0, 1, 3, 4, 7])
    (first,) = torch.autograd.grad(gpukde.evaluate(x, x, 1).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        (first.square().sum() + x.sum()).backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        gpukde.evaluate(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(5)), [1.0], 1)
    with pytest.raises(ValueError, match="no gradient in points"):
        gpukde.evaluate(x, [1e7], 1, log=True).backward(torch.ones(1))
    with torch.no_grad():
        assert gpukde.evaluate(x, x, "nrd0").tolist() == gpukde.evaluate(x.detach(), x.detach(), "nrd0").tolist()


@pytest.mark.parametrize("d", [1, 2])
def test_vmap(rng, d):
    x, y = (torch.tensor(rng.normal(size=(3, n, d))).squeeze(-1) for n in (20, 4))

    def logs(x, y):
        return gpukde.evaluate(x, y, 0.5, log=True)

    torch.testing.assert_close(torch.vmap(logs)(x, y), torch.stack(list(map(logs, x, y))))
    torch.testing.assert_close(torch.vmap(logs, (None, 1), 1)(x[0], y), logs(x[0], y.reshape(3, 4, d)))
    scores = torch.vmap(torch.func.grad(logs, 1), (None, 0))(x[0], y[0])
    torch.testing.assert_close(scores.reshape(4, d), gpukde.KDE(x[0], 0.5).gradient(y[0], log=True))
    with pytest.raises(ValueError, match="batch that is not empty"):
        torch.vmap(logs)(x[:0], y[:0])
    jacobian = torch.func.jacrev(logs)(x[0], y[0])
    torch.testing.assert_close(jacobian, torch.autograd.functional.jacobian(lambda x: logs(x, y[0]), x[0]))
    assert torch.autograd.gradcheck(torch.vmap(logs), (x[:, :3].requires_grad_(), y[:, :1].requires_grad_()))


def test_the_operator(rng):
    from gpukde.autograd.torch_adapter import operator

    torch.library.opcheck(operator, (repr(({"log": True}, NAMES, (), True)), tracked(*problem(rng, 2, 1, 6, 5))))
    arrays = [torch.tensor(array).float() for array in (*problem(rng, 2, 1, 6, 5), np.ones(5), np.ones(5))]
    torch.library.opcheck(operator, (repr(({}, NAMES, NAMES)), arrays))


def test_compile(rng):
    grid, fixed = gpukde.Grid([0, 1], [-1, 0, 2]), rng.normal(size=(7, 2))
    width = gpukde.select_bandwidth(fixed)

    def loss(x, bw, step):
        own = gpukde.evaluate(x, x, bw, log=True, bounds={0: (-9, math.inf)}).mean()
        each = torch.vmap(lambda y: gpukde.evaluate(fixed, y, width))(x).sum()
        return (
            own + each + gpukde.evaluate(x, grid, adjust=step).square().sum() + gpukde.evaluate(x, [[0, 1]], step).sum()
        )

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for n, step in ((10, 0.5), (13, 0.7)):
        inputs = tracked(rng.normal(size=(n, 2)), 0.6)
        ours, eager = (function(*inputs, step) for function in (compiled, loss))
        torch.testing.assert_close(
            [ours, *torch.autograd.grad(ours, inputs)], [eager, *torch.autograd.grad(eager, inputs)]
        )


def test_the_example():
    radii = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "particles.py"))["fit"](300).norm(dim=1)
    assert radii.mean().item() == pytest.approx(3, abs=0.1)
    assert radii.std().item() == pytest.approx(0.4, abs=0.1)
