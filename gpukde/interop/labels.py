"""Reads the label of each point's group."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from gpukde.interop.frames import as_frame
from gpukde.interop.libraries import is_instance, library_of


class Coded(NamedTuple):
    """The distinct labels, sorted, and for each row its label's index, or -1 if it is missing."""

    labels: NDArray
    codes: NDArray


def is_missing(value: Any) -> bool:
    return value is None or is_instance(value, "pandas.api.typing", "NAType") or bool(value != value)


def _by_hashing(values: list, name: str) -> tuple[NDArray, NDArray]:
    try:
        seen = dict.fromkeys(values, -1)
        labels = sorted(value for value in seen if not is_missing(value))
    except TypeError as error:
        raise TypeError(f"{name} must hold labels of one kind, which can be sorted: {error}") from None
    seen.update({label: code for code, label in enumerate(labels)})
    array = np.fromiter(labels, object, len(labels))
    plain = len(kinds := set(map(type, labels))) == 1 and kinds <= {str, int, float, bool}
    return np.array(labels) if plain else array, np.fromiter(map(seen.__getitem__, values), np.int32, len(values))


def read_labels(value: Any, name: str, n: int) -> tuple[NDArray, NDArray]:
    """The fields of `Coded`, for `n` rows."""
    if isinstance(value, Coded):
        return value
    series = as_frame(value)
    if (
        hasattr(series, "dtype")
        and not series.dtype.is_temporal()
        and (series.null_count() or not series.dtype.is_numeric())
    ):
        if (
            series.dtype != nw.Object
            and len(series) == n
            and is_instance(native := series.to_native(), "pandas", "Series")
        ):
            # pandas numbers the labels many times faster than a dictionary does.
            codes, distinct = native.factorize()
            labels, places = _by_hashing(distinct.tolist(), name)
            return labels, np.append(places, np.int32(-1))[codes]
        array = np.fromiter(series.to_list(), object, len(series))
    elif isinstance(value, list | tuple):
        array = np.fromiter(value, object, len(value))
    else:
        array = library_of(value).to_host(value) if series is None else series.to_numpy()
    if array.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), one label for each point, not {array.shape}.")
    if array.dtype.kind in "OUST" or is_instance(array, "numpy.ma", "MaskedArray"):
        return _by_hashing(array.tolist(), name)
    if array.dtype.kind == "i" and n and (least := int(array.min())) + 2 * n > int(array.max()):
        offsets = array.astype(np.intp, copy=False) - least if least else array
        present = np.bincount(offsets) > 0
        labels = (np.flatnonzero(present) + least).astype(array.dtype)
        return labels, (offsets if present.all() else (present.cumsum() - 1)[offsets]).astype(np.int32)
    labels, codes = np.unique(array, return_inverse=True)
    known = labels == labels
    return labels[known], np.where(known[codes], codes, -1).astype(np.int32)
