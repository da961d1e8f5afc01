"""Kernel density estimation, exact into the tails, on CUDA GPUs and on the CPU."""

from typing import TYPE_CHECKING, Any

from gpukde.backend.base import BackendError
from gpukde.backend.registry import backends
from gpukde.engine.plan import Plan
from gpukde.inputs.grid import Grid
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.estimator import KDE, evaluate, explain

if TYPE_CHECKING:
    from gpukde.statistics.scipy_drop_in import gaussian_kde

__version__ = "0.1.0"
__all__ = ["KDE", "BackendError", "Bandwidth", "Grid", "Plan", "backends", "evaluate", "explain", "gaussian_kde"]


def __getattr__(name: str) -> Any:
    # Importing scipy.stats takes longer than all the rest.
    if name == "gaussian_kde":
        from gpukde.statistics.scipy_drop_in import gaussian_kde

        return gaussian_kde
    raise AttributeError(f"module 'gpukde' has no attribute {name!r}")
