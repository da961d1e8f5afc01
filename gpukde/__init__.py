"""Kernel density estimation, exact into the tails, on CUDA GPUs and on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from gpukde.backend.base import BackendError
from gpukde.backend.registry import BackendStatus, backends
from gpukde.engine.plan import Plan
from gpukde.inputs.grid import Grid
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.calls import evaluate, explain
from gpukde.statistics.estimator import KDE
from gpukde.statistics.selection import select_bandwidth

if TYPE_CHECKING:
    from gpukde import plot as plot
    from gpukde.statistics.classifier import KDEClassifier as KDEClassifier
    from gpukde.statistics.conditional.estimator import ConditionalKDE
    from gpukde.statistics.groups import GroupEstimates, evaluate_groups
    from gpukde.statistics.scipy_drop_in import gaussian_kde
    from gpukde.statistics.sklearn_drop_in import KernelDensity as KernelDensity

__version__ = "0.2.0"
__all__ = [
    "KDE",
    "BackendError",
    "BackendStatus",
    "Bandwidth",
    "ConditionalKDE",
    "Grid",
    "GroupEstimates",
    "Plan",
    "backends",
    "evaluate",
    "evaluate_groups",
    "explain",
    "gaussian_kde",
    "select_bandwidth",
]

# These need libraries that are optional or slow to load, or would just delay the first call.
_ON_USE = {
    "ConditionalKDE": "conditional.estimator",
    "GroupEstimates": "groups",
    "KDEClassifier": "classifier",
    "KernelDensity": "sklearn_drop_in",
    "evaluate_groups": "groups",
    "gaussian_kde": "scipy_drop_in",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_USE, "plot"})


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("gpukde.plot")
    if name not in _ON_USE:
        raise AttributeError(f"module 'gpukde' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpukde.statistics.{_ON_USE[name]}"), name)
