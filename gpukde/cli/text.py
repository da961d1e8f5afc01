"""Text files as tables, read in blocks of whole lines."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

from gpukde.backend.notices import warn
from gpukde.cli.cells import plain_columns, split
from gpukde.cli.layout import COMMENT, Layout, best_layout
from gpukde.cli.sources import DECIMAL_COMMAS, SPACES, THOUSANDS, Dialect, Source, default_names
from gpukde.cli.spellings import BLANK, DATE, NUMBER, WORD, kind, marks_shown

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
        lines.append(line.removeprefix("\ufeff"))
        if line.strip() and not COMMENT.match(line):
            rows, size = rows + 1, size + len(line)
        if rows == _SAMPLE or (size > _BLOCK and rows > 3):
            break
    return lines


class TextFile(Source):
    def __init__(self, path: Path, title: str, dialect: Dialect, threads: int) -> None:
        self._path, self.title, self._dialect, self._threads = path, title, dialect, min(threads, _MOST_THREADS)
        csv.field_size_limit(1 << 30)
        with self._opened(skip := dialect.skip or 0) as file:
            lines = _head(file) or [""]
        # Excel takes the separator from such a first line.
        if told := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE):
            lines[0] = "\n"
        self._given = sep = dialect.sep or (told[1] if told else "")
        try:
            self._layout = layout = (
                Layout(list(map(self._separated, lines)), self._separated(sep))
                if sep
                else best_layout(lines, dialect.decimal, title)
            )
            above, names, start = layout.find_header(dialect.header, dialect.skip is None)
        except ValueError as error:
            raise ValueError(f"{title} {error}" + f" {SPACES}" * ("\t" in lines[-1])) from None
        for row in [row for row in above if row.kinds.strip(WORD + BLANK) or row.kinds == WORD * layout.width][-1:]:
            warn(f"{title}: lines such as {row.cells} are taken for a title. To say where it ends, pass --skip.")
        self._sep, self._start = layout.sep, skip + start
        rows = (row.cells for row in layout.rows if row.line >= start and len(row.cells) == layout.width)
        self._sample = [row for row in rows if not layout.is_comment(row)]
        marks = marks_shown(islice((cell for row in self._sample for cell in row), 2000))
        # Other columns are no clue where the separator speaks against them.
        mark = marks.pop() if len(marks) == 1 and (self._sep, *marks) not in ((";", "."), (",", ",")) else ""
        super().__init__(title, names or default_names(layout.width), names is not None, dialect, mark)
        unnamed = (k for k in range(layout.width) if not (names and names[k]))
        self.blank = [k for k in unnamed if not any(row[k].strip() for row in self._sample)]

    @contextmanager
    def _opened(self, skip: int) -> Iterator[TextIO]:
        try:
            with open(self._path, encoding=self._dialect.encoding) as file:
                deque(islice(file, skip), 0)
                yield file
        except UnicodeError as error:
            at = getattr(error, "start", 0)
            raise ValueError(
                f"{self.title} is not {self._dialect.encoding.upper()} text, as in "
                f"{getattr(error, 'object', b'')[max(at - 20, 0) : at + 20]!r}. "
                "Pass its --encoding, such as cp1252 or utf-16. If it is compressed, unpack it."
            ) from None

    def _separated(self, text: str) -> str:
        if len(self._given.encode()) < 2:
            return text
        return re.sub(f'("[^"]*")|{re.escape(self._given)}', lambda found: found[1] or _STAND_IN, text)

    def check_position(self, k: int) -> None:
        if self._given or self._sep != "\t":
            return
        # A cell with several words may be several cells, unless its column has a one-word name.
        for j in (j for j in range(k + 1) if not self.is_named or len(self.names[j].split()) != 1):
            for cell in (row[j] for row in self._sample):
                kinds = "".join(map(kind, cell.split()))
                if len(kinds) > 1 and NUMBER in kinds and kind(cell) != DATE and (j < k or WORD not in kinds):
                    raise ValueError(
                        f"{self.title} has both spaces and tabs, as in {cell[:60]!r}, so it is not clear "
                        f"which column is number {k + 1}. {SPACES} Or else pass --sep tab."
                    )

    def _blocks(self) -> Iterator[str]:
        with self._opened(self._start) as file:
            while text := file.read(max(_BLOCK, 100 * len(self.names))) + file.readline():
                # A quoted cell may go on over several lines. A stray quote, as in 5", is never closed.
                parts, quotes = [text], text.count('"') if '"' in text else 0
                while quotes % 2 and len(parts) < 10_000 and (line := file.readline()):
                    parts.append(line)
                    quotes += line.count('"')
                yield self._separated("".join(parts).removeprefix("\ufeff"))

    def _bad_line(self, block: int, index: int, fault: str) -> ValueError:
        line = self._start + sum(text.count("\n") for text in islice(self._blocks(), block)) + index + 1
        return ValueError(f"{self.title}: line {line} {fault}")

    def _ragged(self, row: list[str]) -> str:
        more = len(row) > (width := len(self.names))
        hints = ["For a title, pass --skip.", "For R's row names, save with row.names = FALSE."] if more else []
        hints += ["If it is a note, start it with #."] * (not more) + [DECIMAL_COMMAS, THOUSANDS] * (self._sep == ",")
        hints += [SPACES] * (self._sep == "\t")
        shown = (self._given or self._sep).join(row)[:60]
        return f"has {'more' if more else 'fewer'} fields than the {width} of the first: {shown!r}. {' '.join(hints)}"

    def _rows(self, block: int, text: str) -> Iterator[list[str]]:
        """Those of any block, without its comments and empty rows."""
        try:
            for index, row in split(io.StringIO(text), self._sep):
                if "#" not in row[0] or not self._layout.is_comment(row):
                    if len(row) != len(self.names):
                        raise self._bad_line(block, index, self._ragged(row))
                    yield row
                elif self._layout.fits(row):
                    warn(f"{self.title}: rows that start with '# ' are left out. If they are data, delete the mark.")
        except csv.Error as error:
            raise self._bad_line(block, error.args[0], "opens a quote that is not closed where a cell ends.") from None

    def _parse(self, block: int, text: str, columns: Sequence[int], numeric: Sequence[int]) -> list[pa.Array]:
        marks = {k: self.spelling(k).mark or "." for k in numeric if not self.spelling(k).order}
        mark, as_text = next(iter(marks.values()), "."), dict.fromkeys(columns, pa.string())
        as_numbers = as_text | {k: pa.float64() for k in marks if marks[k] == mark}
        for types in (as_numbers, as_text)[not marks :]:
            if found := plain_columns(text, self._sep, len(self.names), types, mark):
                return list(map(dict(zip(types, found, strict=True)).get, columns))
        rows = [[row[k] for k in columns] for row in self._rows(block, text)]
        return [pa.array([row[k] for row in rows], pa.string()) for k in range(len(columns))]

    def batches(self, columns: Sequence[int], numeric: Sequence[int] = ()) -> Iterator[list[pa.Array]]:
        yield [pa.array([], pa.string())] * len(columns)
        pending, text = deque[Future](), ""
        with ThreadPoolExecutor(self._threads) as pool:
            for block, text in enumerate(self._blocks()):
                pending.append(pool.submit(self._parse, block, text, columns, numeric))
                if len(pending) > self._threads:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
        for k in numeric if self._dialect.decimal is None else ():
            self._warn_of_points(k)
        if numeric and _TOTAL.match(last := text.rstrip(f" \n{self._sep}").rpartition("\n")[2].lstrip(self._sep)):
            warn(f"{self.title}: its last row, {last[:60]!r}, is read like the others. If it is a total, delete it.")

    def _warn_of_points(self, k: int) -> None:
        """Such as that of 1.118, if the column does not say what they are and the file may have decimal commas."""
        mark, marked = self.spelling(k).mark, [row[k] for row in self._sample if re.search("[.,]", row[k])]
        if (mark == "," or (not mark and self._sep == ";")) and marked and all(map(_OPEN.fullmatch, marked)):
            warn(
                f"{self.title}: the points in column {self.names[k]!r}, as in {marked[0]!r}, are read as "
                f"{'thousands separators' if mark else 'decimal points'}. To settle it, pass --decimal , or --decimal ."
            )

    def _uniform(self, cells: pa.Array, k: int) -> pa.Array:
        return pc.utf8_trim(cells, " ")

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        # For each column that is not empty, the types of numbers that would lose nothing of it.
        columns, exact = range(len(self.names)), dict[int, list[pa.DataType]]()
        for batch in self.batches(columns) if typed else ():
            for k, cells in enumerate(batch):
                if len(cells := cells.filter(pc.invert(pc.is_in(cells, pa.array(["", "NA"]))))):
                    kinds = exact.get(k, (pa.int64(), pa.float64()))
                    exact[k] = [each for each in kinds if self.spelling(k).is_exact(cells, each)]
        types = [(exact.get(k) or [pa.string()])[0] for k in columns]
        for batch in self.batches(columns):
            yield pa.record_batch([self.spelling(k).as_type(batch[k], types[k]) for k in columns], self.names)
