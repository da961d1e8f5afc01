"""Reads weights: one for each point, or many columns of them, which may be sparse."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gpukde.backend.protocol import Backend
from gpukde.backend.records import DeviceView
from gpukde.engine.payload.columns import SparseTable
from gpukde.interop.containers import Array, read
from gpukde.interop.libraries import NUMPY, is_instance
from gpukde.interop.numbers import check_dtype


class SparseWeights(SparseTable):
    """A caller's SciPy matrix, with what a `CallersTable` has."""

    views: tuple[DeviceView, ...] = ()
    lazy = False

    def snapshot(self, backend: Backend) -> "SparseWeights":
        return SparseWeights(self.matrix.tocsc(copy=True))


class WeightColumns(NamedTuple):
    """An (n, k) table of weights, which is a `CallersTable` or `SparseWeights`. `names` are those of a data frame."""

    table: Any
    names: tuple | None

    def named(self, columns: Iterable[int]) -> str:
        """The start of a sentence about some columns, up to its verb."""
        return f"{listed(columns, self.names)} of weights"


def listed(columns: Iterable[int], names: tuple | None) -> str:
    shown = [repr(names[column]) if names else str(column) for column in columns]
    more = f" and {len(shown) - 8:,} more" if len(shown) > 8 else ""
    return f"column{'s' * (len(shown) > 1)} {', '.join(shown[:8])}{more}"


def one_column_error(what: str, shape: tuple[int, ...], remedy: str = "Pass one column at a time.") -> ValueError:
    return ValueError(f"{what} needs one weight for each point, of shape ({shape[0]},), not {shape}. {remedy}")


def _is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "sparray") or is_instance(value, "scipy.sparse", "spmatrix")


def read_weights(weights: Any) -> Array:
    """A sparse matrix stays as it is, in `values`."""
    if not _is_sparse(weights):
        return read(weights, "weights")
    check_dtype(weights.dtype, "weights")
    return Array(weights if weights.ndim > 1 else weights.toarray(), NUMPY)


def weight_columns(array: Array) -> WeightColumns:
    if not _is_sparse(matrix := array.values):
        return WeightColumns(array.table(*array.shape), array.names)
    return WeightColumns(SparseWeights(matrix if matrix.format in ("csc", "csr", "coo") else matrix.tocsc()), None)
