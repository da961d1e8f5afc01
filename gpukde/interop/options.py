"""Checks the options that are single values."""

import math
import numbers
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from gpukde.backend import registry
from gpukde.engine.accuracy import LEAST_RTOL
from gpukde.engine.request import METHODS


def number(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    # NumPy counts its time spans among the whole numbers.
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if value is not True and value is not False and not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_sample_size(value: Any) -> float | None:
    if value is not None and not 1 < (value := number(value, "sample_size")) < math.inf:
        raise ValueError(f"sample_size must be over 1 and finite, not {value}.")
    return value


def check_rtol(value: Any) -> float:
    if not 0 <= (rtol := number(value, "rtol")) <= 0.1:
        raise ValueError(f"rtol must be from 0 to 0.1, not {rtol}.")
    return max(rtol, LEAST_RTOL)


class Options(NamedTuple):
    """`threads` of None follows the process, wherever the estimator is unpickled."""

    adjust: float = 1.0
    normalize: bool = True
    nan_policy: str = "raise"
    rtol: float = 1e-5
    atol: float = 0.0
    backend: str = "auto"
    method: str = "auto"
    threads: int | None = None
    progress: bool = True


def check_options(given: Options, settled: bool = False) -> Options:
    """The options in their plain types, with defaults from the environment: if `settled`, that of `threads` too."""
    adjust, rtol, atol = number(given.adjust, "adjust"), check_rtol(given.rtol), number(given.atol, "atol")
    if not 0 < adjust < math.inf:
        raise ValueError(f"adjust must be positive and finite, not {adjust}.")
    if not 0 <= atol < math.inf:
        raise ValueError(f"atol must be finite and at least 0, not {atol}.")
    backends = ("auto", *registry.NAMES)
    if given.backend is None:
        backend = choice(os.environ.get("GPUKDE_BACKEND") or "auto", "GPUKDE_BACKEND", backends)
    else:
        backend = choice(given.backend, "backend", backends)
    threads = given.threads
    if threads is not None and (threads := whole_number(threads, "threads")) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}. Leave it out to use every core.")
    return Options(
        adjust,
        flag(given.normalize, "normalize"),
        choice(given.nan_policy, "nan_policy", ("raise", "omit")),
        rtol,
        atol,
        backend,
        choice(given.method, "method", METHODS),
        threads or (registry.default_threads() if settled else None),
        flag(given.progress, "progress"),
    )
