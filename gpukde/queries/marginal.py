"""The estimate over some of the axes."""

import numbers
from typing import Any

import numpy as np

from gpukde.backend.records import GAUSSIAN
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import Data
from gpukde.interop.tables import HostTable
from gpukde.model.estimate import Model, make_model
from gpukde.model.sample import survey


def _read_axes(axes: Any, data: Data) -> list[int]:
    d, names, found = data.table.d, data.names or (), []
    for axis in [axes] if isinstance(axes, str) or np.ndim(axes) == 0 else axes:
        if isinstance(axis, numbers.Integral) and not isinstance(axis, bool) and -d <= int(axis) < d:
            found.append(int(axis) % d)
        elif axis in names:
            found.append(names.index(axis))
        else:
            named = f", or among the columns {list(names)}" if names else ""
            raise ValueError(f"axes must be whole numbers from 0 to {d - 1}{named}, not {axis!r}.")
    if not found or len(set(found)) < len(found):
        raise ValueError(f"axes must name at least one axis, and none twice, not {axes!r}.")
    return found


def marginal(model: Model, axes: Any) -> Model:
    """Walls and periods fold each axis by itself, so those of the other axes drop out with them."""
    sample, data = model.sample, model.sample.data
    chosen = _read_axes(axes, data)
    if len(chosen) < data.table.d and model.profile != GAUSSIAN:
        raise ValueError(
            "marginal needs kernel='gaussian', because other kernels change shape when an axis is dropped."
        )
    x = sample.all_rows()[0]
    columns = x[:, chosen]
    if sample.points.bad_rows:
        columns[~np.isfinite(x).all(axis=1)] = np.nan
    names = data.names and tuple(data.names[k] for k in chosen)
    weights = None if (given := sample.given_weights()) is None else HostTable(given[:, None].copy())
    own = Data(HostTable(np.ascontiguousarray(columns)), weights, data.library, names, len(chosen) == 1, data.ordered)
    domain = sample.domain and Domain(*(field[chosen] for field in sample.domain))
    fewer = survey(own, sample.options, None, False)._replace(
        domain=domain if domain and domain.axes else None, lasting=True
    )
    return make_model(fewer, model.bandwidth.marginal(chosen), model.profile).with_factors(model.spec.factors)
