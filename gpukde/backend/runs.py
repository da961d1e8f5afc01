"""Rows of NumPy or CuPy in the order of a key, and summaries of the runs that share one."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.reductions import sums_by_key


def sort_by_key(keys: Array, size: int) -> tuple[Array, Array | None]:
    """Where each of `size` int32 keys starts and the last one ends, in the rows' stable order; and that order.

    None means that they are in it already. Rows whose key is -1 lie outside those bounds.
    """
    if (xp := namespace(keys)) is np:
        counts, order = registry.cpu(1).sort_by_key(keys, size)
        return np.append(0, counts.cumsum()), order
    order = keys.argsort()
    return keys[order].searchsorted(xp.arange(size + 1, dtype=np.int32)), order.astype(np.int32)


class Runs:
    """Runs of `counts` rows, none of them empty, in arrays of the namespace `xp`.

    What has an entry for each run is on the host.
    """

    def __init__(self, counts: NDArray, xp: Any = np) -> None:
        self.counts, self.starts, self.xp = counts, counts.cumsum() - counts, xp

    @cached_property
    def keys(self) -> Array:
        """Each row's run."""
        if self.xp is np:
            return np.arange(len(self.counts), dtype=np.min_scalar_type(len(self.counts))).repeat(self.counts)
        rows = self.xp.arange(int(self.counts.sum()))
        return self.xp.asarray(self.starts[1:]).searchsorted(rows, "right").astype(np.int32)

    def repeat(self, values: NDArray) -> Array:
        """Each run's value, for each of its rows."""
        return values.repeat(self.counts) if self.xp is np else self.xp.asarray(values)[self.keys]

    def sums(self, values: Array) -> NDArray:
        if self.xp is np:
            return np.add.reduceat(values, self.starts)
        return to_host(sums_by_key(self.keys, values, len(self.counts)))

    def minima(self, values: Array) -> NDArray:
        if self.xp is np:
            return np.minimum.reduceat(values, self.starts)
        self.xp.minimum.at(least := self.xp.full(len(self.counts), np.inf), self.keys, values)
        return to_host(least)

    def maxima(self, values: Array) -> NDArray:
        return np.maximum.reduceat(values, self.starts) if self.xp is np else -self.minima(-values)
