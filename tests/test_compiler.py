"""The short pipeline compiles what Numba's own does, and leaves the process as it was."""

import gc

import numba
import numpy as np
import pytest

from gpukde.backend.cpu import jit, vectors


@pytest.fixture(autouse=True)
def no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_a_helper_lives_only_inside_its_kernel():
    clip = jit.inline(lambda x, limit: min(x, limit))
    doubled = jit.inline(lambda x, limit: 2 * clip(x, limit))

    def total(x):
        copy, result = np.empty(len(x)), 0.0
        for row in range(len(x)):
            copy[row] = doubled(x[row], 3.0)
            result += copy[row] + doubled(row, 1)
        return result

    compiled = jit.kernel(total)
    assert compiled(np.array([1.0, 5.0, -2.0])) == 8
    # A call that is left would have nothing to link to.
    assert "available_externally" not in compiled.inspect_llvm(compiled.signatures[0])
    assert "available_externally" in clip.inspect_llvm(clip.signatures[0])


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(numba.TypingError):
            jit.kernel(lambda x: x.missing)(1.0)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_a_constant_does_not_compile_a_helper_again():
    doubled = jit.inline(lambda x: 2 * x)
    assert jit.kernel(lambda x: doubled(1) + doubled(2) + doubled(x))(4) == 14
    assert len(doubled.signatures) == 1


def test_bounded_loads_and_stores_stop_at_their_count():
    load = vectors.bounded_loader(8)

    @jit.kernel
    def copy(x, count, padded, cut):
        room = vectors.on_stack(8, np.float64)
        vectors.store(room, 0, load(x, 1, count))
        vectors.store(padded, 0, load(room, 0, 8))
        vectors.store_first(cut, 1, load(x, 1, 8), count)

    for count in range(11):
        x, padded, cut, taken = np.arange(1.0, 13), np.full(8, -1.0), np.full(12, -1, np.int32), min(count, 8)
        copy(x, count, padded, cut)
        assert padded.tolist() == [*range(2, 2 + taken), *[0] * (8 - taken)]
        assert cut.tolist() == [-1, *range(2, 2 + taken), *[-1] * (11 - taken)]
