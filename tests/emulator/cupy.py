"""Stands in for the parts of CuPy that gpukde calls. A function is listed only if CuPy 14 has it, with its waits."""

from types import SimpleNamespace

import numpy as np
from scipy.special import ndtr

from tests.emulator.arrays import argsort, asarray, asnumpy, elementwise, empty, emulated, from_dlpack, ndarray, sort
from tests.emulator.gpu import Gpu, RawModule, cuda, get_default_memory_pool

__all__ = [
    "Gpu",
    "RawModule",
    "argsort",
    "asarray",
    "asnumpy",
    "cuda",
    "empty",
    "from_dlpack",
    "get_default_memory_pool",
    "ndarray",
    "sort",
]
__version__ = "emulated"

_ELEMENTWISE = """
    abs add arctan2 ceil clip copysign cos divide exp exp2 expm1 floor fmax fmin fmod frexp hypot isfinite isinf isnan
    ldexp log log1p log2 logaddexp logaddexp2 maximum minimum mod multiply nextafter rint sign sin sinc sqrt square
    subtract tan
"""
_OF_ANYTHING = """
    append arange einsum full hstack linspace ones vstack zeros
"""
# So many of their first arguments must be on the GPU.
_OF_ARRAYS = {
    1: """all any argmax argmin ascontiguousarray broadcast_to count_nonzero cumsum diff empty_like flip
        full_like lexsort max mean median min nan_to_num ones_like pad prod ptp roll round std sum tile var where
        zeros_like""",
    2: "dot matmul outer searchsorted take_along_axis vdot",
}
_WAITS = {"average": 1, "bincount": 2, "flatnonzero": 1, "nanmax": 1, "nanmin": 1, "unique": 1}

globals().update({name: elementwise(getattr(np, name)) for name in _ELEMENTWISE.split()})
globals().update({name: emulated(getattr(np, name)) for name in _OF_ANYTHING.split()})
for _count, _names in _OF_ARRAYS.items():
    globals().update({name: emulated(getattr(np, name), needs_array=_count) for name in _names.split()})
globals().update({name: emulated(getattr(np, name), waits, needs_array=1) for name, waits in _WAITS.items()})
quantile = emulated(np.quantile, waits=2, refused=["weights"], needs_array=1)
for _name in ("add", "minimum"):
    globals()[_name].at = emulated(getattr(np, _name).at, needs_array=2)
fft = SimpleNamespace(**{name: emulated(getattr(np.fft, name), needs_array=1) for name in ("fft", "rfft2", "irfft2")})


def _joining(function):
    def call(arrays, *arguments, **options):
        if [array for array in arrays if not isinstance(array, ndarray)]:
            raise TypeError(f"CuPy's {function.__name__} takes only its own arrays")
        return emulated(function)(arrays, *arguments, **options)

    return call


column_stack, concatenate, stack = map(_joining, (np.column_stack, np.concatenate, np.stack))


def copyto(destination, source, where):
    Gpu.calls += 1
    emulated(lambda out, mask, values: np.copyto(out, values, where=mask), needs_array=2)(destination, where, source)


def _generator(bits):
    """Its numbers are not those of NumPy's default generator, and no more are CuPy's."""
    generator, names = np.random.Generator(bits), ("beta", "gamma", "random", "standard_normal")
    return SimpleNamespace(**{name: emulated(getattr(generator, name)) for name in names})


# Stands in for cupyx.scipy.special.
special = SimpleNamespace(ndtr=elementwise(ndtr))
random = SimpleNamespace(default_rng=_generator, Philox4x3210=np.random.Philox)
