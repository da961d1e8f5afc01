"""A percentile band by the bootstrap. Each resample is a column of weights on the same points."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.memory import describe_bytes, host_memory
from gpukde.backend.reductions import sums_by_key
from gpukde.engine import tuning
from gpukde.engine.payload.columns import Payload, SparseTable
from gpukde.engine.progress import Progress
from gpukde.interop.arguments import Locations
from gpukde.interop.options import number, whole_number
from gpukde.interop.results import Result, ResultTooLargeError
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model
from gpukde.model.overflow import DENSITY
from gpukde.queries.condensing import condensed
from gpukde.queries.jacobian import in_data_units
from gpukde.queries.sampling import generator_for

# With so many times as many draws as rows, each row's count is drawn. With so many times fewer, columns are sparse.
_LOPSIDED = 4
# NumPy's counts are 64-bit.
_MOST_DRAWS = 1 << 62


class _Resamples:
    """Each makes `draws` picks among the rows: in proportion to `shares`, or evenly and with the rows' `weights`."""

    _weights: Array | None
    _shares: Array | None

    def __init__(self, model: Model, sample_size: float | None, seed: int) -> None:
        sample, (x, w, kept) = model.sample, model.sample.rows()
        self._xp, self._seed = sample.xp, seed
        self._draws = len(x) if sample_size is None else min(round(sample_size), _MOST_DRAWS)
        self._weights, self._shares = (w, None) if sample_size is None or w is None else (None, w / w.sum())
        if x.shape[1] == 1 and model.spec.is_gaussian and self._weights is None:
            values, shares = condensed(model, x[:, 0], self._chances(len(x)), self._draws)
            if _LOPSIDED * len(values) < min(self._draws, len(x)):
                x, self._shares = values[:, None], shares
        self.rows = len(x)
        # A column is scaled to the whole weight, unless it is an intensity in which each row brings its own.
        self._rescaled = sample.options.normalize or self._weights is None
        rows = sample.with_rows(x, None, sample.domain, progress=False)
        self._model = model._replace(
            sample=rows._replace(data=rows.data._replace(coordinates=sample.coordinates)),
            log2_scale=model.log2_scale + math.log2(sample.points.total) * self._rescaled,
        ).with_factors(model.factors_at(kept))
        self._ends = None if self._shares is None else self._shares.cumsum()
        self._counted = to_host(self._chances(len(x))) if self._draws > _LOPSIDED * len(x) else None
        self.is_sparse = sample.gpu is None and _LOPSIDED * self._draws < len(x)
        self.entries = tuning.SPARSE_COST * self._draws if self.is_sparse else len(x)

    def _chances(self, n: int) -> Array:
        return self._xp.full(n, 1 / n) if self._shares is None else self._shares

    def _generator(self, index: int) -> "np.random.Generator":
        """Each resample has its own, so that none depends on the threads or on the blocks."""
        return np.random.default_rng([self._seed, index])

    def _picks(self, index: int) -> Array:
        xp, last = self._xp, self.rows - 1
        places = generator_for(xp, self._generator(index)).random(self._draws)
        if self._ends is None:
            return xp.minimum(places * self.rows, last).astype(np.int64)
        return xp.minimum(self._ends.searchsorted(xp.sort(places) * self._ends[-1], "right"), last)

    def _column(self, index: int) -> Array:
        if self._counted is not None:
            return self._xp.asarray(self._generator(index).multinomial(self._draws, self._counted))
        counts = sums_by_key(self._picks(index), self._xp.ones(self._draws), self.rows)
        return counts if self._weights is None else counts * self._weights

    def _table(self, indices: range) -> Any:
        if self.is_sparse:
            from scipy.sparse import csc_array

            rows, ends = np.concatenate(list(map(self._picks, indices))), np.arange(len(indices) + 1) * self._draws
            return SparseTable(csc_array((np.ones(len(rows)), rows, ends), (self.rows, len(indices))))
        sample, columns = self._model.sample, self._xp.empty((len(indices), self.rows))

        def work(start: int, stop: int) -> None:
            for place in range(start, stop):
                columns[place] = self._column(indices[place])

        if sample.gpu is None:
            sample.backend.split(work, len(indices), 20 * self.rows)  # type: ignore[attr-defined]
        else:
            work(0, len(indices))
        return table_of(self._xp.ascontiguousarray(columns.T))

    def densities(self, indices: range, locations: Locations) -> Array:
        """Of those resamples: (locations, resamples)."""
        sample = self._model.sample
        payload = Payload.of(self._table(indices), sample.data.table, sample.backend, self._rescaled)
        model = self._model._replace(payload=payload).as_summed()
        return model.values(model.request(locations.table, False, locations.views))


def _extremes(blocks: Iterator[Array], count: int) -> Array:
    """Each row of the blocks, joined and sorted, with all but `count` values at each end left out."""

    def merged(parts: list[Array]) -> Array:
        xp = namespace(parts[0])
        ranked = xp.sort(xp.concatenate(parts, axis=1), axis=1)
        return (
            xp.concatenate([ranked[:, :count], ranked[:, -count:]], axis=1) if ranked.shape[1] > 2 * count else ranked
        )

    parts: list[Array] = []
    for block in blocks:
        parts = [merged(parts), block] if sum(part.shape[1] for part in parts) > 3 * count else [*parts, block]
    return merged(parts)


def band(
    model: Model, locations: Locations, confidence_level: Any, n_resamples: Any, rng: Any, sample_size: float | None
) -> tuple[Any, Any]:
    """The low and the high edge, in the caller's library."""
    if model.abramson:
        raise ValueError(
            "band is not defined for adaptive='abramson', whose widths would change with each resample. "
            "To hold them fixed, make a KDE with bw_factors=kde.bw_factors."
        )
    if not 0 < (level := number(confidence_level, "confidence_level")) < 1:
        raise ValueError(f"confidence_level must be between 0 and 1, such as 0.95 for 95%, not {confidence_level!r}.")
    if (k := whole_number(n_resamples, "n_resamples")) < 2:
        raise ValueError(f"n_resamples must be at least 2, not {k}.")
    m, seed = locations.table.n, int(np.random.default_rng(rng).integers(1 << 63))
    # Each edge lies between two of the sorted values, as in NumPy's quantile.
    beyond, share = divmod((k - 1) * (1 - level) / 2, 1)
    count = int(beyond) + 2
    if (needed := 8 * m * min(10 * count, 3 * k)) > host_memory():
        raise ResultTooLargeError(
            f"a band at {m:,} locations from {k:,} resamples needs {describe_bytes(needed)} of memory, and there is "
            f"{describe_bytes(host_memory())}. Ask for a part of the locations at a time, with the same seed as rng."
        )

    def blocks(model: Model) -> Iterator[Array]:
        resamples = _Resamples(model, sample_size, seed)
        step = max(1, tuning.BLOCK_ENTRIES // max(resamples.entries, m))
        with Progress(model.sample.options.progress) as progress:
            for start in range(0, k, step):
                yield resamples.densities(range(start, min(start + step, k)), locations)
                progress(min(start + step, k) / k)

    def fill(model: Model, edges: Array) -> None:
        ranked = _extremes(blocks(model), count)
        for side, (outer, inner) in enumerate(((count - 2, count - 1), (1 - count, -count))):
            edges[:, side] = ranked[:, outer] + share * (ranked[:, inner] - ranked[:, outer])

    def compute(model: Model, flat: Array) -> None:
        if m:
            in_data_units(model, locations.table, False, flat.reshape(2, m).T, fill)

    result = Result((2, *locations.shape), locations.library or model.sample.data.library, None, ())
    edges = model.answer(result, compute, locations.views, DENSITY if model.may_overflow else None)
    return edges[0], edges[1]
