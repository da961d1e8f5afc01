"""SciPy's L-BFGS-B, without the threads of BLAS.

OpenBLAS wakes its threads for the optimiser's tiny matrices. They then spin for a while, on the cores that the next
trial's sums need.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numpy.typing import NDArray

# The limit is the whole process's, so the first search sets it and the last one lifts it.
_lock, _limit, _searches = threading.Lock(), ExitStack(), 0


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def _one_thread() -> Iterator[None]:
    global _searches
    with _lock:
        if not _searches:
            _limit.enter_context(_blas().limit(limits=1))
        _searches += 1
    try:
        yield
    finally:
        with _lock:
            _searches -= 1
            if not _searches:
                _limit.close()


def minimise(
    function: Callable[[NDArray], tuple[float, NDArray]],
    start: NDArray,
    bounds: NDArray,
    callback: Callable[[Any], None] | None = None,
    **options: float,
) -> Any:
    """SciPy's result, for a function that gives its value and its gradient. `bounds` has a row for each variable."""
    from scipy.optimize import minimize

    with _one_thread():
        return minimize(function, start, jac=True, method="L-BFGS-B", bounds=bounds, callback=callback, options=options)
