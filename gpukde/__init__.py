"""Kernel density estimation, exact into the tails, on CUDA GPUs and on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from gpukde.backend.base import BackendError
from gpukde.backend.registry import backends
from gpukde.engine.plan import Plan
from gpukde.inputs.grid import Grid
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.calls import evaluate, explain
from gpukde.statistics.estimator import KDE
from gpukde.statistics.selection import select_bandwidth

if TYPE_CHECKING:
    from gpukde.statistics.scipy_drop_in import gaussian_kde
    from gpukde.statistics.sklearn_drop_in import KernelDensity as KernelDensity

__version__ = "0.2.0"
__all__ = [
    "KDE",
    "BackendError",
    "Bandwidth",
    "Grid",
    "Plan",
    "backends",
    "evaluate",
    "explain",
    "gaussian_kde",
    "select_bandwidth",
]

# Importing scipy.stats takes longer than all the rest, and scikit-learn is optional.
_ON_USE = {"gaussian_kde": "statistics.scipy_drop_in", "KernelDensity": "statistics.sklearn_drop_in"}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'gpukde' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpukde.{_ON_USE[name]}"), name)
