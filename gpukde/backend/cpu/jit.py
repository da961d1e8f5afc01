"""The decorators that compile CPU kernels."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

# No fastmath: compensated sums and tests for NaN must mean what they say.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _sources_digest() -> str:
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "constants.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:10]


_DIGEST = _sources_digest()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where a folder is writable."""
    # Numba only watches a kernel's own file. The name keys the cache, so it carries the callees' digest.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


# Compiles a function into the kernels that call it. It cannot allocate, and so need not count references.
inline: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
# The same for heuristics, whose sums may be taken in any order.
reordered: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, fastmath={"reassoc"}, **_OPTIONS)
