"""The estimate over some of the axes."""

import numbers
from typing import Any

import numpy as np

from gpukde.backend.records import GAUSSIAN
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import Data
from gpukde.interop.coordinates import Coordinates
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model, make_model
from gpukde.model.sample import Sample, survey


def _read_axes(axes: Any, data: Data) -> list[int]:
    d, names, found = data.d, data.names or (), []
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


def _engine_axes(coordinates: Coordinates, chosen: list[int]) -> list[int]:
    if coordinates.sphere is not None and chosen[:2] == [0, 1]:
        return [0, *map(coordinates.axis, chosen)]
    if min(chosen) < 2:
        remedy = "Name both of them, first and in that order, or neither; or count draws from sample."
        coordinates.refuse_sphere("a marginal that parts longitude and latitude", remedy)
    return list(map(coordinates.axis, chosen))


def _columns(sample: Sample, chosen: list[int], axes: list[int]) -> Data:
    """A copy. Rows that were omitted for a value in any column stay omitted."""
    x, data, xp = sample.read(sample.data.table), sample.data, sample.xp
    columns = xp.ascontiguousarray(x.take(xp.asarray(axes), axis=1))
    if sample.points.bad_rows:
        xp.copyto(columns, np.nan, where=~xp.isfinite(x).all(axis=1)[:, None])
    names = data.names and tuple(data.names[k] for k in chosen)
    weights = None if (given := sample.given_weights()) is None else table_of(given[:, None].copy())
    return Data(
        table_of(columns),
        weights,
        data.library,
        names,
        len(chosen) == 1,
        data.ordered,
        None,
        data.coordinates.of_columns(chosen),
    )


def marginal(model: Model, axes: Any) -> Model:
    """Walls and periods fold each axis by itself, so those of the other axes drop out with them."""
    sample, data = model.sample, model.sample.data
    chosen = _read_axes(axes, data)
    if len(chosen) < data.d and model.profile != GAUSSIAN:
        raise ValueError(
            "marginal needs kernel='gaussian', because other kernels change shape when an axis is dropped."
        )
    kept = _engine_axes(data.coordinates, chosen)
    columns = sample.resident(lambda sample: _columns(sample, chosen, kept))
    domain = sample.domain and Domain(*(field[kept] for field in sample.domain))
    fewer = survey(columns, sample.options, None, False)._replace(
        domain=domain if domain and domain.axes else None, lasting=True, inherited=sample.views
    )
    fewer_axes = make_model(fewer, model.bandwidth.marginal(kept), model.profile).with_spec(model.spec)
    return fewer_axes._replace(sample_size=model.sample_size, abramson=model.abramson)
