"""The decorators that compile CPU kernels."""

import hashlib
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

from gpukde.backend.cpu.compiler import Pipeline

# No fastmath: compensated sums and tests for NaN must mean what they say.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": Pipeline}
_PACKAGES = ("gpukde.backend", "gpukde.backend.cpu")


@cache
def _digest(module: str) -> str:
    """Of a module's source, and that of the back end's modules which it imports."""
    path = Path(__file__).parents[3].joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    imported = []
    for parent, names in re.findall(r"^from (gpukde\.backend\S*) import (\([^)]*|.*)", source, re.MULTILINE):
        imported += [f"{parent}.{name}" for name in re.findall(r"\w+", names)] if parent in _PACKAGES else [parent]
    return hashlib.sha256("".join([source, *map(_digest, imported)]).encode()).hexdigest()[:10]


class _LoadingContext:
    """Numba's target context, for code that is compiled already.

    Refreshing the real one imports all that the compiler can translate, which would double a new process's start.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        rtsys.initialize(self._context)


class _CheckedFiles(IndexDataCacheFile):
    """A file for each compiled kernel, with a checksum. A damaged one counts as missing, and so is written again.

    Numba's own files have no checksum, and their index may name the wrong file after a failed write.
    """

    def _path(self, key: Any) -> str:
        digest = hashlib.sha256(repr((self._version, key)).encode()).hexdigest()[:16]
        return str(Path(self._index_path).with_suffix(f".{digest}.nbc"))

    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((key, data))
        with self._open_for_write(self._path(key)) as file:
            file.write(hashlib.sha256(entry).digest() + entry)

    def load(self, key: Any) -> Any:
        with suppress(OSError), open(self._path(key), "rb") as file:
            checksum, entry = file.read(32), file.read()
            if hashlib.sha256(entry).digest() == checksum and (found := pickle.loads(entry))[0] == key:
                return found[1]
        return None


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, _digest(function.__module__))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return super().load_overload(sig, _LoadingContext(target_context))

    def save_overload(self, sig: Any, data: Any) -> None:
        # On a disk that is full, the kernel serves this process alone.
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache on disk where a folder is writable."""
    # Numba only watches a kernel's own file. The name keys the cache, so it carries the callees' digest.
    function.__qualname__ += f"_{_digest(function.__module__)}"
    # Only a kernel that makes arrays need count references.
    allocates = not {"empty", "zeros", "ones"}.isdisjoint(function.__code__.co_names)
    compiled: Any = numba.njit(_nrt=allocates, **_OPTIONS)(function)
    with suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return compiled


# Compiles a function into the kernels that call it. It cannot allocate, and so need not count references.
inline: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
# The same for heuristics, whose sums may be taken in any order.
reordered: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, fastmath={"reassoc"}, **_OPTIONS)
