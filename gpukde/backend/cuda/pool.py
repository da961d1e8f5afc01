"""A memory pool, for a package that has none. The driver takes longer to allocate and free than most kernels run."""

from collections.abc import Callable

Block = tuple[int, object]


class _Lease:
    """Hands a block back when the last buffer on it is gone."""

    def __init__(self, block: Block, idle: list[Block]) -> None:
        self._block, self._idle = block, idle

    def __del__(self) -> None:
        self._idle.append(self._block)


class Pool:
    """Keeps the blocks that `allocate` gives. A block is reused only on its own stream, whose order makes that safe."""

    def __init__(self, allocate: Callable[[int], Block]) -> None:
        self._allocate = allocate
        self._idle: dict[tuple[int, int], list[Block]] = {}

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for (size, _), blocks in list(self._idle.items()))

    def release(self) -> None:
        for blocks in list(self._idle.values()):
            blocks.clear()

    def _new_block(self, size: int) -> Block:
        try:
            return self._allocate(size)
        except MemoryError:
            self.release()
            return self._allocate(size)

    def allocate(self, size: int, stream: int) -> tuple[int, object]:
        # Four sizes to an octave, so that similar jobs share blocks.
        step = 1 << max(size.bit_length() - 3, 9)
        size += -size % step
        idle = self._idle.setdefault((size, stream), [])
        try:
            block = idle.pop()
        except IndexError:
            block = self._new_block(size)
        return block[0], _Lease(block, idle)
