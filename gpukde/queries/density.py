"""The steps that `evaluate`, `KDE` and groups share on the way to a density."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.notices import warn
from gpukde.backend.records import DeviceView
from gpukde.engine.kernel_spec import PLAIN
from gpukde.engine.tables import Table
from gpukde.interop.arguments import Data, Locations, read_locations
from gpukde.interop.coordinates import PLAIN_COLUMNS, Coordinates
from gpukde.interop.libraries import NUMPY
from gpukde.interop.results import Result
from gpukde.interop.tables import worked_out
from gpukde.model.estimate import Model
from gpukde.model.overflow import DENSITY, in_range
from gpukde.queries import jacobian


def warn_if_transposed(data: Data) -> None:
    if data.table.n in (2, 3) and data.table.d > 32:
        warn(data.hint.strip())


def read_call(data: Data, grid: Any, out: Any, each: tuple[int, ...] = ()) -> tuple[Locations, Result]:
    """The locations, and a result with a value of shape `each` for every one."""
    locations = read_locations(grid, data, lazy=out is None and not each)
    inputs = () if out is None else (data.table, data.any_weights, locations.table)
    return locations, Result(locations.shape + data.each + each, locations.library or data.library, out, inputs)


def _fill(model: Model, table: Table, views: tuple[DeviceView, ...], result: Result, log: bool) -> Any:
    if model.spec.factors is None and model.neighbors is None and model.sample.coordinates.sphere is None:
        return model.fill(model.request(table, log, views + result.views, result.nbytes), result)
    from gpukde.queries.detours import fill_by_any_route

    return fill_by_any_route(model, table, views, result, log)


def _deliver(model: Model, table: Table, views: tuple[DeviceView, ...], result: Result, log: bool) -> Any:
    if (sample := model.sample).lasting:
        sample.check_unchanged()
    if model.spec is PLAIN and sample.data.coordinates is PLAIN_COLUMNS and not model.may_overflow:
        return model.fill(model.request(table, log, views + result.views, result.nbytes), result)
    model.check_log(log)
    model, has_jacobian = model.as_summed(), bool(model.sample.coordinates.logs)
    if has_jacobian or (model.may_overflow and not log):
        table = worked_out(table, model.sample.backend)

        def fill(model: Model, values: Array) -> None:
            _fill(model, table, views, Result(values.shape, NUMPY, values, ()), log)

        def compute(model: Model, flat: Array) -> None:
            jacobian.in_data_units(model, table, log, flat.reshape(table.n, *model.sample.data.each), fill)

        return model.answer(result, compute, views, None if log else DENSITY)
    return _fill(model, table, views, result, log)


def _block_in_range(block: NDArray, dtype: str, poles: bool) -> NDArray:
    in_range(block[block < np.inf] if poles else block, dtype=dtype)
    return block


def _block_in_data_units(coordinates: Coordinates, lift: float, log: bool, block: NDArray, z: NDArray) -> NDArray:
    return jacobian.apply(block.copy(), coordinates.log_jacobians(z), lift, log)


def _lazy(model: Model, table: Table, log: bool) -> Any:
    from dask import array

    from gpukde.dask.graphs import lazy_density
    from gpukde.interop.dask_tables import DaskTable

    if not (coordinates := model.sample.coordinates).logs:
        return lazy_density(model, table, log, flat_density)
    if isinstance(table, DaskTable):
        z, largest = table.array, np.inf
    else:
        rows = np.array(model.sample.read(table))
        z, largest = array.from_array(rows, -1, name=False), coordinates.log_jacobians(rows).max(initial=0)
    inner, lift = jacobian.lifted(model, 0 if log else largest)
    values = lazy_density(inner, table, log, flat_density)
    z = z.rechunk((values.chunks[0], -1))
    index, scale = "ik"[: values.ndim], partial(_block_in_data_units, coordinates, lift, log)
    return array.blockwise(scale, index, values, index, z, "ij", concatenate=True, meta=np.empty((0,) * values.ndim))


def density(model: Model, locations: Locations, result: Result, log: bool) -> Any:
    if not (locations.lazy or model.sample.data.table.lazy):
        return _deliver(model, locations.table, locations.views, result, log)
    model.sample.check_unchanged()
    values = _lazy(model.as_summed(), locations.table, log)
    if model.may_overflow and not log:
        values = values.map_blocks(
            _block_in_range, result.dtype, model.neighbors is not None, meta=np.empty((0,) * values.ndim)
        )
    return result.from_lazy(values)


def flat_density(model: Model, table: Table, log: bool) -> Array:
    """In the data's units, at rows in the engine's coordinates: in this process, as an array of the sample's kind."""
    shape = (table.n, *model.sample.data.each)
    out = None if model.sample.gpu is None else model.sample.xp.empty(shape)
    return _deliver(model, table, (), Result(shape, NUMPY, out, ()), log)


def slopes(locations: Locations, log: bool, model: Model, flat: Array) -> None:
    """Fill `flat` with the gradient at each location, in the data's units."""
    from gpukde.queries.gradient import gradient

    model = model.as_summed()
    sample, table, (m, axes) = model.sample, locations.table, (locations.table.n, locations.table.d)
    if sample.coordinates.is_identity or locations.given is None:
        gradient(model.request(table, log, locations.views), model, flat)
        return

    def fill(model: Model, out: Array) -> None:
        gradient(model.request(table, log, locations.views), model, along := sample.xp.empty(m * axes))
        out[:, :axes] = along.reshape(m, axes)
        out[:, axes] = flat_density(model, table, False) if sample.coordinates.logs and not log else 1.0

    both = sample.xp.empty((m, axes + 1))
    if log:
        fill(model, both)
    else:
        jacobian.in_data_units(model, table, False, both, fill)
    flat[:] = jacobian.chain_rule(sample.coordinates, sample.read(locations.given), both, both[:, axes]).ravel()
