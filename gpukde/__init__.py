"""Kernel density estimation, exact into the tails, on CUDA GPUs and on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from gpukde.api.evaluate import evaluate, explain
from gpukde.backend.protocol import BackendError
from gpukde.backend.registry import BackendStatus, backends
from gpukde.interop.grid import Grid
from gpukde.model.bandwidth import Bandwidth
from gpukde.selectors import select_bandwidth

if TYPE_CHECKING:
    from gpukde import plot as plot
    from gpukde.api.classifier import KDEClassifier as KDEClassifier
    from gpukde.api.groups import GroupEstimates, evaluate_groups
    from gpukde.api.kde import KDE
    from gpukde.api.scipy import gaussian_kde
    from gpukde.api.sklearn import KernelDensity as KernelDensity
    from gpukde.conditional.estimator import ConditionalKDE
    from gpukde.engine.planner.explain import Plan
    from gpukde.queries.modes import Modes

__version__ = "0.6.0"
__all__ = [
    "KDE",
    "BackendError",
    "BackendStatus",
    "Bandwidth",
    "ConditionalKDE",
    "Grid",
    "GroupEstimates",
    "Modes",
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
    "GroupEstimates": "api.groups",
    "KDE": "api.kde",
    "KDEClassifier": "api.classifier",
    "KernelDensity": "api.sklearn",
    "Modes": "queries.modes",
    "Plan": "engine.planner.explain",
    "evaluate_groups": "api.groups",
    "gaussian_kde": "api.scipy",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_USE, "plot"})


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("gpukde.plot")
    if name not in _ON_USE:
        raise AttributeError(f"module 'gpukde' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"gpukde.{_ON_USE[name]}"), name)
    return globals()[name]
