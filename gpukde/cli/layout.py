"""Where the table lies in a text file: its separator, and which lines are titles, comments and the header."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from statistics import mode
from typing import NamedTuple

from gpukde.cli.spellings import is_missing, is_value

_WORD = re.compile(r'"[^"]*"(?!\S)|[^ \t\r\n]+')
# A spreadsheet's error, such as #N/A or #DIV/0!, is a cell and not a comment.
_ERROR = re.compile(r"#(N/A|[A-Z0/]+[!?])")


def split(lines: Iterable[str], sep: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the index of its first line. A `csv.Error` holds that index."""
    for index, line in (numbered := enumerate(lines)):
        if sep == " ":
            cells = [word.strip('"') for word in _WORD.findall(line)]
        elif '"' not in line:
            cells = line.rstrip("\r\n").split(sep)
        else:
            padded = f'{sep} "' in line
            cells = next(csv.reader([line], delimiter=sep, skipinitialspace=padded))
            if cells[-1].endswith(("\r", "\n")) and not line.startswith("# "):
                following = chain([line], (later for _, later in numbered))
                try:
                    cells = next(csv.reader(following, delimiter=sep, skipinitialspace=padded, strict=True))
                except csv.Error:
                    raise csv.Error(index) from None
        if any(map(str.strip, cells)):
            yield index, cells


def is_marked(text: str) -> bool:
    return text.lstrip().startswith("#") and not _ERROR.match(text.lstrip())


def _sample(lines: Iterable[str], sep: str) -> dict[int, list[str]]:
    rows: dict[int, list[str]] = {}
    with suppress(csv.Error):
        rows.update(split(lines, sep))
    return rows


def find_separator(lines: Sequence[str], decimal: str | None) -> str:
    """Of those that split most rows, the one that sets the most numbers and dates apart."""
    lines = [line for line in lines if not is_marked(line)][1:] or lines
    lines = [line[:9999] for line in lines if re.search(r"\d", line)] or lines
    tables = {sep: list(_sample(lines, sep).values()) for sep in "\t;|, "}
    spaced = all(len(row) > 1 and all(map(is_value, row)) for row in tables[" "])
    if spaced or (decimal == "," and not any('",' in line or ',"' in line for line in lines)):
        del tables[","]
    seps = [sep for sep, rows in tables.items() if 2 * sum(len(row) > 1 for row in rows) >= max(len(rows), 1)]
    if seps == [" "] and (spaced or not all(map(is_value, lines))):
        return " "
    covered = {sep: sum(len(cell) + 1 for cell in chain(*tables[sep]) if is_value(cell)) for sep in seps if sep != " "}
    return max(covered, key=covered.__getitem__, default=";" if decimal == "," else ",")


class Layout(NamedTuple):
    """Rows of `width` cells from the line with index `start` on. The `numeric` columns hold numbers or dates."""

    width: int
    numeric: Sequence[int]
    start: int = 0
    names: list[str] | None = None
    # The first rows of the table, and those of a title.
    sample: Sequence[list[str]] = ()
    above: Sequence[list[str]] = ()

    def fits(self, row: list[str], first: int = 0) -> bool:
        """Whether it has values where the table does, from the column `first` on."""
        cells = [row[k] for k in self.numeric if k >= first] if len(row) == self.width else []
        return any(map(is_value, cells)) and all(is_value(cell) or is_missing(cell) for cell in cells)

    def is_comment(self, row: list[str]) -> bool:
        if not is_marked(row[0]):
            return False
        label = re.match(r"\s*#[-\d.]+$" if 0 in self.numeric else r"\s*#\S", row[0])
        return not (self.fits(row, 1) or (label and len(row) == self.width))


def find_layout(lines: Sequence[str], sep: str, header: bool | None, titled: bool) -> Layout:
    """From a file's first lines. Only if it may be `titled` are any but comments skipped above the header."""
    rows = _sample(lines, sep)
    valued = [row for row in rows.values() if any(map(is_value, row))]
    valued = [row for row in valued if not is_marked(row[0])] or [row for row in valued if row[0][:2] != "# "]
    width = mode(map(len, valued)) if valued else 0
    columns = zip(*(row for row in valued if len(row) == width), strict=True)
    filled = [[cell for cell in column if not is_missing(cell)] for column in columns]
    layout = Layout(width, [k for k, cells in enumerate(filled) if 2 * sum(map(is_value, cells)) >= len(cells) > 0])
    table = {index: row for index, row in rows.items() if not layout.is_comment(row)}
    if not table:
        raise ValueError("is empty." if not rows else "starts with nothing but comments. Pass --skip.")

    def words(index: int) -> int:
        return sum(not (is_value(cell) or is_missing(cell) or _ERROR.match(cell)) for cell in table[index])

    above, top = list(takewhile(lambda index: words(index) and not layout.fits(table[index]), table)), min(table)
    if named := bool(above) and header is not False:
        # The header has the most names. Of two such lines it is the first, unless an empty line is between them.
        gaps = [index for index in range(above[-1]) if index not in rows]
        ranks = {k: (len(table[k]) == width, words(k), sum(gap < k for gap in gaps)) for k in above}
        top = max(ranks, key=ranks.__getitem__) if titled else top
    first, sample = [cell.strip() for cell in table[top]], [row for index, row in table.items() if index > top]
    comments = [line.strip().lstrip("# \t") for line in lines[:top] if line.strip()]
    noted = next(iter(_sample(comments[-1:], sep).values()), [])
    headless = Layout(len(first), [k for k in layout.numeric if k < len(first)], top, None, [first, *sample])
    if not named and len(noted) == len(first):
        return headless._replace(names=[name.strip() for name in noted])
    tops = [first[k] for k in layout.numeric] if len(first) == width else []
    mixed = named and (any(map(is_value, tops)) or ("" in tops[1:] and words(top) == 1))
    counted = len(tops := list(filter(None, tops))) > 1 and tops == list(map(str, range(len(tops))))
    if header is None and (mixed or (counted and (not first[0] or re.search(r"\d[.,]\d", str(sample))))):
        raise ValueError(
            f"starts with {first[:30]}, which may be names or data. Pass --header, --no-header, or for a title --skip."
        )
    if not (named or header):
        return headless
    if len(first) == width - 1:
        # R leaves its row names out of the header.
        numbered = [row[0] for row in sample] == [str(k + 1) for k in range(max(len(sample), 3))]
        worded = sep == " " and (width > 2 or 0 not in layout.numeric or '"' in lines[top])
        first = ["", *first] if numbered or worded else first + [""] * all(row[-1] == "" for row in sample)
    first[0] = re.sub(r"^# (?=\S+$)", "", first[0])
    numeric = [k for k in layout.numeric if k < len(first)]
    return Layout(len(first), numeric, top + 1, first, sample, [table[k] for k in above if k < top])
