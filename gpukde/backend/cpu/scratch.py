"""Reuses freed workspace. The system takes mid-sized blocks back at once, and faulting them in again can cost more
than the work that is done in them."""

import weakref

import numpy as np
from numpy.typing import NDArray

# Blocks are powers of two in this range of bytes. Larger ones come in huge pages, which fault rarely.
_SMALLEST, _LARGEST = 1 << 16, 1 << 24
_MOST_KEPT = 1 << 26
_CACHE_LINE = 64

_free: dict[int, list[memoryview]] = {
    1 << bits: [] for bits in range(_SMALLEST.bit_length() - 1, _LARGEST.bit_length())
}


def _aligned(size: int) -> NDArray:
    """Vector loads that straddle cache lines run at half the speed."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    skip = -memory.ctypes.data % _CACHE_LINE
    return memory[skip : skip + size]


def _keep(block: memoryview) -> None:
    if len(block) + sum(size * len(blocks) for size, blocks in _free.items()) <= _MOST_KEPT:
        _free[len(block)].append(block)


def allocate(size: int) -> NDArray:
    """`size` bytes with any content, which go back to the pool when the last view of them is gone."""
    if not _SMALLEST <= size <= _LARGEST:
        return _aligned(size)
    rounded = 1 << (size - 1).bit_length()
    try:
        block = _free[rounded].pop()
    except IndexError:
        block = _aligned(rounded).data
    memory = np.frombuffer(block, np.uint8, size)
    weakref.finalize(memory, _keep, block).atexit = False
    return memory
