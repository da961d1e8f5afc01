"""Lines of text as cells. Arrow splits blocks in which each line is plainly a row, and `csv` all others."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from gpukde.cli.spellings import MISSING

_SPACED_CELL = re.compile(r'"[^"]*"(?!\S)|(?:^\s*#\s+)?[^ \t\n]+')


def split(lines: Iterable[str], sep: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the index of its first line. A `csv.Error` holds that index."""
    for index, line in (numbered := enumerate(lines)):
        if sep == " ":
            cells = [word.strip('"') for word in _SPACED_CELL.findall(line)]
        elif '"' not in line:
            cells = line.removesuffix("\n").split(sep)
        else:
            cells = next(csv.reader([line], delimiter=sep, skipinitialspace=(padded := f'{sep} "' in line)))
            if cells and cells[-1].endswith("\n") and not line.startswith("# "):
                following = chain([line], (later for _, later in numbered))
                try:
                    cells = next(csv.reader(following, delimiter=sep, skipinitialspace=padded, strict=True))
                except csv.Error:
                    raise csv.Error(index) from None
        if any(map(str.strip, cells)):
            yield index, cells


def plain_columns(text: str, sep: str, width: int, types: dict[int, pa.DataType], mark: str) -> list[pa.Array] | None:
    """Some columns in those `types`. None if a cell has another, or if a line may be a comment, empty or ragged."""
    tidy, quoted = text, '"' in text
    if sep == " ":
        tidy = tidy.replace("\t", " ")
        while "  " in tidy:
            tidy = tidy.replace("  ", " ")
        tidy = tidy.replace("\n ", "\n").replace(" \n", "\n").lstrip(" ")
    padded = quoted and (tidy != text or f'{sep} "' in text)
    if padded or ("#" in text and re.search(r"\n\s*#", f"\n{text}")):
        return None
    kinds, data = {str(k): kind for k, kind in types.items()}, tidy.encode()
    reading = ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width))))
    converting = ConvertOptions(column_types=kinds, include_columns=[*kinds], null_values=MISSING, decimal_point=mark)
    with suppress(pa.ArrowInvalid):
        table = read_csv(pa.BufferReader(data), reading, ParseOptions(delimiter=sep), converting)
        first = table[0]
        gaps = first.null_count or (first.type == pa.string() and not pc.min(pc.utf8_trim_whitespace(first)).as_py())
        empty = gaps and re.search(f'\n[ \t"{re.escape(sep)}]+\n', f"\n{text}\n")
        # Arrow would let a quote that is never closed swallow rows.
        if not (empty or (quoted and len(table) != text.count("\n") + (text[-1] != "\n"))):
            return [cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in table.columns]
    return None
