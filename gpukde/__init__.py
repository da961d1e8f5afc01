"""Kernel density estimation, exact into the tails, on CUDA GPUs and on the CPU."""

from gpukde.backend.base import BackendError
from gpukde.backend.registry import backends
from gpukde.engine.plan import Plan
from gpukde.inputs.grid import Grid
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.estimator import KDE, evaluate, explain

__version__ = "0.1.0"
__all__ = ["KDE", "BackendError", "Bandwidth", "Grid", "Plan", "backends", "evaluate", "explain"]
