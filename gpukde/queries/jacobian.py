"""Takes densities and their gradients from the engine's coordinates to the data's units."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from gpukde.backend.arrays import Array, namespace
from gpukde.engine import tuning
from gpukde.engine.tables import Table
from gpukde.interop.coordinates import DEGREE, Coordinates, cosines_and_sines
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample

# No lifted density passes 2 to this power.
_HIGHEST = 900


def _batches(sample: Sample, table: Table) -> Iterator[tuple[slice, Array]]:
    for start in range(0, table.n, tuning.BATCH_ROWS):
        rows = slice(start, min(start + tuning.BATCH_ROWS, table.n))
        yield rows, sample.coordinates.log_jacobians(sample.read(table, rows.start, rows.stop))


def lifted(model: Model, largest: float = math.inf) -> tuple[Model, float]:
    """The model per unit of the engine's coordinates, times about the `largest` Jacobian. Also that factor's log.

    The engine flushes tiny values to zero and allows `atol`. Lifted, neither counts for more in the data's units.
    """
    bits = min(largest / math.log(2), max(_HIGHEST - model.log2_peak, 0))
    return model.in_engine_units()._replace(log2_scale=model.log2_scale + bits), bits * math.log(2)


def apply(values: Array, log_jacobians: Array, lift: float, log: bool) -> Array:
    """In place, for `values` with a row for each location."""
    logs = (log_jacobians - lift).reshape(len(values), *[1] * (values.ndim - 1))
    if log:
        values += logs
        return values
    # The whole factor may be out of range where the product is not.
    root = namespace(values).exp((logs / 2).clip(-700, 700))
    with np.errstate(over="ignore"):
        values *= root
        values *= root
    return values


def in_data_units(model: Model, table: Table, log: bool, out: Array, fill: Callable[[Model, Array], object]) -> None:
    """Fill `out` with what `fill` gives for each location per unit of the engine's coordinates, times the Jacobian."""
    sample = model.sample
    if not sample.coordinates.logs:
        fill(model, out)
        return
    kept = list(_batches(sample, table)) if table.n <= tuning.BATCH_ROWS else None
    largest = 0.0 if log else max((float(logs.max()) for _, logs in kept or _batches(sample, table)), default=0.0)
    inner, lift = lifted(model, largest)
    fill(inner, values := out if out.dtype == np.float64 else sample.xp.empty(out.shape))
    for rows, logs in kept or _batches(sample, table):
        apply(values[rows], logs, lift, log)
    if values is not out:
        out[...] = values


@np.errstate(all="ignore")
def chain_rule(coordinates: Coordinates, x: Array, slopes: Array, heights: Array) -> Array:
    """The gradient at the rows `x` in the data's units, from the `slopes` along the engine's axes.

    The Jacobian has a slope too, which counts by the `heights`: the densities, or 1 for their logs.
    """
    xp = namespace(x)
    columns = [slopes[:, coordinates.axis(k)] for k in range(x.shape[1])]
    for k in coordinates.logs:
        columns[k] = (columns[k] - heights) / xp.where(x[:, k] > 0, x[:, k], 1.0)
    if coordinates.sphere is not None:
        (cos, sin), (ring, up) = (cosines_and_sines(xp.where(xp.isinf(x[:, k]), 0.0, x[:, k])) for k in range(2))
        step = coordinates.sphere * DEGREE
        columns[0] = step * ring * (cos * slopes[:, 1] - sin * slopes[:, 0])
        columns[1] = step * (ring * slopes[:, 2] - up * (cos * slopes[:, 0] + sin * slopes[:, 1]))
    return xp.column_stack(columns)
