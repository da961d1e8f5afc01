"""Parquet files as tables. Arrow reads each part as it was written, with its own names and types."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from gpukde.cli.sources import BATCH_ROWS, Dialect, Source, common_type, converted, plain_type, same_columns

# How writers name the subfolder of rows whose key is missing.
_NO_KEY = ("__HIVE_DEFAULT_PARTITION__", "NULL")


class _Part(NamedTuple):
    """A file, with the columns that it stores and then those that its subfolders give."""

    path: Path
    title: str
    rows: int
    stored: pa.Schema
    keys: dict[str, Any]

    @property
    def fields(self) -> list[pa.Field]:
        return [*self.stored, *(pa.field(name, value.type) for name, value in self.keys.items())]


@contextmanager
def _opened(path: Path, title: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    with pa.OSFile(os.fsencode(path.absolute())) as stream:
        try:
            # In buffers, since a file or even one group of its rows may be larger than memory.
            yield pyarrow.parquet.ParquetFile(
                stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"{title} is not a whole Parquet file: {' '.join(str(error).split())}") from None


def _typed_keys(texts: list[str | None]) -> pa.Array:
    """Whole numbers or dates, if that loses nothing."""
    cells = pa.array([None if text in (None, *_NO_KEY) else unquote(str(text)) for text in texts], pa.string())
    for kind in (pa.int64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            if cells.cast(kind).cast(pa.string()).equals(cells):
                return cells.cast(kind)
    return cells


def _parts(paths: Sequence[Path], title: str, folder: Path | None) -> Iterator[_Part]:
    inside = [Path() if folder is None else path.relative_to(folder) for path in paths]
    texts = [dict(name.split("=", 1) for name in path.parent.parts if "=" in name) for path in inside]
    names = dict.fromkeys(name for found in texts for name in found)
    keys = {unquote(name): _typed_keys([found.get(name) for found in texts]) for name in names}
    for k, path in enumerate(paths):
        with _opened(path, name := title if folder is None else str(title / inside[k])) as file:
            rows, stored = file.metadata.num_rows, file.schema_arrow
        yield _Part(path, name, rows, stored, {key: keys[key][k] for key in keys if key not in stored.names})


class ParquetFiles(Source):
    """In a `folder` of them, subfolders such as year=2020 are columns. A column is missing where a part lacks it."""

    def __init__(self, paths: Sequence[Path], title: str, folder: Path | None, dialect: Dialect, threads: int) -> None:
        self._threads, self._parts = threads, list(_parts(paths, title, folder))
        super().__init__(title, [field.name for field in self._parts[0].fields], True, dialect)
        layouts = dict.fromkeys(tuple(field.name for field in part.fields) for part in self._parts)
        for names in layouts:
            known = set(same_columns(self.names, names))
            self.names += [name for k, name in enumerate(names) if k not in known]
        places = {names: same_columns(self.names, names) for names in layouts}
        # For each part, where it holds each of the table's columns.
        self._places = [places[tuple(field.name for field in part.fields)] for part in self._parts]
        kinds: list[set] = [set() for _ in self.names]
        for part, found in zip(self._parts, self._places, strict=True):
            fields = part.fields
            for k, place in enumerate(found):
                kinds[k].add(pa.null() if place is None else fields[place].type)
        # Parts have categories of their own.
        self._types = [common_type(set(map(plain_type, found)) if len(paths) > 1 else found) for found in kinds]

    def place(self, row: int) -> str:
        for part in self._parts:
            if row <= part.rows:
                break
            row -= part.rows
        return f"{part.title}: row {row}"

    def batches(self, columns: Sequence[int], numeric: Sequence[int] = ()) -> Iterator[list[pa.Array]]:
        """Those columns, each in the type that its part has."""
        for part, places in zip(self._parts, self._places, strict=True):
            stored, keys = part.stored.names, list(part.keys.values())
            read = [stored[place] for k in columns if (place := places[k]) is not None and place < len(stored)]
            # Arrow picks by name, which is no use where two columns share one or a dot reaches into a struct.
            picked = sorted(set(read)) if len(set(stored)) == len(stored) and "." not in "".join(read) else None
            with _opened(part.path, part.title) as file:
                for batch in file.iter_batches(BATCH_ROWS, columns=picked, use_threads=self._threads > 1):
                    yield [
                        pa.nulls(len(batch))
                        if (place := places[k]) is None
                        else pa.repeat(keys[place - len(stored)], len(batch))
                        if place >= len(stored)
                        else batch[place if picked is None else stored[place]]
                        for k in columns
                    ]

    def _uniform(self, cells: pa.Array, k: int) -> pa.Array:
        return converted(cells, self._types[k], f"{self.title}: column {self.names[k]!r}")

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        columns = range(len(self.names))
        yield pa.record_batch([pa.nulls(0, kind) for kind in self._types], self.names)
        for batch in self.batches(columns):
            yield pa.record_batch(list(map(self._uniform, batch, columns)), self.names)
