"""An estimate as public names and plain arrays, and back again without choosing its widths anew."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import to_host
from gpukde.backend.notices import warn
from gpukde.backend.protocol import BackendError
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.arguments import Data, read_data
from gpukde.interop.coordinates import Coordinates
from gpukde.interop.dates import Clock
from gpukde.interop.libraries import library_named
from gpukde.interop.options import Options
from gpukde.interop.weight_columns import SparseWeights
from gpukde.model.columns import survey_columns
from gpukde.model.estimate import Model, make_model
from gpukde.model.kernels import KERNELS
from gpukde.model.sample import Sample, survey


def options_from_state(state: dict[str, Any]) -> Options:
    """A back end that this machine lacks gives way to "auto", since nothing else could change it."""
    options = Options(**state)
    if options.backend not in ("auto", "cpu"):
        try:
            registry.gpu(options.backend, 1)
        except BackendError as error:
            warn(f"this estimator was saved with backend={options.backend!r}, and will use 'auto' because {error}")
            return options._replace(backend="auto")
    return options


def _points_and_weights(sample: Sample) -> list[NDArray | None]:
    """On the host, in the engine's coordinates. A Dask graph would not outlast its files or its cluster."""
    tables: tuple[Any, ...] = sample.data.table, sample.data.any_weights
    if isinstance(tables[1], SparseWeights):
        tables = tables[0], None
    sample.check_unchanged()
    host = registry.cpu(sample.threads)
    arrays = [table and (table.array if table.lazy else table.rows(host, 0, table.n)) for table in tables]
    if not any(table and table.lazy for table in tables):
        return arrays
    import dask

    from gpukde.interop.dask_tables import on_host

    collected = dask.compute(*arrays, optimize_graph=sample.data.ordered)
    return [None if array is None else on_host(array) for array in collected]


def _weights_state(data: Data, weights: NDArray | None) -> dict[str, Any]:
    if (columns := data.weight_columns) is None:
        return {"weights": None if weights is None else weights[:, 0]}
    if not isinstance(columns.table, SparseWeights):
        return {"weights": weights, "weight_names": columns.names}
    # Plain arrays outlast SciPy's own pickles.
    matrix = columns.table.matrix.tocsc()
    return {"weights": {"shape": matrix.shape, "data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}}


def _coordinates_state(coordinates: Coordinates) -> dict[str, Any]:
    """A CRS is kept as text, which loads without pyproj."""
    clocks, crs = [clock and clock._asdict() for clock in coordinates.clocks], coordinates.crs
    return coordinates._asdict() | {"clocks": clocks, "crs": crs.to_wkt() if hasattr(crs, "to_wkt") else crs}


def _coordinates_from_state(state: dict[str, Any]) -> Coordinates:
    clocks = tuple(clock and Clock(**clock) for clock in state.get("clocks", ()))
    return Coordinates(**state)._replace(clocks=clocks)


def _data_from_state(state: dict[str, Any]) -> Data:
    if isinstance(weights := state["weights"], dict):
        from scipy.sparse import csc_array

        weights = csc_array((weights["data"], weights["indices"], weights["indptr"]), weights["shape"])
    data = read_data(state["points"], weights)
    columns = data.weight_columns and data.weight_columns._replace(names=state.get("weight_names"))
    data = data._replace(coordinates=_coordinates_from_state(state.get("coordinates", {})))
    return data._replace(library=library_named(state["library"]), names=state["columns"], weight_columns=columns)


def model_state(model: Model) -> dict[str, Any]:
    sample, data, domain = model.sample, model.sample.data, model.sample.domain
    points, weights = _points_and_weights(sample)
    assert points is not None
    return {
        "points": points[:, 0] if data.flat else points,
        **_weights_state(data, weights),
        "columns": data.names,
        "coordinates": _coordinates_state(data.coordinates),
        "ordered": data.ordered,
        "library": data.library.portable_name,
        "kernel": next(name for name, profile in KERNELS.items() if profile == model.profile),
        # Both have `adjust` in them already.
        "bandwidth": model.bandwidth,
        "radius": model.radius,
        "domain": domain and {"low": domain.low, "high": domain.high, "period": domain.period},
        "bw_factors": None if model.spec.factors is None else to_host(model.spec.factors),
        "abramson": model.abramson,
        "neighbors": model.neighbors,
        "sample_size": model.sample_size,
        "options": sample.options._asdict(),
    }


def _copy(array: NDArray | None) -> NDArray | None:
    """A loader may hand out views of its file or its buffer."""
    return None if array is None else np.array(array)


def model_from_state(state: dict[str, Any]) -> Model:
    data = _data_from_state(state)._replace(ordered=state.get("ordered", True))
    # The points are in their domain already, and a marginal's period starts where that of the whole estimate did.
    domain = state["domain"] and Domain(*(np.array(state["domain"][name]) for name in ("low", "high", "period")))
    sample = survey(data, options_from_state(state["options"]), None, lasting=True)._replace(domain=domain)
    sample, payload = survey_columns(sample)
    model = make_model(sample, state["bandwidth"], KERNELS[state["kernel"]], _copy(state["radius"])).with_payload(
        payload
    )
    return model.with_factors(_copy(state["bw_factors"]))._replace(
        neighbors=state["neighbors"], sample_size=state.get("sample_size"), abramson=state.get("abramson", False)
    )
