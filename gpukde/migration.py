"""Reads pickles of format 0, which gpukde 0.2.0 wrote. It is imported only to load one.

Those pickles name internal classes by the paths that they had then. Where such a name is gone, it resolves to a
stand-in that only holds the pickled values. Where it still exists, pickle builds that class, so tuples are read here by
position, and no method of theirs is called. Nothing here imports the rest of gpukde but its public names.
"""

import functools
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpukde
from gpukde.saving import former_names


class _Fields(tuple):
    """Stands in for a named tuple."""

    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


class _Attributes:
    """Stands in for a class that was pickled as its attributes, or as a call with its array."""

    def __init__(self, array: Any = None) -> None:
        self.array = array


def _frame_values(frame: Any, name: str, columns: tuple | None) -> NDArray:
    """The task that reads a partition of the points, in the graph of a Dask data frame."""
    return frame.to_numpy(np.float64, na_value=np.nan)


# For each module, the names in it: what stands in for them, or their public name.
FORMER: dict[str, dict[str, Any]] = {
    "gpukde.backend.base": {"BackendError": "BackendError"},
    "gpukde.backend.records": {"Frame": _Fields, "Profile": _Fields},
    "gpukde.backend.registry": {"Status": "BackendStatus", "backends": "backends"},
    "gpukde.engine.domain": {"Domain": _Fields},
    "gpukde.engine.plan": {"Plan": "Plan"},
    "gpukde.engine.points": {"Points": _Attributes},
    "gpukde.engine.summand": {"Summand": _Fields},
    "gpukde.inputs.arguments": {"Data": _Fields},
    "gpukde.inputs.grid": {"Grid": "Grid"},
    "gpukde.inputs.libraries": dict.fromkeys(["Library", "_Jax", "_Torch", "DASK"], _Attributes),
    "gpukde.inputs.options": {"Options": _Fields},
    "gpukde.inputs.partitions": {"DaskTable": _Attributes, "_frame_values": _frame_values},
    "gpukde.inputs.tables": {"HostTable": _Attributes},
    "gpukde.statistics.bandwidth": {"Bandwidth": "Bandwidth"},
    "gpukde.statistics.calls": {"evaluate": "evaluate", "explain": "explain"},
    "gpukde.statistics.classifier": {"KDEClassifier": "KDEClassifier"},
    "gpukde.statistics.conditional.estimator": {"ConditionalKDE": "ConditionalKDE"},
    "gpukde.statistics.conditional.outcome": {"ContinuousOutcome": _Attributes},
    "gpukde.statistics.conditional.parts": {"Layout": _Fields, "Parts": _Attributes},
    "gpukde.statistics.conditional.sums": {"KernelSums": _Attributes},
    "gpukde.statistics.conditional.variables": {"Variable": _Fields},
    "gpukde.statistics.estimator": {"KDE": "KDE"},
    "gpukde.statistics.groups": {"GroupEstimates": "GroupEstimates", "evaluate_groups": "evaluate_groups"},
    "gpukde.statistics.model": {"Model": _Fields},
    "gpukde.statistics.partitioned": {"PartitionedPoints": _Attributes},
    "gpukde.statistics.sample": {"Sample": _Fields},
    "gpukde.statistics.scipy_drop_in": {"gaussian_kde": "gaussian_kde"},
    "gpukde.statistics.selection": {"select_bandwidth": "select_bandwidth"},
    "gpukde.statistics.sklearn_drop_in": {"KernelDensity": "KernelDensity"},
}


@functools.cache
def former_name(module: str, name: str) -> Any:
    found = FORMER.get(module, {}).get(name)
    if found is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if isinstance(found, str):
        return getattr(gpukde, found)
    return type(name, (found,), {"__module__": module}) if isinstance(found, type) else found


class _FormerLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = former_names(module.__name__)


def former_module(name: str) -> ModuleSpec | None:
    """A module in place of one that is gone, or of a package above it."""
    known = any(f"{module}.".startswith(f"{name}.") for module in FORMER)
    return ModuleSpec(name, _FormerLoader(), is_package=True) if known else None


_OPTIONS = "adjust", "normalize", "nan_policy", "rtol", "atol", "backend", "method", "threads", "progress"
_LIBRARIES = {"_Torch": "torch", "_Jax": "jax", "_Dask": "dask", "DASK": "dask"}
_KERNELS = {
    (0, 2, 1): "gaussian",
    (0, 1, 1): "exponential",
    (1, 2, 0): "uniform",
    (1, 1, 1): "triangular",
    (1, 2, 1): "epanechnikov",
    (1, 2, 2): "biweight",
    (1, 2, 3): "triweight",
    (1, 3, 3): "tricube",
    (2, 2, 1): "cosine",
    (2, 2, 2): "raised-cosine",
}


def _radius(kernel: str, matrix: NDArray) -> NDArray | None:
    """A radius was kept only as its reciprocal, in the matrix that whitens. This one gives the same rim, to the bit."""
    if kernel in ("gaussian", "exponential") or matrix.shape[1] > 1:
        return None
    radius = 1 / matrix[:, 0]
    return radius if np.array_equal(1 / radius, matrix[:, 0]) else None


def _kde(attributes: dict[str, Any]) -> dict[str, Any]:
    sample, bandwidth, summand, frame, _, neighbors = attributes.pop("_model")[:6]
    data, _, options, domain = sample[:4]
    points, weights, library, columns, flat = data[:5]
    kernel = _KERNELS[summand[0][:3]]
    return {
        "points": points.array[:, 0] if flat else points.array,
        "weights": None if weights is None else weights.array[:, 0],
        "columns": columns,
        "library": _LIBRARIES.get(getattr(library, "__name__", type(library).__name__), "numpy"),
        "kernel": kernel,
        "bandwidth": bandwidth,
        "radius": _radius(kernel, frame[1]),
        "domain": domain and dict(zip(("low", "high", "period"), domain, strict=False)),
        "bw_factors": summand[1],
        "neighbors": neighbors,
        "options": dict(zip(_OPTIONS, options, strict=False)),
    }


def _conditional(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes.pop("_prepared_outcome", None)
    del attributes["_strengths"]
    options = dict(zip(_OPTIONS, attributes.pop("_options"), strict=False))
    state = {
        "coordinates": attributes.pop("_parts").table[:, np.argsort(attributes.pop("_order"))],
        "bandwidths": attributes.pop("_bandwidths"),
        "options": {**options, "rtol": 2 * options["rtol"]},
    }
    for side in "xy":
        fields = "name", "kind", "scale", "levels", "places"
        state[side] = [dict(zip(fields, variable, strict=False)) for variable in attributes.pop(f"_{side}")]
        state[f"{side}_named"] = attributes.pop(f"_{side}_named")
    return state


def _kernel_density(attributes: dict[str, Any]) -> dict[str, Any]:
    attributes.pop("_estimators", None)
    leaf, built = attributes.pop("_leaf"), attributes.pop("tree_", None)
    # Only the Euclidean metric had a leaf.
    tree, other = (built, True) if leaf is None else (leaf, False)
    if tree is None:
        return {}
    return {
        "points": np.asarray(tree.data),
        "weights": None if tree.sample_weight is None else np.asarray(tree.sample_weight),
        "algorithm": "kd_tree" if type(tree).__name__ == "KDTree" else "ball_tree",
        "metric": attributes["metric"] if other else "euclidean",
        "metric_params": (attributes["metric_params"] or {}) if other else {},
    }


# For each class that had private attributes: one that marks them, and what takes them out to make the state.
_UPGRADES: dict[str, tuple[str, Callable[[dict[str, Any]], dict[str, Any]]]] = {
    "Bandwidth": ("_std", lambda attributes: {"std": attributes.pop("_std"), "tilt": attributes.pop("_tilt")}),
    "ConditionalKDE": ("_parts", _conditional),
    "Grid": ("_axes", lambda attributes: {"axes": attributes.pop("_axes")}),
    "KDE": ("_model", _kde),
    "KernelDensity": ("_leaf", _kernel_density),
}


def upgrade(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the private attributes of format 0 out of `attributes`, and return the state that says the same."""
    for base in cls.__mro__:
        if base.__module__ == "gpukde" and base.__name__ in _UPGRADES:
            mark, convert = _UPGRADES[base.__name__]
            return convert(attributes) if mark in attributes else {}
    return {}
