"""Launches the kernels that sum a compact kernel strip by strip."""

import numpy as np

from gpukde.backend.cuda.device import Launches
from gpukde.backend.cuda.lattice import upload_mesh
from gpukde.backend.cuda.source import in_precision
from gpukde.backend.records import Buffer
from gpukde.backend.strips import GROUP, Layout, Polynomial, Rounding, Slope, Sorted

_STRIPS = in_precision("strips.cu", "float32")


class CudaStrips(Launches):
    def sort_into_strips(self, x: Buffer, w: Buffer | None, scale: float, layout: Layout) -> Sorted:
        (n, d), mesh, blocks = x.shape, upload_mesh(self._gpu, layout.mesh)[0], self._gpu.upload(layout.blocks)
        keys, columns = self._gpu.empty((n,), np.int32), self._gpu.empty((d + 1, n + GROUP))
        self._gpu.launch(_STRIPS, "kde_strip_keys", n, x, n, d, mesh, blocks, layout.fineness, layout.winding, keys)
        rows = (keys := self._gpu.array(keys)).argsort()
        counts = self._gpu.xp.searchsorted(
            keys[rows], self._gpu.xp.arange(int(layout.strips[-1]), dtype=np.int32), "right"
        )
        order, ends = (self._gpu.upload(indices.astype(np.int32)) for indices in (rows, counts))
        self._gpu.launch(_STRIPS, "kde_strip_columns", n, x, w, n, d, scale, mesh, order, columns)
        return Sorted(layout, blocks, order, ends, columns)

    def strip_moments(self, sources: Sorted, polynomial: Polynomial) -> Buffer:
        terms, strips, (rows, length) = polynomial.terms, sources.layout.strips, sources.columns.shape
        moments, count = self._gpu.empty((len(sources.ends), len(terms))), len(strips) - 1
        inputs = (
            sources.columns,
            length,
            rows - 1,
            sources.ends,
            self._gpu.upload(strips),
            count,
            self._gpu.upload(terms),
        )
        sizes = len(terms), terms.shape[1] - 2
        self._gpu.launch(_STRIPS, "kde_strip_moments", count * len(terms), *inputs, *sizes, moments)
        return moments

    def sum_strips(
        self,
        sources: Sorted,
        moments: Buffer,
        targets: Sorted,
        polynomial: Polynomial,
        rounding: Rounding,
        slope: Slope | None,
        values: Buffer,
        uppers: Buffer,
    ) -> None:
        (layout, blocks, _, ends, columns, *_), (power, terms, taylor), m = sources, polynomial, len(targets.order)
        inputs = blocks, layout.fineness, ends, columns, columns.shape[1], moments, layout.has_outliers
        at = targets.columns, targets.order, m, len(columns) - 1, upload_mesh(self._gpu, layout.mesh)[0]
        _, series, steepness = polynomial.at_rim(slope is not None)
        inner = self._gpu.upload(terms), len(terms), terms.shape[1] - 2, self._gpu.upload(taylor), power
        rim = self._gpu.upload(series.astype(rounding.precision)), len(series), steepness, *rounding[1:]
        along = (self._gpu.upload(slope.direction), slope.tolerance) if slope else (None, 0.0)
        source = in_precision("strips.cu", rounding.precision)
        self._gpu.launch(source, "kde_sum_strips", m, *inputs, *at, *inner, *rim, *along, values, uppers)
