"""Stands in for the parts of CuPy that gpukde calls. A function is listed only if CuPy 14 has it, with its waits."""

import numpy as np

from tests.emulator.arrays import asarray, asnumpy, elementwise, empty, emulated, from_dlpack, ndarray
from tests.emulator.gpu import Gpu, RawModule, cuda, get_default_memory_pool

__all__ = [
    "Gpu",
    "RawModule",
    "asarray",
    "asnumpy",
    "cuda",
    "empty",
    "from_dlpack",
    "get_default_memory_pool",
    "ndarray",
]
__version__ = "emulated"

_ELEMENTWISE = """
    abs add arctan2 ceil clip copysign cos divide exp exp2 expm1 floor fmod frexp hypot isfinite isinf isnan ldexp log
    log1p log2 logaddexp logaddexp2 maximum minimum mod multiply nextafter rint sign sin sqrt square subtract where
"""
_OF_ANYTHING = """
    append arange column_stack concatenate einsum full hstack linspace ones stack vstack zeros
"""
# So many of their first arguments must be on the GPU.
_OF_ARRAYS = {
    1: """all any argmax argmin argsort ascontiguousarray broadcast_to cumsum diff empty_like flip full_like max
        mean median min nan_to_num ones_like pad prod ptp roll round sort std sum tile var zeros_like""",
    2: "dot matmul outer searchsorted take_along_axis vdot",
}
_WAITS = {"average": 1, "bincount": 2, "count_nonzero": 1, "flatnonzero": 1, "nanmax": 1, "nanmin": 1, "unique": 1}

globals().update({name: elementwise(getattr(np, name)) for name in _ELEMENTWISE.split()})
globals().update({name: emulated(getattr(np, name)) for name in _OF_ANYTHING.split()})
for _count, _names in _OF_ARRAYS.items():
    globals().update({name: emulated(getattr(np, name), needs_array=_count) for name in _names.split()})
globals().update({name: emulated(getattr(np, name), waits, needs_array=1) for name, waits in _WAITS.items()})
quantile = emulated(np.quantile, waits=2, refused=["weights"], needs_array=1)
