"""The CPU's pool of freed workspace."""

import pytest

from gpukde.backend.cpu import scratch


@pytest.fixture(autouse=True)
def small_pool(monkeypatch):
    monkeypatch.setattr(scratch, "_free", {})
    monkeypatch.setattr(scratch, "_MOST_KEPT", 1 << 20)


def test_a_block_serves_again_once_its_last_view_is_gone():
    view = scratch.allocate(100_000)[:10]
    address, other = view.ctypes.data, scratch.allocate(100_000)
    assert other.ctypes.data != address
    del view
    assert scratch.allocate(120_000).ctypes.data == address


def test_an_earlier_jobs_blocks_make_room():
    for size in (1 << 16, 1 << 19):
        held = [scratch.allocate(size) for _ in range(20)]
        held.clear()
        assert list(map(len, scratch._free.values())) == [size] * ((1 << 20) // size)
