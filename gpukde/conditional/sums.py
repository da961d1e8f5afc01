"""Sums of product kernels over continuous and categorical columns, on the engine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNITS
from gpukde.conditional.variables import Variable
from gpukde.engine.accuracy import make_whitening
from gpukde.engine.kernel_spec import KernelSpec, Moments
from gpukde.interop.arguments import host_data
from gpukde.interop.columns import CONTINUOUS, ORDERED
from gpukde.interop.options import Options
from gpukde.interop.tables import HostTable
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.sample import survey

# A column counts for nothing at this strength, and a category that does not match at so many halvings.
_FAINTEST, _MOST_HALVINGS = 1e-30, 2.0**20
# A lattice cannot resolve the slope in a weaker strength.
_LATTICE_STRENGTH = 1e-2


class KernelSums:
    """Sums of weight times a product kernel of height 1, over the rows of `table`, whose columns are `variables`."""

    def __init__(
        self, table: NDArray, weights: NDArray | None, variables: Sequence[Variable], options: Options, lasting: bool
    ) -> None:
        data = host_data(table, weights)
        self._sample = survey(data, options._replace(normalize=False), None, False)._replace(lasting=lasting)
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
        return Model(
            self._sample, Bandwidth(UNITS / scales), KernelSpec(caps=caps), whitening, points.weight_exponent
        ), halvings

    def logs(self, strengths: NDArray, at: NDArray) -> NDArray:
        model = self._model(strengths)[0]
        return model.on_host(model.request(HostTable(at), True)._replace(tag=strengths.tobytes()))

    def of_others(self, strengths: NDArray, at: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """The log sums that leave out each row in turn, at itself or at `at`; and their slopes in log strength."""
        (model, halvings), continuous = self._model(strengths), self._continuous
        hermites = np.array([[[k, 1 + own]] for k, own in enumerate(continuous)], np.int32)
        spec = model.spec._replace(skips=True, moments=Moments(hermites, np.zeros(len(hermites))))
        request = model.request(self._sample.data.table if at is None else HostTable(at), True)._replace(spec=spec)
        request = request._replace(lasting=False)
        if (strengths[continuous] < _LATTICE_STRENGTH).any():
            request = request._replace(method="pruned")
        results = np.hstack(model.moments(request, lambda rows, sums: np.array(sums)))
        slopes = (results[1:] + continuous[:, None]) * np.where(continuous, -0.5, 1 / halvings)[:, None]
        slopes[:, results[0] == -np.inf] = 0
        return results[0], slopes
