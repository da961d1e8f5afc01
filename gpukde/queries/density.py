"""The steps that `evaluate`, `KDE` and groups share on the way to a density."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.class_columns import columns_by_classes, columns_time
from gpukde.adaptive.classes import by_classes
from gpukde.adaptive.rungs import may_have_classes, plan_classes
from gpukde.adaptive.widths import balloon
from gpukde.backend.arrays import Array
from gpukde.backend.notices import warn
from gpukde.backend.records import DeviceView
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Data, Locations, read_locations
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.model.estimate import Model
from gpukde.model.overflow import DENSITY, in_range


def warn_if_transposed(data: Data) -> None:
    if data.table.n in (2, 3) and data.table.d > 32:
        warn(data.hint.strip())


def read_call(data: Data, grid: Any, out: Any, each: tuple[int, ...] = ()) -> tuple[Locations, Result]:
    """The locations, and a result with a value of shape `each` for every one."""
    locations = read_locations(grid, data, lazy=out is None and not each)
    inputs = data.table, data.any_weights, locations.table
    return locations, Result(locations.shape + data.each + each, locations.library or data.library, out, inputs)


def _fill(table: Table, views: tuple[DeviceView, ...], result: Result, log: bool, model: Model) -> Any:
    gpu = model.sample.gpu
    if model.neighbors is not None:
        return result.fill_array(gpu, partial(balloon, model, table, log))
    request = model.request(table, log, views + result.views, result.nbytes)
    if model.spec.factors is None:
        return model.fill(request, result)
    if columns_time(model, request) is not None:
        return result.fill_array(gpu, partial(columns_by_classes, model, request))
    if model.payload is None and (classes := plan_classes(model, request)):
        return result.fill_array(gpu, partial(by_classes, model, request, classes))
    return model.fill(request, result)


def _deliver(model: Model, table: Table, views: tuple[DeviceView, ...], result: Result, log: bool) -> Any:
    model.sample.check_unchanged()
    if model.may_overflow and not log:

        def compute(model: Model, flat: Array) -> None:
            values = flat.reshape(table.n, *model.sample.data.each)
            _fill(table, views, Result(values.shape, NUMPY, values, ()), log, model)

        return model.answer(result, compute, views, DENSITY)
    if model.neighbors is None and not may_have_classes(model, table):
        return _fill(table, views, result, log, model)
    return model.resident(partial(_fill, table, views, result, log), views + result.views)


def _block_in_range(block: NDArray, dtype: str, poles: bool) -> NDArray:
    in_range(block[block < np.inf] if poles else block, dtype=dtype)
    return block


def density(model: Model, locations: Locations, result: Result, log: bool) -> Any:
    if not (locations.lazy or model.sample.data.table.lazy):
        return _deliver(model, locations.table, locations.views, result, log)
    from gpukde.dask.graphs import lazy_density

    model.sample.check_unchanged()
    values = lazy_density(model, locations.table, log, flat_density)
    if model.may_overflow and not log:
        values = values.map_blocks(
            _block_in_range, result.dtype, model.neighbors is not None, meta=np.empty((0,) * values.ndim)
        )
    return result.from_lazy(values)


def flat_density(model: Model, table: Table, log: bool) -> Array:
    """In this process, as an array of the sample's kind."""
    out = None if model.sample.gpu is None else model.sample.xp.empty(table.n)
    return _deliver(model, table, (), Result((table.n,), NUMPY, out, ()), log)
