"""Reads the weights of a table's rows, for the estimators that check their rows on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.containers import read


def read_row_weights(weights: Any, name: str, n: int) -> NDArray:
    """A copy of `n` weights that are not negative. Those that are missing or infinite are NaN."""
    if isinstance(weights, str):
        raise TypeError(f"{name} must be the values, not a name: pass frame[{weights!r}].")
    if (given := read(weights, name)).shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), one weight for each row, not {given.shape}.")
    values = np.array(given.to_host(), np.float64)
    values[np.isinf(values)] = np.nan
    if len(negative := np.flatnonzero(values < 0)):
        raise ValueError(f"{name} must not be negative, and row {negative[0]} holds {values[negative[0]]}.")
    if n and not values.any():
        raise ValueError(f"every weight in {name} is zero, so no row counts.")
    return values
