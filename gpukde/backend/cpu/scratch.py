"""Reuses freed workspace. The system takes mid-sized blocks back at once, and faulting them in again can cost more
than the work that is done in them."""

import weakref

import numpy as np
from numpy.typing import NDArray

# Blocks are powers of two in this range of bytes. Larger ones come in huge pages, which fault rarely.
_SMALLEST, _LARGEST = 1 << 16, 1 << 24
_MOST_KEPT = 1 << 26
_CACHE_LINE = 64

# By their ids, the oldest first. Any thread may come by at any time, so each change is one call.
_free: dict[int, memoryview] = {}


def _aligned(size: int) -> NDArray:
    """Vector loads that straddle cache lines run at half the speed."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    skip = -memory.ctypes.data % _CACHE_LINE
    return memory[skip : skip + size]


def _keep(block: memoryview) -> None:
    """The oldest blocks make room, or those of an earlier job would keep out the sizes that this one needs."""
    _free[id(block)] = block
    blocks = list(_free.copy().values())
    excess = sum(map(len, blocks)) - _MOST_KEPT
    for oldest in blocks:
        if excess <= 0:
            return
        _free.pop(id(oldest), None)
        excess -= len(oldest)


def _block(size: int) -> memoryview:
    for block in reversed(_free.copy().values()):
        if len(block) == size and _free.pop(id(block), None) is not None:
            return block
    return _aligned(size).data


def allocate(size: int) -> NDArray:
    """`size` bytes with any content, which go back to the pool when the last view of them is gone."""
    if not _SMALLEST <= size <= _LARGEST:
        return _aligned(size)
    block = _block(1 << (size - 1).bit_length())
    memory = np.frombuffer(block, np.uint8, size)
    weakref.finalize(memory, _keep, block).atexit = False
    return memory
