"""NumPy files as tables."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpukde.cli.sources import BATCH_ROWS, Dialect, Source, default_names
from gpukde.interop.numbers import check_dtype


def _mapped(path: Path, title: str) -> NDArray:
    with path.open("rb") as stream:
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
            needed = stream.tell() + math.prod(shape) * dtype.itemsize
            if dtype.hasobject or path.stat().st_size >= needed:
                return np.load(path, "r")
            cause = f"is cut short: it has {path.stat().st_size:,} of its {needed:,} bytes. Copy or save it again."
        except (ValueError, EOFError) as error:
            cut = str(error).startswith("EOF")
            cause = "is cut short, within its header." if cut else f"is not a NumPy file of numbers: {error}"
    raise ValueError(f"{title} {cause}")


class ArrayFile(Source):
    def __init__(self, path: Path, title: str, dialect: Dialect) -> None:
        array = _mapped(path, title)
        if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
            raise ValueError(f"{title} must have shape (n, columns) or (n,), not {array.shape}.")
        self.array = array if array.ndim == 2 or array.dtype.names else array[:, None]
        names = list(array.dtype.names or default_names(self.array.shape[1]))
        super().__init__(title, names, array.dtype.names is not None, dialect)

    def _arrow(self, rows: NDArray, k: int) -> pa.Array:
        values = rows[self.names[k]] if rows.dtype.names else rows[:, k]
        if values.dtype.kind in "cV":
            check_dtype(values.dtype, f"column {self.names[k]!r} of {self.title}")
        dtype = values.dtype.newbyteorder("=")
        if dtype.kind == "f" and dtype.itemsize > 8:
            dtype = np.dtype(np.float64)
        elif dtype.kind == "M" and np.datetime_data(dtype)[0] in "YMWhm":
            dtype = np.dtype("M8[s]")
        return pa.array(values.astype(dtype), from_pandas=True)

    def batches(self, columns: Sequence[int], numeric: Sequence[int] = ()) -> Iterator[list[pa.Array]]:
        for start in range(0, max(len(self.array), 1), BATCH_ROWS):
            yield [self._arrow(self.array[start : start + BATCH_ROWS], k) for k in columns]
