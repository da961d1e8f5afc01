"""SciPy's L-BFGS-B, without the threads of BLAS.

OpenBLAS wakes its threads for the optimiser's tiny matrices. They then spin for a while, on the cores that the next
trial's sums need.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

# The limit is the whole process's, so only one search at a time may set it and lift it.
_limiting = threading.Lock()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


def minimise(
    function: Callable[[NDArray], tuple[float, NDArray]],
    start: NDArray,
    bounds: NDArray,
    callback: Callable[[Any], None] | None = None,
    **options: float,
) -> Any:
    """SciPy's result, for a function that gives its value and its gradient. `bounds` has a row for each variable."""
    from scipy.optimize import minimize

    with ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1))
        return minimize(function, start, jac=True, method="L-BFGS-B", bounds=bounds, callback=callback, options=options)
