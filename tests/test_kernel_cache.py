"""Whatever happens to the files of compiled kernels, a call gives its answer."""

import resource

import numba
import pytest

from gpukde.backend.cpu import jit


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Calls a kernel as a new process would, checks the answer, and says whether it came from the cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call(x=2):
        def triple(x):
            return 3 * x

        compiled = jit.kernel(triple)
        assert compiled(x) == 3 * x
        return not compiled.stats.cache_misses

    return call


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flipped(data):
    start = data.index(b"\x7fELF") + 70
    return data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), flipped],
    ids=["empty", "cut", "zeros", "one bit"],
)
def test_a_damaged_file_is_written_again(call, tmp_path, damage):
    assert [call(), call()] == [False, True]
    for path in files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    assert [call(), call()] == [False, True]


def test_a_file_never_serves_other_types(call, tmp_path):
    call(2), call(0.5)
    first, second = files(tmp_path)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert [call(2), call(0.5), call(2), call(0.5)] == [False, False, True, True]


def test_a_file_that_can_be_neither_read_nor_replaced(call, tmp_path):
    call()
    (path,) = files(tmp_path)
    path.unlink()
    path.mkdir()
    assert not call()


def test_a_full_disk(call, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        cached = call(), call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (cached, files(tmp_path)) == ((False, False), [])
    assert [call(), call()] == [False, True]
