"""Writes results, whole or not at all."""

import csv
import gzip
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from gpukde.cli.sources import PARQUET, as_text

# What a spreadsheet would run as a formula, unless it is a plain number.
_FORMULA, _NUMBER = r"^[\t\r]|^\s*[=+\-@]", r"^\s*[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|(?i:inf|nan))\s*$"
_TEXT = {".csv": ",", ".txt": ",", ".tsv": "\t", "": ","}
GEOTIFF, NETCDF, GEOJSON = (".tif", ".tiff"), ".nc", ".geojson"
_BINARY = (*PARQUET, ".npy", ".npz", *GEOTIFF, NETCDF, GEOJSON)


def output_format(name: str | None) -> str:
    suffix = Path((name or "").lower().removesuffix(".gz")).suffix
    if suffix not in _TEXT and (suffix not in _BINARY or (name or "").lower().endswith(".gz")):
        raise ValueError(
            "the output must end in .csv, .tsv (either with .gz), .parquet, .npy, .npz, .tif, .nc or .geojson, "
            f"not {name!r}."
        )
    return suffix


def refuse_to_replace(outputs: Sequence[str], inputs: Iterable[Path | int]) -> None:
    """`inputs` are paths or open files."""
    if len({Path(name).resolve() for name in outputs}) < len(outputs):
        raise ValueError("the output and the picture have the same name.")
    existing = [(name, os.stat(name)) for name in outputs if os.path.isfile(name)]
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.fstat(sys.stdout.fileno())).st_mode):
            existing.append(("standard output", status))
    for source in inputs if existing else ():
        for name, status in existing:
            if os.path.samestat(status, os.stat(source)):
                raise ValueError(f"{name} is also an input, and would be lost. Choose another name for the output.")


@contextmanager
def whole_file(name: str | None) -> Iterator[IO[bytes]]:
    """A file that takes its name once it is complete. None or - is standard output."""
    if name in (None, "-"):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if os.path.exists(name) and not os.path.isfile(name):
        with open(name, "wb") as stream:
            yield stream
        return
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise ValueError(f"{name} cannot be written, because its folder does not exist.")
    with tempfile.TemporaryDirectory(prefix=".gpukde-", dir=path.parent) as folder:
        with (partial := Path(folder) / "partial").open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


def _inert(cells: pa.Array) -> pa.Array:
    """An apostrophe in front keeps text from being a formula."""
    if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type)):
        cells = as_text(cells)
        risky = pc.and_not(pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER))
        return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)
    return cells


def _write_text(stream: Any, batches: Iterable[pa.RecordBatch], sep: str) -> None:
    for index, batch in enumerate(batches):
        if not index:
            csv.writer(header := io.StringIO(), delimiter=sep, lineterminator="\n").writerow(
                _inert(pa.array(batch.schema.names)).to_pylist()
            )
            stream.write(header.getvalue().encode())
        columns = list(map(_inert, batch.columns))
        texts = (column for column in columns if pa.types.is_string(column.type))
        quoted = any(pc.any(pc.match_substring_regex(column, '[",;\t\r\n]')).as_py() for column in texts)
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=sep, quoting_style="needed" if quoted else "none"
        )
        pyarrow.csv.write_csv(pa.record_batch(columns, batch.schema.names), lines := pa.BufferOutputStream(), options)
        stream.write(lines.getvalue())


def write_table(stream: IO[bytes], name: str | None, batches: Iterator[pa.RecordBatch]) -> None:
    """In the format that the name calls for. There is at least one batch."""
    if (suffix := output_format(name)) not in _TEXT:
        first = next(batches)
        with pyarrow.parquet.ParquetWriter(stream, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
    elif (name or "").lower().endswith(".gz"):
        with gzip.GzipFile("", "wb", 6, stream, 0) as packed:
            _write_text(packed, batches, _TEXT[suffix])
    else:
        _write_text(stream, batches, _TEXT[suffix])
