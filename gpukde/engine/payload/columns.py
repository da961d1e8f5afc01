"""Columns of weights over one table of points: their survey, and blocks of them as channels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import constants, registry
from gpukde.backend.arrays import Array, to_host
from gpukde.backend.channels import Channels, SparseColumns
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.engine import tuning
from gpukde.engine.tables import Table

# Channels hold weights from 1 up to 2^_WIDEST, so that neither a product underflows nor a lattice overflows.
_WIDEST = 300
# Beyond 2 to this power, a sum of weights or the factor that scales them may overflow.
_EXTREME = 700


class DenseTable(Table, Protocol):
    def columns(self, start: int, stop: int) -> Table: ...


class SparseTable:
    """A SciPy matrix in CSC, CSR or COO format. Only some of its columns are ever copied at once."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, (self.n, self.d) = matrix, matrix.shape
        if matrix.format == "csc":
            self._ends = matrix.indptr.astype(np.int64)
        else:
            columns, step = matrix.indices if matrix.format == "csr" else matrix.col, tuning.BLOCK_ENTRIES // 4 + 1
            counts = np.zeros(self.d, np.int64)
            for start in range(0, matrix.nnz, step):
                counts += np.bincount(columns[start : min(start + step, matrix.nnz)], minlength=self.d)
            self._ends = np.append(0, counts.cumsum())
        self._held: tuple[int, int, Any] = 0, 0, None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.matrix,)

    def last_column(self, start: int, entries: float) -> int:
        """Where the columns from `start` on stop, if they are to hold at most so many entries, or be only one."""
        return max(start + 1, int(self._ends.searchsorted(self._ends[start] + entries, "right")) - 1)

    def _slice(self, start: int, stop: int) -> Any:
        matrix = self.matrix
        if matrix.format == "coo":
            kept = np.flatnonzero((matrix.col >= start) & (matrix.col < stop))
            places = matrix.row[kept], matrix.col[kept] - start
            return type(matrix)((matrix.data[kept], places), shape=(self.n, stop - start)).tocsc()
        if matrix.format == "csc" and matrix.has_canonical_format:
            return matrix if stop - start == self.d else matrix[:, start:stop]
        # A slice of everything may be the caller's own matrix.
        part = matrix.tocsc(copy=True) if stop - start == self.d else matrix[:, start:stop].tocsc()
        part.sum_duplicates()
        return part

    def columns(self, start: int, stop: int) -> SparseColumns:
        first, last, part = self._held
        if not first <= start < stop <= last:
            # Any slice of rows' formats passes over the whole matrix, so a large one is kept for the next calls.
            first, last = start, max(stop, self.last_column(start, tuning.BLOCK_ENTRIES / 2))
            self._held = 0, 0, None
            self._held = first, last, (part := self._slice(first, last))
        starts = part.indptr[start - first : stop - first + 1].astype(np.int64)
        entries = slice(starts[0], starts[-1])
        rows, values = (
            np.require(part.indices[entries], np.int32, ["C", "W"]),
            np.require(part.data[entries], np.float64, ["C", "W"]),
        )
        return SparseColumns(starts - starts[0], rows, values)


class Block(NamedTuple):
    """The columns from `start` to `stop` as channels. Channel j is the positive part of the j-th of them.

    A channel's weights are 2^`shifts` times those in its column's units, and add up to at most `weights`.
    """

    start: int
    stop: int
    columns: NDArray
    scales: NDArray
    shifts: NDArray
    weights: NDArray
    counts: NDArray
    # The channel of each column's negative part, or -1.
    negatives: NDArray


def _no_tallies(parts: int, k: int, xp: Any = np) -> Array:
    tallies = xp.zeros((parts, constants.TALLIES, k))
    tallies[:, constants.LIGHTEST] = np.inf
    return tallies


def _joined(tallies: Array, xp: Any) -> Array:
    """The many parts of a GPU's survey, as one."""
    whole, sums = tallies.sum(axis=0), tallies[:, constants.WEIGHT_SUM]
    whole[constants.LIGHTEST] = tallies[:, constants.LIGHTEST].min(axis=0)
    whole[constants.HEAVIEST] = tallies[:, constants.HEAVIEST].max(axis=0)
    # Rounded beside a power of two that is above all their sizes, the sums add up exactly.
    above = xp.ldexp(xp.ones(whole.shape[1]), xp.frexp(whole[constants.WEIGHT_SIZES])[1] + 1)
    coarse = sums + above - above
    whole[constants.WEIGHT_SUM] = coarse.sum(axis=0)
    whole[constants.WEIGHT_REMAINDER] += (sums - coarse).sum(axis=0)
    return whole[None]


def _tally_sparse(table: SparseTable, points: Table, backend: Backend, scales: NDArray, numbers: int) -> NDArray:
    good, step = None, max(1, numbers // points.d)
    for start in range(0, points.n, step):
        x = points.rows(backend, start, min(start + step, points.n))
        if backend.box(x) is None:
            good = np.ones(points.n, np.uint8) if good is None else good
            good[start + backend.download(backend.select(x, None, constants.BAD)).astype(np.int64)] = 0
    parts, start = [], 0
    while start < table.d:
        stop = table.last_column(start, tuning.BLOCK_ENTRIES / tuning.SPARSE_COST)
        parts.append(_no_tallies(1, stop - start))
        registry.host(backend).channels.survey_sparse(
            table.columns(start, stop), good, scales[start:stop], parts[-1][0]
        )
        start = stop
    return np.concatenate(parts, axis=2)


def tally_columns(table: Table | SparseTable, points: Table, backend: Backend, scales: NDArray) -> NDArray:
    """The (parts, TALLIES, k) that `channels.survey` gives for all the rows."""
    numbers = min(tuning.BLOCK_ENTRIES, backend.room // 64)
    if isinstance(table, SparseTable):
        return _tally_sparse(table, points, backend, scales, numbers)
    threads = backend.threads if backend.device is None else tuning.SURVEY_THREADS // table.d
    parts = max(1, min(threads, table.n // 256, table.n * table.d // (1 << 16)))
    tallies, factors = backend.upload(_no_tallies(parts, table.d, backend.xp)), backend.upload(scales)
    for start in range(0, table.n, step := max(1, numbers // (table.d + points.d))):
        span = start, min(start + step, table.n)
        backend.channels.survey(points.rows(backend, *span), table.rows(backend, *span), factors, tallies)
    if backend.xp is np or parts == 1:
        return backend.download(tallies)
    return to_host(_joined(backend.array(tallies), backend.xp))


class Payload:
    """Surveyed columns. Weights that are not finite, and rows whose point is not, are left out of all but `bad`.

    Column j is in units of 2^exponents[j]. In those, `totals` are its sum, and `sizes` that of its magnitudes. Its
    results are 2^log2_scales[j] times its sums in those units: as it was given, or over its total if that is to
    `normalize` it. Without a positive total, they are then NaN. `survey` is `tally_columns`, given its scales.
    """

    def __init__(self, table: DenseTable | SparseTable, survey: Callable[[NDArray], NDArray], normalize: bool) -> None:
        self.table, self.k = table, table.d
        scales = np.ones(self.k)
        tallies = survey(scales)
        heaviest = tallies[:, constants.HEAVIEST].max(axis=0)
        self.exponents = np.where(heaviest > 0, np.maximum(np.frexp(heaviest)[1] - 1, -1000), 0)
        if self.exponents.max() > _EXTREME:
            tallies = survey(scales := np.exp2(-np.maximum(self.exponents, 0.0)))
        counts = tallies[:, : constants.LIGHTEST].sum(axis=0).astype(np.int64)
        self.positives, self.negatives, self.bad = counts
        parts = tallies[:, [constants.WEIGHT_SUM, constants.WEIGHT_REMAINDER]].reshape(-1, self.k)
        units = np.exp2(-self.exponents.astype(float)) / scales
        self.totals = np.array([math.fsum(column) for column in parts.T.tolist()]) * units
        self.sizes = tallies[:, constants.WEIGHT_SIZES].sum(axis=0) * units * (1 + 1e-6)
        lightest = np.minimum(tallies[:, constants.LIGHTEST].min(axis=0), heaviest)
        self._shifts = np.where(heaviest > 0, self.exponents - np.frexp(lightest)[1] + 1, 0)
        # Which columns can be channels.
        self.fit = (self._shifts <= _WIDEST) & (np.abs(self.exponents) <= _EXTREME)
        self.log2_scales = (
            -np.log2(np.where(self.totals > 0, self.totals, np.nan)) if normalize else 1.0 * self.exponents
        )

    @classmethod
    def of(cls, table: DenseTable | SparseTable, points: Table, backend: Backend, normalize: bool = False) -> "Payload":
        """With a row for each row of the points."""
        return cls(table, partial(tally_columns, table, points, backend), normalize)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.table, SparseTable)

    @property
    def counts(self) -> NDArray:
        return self.positives + self.negatives

    def block(self, start: int, width: int, entries: int) -> Block:
        """The columns from `start` on that fit so many channels and entries, or else one of them."""
        if isinstance(self.table, SparseTable):
            # Each tile has a mask for each channel, however sparse that is.
            width = max(1, min(width, entries * constants.TILE // tuning.SPARSE_COST // max(self.table.n, 1)))
            stop = min(start + width, self.table.last_column(start, entries / tuning.SPARSE_COST))
        else:
            stop = min(start + width, start + max(1, entries // max(self.table.n, 1)), self.k)
        signed = (self.negatives[start:stop] > 0) & self.fit[start:stop]
        size = max(1, int((1 + signed).cumsum().searchsorted(width, "right")))
        extra, taken = np.flatnonzero(signed[:size]), slice(start, start + size)
        negatives = np.full(size, -1, np.int32)
        negatives[extra] = size + np.arange(len(extra))
        spare = np.zeros(-(size + len(extra)) % constants.CHANNEL_LANES, int)
        columns = np.concatenate([np.arange(size), extra, spare]).astype(np.int32)
        signs = np.concatenate([self.fit[taken], -np.ones(len(extra)), spare])
        counts = np.where(signs > 0, self.positives[taken][columns], self.negatives[taken][columns]) * (signs != 0)
        shifts = self._shifts[taken][columns] * (signs != 0)
        scales = np.ldexp(signs, shifts - self.exponents[taken][columns])
        weights = np.ldexp(self.sizes[taken][columns] * (counts > 0), shifts)
        return Block(start, start + size, columns, scales, shifts, weights, counts, negatives)

    def channels(
        self, backend: Backend, block: Block, rows: Buffer, places: NDArray | None, room: Callable[[int], Buffer]
    ) -> Channels:
        """For tiles of the points in `rows`. Sparse columns need their inverse on the host, `places`."""
        part, layout = self.table.columns(block.start, block.stop), (block.columns, block.scales)
        entries = int(block.counts.sum())
        if not isinstance(part, SparseColumns):
            return backend.channels.pack(part.rows(backend, 0, part.n), rows, *layout, room(entries))
        assert places is not None
        values = room(entries) if backend.device is None else np.empty(entries)
        channels = registry.host(backend).channels.pack_sparse(part, places, len(rows), *layout, values)
        return Channels(*map(backend.upload, channels))
