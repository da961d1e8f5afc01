"""Tables that DuckDB reads, and Parquet files as such."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from gpukde.edges.sources import BATCH_ROWS, Source

MISSING = ("", "NA", "N/A", "NULL", "NONE", "#N/A")


def quoted(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


class Query(Source):
    """A table that DuckDB reads as `relation`. Its columns are known by position, so no name enters a query."""

    relation: str
    is_named = True

    def __init__(self, title: str, threads: int) -> None:
        settings = {"autoinstall_known_extensions": False, "threads": threads, "temp_directory": ""}
        self.title, self._connection = title, duckdb.connect(config=settings)
        self._connection.execute("SET enable_progress_bar = false")

    def _explain(self, message: str) -> str:
        return message.splitlines()[0]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise ValueError(f"{self.title}: {self._explain(re.sub(r'^[A-Za-z ]+ Error: ', '', str(error)))}") from None

    def _fetch(self, query: str) -> list[tuple]:
        with self._reading():
            return self._connection.execute(query).fetchall()

    def _stream(self, query: str) -> Iterator[pa.RecordBatch]:
        with self._reading():
            reader = self._connection.sql(query).to_arrow_reader(BATCH_ROWS)
            yield pa.RecordBatch.from_pylist([], reader.schema)
            yield from reader

    def _number(self, k: int) -> str:
        return f"TRY_CAST(c{k} AS DOUBLE)"

    def _bad_cell(self, row: int, k: int, cell: str) -> ValueError:
        return ValueError(f"{self.place(row)}, column {self.names[k]!r} holds {cell[:60]!r}, which is not a number.")

    def _may_hold_text(self, k: int) -> bool:
        return True

    def _label(self, k: int) -> str:
        return f"c{k}"

    def numbers(self, columns: Sequence[int], label: int | None) -> Iterator[tuple[list[NDArray], Any]]:
        texts = [k for k in columns if self._may_hold_text(k)]
        wrong = [
            f"CASE WHEN {self._number(k)} IS NULL AND upper(trim(c{k})) NOT IN {MISSING} THEN c{k} END" for k in texts
        ]
        selected = [*map(self._number, columns), *wrong, *([] if label is None else [self._label(label)])]
        done = 0
        for batch in self._stream(f"SELECT {', '.join(selected)} FROM {self.relation}"):
            bad = [
                (int(np.argmax(cells.is_valid())), k, cells)
                for k, cells in zip(texts, batch.columns[len(columns) :], strict=False)
                if cells.null_count < len(cells)
            ]
            if bad:
                row, k, cells = min(bad, key=lambda found: found[:2])
                raise self._bad_cell(done + row + 1, k, cells[row].as_py())
            done += len(batch)
            values = [column.to_numpy(zero_copy_only=False) for column in batch.columns[: len(columns)]]
            yield values, None if label is None else batch.columns[-1]

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        return (batch.rename_columns(self.names) for batch in self._stream(f"SELECT * FROM {self.relation}"))


class ParquetFiles(Query):
    """In a `folder` of them, subfolders such as year=2020 are columns."""

    def __init__(self, paths: Sequence[Path], title: str, folder: Path | None, threads: int) -> None:
        super().__init__(title, threads)
        self._paths, self._folder = paths, folder
        files = ", ".join(quoted(glob.escape(str(path.absolute()))) for path in paths)
        partitioned = folder is not None and any("=" in path.parent.name for path in paths)
        reader = f"read_parquet([{files}], hive_partitioning = {partitioned}, union_by_name = {len(paths) > 1})"
        names, self._types = zip(*(row[:2] for row in self._fetch(f"DESCRIBE SELECT * FROM {reader}")), strict=True)
        self.names = list(names)
        self.relation = f"{reader} AS t({', '.join(f'c{k}' for k in range(len(names)))})"

    def place(self, row: int) -> str:
        if self._folder is not None:
            for path in self._paths:
                if row <= (count := pyarrow.parquet.read_metadata(path).num_rows):
                    return f"{Path(self.title) / path.relative_to(self._folder)}: row {row}"
                row -= count
        return super().place(row)

    def _may_hold_text(self, k: int) -> bool:
        if self._types[k] != "VARCHAR" and not re.fullmatch(
            r"BOOLEAN|FLOAT|DOUBLE|DECIMAL.*\)|U?[A-Z]*INT(EGER)?", self._types[k]
        ):
            raise ValueError(
                f"{self.title}: column {self.names[k]!r} holds values of type {self._types[k]}, not numbers. "
                "Convert it, or pick others with --columns."
            )
        return bool(self._types[k] == "VARCHAR")

    def _label(self, k: int) -> str:
        return f"c{k}::VARCHAR" if re.search(r"\[|^(STRUCT|MAP|UNION)", self._types[k]) else f"c{k}"

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        if not typed or self._folder is not None:
            yield from super().records(typed)
            return
        # Arrow keeps what DuckDB would convert, such as time zones and categories.
        with self._reading(), pyarrow.parquet.ParquetFile(self._paths[0]) as file:
            yield pa.RecordBatch.from_pylist([], file.schema_arrow)
            yield from file.iter_batches(BATCH_ROWS)
