"""Arrays of NumPy or CuPy. Code above the kernels is written once for both, against the namespace of its arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An array of NumPy, or of CuPy on a GPU.
Array = Any


def namespace(array: object) -> Any:
    """The module `cupy` for its arrays, and `numpy` for anything else."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> NDArray:
    return array if type(array) is np.ndarray or namespace(array) is np else array.get()
