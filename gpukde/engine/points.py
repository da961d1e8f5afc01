"""A set of weighted points: its survey, its moments, and the clean chunks that sums are taken over."""

import math
from collections.abc import Hashable, Iterable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import BAD, NEGATIVE, POSITIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.engine import tuning
from gpukde.engine.cache import Cache, chunk_rows
from gpukde.engine.products.tuning import PIECE_NUMBERS
from gpukde.engine.tables import NarrowTable, Table, stays_narrow


class Chunk(NamedTuple):
    """Finite points whose weights have one sign, on a back end. `key` names it in a cache; None keeps it out.

    They are the table's rows from `start` on, or those of them that `rows` lists.
    """

    x: Buffer
    w: Buffer | None
    key: Hashable
    start: int
    rows: Buffer | None = None

    def subset(self, backend: Backend, indices: Buffer, key: Hashable = None) -> "Chunk":
        w = None if self.w is None else backend.take(self.w, indices)
        rows = indices if self.rows is None else backend.take(self.rows, indices)
        return Chunk(backend.take(self.x, indices), w, key, self.start, rows)


def _join(box: NDArray | None, other: NDArray) -> NDArray:
    return other if box is None else np.array([np.minimum(box[0], other[0]), np.maximum(box[1], other[1])])


class Points:
    """Surveyed points. Rows that are not finite or weigh nothing are left out of everything but `bad_rows`.

    `total` and `squares` are the sums of the weights and their squares, in units of 2^weight_exponent.
    """

    # On the CPU, whose chunks keep their size: those that only point into the caller's arrays.
    _in_place: list[Chunk] | None = None

    def __init__(self, table: Table, weights: Table | None, backend: Backend) -> None:
        self.table, self.weights, self.d = table, weights, table.d
        self.bad_rows, self.first_bad_row = 0, table.n
        self._caches: dict[Hashable, Cache] = {}
        self._clean = True
        self.counts = {POSITIVE: table.n}
        if not self._survey(backend):
            self._clean, self._in_place = False, None
            self._caches.clear()
            self._count_rows(backend)
            self._survey(backend)
        self.counts = {sign: count for sign, count in self.counts.items() if count}
        self.n = sum(self.counts.values())
        self.total = self.squares = float(self.n)
        if weights is not None and self.n:
            parts = np.concatenate([backend.weight_sums(chunk.w, self.weight_scale) for chunk in self._all(backend)])
            self.total, self.squares = math.fsum(parts[:, :2].flat), math.fsum(parts[:, 2])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_caches": {}, "_in_place": None}

    @property
    def weight_scale(self) -> float:
        return 2.0**-self.weight_exponent

    def cache(self, backend: Backend) -> Cache:
        if backend.key not in self._caches:
            self._caches[backend.key] = Cache(tuning.CACHE_SHARE, lasting=True)
        return self._caches[backend.key]

    @property
    def is_narrow(self) -> bool:
        return stays_narrow(self.table)

    def _read(self, backend: Backend, start: int, stop: int, narrow: bool = False) -> tuple[Buffer, Buffer | None]:
        w = None if self.weights is None else self.weights.rows(backend, start, stop).reshape(stop - start)
        rows = cast(NarrowTable, self.table).narrow_rows if narrow else self.table.rows
        return rows(backend, start, stop), w

    def _spans(self, backend: Backend, short: bool = False) -> list[tuple[int, int]]:
        step = chunk_rows(backend, self.d)
        step = min(step, -(-PIECE_NUMBERS // self.d)) if short else step
        # A table that is stored in parts says where those start and end.
        parts = pairwise(getattr(self.table, "breaks", (0, self.table.n)))
        return [(start, min(start + step, stop)) for first, stop in parts for start in range(first, stop, step)]

    def _load(self, backend: Backend, span: tuple[int, int], sign: int, piece: bool = False) -> Chunk:
        x, w = self._read(backend, *span, piece and self.is_narrow)
        chunk = Chunk(x, w, (span, sign, piece), span[0])
        if self._clean:
            return chunk
        if not piece or backend.device is None:
            return chunk.subset(backend, backend.select(x, w, sign), chunk.key)
        # A GPU selects only among float64, and in no fixed order.
        rows = backend.select(x if x.dtype == np.float64 else self.table.rows(backend, *span), w, sign)
        return chunk.subset(backend, backend.upload(backend.xp.sort(backend.array(rows))), chunk.key)

    def chunks(self, backend: Backend, sign: int) -> Iterable[Chunk]:
        """The points whose weights have this sign."""
        if backend.device is None and self._in_place is not None:
            return self._in_place
        spans = self._spans(backend)
        if self._clean and self.table.is_ready(backend) and (not self.weights or self.weights.is_ready(backend)):
            chunks = [self._load(backend, span, sign) for span in spans]
            self._in_place = chunks if backend.device is None else self._in_place
            return chunks
        cache = self.cache(backend)
        if backend.device is None and len(spans) > 1:
            # Converting again is cheap, and keeping would pull all of a memory map into memory.
            loaded = (self._load(backend, span, sign) for span in spans)
        else:
            loaded = (cache.get(backend, (span, sign), partial(self._load, backend, span, sign)) for span in spans)
        return (chunk for chunk in loaded if len(chunk.x))

    def pieces(self, backend: Backend, sign: int) -> Iterable[Chunk]:
        """The same as `chunks`, for products: in short pieces, which stay narrow, and whose rows are in order."""

        def load(span: tuple[int, int]) -> Chunk:
            read = partial(self._load, backend, span, sign, True)
            # Only what was sent to a GPU is worth keeping.
            sent = backend.device is not None and not getattr(self.table, "views", ())
            return self.cache(backend).get(backend, (span, sign, True), read) if sent else read()

        return (chunk for chunk in map(load, self._spans(backend, True)) if len(chunk.x))

    def has_several_pieces(self, backend: Backend) -> bool:
        return len(self._spans(backend, True)) > 1

    def _all(self, backend: Backend) -> Iterable[Chunk]:
        if self.is_narrow:
            spans, narrow = self._spans(backend, True), backend.device is None
            loaded = (self._load(backend, span, sign, narrow) for sign in self.counts for span in spans)
            return (chunk for chunk in loaded if len(chunk.x))
        if self._clean:
            return self.chunks(backend, POSITIVE)
        return (chunk for sign in self.counts for chunk in self.chunks(backend, sign))

    def _survey(self, backend: Backend) -> bool:
        """Find the box and the size of the weights. Return False on meeting a row that must be set apart."""
        box, heaviest = None, 0.0
        for x, w, *_ in self._all(backend):
            chunk_box = backend.box(x)
            if chunk_box is None:
                return False
            box = _join(box, chunk_box)
            if w is not None:
                extremes = backend.box(w.reshape(len(w), 1))
                if extremes is None or (self._clean and extremes[0, 0] <= 0):
                    return False
                heaviest = max(heaviest, -extremes[0, 0], extremes[1, 0])
        self.box: NDArray = np.zeros((2, self.d)) if box is None else box
        self.weight_exponent = max(math.frexp(heaviest)[1] - 1, -1000) if heaviest else 0
        return True

    def _count_rows(self, backend: Backend) -> None:
        self.counts = {POSITIVE: 0, NEGATIVE: 0}
        for start, stop in self._spans(backend, self.is_narrow):
            x, w = self._read(backend, start, stop)
            bad = backend.array(backend.select(x, w, BAD))
            self.bad_rows += len(bad)
            if len(bad):
                self.first_bad_row = min(self.first_bad_row, start + int(bad.min()))
            for sign in self.counts:
                self.counts[sign] += len(backend.select(x, w, sign))
        self.counts = {sign: count for sign, count in self.counts.items() if count}

    def outer_sums(self, backend: Backend, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        parts = (backend.outer_sums(x, w, centre, scale, weight_scale) for x, w, *_ in self._all(backend))
        return reduce(np.add, parts) if self.n else np.zeros((self.d + 1, self.d + 1))

    def covariance(self, backend: Backend) -> tuple[NDArray, NDArray]:
        """The weighted mean square about the mean of x scale, and that scale, which keeps squares in range."""
        ends = list(zip(*self.box.tolist(), strict=True))
        centre = np.array([low / 2 + high / 2 for low, high in ends])
        scale = np.array([1 / max(high / 2 - low / 2, 1e-300) for low, high in ends])
        for _ in range(3):
            sums = self.outer_sums(backend, centre, scale, self.weight_scale)
            spread, mean, settled = registry.host(backend).about_mean(sums, self.total)
            if settled:
                break
            centre = centre + mean / scale
        return spread, scale
