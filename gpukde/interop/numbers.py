"""Checks that values are real numbers, and says how to convert those that are not."""

import datetime
import decimal
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.libraries import is_instance

_CONVERSIONS = {
    "dates": "Convert them to numbers, such as seconds: (t - t.min()) / np.timedelta64(1, 's').",
    "durations": "Convert them to numbers, such as seconds: t / np.timedelta64(1, 's').",
    "text": "Convert it with .astype(float) if it spells numbers, or pandas.to_datetime if dates, or leave it out.",
    "Period objects": "Take their starts with .to_timestamp().",
    "categories": "Their codes are not distances. Leave them out, or convert them with .astype(float).",
    "complex numbers": "Pass np.column_stack([z.real, z.imag]).",
    "records": "Pass np.column_stack([a['x'], a['y']]).",
}
_KINDS = {
    "M": "dates",
    "m": "durations",
    "U": "text",
    "S": "text",
    "T": "text",
    "c": "complex numbers",
    "V": "records",
}


def refusal(name: str, held: str) -> TypeError:
    return TypeError(f"{name} holds {held}, not real numbers. {_CONVERSIONS.get(held, 'Convert them to float.')}")


def check_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biuf":
        raise refusal(name, _KINDS.get(dtype.kind, f"{dtype} values"))


def _as_float(value: Any, name: str) -> float:
    if value is None or is_instance(value, "pandas.api.typing", "NAType"):
        return np.nan
    if isinstance(value, datetime.date | datetime.time | np.datetime64):
        raise refusal(name, "dates")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        raise refusal(name, "durations")
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return float(value)
    raise refusal(name, "text" if isinstance(value, str | bytes) else f"{type(value).__name__} objects")


def real_array(array: NDArray, name: str) -> NDArray:
    """The array with a real dtype, and NaN for missing or masked values. It is copied only where it must be."""
    if type(array) is np.ndarray and array.dtype.kind == "f":
        return array
    mask = array.mask if is_instance(array, "numpy.ma", "MaskedArray") else None  # type: ignore[attr-defined]
    array = np.asarray(array)
    if array.dtype.kind == "O":
        array = np.array([_as_float(value, name) for value in array.flat]).reshape(array.shape)
    check_dtype(array.dtype, name)
    return np.where(mask, np.nan, array) if mask is not None and mask.any() else array
