"""Tables that DuckDB reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpukde.cli.sources import BATCH_ROWS, MISSING, Source


def quoted(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


class Query(Source):
    """A table of text that DuckDB reads as `relation`. Its columns are known by position, so no name enters a query."""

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
            result = self._connection.sql(query)
            # DuckDB 1.5 renamed this method.
            read = result.to_arrow_reader if hasattr(type(result), "to_arrow_reader") else result.fetch_arrow_reader
            reader = read(BATCH_ROWS)
            yield pa.RecordBatch.from_pylist([], reader.schema)
            yield from reader

    def _number(self, k: int) -> str:
        # DuckDB alone would read 2020_01 as 202001, and +-1 as -1.
        odd = f"contains(c{k}, '_') OR contains(c{k}, '+-')"
        return f"TRY_CAST(CASE WHEN NOT ({odd}) THEN {self._digits(k)} END AS DOUBLE)"

    def _digits(self, k: int) -> str:
        return f"c{k}"

    def numbers(self, columns: Sequence[int], labels: Sequence[int]) -> Iterator[tuple[list[NDArray], list]]:
        parsed = ", ".join(f"{self._number(k)} AS n{k}" for k in set(columns))
        wrong = [f"CASE WHEN n{k} IS NULL AND upper(trim(c{k})) NOT IN {MISSING} THEN c{k} END" for k in columns]
        selected = [*(f"n{k}" for k in columns), *wrong, *(f"trim(c{k})" for k in labels)]
        done = 0
        for batch in self._stream(f"SELECT {', '.join(selected)} FROM (SELECT *, {parsed} FROM {self.relation})"):
            bad = [
                (int(np.argmax(cells.is_valid())), k, cells)
                for k, cells in zip(columns, batch.columns[len(columns) :], strict=False)
                if cells.null_count < len(cells)
            ]
            if bad:
                row, k, cells = min(bad, key=lambda found: found[:2])
                raise self._bad_cell(done + row + 1, k, cells[row].as_py())
            done += len(batch)
            values = [column.to_numpy(zero_copy_only=False) for column in batch.columns[: len(columns)]]
            yield values, batch.columns[2 * len(columns) :]
