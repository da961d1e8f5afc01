"""What an input file provides, and NumPy files as such."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpukde.interop.numbers import check_dtype

BATCH_ROWS = 1 << 18
PARQUET = (".parquet", ".pq")
MISSING = ("", "NA", "N/A", "NULL", "NONE", "#N/A")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


class Source(Protocol):
    """`names` has an empty string for a column without one, such as R's row names.

    Unless it `is_named`, they are all made up.
    """

    title: str
    is_named: bool
    names: list[str]

    def place(self, row: int) -> str:
        """The file that holds a row, and its number there. Rows count from 1."""
        return f"{self.title}: row {row}"

    def check_position(self, k: int) -> None:
        """Refuse to pick a column by its position, if the file leaves that in doubt."""
        return

    def _bad_cell(self, row: int, k: int, cell: str) -> ValueError:
        return ValueError(f"{self.place(row)}, column {self.names[k]!r} holds {cell[:60]!r}, which is not a number.")

    def numbers(self, columns: Sequence[int], labels: Sequence[int]) -> Iterator[tuple[list[NDArray], list]]:
        """In batches: those columns, with NaN for what is missing, and the columns of `labels` as Arrow arrays."""

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        """The same rows whole. Cells of a text file stay text, unless `typed`."""


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text.strip()) is not None


def _folded(name: str) -> str:
    return name.strip().casefold()


def columns_named(names: Sequence[str], name: str) -> list[int]:
    """Those that have exactly that name, or else those that have it in another letter case."""
    exact = [k for k, other in enumerate(names) if other == name]
    return exact or [k for k, other in enumerate(names) if _folded(other) == _folded(name)]


def same_columns(names: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """Where a table with the columns `others` has each of `names`, if that is clear."""
    places: dict[int, int] = {}
    for spelling in (str, _folded):
        # A name that is taken exactly is not free for one in another letter case.
        mine, theirs, taken = defaultdict[str, list](list), defaultdict[str, list](list), set(places.values())
        for k, name in enumerate(names):
            mine[spelling(name)] += [] if k in places else [k]
        for k, name in enumerate(others):
            theirs[spelling(name)] += [] if k in taken else [k]
        for name, found in mine.items():
            if len(found) == len(theirs[name]) and (len(found) == 1 or spelling is str):
                places.update(zip(found, theirs[name], strict=True))
    return [places.get(k) for k in range(len(names))]


def common_type(kinds: Collection[pa.DataType]) -> pa.DataType:
    """One that holds the values of all of them."""
    kinds = {kind for kind in kinds if not pa.types.is_null(kind)} or {pa.null()}
    if len(kinds) == 1:
        return kinds.pop()
    if all(map(pa.types.is_integer, kinds)):
        signed = any(map(pa.types.is_signed_integer, kinds))
        return pa.int64() if pa.uint64() not in kinds else pa.decimal128(20) if signed else pa.uint64()
    if any(map(pa.types.is_floating, kinds)):
        numeric = all(pa.types.is_floating(k) or pa.types.is_integer(k) or pa.types.is_decimal(k) for k in kinds)
        return pa.float64() if numeric else pa.string()
    with suppress(pa.ArrowException):
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    return pa.string()


def converted(cells: pa.Array, kind: pa.DataType, title: str) -> pa.Array:
    """In their `common_type`, unless that would change one."""
    if cells.type == kind:
        return cells
    try:
        # Decimals are rounded correctly only by way of their digits.
        return (as_text(cells) if kind == pa.string() or pa.types.is_decimal(cells.type) else cells).cast(kind)
    except pa.ArrowException:
        raise ValueError(
            f"{title} has different types in different files, and {kind} cannot hold all of its {cells.type} values. "
            "Save the files with one type."
        ) from None


def as_text(cells: pa.Array) -> pa.Array:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())
    return cells.cast(pa.string())


def default_names(count: int) -> list[str]:
    return ["x"] if count == 1 else [f"x{k}" for k in range(count)]


class ArrayFile(Source):
    def __init__(self, path: Path, title: str) -> None:
        try:
            self.title, array = title, np.load(path, "r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{title} is not a NumPy file of numbers: {error}") from None
        if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
            raise ValueError(f"{title} must have shape (n, columns) or (n,), not {array.shape}.")
        self.array = array if array.ndim == 2 or array.dtype.names else array[:, None]
        self.is_named = array.dtype.names is not None
        self.names = list(array.dtype.names or default_names(self.array.shape[1]))

    def _batches(self, columns: Sequence[int]) -> Iterator[list[NDArray]]:
        for start in range(0, max(len(self.array), 1), BATCH_ROWS):
            rows = self.array[start : start + BATCH_ROWS]
            yield [rows[self.names[k]] if rows.dtype.names else rows[:, k] for k in columns]

    def numbers(self, columns: Sequence[int], labels: Sequence[int]) -> Iterator[tuple[list[NDArray], list]]:
        for batch in self._batches([*columns, *labels]):
            for k, values in zip(columns, batch, strict=False):
                check_dtype(values.dtype, f"column {self.names[k]!r} of {self.title}")
            yield batch[: len(columns)], list(map(self._arrow, batch[len(columns) :]))

    def _arrow(self, values: NDArray) -> pa.Array:
        wide = values.dtype.kind == "f" and values.dtype.itemsize > 8
        return pa.array(values.astype(np.float64 if wide else values.dtype.newbyteorder("=")), from_pandas=True)

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        return (
            pa.record_batch(list(map(self._arrow, own)), self.names) for own in self._batches(range(len(self.names)))
        )
