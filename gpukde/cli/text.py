"""Text files as tables. Python decodes them, and Arrow parses them in blocks of whole lines."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpukde.backend.notices import warn
from gpukde.cli.layout import find_layout, find_separator, is_marked, split
from gpukde.cli.sources import DECIMAL_COMMAS, SPACES, THOUSANDS, Dialect, Source, common_type, default_names
from gpukde.cli.spellings import MISSING, is_value, marks_shown

# The characters in a block, and the most blocks that are parsed at once.
_BLOCK, _MOST_THREADS = 1 << 21, 8
# So many rows show the layout, unless they are very long or have very many comments above them.
_SAMPLE, _MOST_COMMENTS = 200, 50_000
# It stands for a separator that is not one ASCII character, as Arrow needs.
_STAND_IN = "\x01"
_OPEN = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")
_TOTAL = re.compile(r"\W*(grand )?(totals?|sum)\b", re.IGNORECASE)


def _head(file: TextIO) -> list[str]:
    lines, rows, size = [], 0, 0
    for line in islice(file, _MOST_COMMENTS):
        lines.append(line)
        if line.strip() and not is_marked(line):
            rows, size = rows + 1, size + len(line)
        if rows == _SAMPLE or (size > _BLOCK and rows > 3):
            break
    return lines


def _single_spaced(text: str) -> str | None:
    """With one space for any white space between columns, or None if that might change a quoted cell."""
    tidy = text.replace("\t", " ")
    while "  " in tidy:
        tidy = tidy.replace("  ", " ")
    tidy = tidy.replace("\n ", "\n").replace(" \n", "\n").replace(" \r", "\r").lstrip(" ")
    return None if '"' in text and tidy != text else tidy


def _has_gaps(cells: pa.Array) -> bool:
    return bool(cells.null_count or (cells.type == pa.string() and not pc.min(pc.utf8_trim_whitespace(cells)).as_py()))


class TextFile(Source):
    def __init__(self, path: Path, title: str, dialect: Dialect, threads: int) -> None:
        self._path, self.title, self._dialect, self._threads = path, title, dialect, min(threads, _MOST_THREADS)
        csv.field_size_limit(1 << 30)
        with self._opened(skip := dialect.skip or 0) as file:
            lines = _head(file) or [""]
        self._encoded("".join(lines), skip, 0)
        lines[0] = lines[0].removeprefix("\ufeff")
        # Excel takes the separator from such a first line.
        if told := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE):
            lines[0] = "\n"
        sep = ""
        try:
            self._given = dialect.sep or (told[1] if told else find_separator(lines, dialect.decimal))
            self._sep = sep = self._given if len(self._given.encode()) == 1 else _STAND_IN
            layout = find_layout(list(map(self._separated, lines)), sep, dialect.header, dialect.skip is None)
        except ValueError as error:
            raise ValueError(f"{title} {error}" + f" {SPACES}" * (sep == "\t")) from None
        self._layout, self._start = layout, skip + layout.start
        if any(any(map(is_value, row)) or sum(map(bool, row)) == layout.width for row in layout.above):
            warn(f"{title}: lines such as {layout.above[-1]} are taken for a title. To say where it ends, pass --skip.")
        marks = marks_shown(islice(chain(*layout.sample), 2000))
        # Other columns are no clue where the separator speaks against them.
        mark = marks.pop() if len(marks) == 1 and (sep, *marks) not in ((";", "."), (",", ",")) else ""
        super().__init__(title, layout.names or default_names(layout.width), layout.names is not None, dialect, mark)
        unnamed = (k for k in range(layout.width) if not (layout.names and layout.names[k]))
        self.blank = [k for k in unnamed if not any(map(str.strip, self._cells(k)))]

    def _cells(self, k: int) -> list[str]:
        """Those of a column in the first rows."""
        return [row[k] for row in self._layout.sample if k < len(row)]

    @contextmanager
    def _opened(self, skip: int) -> Iterator[TextIO]:
        try:
            with open(self._path, encoding=self._dialect.encoding, errors="surrogateescape", newline="") as file:
                deque(islice(file, skip), 0)
                yield file
        except UnicodeError:
            raise self._undecodable("it") from None

    def _line(self, skip: int, offset: int) -> int:
        """The number of the line that starts so many characters after `skip` lines."""
        with self._opened(skip) as file:
            while offset > 0 and (line := file.readline()):
                skip, offset = skip + 1, offset - len(line)
        return skip + 1

    def _undecodable(self, where: str) -> ValueError:
        return ValueError(
            f"{self.title}: {where} is not {self._dialect.encoding.upper()} text. Pass its --encoding, such as cp1252 "
            "or utf-16." + " If it is compressed, unpack it." * (where in ("it", "line 1"))
        )

    def _encoded(self, text: str, skip: int, offset: int) -> bytes:
        """Bytes that could not be decoded show here, where their place is known."""
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            raise self._undecodable(f"line {self._line(skip, offset + error.start + 1) - 1}") from None

    def _separated(self, text: str) -> str:
        if self._sep == self._given:
            return text
        return re.sub(f'("[^"]*")|{re.escape(self._given)}', lambda found: found[1] or _STAND_IN, text)

    def check_position(self, k: int) -> None:
        if self._dialect.sep is not None or self._sep == " ":
            return
        # A cell with several words may be several cells, unless its column has a one-word name.
        for column in (j for j in range(k + 1) if not self.is_named or len(self.names[j].split()) != 1):
            enough = any if self._sep == "\t" and column < k else all
            for cell in self._cells(column):
                one_value = is_value(cell) and (self._sep == ";" or re.search("[a-z]{3}|[:,]", cell.lower()))
                if len(cell.split()) > 1 and enough(map(is_value, cell.split())) and not one_value:
                    raise ValueError(
                        f"{self.title} has both spaces and other separators, as in {cell[:60]!r}, so it is not clear "
                        f"which column is number {k + 1}. {SPACES} Or else name the separator, as in --sep tab."
                    )

    def _blocks(self) -> Iterator[tuple[str, int]]:
        """Each with the number of characters before it."""
        offset, size = 0, max(_BLOCK, 100 * self._layout.width)
        with self._opened(self._start) as file:
            while parts := [part for part in (file.read(size), file.readline()) if part]:
                # A quoted cell may go on over several lines. A stray quote, as in 5", is never closed.
                quotes = sum(part.count('"') for part in parts if '"' in part)
                while quotes % 2 and len(parts) < 10_000 and (line := file.readline()):
                    parts.append(line)
                    quotes += line.count('"')
                yield (text := "".join(parts)), offset
                offset += len(text)

    def _by_arrow(
        self, text: str, data: bytes, columns: Sequence[int], numeric: Sequence[int]
    ) -> list[pa.Array] | None:
        """Those columns, if every line is plainly one row of the table."""
        sep, quoted, names = self._sep, '"' in text, list(map(str, columns))
        if ("#" in text and re.search(r"[\r\n]\s*#", f"\n{text}")) or (quoted and f'{sep} "' in text):
            return None
        marks = {str(k): self.spelling(k).mark or "." for k in numeric if not self.spelling(k).order}
        mark = next(iter(marks.values()), ".")
        types = {name: pa.float64() if marks.get(name) == mark else pa.string() for name in names}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(len(self.names))))
                ),
                pyarrow.csv.ParseOptions(delimiter=sep),
                pyarrow.csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=MISSING, decimal_point=mark
                ),
            )
        except pa.ArrowInvalid:
            return self._by_arrow(text, data, columns, ()) if marks else None
        found = [
            cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in map(table.column, names)
        ]
        empty = _has_gaps(found[0]) and re.search(f'\n[ \t"{re.escape(sep)}]+\n', f"\n{text}\n".replace("\r", "\n"))
        # Arrow would let a quote that is never closed swallow rows.
        return None if empty or (quoted and len(table) != text.count("\n") + (text[-1] != "\n")) else found

    def _by_line(self, text: str, offset: int, columns: Sequence[int]) -> list[pa.Array]:
        """The same from any block, without its comments and empty rows."""
        layout, rows = self._layout, []
        try:
            for index, row in split(io.StringIO(text, ""), self._sep):
                if "#" in row[0] and layout.is_comment(row):
                    if layout.resembles(row):
                        warn(
                            f"{self.title}: rows that start with '# ' are left out. If they are data, delete the mark."
                        )
                    continue
                if len(row) != layout.width:
                    raise self._ragged(self._line(self._start, offset) + index, row)
                rows.append([row[k] for k in columns])
        except csv.Error as error:
            line = self._line(self._start, offset) + error.args[0]
            raise ValueError(f"{self.title}: line {line} opens a quote that is not closed where a cell ends.") from None
        return [pa.array([row[k] for row in rows], pa.string()) for k in range(len(columns))]

    def _ragged(self, line: int, row: list[str]) -> ValueError:
        more = len(row) > (width := self._layout.width)
        hints = ["For a title, pass --skip.", "For R's row names, save with row.names = FALSE."] if more else []
        hints += ["If it is a note, start it with #."] * (not more) + [DECIMAL_COMMAS, THOUSANDS] * (self._sep == ",")
        return ValueError(
            f"{self.title}: line {line} has {'more' if more else 'fewer'} fields than the {width} of the first: "
            f"{self._given.join(row)[:60]!r}. {' '.join(hints + [SPACES] * (self._sep == chr(9)))}"
        )

    def _parse(self, text: str, offset: int, columns: Sequence[int], numeric: Sequence[int]) -> list[pa.Array]:
        data, lines = self._encoded(text, self._start, offset), self._separated(text.removeprefix("\ufeff"))
        tidy = _single_spaced(lines) if self._sep == " " else lines
        found = tidy and self._by_arrow(tidy, data if tidy is text else tidy.encode(), columns, numeric)
        return found or self._by_line(lines, offset, columns)

    def batches(self, columns: Sequence[int], numeric: Sequence[int] = ()) -> Iterator[list[pa.Array]]:
        yield [pa.array([], pa.string())] * len(columns)
        pending, text = deque[Future](), ""
        with ThreadPoolExecutor(self._threads) as pool:
            for text, offset in self._blocks():
                pending.append(pool.submit(self._parse, text, offset, columns, numeric))
                if len(pending) > self._threads:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        for k in numeric if self._dialect.decimal is None else ():
            self._warn_of_points(k)
        if numeric and _TOTAL.match(last := text.rstrip(f" \r\n{self._sep}").rpartition("\n")[2].lstrip(self._sep)):
            warn(f"{self.title}: its last row, {last[:60]!r}, is read like the others. If it is a total, delete it.")

    def _warn_of_points(self, k: int) -> None:
        """Such as that of 1.118, if the column does not say what they are and the file may have decimal commas."""
        mark, marked = self.spelling(k).mark, [cell for cell in self._cells(k) if "." in cell or "," in cell]
        if (mark == "," or (not mark and self._sep == ";")) and marked and all(map(_OPEN.fullmatch, marked)):
            warn(
                f"{self.title}: the points in column {self.names[k]!r}, as in {marked[0]!r}, are read as "
                f"{'thousands separators' if mark else 'decimal points'}. To settle it, pass --decimal , or --decimal ."
            )

    def _uniform(self, cells: pa.Array, k: int) -> pa.Array:
        return pc.utf8_trim(cells, " ")

    def _types(self) -> list[pa.DataType]:
        """Numbers for the columns that lose nothing by it."""
        kinds: list[set] = [set() for _ in self.names]
        long = set[int]()
        for batch in self.batches(range(len(self.names))):
            for k in (k for k, found in enumerate(kinds) if pa.string() not in found):
                kinds[k].add(kind := self.spelling(k).exact_type(batch[k]))
                if kind == pa.int64() and pc.max(pc.binary_length(batch[k])).as_py() > 15:
                    long.add(k)
        # A float64 would round long whole numbers.
        return [
            pa.string() if k in long and pa.float64() in seen else common_type(seen) for k, seen in enumerate(kinds)
        ]

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        types = self._types() if typed else [pa.string()] * len(self.names)
        for batch in self.batches(range(len(self.names))):
            yield pa.record_batch(
                [self.spelling(k).as_type(batch[k], kind) for k, kind in enumerate(types)], self.names
            )
