"""Gradients beside JAX's own of the plain float64 formula, under its transforms, and on a GPU's buffers."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import gpukde

pytest.importorskip("jax.experimental.buffer_callback")
jax = pytest.importorskip("jax")
jnp = jax.numpy
EVERYTHING = 0, 1, 2, 3


def ours(x, y, w, bw, **options):
    return gpukde.evaluate(x, y, bw, weights=w, log=True, **options)


def formula(x, y, w, bw):
    exponents = -jnp.square((y[..., None, :] - x) / bw).sum(-1) / 2
    return jax.nn.logsumexp(exponents, -1, w / w.sum()) - jnp.log(bw * np.sqrt(2 * np.pi)).sum()


def gradients(function, which=EVERYTHING):
    return jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), which)


def assert_close(found, expected, tolerance=1e-9):
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert own.shape == other.shape
        np.testing.assert_allclose(own, other, 0, tolerance * np.abs(other).max())


@pytest.fixture
def arrays(rng):
    """One location is 100 bandwidths out."""
    y = np.vstack([rng.normal(size=(5, 2)), [50, 3]])
    return [
        own.astype(np.float32) for own in (rng.normal(size=(40, 2)), y, rng.uniform(1, 2, 40), np.array([0.5, 0.7]))
    ]


@pytest.fixture
def x64(arrays):
    with jax.enable_x64(True):
        yield [jnp.asarray(array, float) for array in arrays]


def test_grad_and_jit(x64):
    expected = jax.jit(gradients(formula))(*x64)
    assert_close(gradients(ours)(*x64), expected)
    assert_close(jax.jit(gradients(ours))(*x64), expected)
    assert_close(gradients(jax.jit(ours), 2)(*x64), expected[2])
    x = x64[0]
    assert_close(*(jax.jit(gradients(lambda x, f=f: f(x, x, *x64[2:]), 0))(x) for f in (ours, formula)))


def test_vmap(x64):
    x, y, w, bw = x64
    for axes, inputs in (((0, None, None, None), (jnp.stack([x, x / 2]), y, w, bw)), ((None, 0, None, None), x64)):
        for which in (1, EVERYTHING):
            assert_close(*(jax.jit(jax.vmap(gradients(f, which), axes))(*inputs) for f in (ours, formula)))
    scores = jax.vmap(jax.grad(lambda at: gpukde.evaluate(np.zeros(1), at, 1, log=True)))(y[:, 0])
    assert_close(scores, -y[:, 0])


def test_float32_does_not_round_the_logs_that_it_divides_by(arrays):
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(lambda *own: formula(*own).sum()))(*(jnp.asarray(own, float) for own in arrays))
    found = jax.jit(jax.grad(lambda *own: ours(*own).sum()))(*arrays)
    assert found.dtype == np.float32
    assert_close(found, np.asarray(expected), 1e-6)
    assert gradients(ours, 1)(*(jnp.asarray(own, "bfloat16") for own in arrays)).dtype == jnp.bfloat16


def test_whole_numbers_are_not_rounded():
    seconds = 1_700_000_000 + 7 * np.arange(9, dtype=np.int32)
    density = functools.partial(gpukde.evaluate, grid=[1_700_000_010], bw=5)
    assert_close(jax.jit(density)(seconds), density(seconds), 1e-6)


def test_any_selector_is_traced_but_not_differentiated(x64):
    x, grid = x64[0], gpukde.Grid([0, 1], [0, 1, 2])
    by_plug_in = functools.partial(gpukde.evaluate, grid=grid, bw="plugin")
    assert_close(jax.jit(by_plug_in)(x), by_plug_in(x))
    with pytest.raises(ValueError, match="bw='plugin' cannot"):
        gradients(jax.jit(by_plug_in), 0)(x)
    with pytest.raises(ValueError, match="bw_factors cannot"):
        gradients(lambda factors: ours(*x64, bw_factors=factors), 0)(x64[2])
    with pytest.raises(ValueError, match="out cannot"):
        jax.jit(functools.partial(ours, out=np.empty(6)))(*x64)
    for second in (jax.hessian, lambda f: jax.grad(jax.grad(f))):
        with pytest.raises(NotImplementedError, match="second derivatives"):
            second(lambda bw: gpukde.evaluate(x, x, bw).sum())(1.0)


@pytest.mark.parametrize(
    ("d", "options", "columns", "wanted"),
    [
        (2, {"bounds": [(-9, 9), None], "log": True}, (), ("points", "grid", "weights")),
        (2, {"period": 200.0}, (2,), ("points", "grid", "weights")),
        (2, {}, (2,), ("weights",)),
        (5, {"log": True}, (), ("points", "grid", "weights")),
    ],
)
def test_buffers_on_a_gpu_stay_there(emulator, rng, d, options, columns, wanted):
    """Stands in for XLA, whose buffers name no stream."""
    from gpukde.autograd.call import Call
    from gpukde.autograd.jax_adapter import _callback
    from tests.emulator import cupy

    def buffer(array):
        interface = {**array.__cuda_array_interface__, "version": 2}
        del interface["stream"]
        return SimpleNamespace(__cuda_array_interface__=interface, __dlpack_device__=lambda: (2, 0))

    x, y = rng.normal(size=(700, d)), rng.normal(size=(90, d))
    w, g = rng.uniform(size=(700, *columns)), rng.normal(size=(90, *columns))
    y[:3, 1] += [30, 50, 70]
    call = Call({"bw": None, **options}, ("points", "grid", "weights"), wanted)
    inputs = [x, y, w, gpukde.evaluate(x, y, weights=w, backend="cpu", **options), g]
    expected = call._replace(constants={**call.constants, "backend": "cpu"}).run(inputs)
    on_gpu, outs = list(map(cupy.asarray, inputs)), [cupy.empty(own.shape) for own in expected]
    emulator.bytes_out, emulator.streams_used = 0, set()
    _callback(call, SimpleNamespace(stream=77), list(map(buffer, outs)), *map(buffer, on_gpu))
    assert emulator.streams_used == {77}
    assert emulator.bytes_out < x.nbytes
    assert_close([out.get() for out in outs], expected, 1e-8)
    if (ahead := call._replace(wanted=()).forward(wanted, inputs[:3])).ahead:
        outs = [cupy.empty(shape) for shape in ahead.shapes(inputs)]
        _callback(ahead, SimpleNamespace(stream=77), list(map(buffer, outs)), *map(buffer, on_gpu[:3]))
        assert emulator.streams_used == {77}
        assert_close([outs[0].get(), outs[1].get() * g[:, None]], [inputs[3], expected[1]], 1e-8)
