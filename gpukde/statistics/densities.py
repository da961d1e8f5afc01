"""The steps that `evaluate`, `KDE` and groups share on the way to a density."""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from gpukde.backend.notices import warn
from gpukde.backend.records import DeviceView
from gpukde.engine.tables import Table
from gpukde.inputs.arguments import Data, Locations, read_locations
from gpukde.inputs.libraries import NUMPY
from gpukde.inputs.results import Result
from gpukde.statistics.adaptive import balloon
from gpukde.statistics.model import Model
from gpukde.statistics.width_classes import by_classes
from gpukde.statistics.width_plan import plan_classes


def warn_if_transposed(data: Data) -> None:
    if data.table.n in (2, 3) and data.table.d > 32:
        warn(data.hint.strip())


def read_call(data: Data, grid: Any, out: Any, each: tuple[int, ...] = ()) -> tuple[Locations, Result]:
    """The locations, and a result with a value of shape `each` for every one."""
    locations = read_locations(grid, data, lazy=out is None and not each)
    inputs = data.table, data.weights, locations.table
    return locations, Result(locations.shape + each, locations.library or data.library, out, inputs)


def _fill(model: Model, table: Table, views: tuple[DeviceView, ...], result: Result, log: bool) -> Any:
    if model.neighbors is not None:
        return result.fill_on_host(partial(balloon, model, table, log))
    request = model.request(table, log, views + result.views, result.nbytes)
    if classes := plan_classes(model, request):
        return result.fill_on_host(partial(by_classes, model, request, classes))
    return model.fill(request, result)


def density(model: Model, locations: Locations, result: Result, log: bool) -> Any:
    if locations.lazy or model.sample.data.table.lazy:
        from gpukde.statistics.distributed import lazy_density

        return result.from_lazy(lazy_density(model, locations.table, log, flat_density))
    return _fill(model, locations.table, locations.views, result, log)


def flat_density(model: Model, table: Table, log: bool) -> NDArray:
    """In this process, and on the host."""
    return _fill(model, table, (), Result((table.n,), NUMPY, None, ()), log)
