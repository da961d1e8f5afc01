"""What an input file provides, and NumPy files as such."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpukde.inputs.numbers import check_dtype

BATCH_ROWS = 1 << 18
PARQUET = (".parquet", ".pq")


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

    def numbers(self, columns: Sequence[int], label: int | None) -> Iterator[tuple[list[NDArray], Any]]:
        """In batches: those columns, with NaN for what is missing, and the `label` column as an Arrow array."""

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        """The same rows whole. Cells of a text file stay text, unless `typed`."""


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", text) is not None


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

    def numbers(self, columns: Sequence[int], label: int | None) -> Iterator[tuple[list[NDArray], Any]]:
        for batch in self._batches(columns if label is None else [*columns, label]):
            for k, values in zip(columns, batch, strict=False):
                check_dtype(values.dtype, f"column {self.names[k]!r} of {self.title}")
            yield batch[: len(columns)], None if label is None else self._arrow(batch[-1])

    def _arrow(self, values: NDArray) -> pa.Array:
        wide = values.dtype.kind == "f" and values.dtype.itemsize > 8
        return pa.array(values.astype(np.float64 if wide else values.dtype.newbyteorder("=")), from_pandas=True)

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        return (
            pa.record_batch(list(map(self._arrow, own)), self.names) for own in self._batches(range(len(self.names)))
        )
