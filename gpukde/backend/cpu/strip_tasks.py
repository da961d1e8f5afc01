"""Splits sums over strips into tasks for the CPU kernels."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu import pool, strip_sorting, tree
from gpukde.backend.cpu import strips as kernels
from gpukde.backend.cpu.host import Host, read_only, weights_or_empty
from gpukde.backend.cpu.strip_rims import UNROLLED
from gpukde.backend.strips import GROUP, MOMENT_LANES, Layout, Polynomial, Rounding, Slope, Sorted


class CpuStrips(Host):
    def sort_into_strips(self, x: NDArray, w: NDArray | None, scale: float, layout: Layout) -> Sorted:
        (n, d), x, (mesh, blocks, strips, *shape, _) = x.shape, read_only(x), layout
        keys, order, ends = self.empty((n,), np.int32), self.empty((n,), np.int32), np.zeros(strips[-1], np.int32)
        self.split(lambda *span: strip_sorting.find_keys(x, *mesh[:2], blocks, *shape, keys, *span), n, 2 * d)
        tree.sort_by_key(keys, ends, order)
        rows = (d, 0) if layout.winding else (d + 1, d + 1)
        columns, singles = self.empty((rows[0], n + TILE)), self.empty((rows[1], n + TILE), np.float32)
        columns[:, n:] = singles[:, n:] = 0
        inputs = x, weights_or_empty(w), scale, *mesh[:2], order, columns, singles
        self.split(lambda *span: strip_sorting.fill_columns(*inputs, *span), n, 2 * d)
        return Sorted(layout, blocks, order, ends, columns, singles, w is None)

    def strip_moments(self, sources: Sorted, polynomial: Polynomial) -> NDArray:
        (mesh, _, strips, *_), (count, factors) = sources.layout, (entries := polynomial.terms[:, 2:]).shape
        picks = np.zeros((factors, len(mesh.sizes) + 2, count + -count % MOMENT_LANES))
        picks[np.arange(factors), entries, np.arange(count)[:, None]] = 1
        out = self.empty((len(sources.ends), picks.shape[2]))
        inputs = sources.columns, mesh.sizes, sources.ends, strips, picks, out
        nanoseconds = (2 + picks.size / 16) * len(sources.order) / (len(strips) - 1)
        self.split(lambda *span: strip_sorting.strip_moments(*inputs, *span), len(strips) - 1, nanoseconds)
        return out

    def sum_strips(
        self,
        sources: Sorted,
        moments: NDArray,
        targets: Sorted,
        polynomial: Polynomial,
        rounding: Rounding,
        slope: Slope | None,
        values: NDArray,
        uppers: NDArray,
    ) -> None:
        layout, columns = sources.layout, sources.singles if rounding.precision == "float32" else sources.columns
        most = int(layout.blocks[:, 1].max()) ** (len(layout.mesh.sizes) - 1)
        lower, series, steepness = polynomial.at_rim(slope is not None)
        series = np.pad(series, (max(UNROLLED - len(series), 0) * (len(series) > 1), 0))
        inputs = (
            (layout.blocks, layout.fineness, sources.ends, moments),
            most,
            layout.has_outliers,
            targets.columns,
            targets.order,
            layout.mesh.sizes,
            tuple(polynomial),
            (columns, sources.ones, lower, series.astype(columns.dtype), steepness),
            (float(np.finfo(columns.dtype).epsneg), *rounding[1:]),
            slope and tuple(slope),
            values,
            uppers,
        )
        spans = self._spans(len(targets.order), 30 + 3 * most, GROUP)
        pool.run(lambda span: kernels.sum_strips(*inputs, *span), spans, self.threads)
