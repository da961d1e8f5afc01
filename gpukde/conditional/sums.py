"""Sums of product kernels over continuous and categorical columns, on the engine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.constants import UNITS
from gpukde.backend.protocol import Backend
from gpukde.conditional.variables import Variable
from gpukde.engine.accuracy import make_whitening
from gpukde.engine.kernel_spec import KernelSpec, Moments
from gpukde.engine.payload.columns import DenseTable, Payload, SparseTable
from gpukde.interop.columns import CONTINUOUS, ORDERED
from gpukde.interop.tables import table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample

# A column counts for nothing at this strength, and a category that does not match at so many halvings.
_FAINTEST, _MOST_HALVINGS = 1e-30, 2.0**20
# A lattice cannot resolve the slope in a weaker strength.
_LATTICE_STRENGTH = 1e-2


class KernelSums:
    """Sums of weight times a product kernel of height 1, over the first columns of some `rows`, which are `variables`.

    The rows' own weights do not count. `weights` take their place, or else `columns` of weights.
    """

    def __init__(
        self,
        rows: Sample,
        variables: Sequence[Variable],
        weights: Array | None = None,
        columns: DenseTable | SparseTable | None = None,
    ) -> None:
        table = rows.xp.ascontiguousarray(rows.read(rows.data.table)[:, : len(variables)])
        self._sample = sample = rows.with_rows(table, weights)._replace(lasting=rows.lasting)
        self._payload = None if columns is None else Payload.of(columns, sample.data.table, sample.backend)
        self._continuous = np.array([variable.kind == CONTINUOUS for variable in variables])
        self._ordered = np.array([variable.kind == ORDERED for variable in variables])
        self._scales = np.array([variable.scale for variable in variables])

    def _model(self, strengths: NDArray) -> tuple[Model, NDArray]:
        halvings = np.clip(-np.log2(np.maximum(strengths, 1e-300)), _FAINTEST, None)
        halvings[strengths == 0] = _MOST_HALVINGS
        scales = np.where(self._continuous, UNITS * np.sqrt(np.maximum(strengths, _FAINTEST)) / self._scales, halvings)
        caps = (
            None if self._continuous.all() else np.where(self._continuous, 0, np.where(self._ordered, np.inf, halvings))
        )
        points = self._sample.points
        whitening = make_whitening(points.box, 1 / scales, None, 1.0)
        model = Model(self._sample, Bandwidth(UNITS / scales), KernelSpec(caps=caps), whitening, points.weight_exponent)
        return model.with_payload(self._payload), halvings

    def logs(self, strengths: NDArray, at: Array, gpu: Backend | None = None) -> Array:
        """(columns of weights, locations). Inside `Sample.resident`, pass its `gpu` to get the result there."""
        model = self._model(strengths)[0]._replace(sample=self._sample._replace(gpu=gpu))
        return model.values(model.request(table_of(at), True)._replace(tag=strengths.tobytes())).reshape(len(at), -1).T

    def of_others(self, strengths: NDArray, at: Array | None = None) -> tuple[Array, Array]:
        """The log sums that leave out each row in turn, at itself or at `at`; and their slopes in log strength."""
        (model, halvings), continuous, xp = self._model(strengths), self._continuous, self._sample.xp
        hermites = np.array([[[k, 1 + is_continuous]] for k, is_continuous in enumerate(continuous)], np.int32)
        spec = model.spec._replace(skips=True, moments=Moments(hermites, np.zeros(len(hermites))))
        request = model.request(self._sample.data.table if at is None else table_of(at), True)._replace(spec=spec)
        request = request._replace(lasting=False)
        if (strengths[continuous] < _LATTICE_STRENGTH).any():
            request = request._replace(method="pruned")
        results = xp.hstack(model.moments(request, lambda rows, sums: xp.stack(sums)))
        offsets, factors = xp.asarray(np.array([continuous, np.where(continuous, -0.5, 1 / halvings)])[:, :, None])
        return results[0], xp.where(results[0] == -np.inf, 0.0, (results[1:] + offsets) * factors)
