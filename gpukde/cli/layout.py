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


def _score(lines: Sequence[str], sep: str) -> tuple[bool, int] | None:
    """If it splits most rows alike: whether a header matches them, and how much of them is numbers and dates."""
    rows = [row for row in _sample(lines, sep).values() if row[0][:2] not in ("#", "# ")]
    valued = [k for k, row in enumerate(rows) if any(map(is_value, row))]
    width = mode([len(rows[k]) for k in valued] or [1])
    body = [rows[k] for k in valued if len(rows[k]) == width]
    if width == 1 or 2 * len(body) + 1 < sum(not is_marked(line) and any(map(str.isdigit, line)) for line in lines):
        return None
    headed = (first := rows.index(body[0])) > 0 and len(rows[first - 1]) == width
    return headed, sum(len(cell) + 1 for cell in chain(*body) if is_value(cell))


def find_separator(lines: Sequence[str], decimal: str | None) -> str:
    """The one with the best score. Spaces also stand within cells, so they count only with a header or pure numbers."""
    lines, plain = [line[:9999] for line in lines], [line for line in lines if line.strip() and not is_marked(line)]
    commas = decimal != "," or any('",' in line or ',"' in line for line in plain)
    scores = {sep: score for sep in "\t;|" + "," * commas + " " if (score := _score(lines, sep))}
    last, unproven = (plain or lines)[-1], len(scores) > 1 and not scores.get(" ", [False])[0]
    if "\t" in scores or ((unproven or is_value(last)) and not all(map(is_value, _WORD.findall(last)))):
        scores.pop(" ", None)
    usual = [sep for sep in "," * commas + ";\t" if plain and sep in plain[0]] or ["," if commas else ";"]
    return max(scores, key=scores.__getitem__, default=usual[0])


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

    def of(self, table: dict[int, list[str]], start: int, names: list[str] | None) -> "Layout":
        """With its first row at `start`, below any header."""
        sample = [row for index, row in table.items() if index >= start]
        width, names = len(names or sample[0]), names and [name.strip() for name in names]
        above = [row for index, row in table.items() if index < start]
        return Layout(width, [k for k in self.numeric if k < width], start, names, sample, above)

    def is_comment(self, row: list[str]) -> bool:
        if not is_marked(row[0]):
            return False
        # Without a space after it, the mark may be a part of the first cell.
        if not re.match(r"\s*#\S", row[0]):
            return 0 in self.numeric or not self.fits(row, 1)
        label = 0 not in self.numeric or is_value(row[0].lstrip(" #"))
        return not (self.fits(row, 1) or (label and len(row) == self.width))


def _columns(rows: Iterable[list[str]]) -> Layout:
    """As most of the rows that hold values have them."""
    valued = [row for row in rows if any(map(is_value, row))]
    valued = [row for row in valued if not is_marked(row[0])] or valued
    width = mode(map(len, valued)) if valued else 0
    columns = zip(*(row for row in valued if len(row) == width), strict=True)
    filled = [[cell for cell in column if not is_missing(cell)] for column in columns]
    return Layout(width, [k for k, cells in enumerate(filled) if 2 * sum(map(is_value, cells)) >= len(cells) > 0])


def find_layout(lines: Sequence[str], sep: str, header: bool | None, titled: bool) -> Layout:
    """From a file's first lines. Only if it may be `titled` are any but comments skipped above the header."""
    rows = _sample(lines, sep)
    width = (layout := _columns(rows.values())).width
    table = {index: row for index, row in rows.items() if not layout.is_comment(row)}
    if not table:
        raise ValueError("is empty." if not rows else "starts with nothing but comments. Pass --skip.")

    def words(index: int) -> int:
        return sum(not (is_value(cell) or is_missing(cell) or _ERROR.match(cell)) for cell in table[index])

    above = list(takewhile(lambda index: words(index) and not layout.fits(table[index]), table))
    body = list(table)[len(above) :]
    # A title may be padded with separators, as a spreadsheet saves it.
    padded = [k for k in above if titled and table[k][0] and not any(table[k][1:]) and len(table[k]) == width]
    heads = [k for k in above if k not in padded or not any(layout.numeric)] if header is None else above
    # The last comment above the table is its header if it has a name for each column, and no other line does.
    note = next((line for line in reversed(lines[: min(body, default=0)]) if line.strip()), "")
    noted = next(iter(_sample([note.strip().lstrip("# \t")] * is_marked(note), sep).values()), [])
    if body and len(noted) == len(table[body[0]]) and all(len(table[k]) != len(noted) for k in heads):
        return layout.of(table, body[0], noted)
    # The header has the most names. Of two such lines it is the first, unless an empty line is between them.
    gaps = [index for index in range(max(above, default=0)) if index not in rows]
    ranks = {k: (len(table[k]) == width, words(k), sum(gap < k for gap in gaps)) for k in heads}
    best = max(ranks, key=ranks.__getitem__, default=min(body or table))
    top = best if titled and header is not False else min(table)
    first, sample = [cell.strip() for cell in table[top]], [row for index, row in table.items() if index > top]
    tops, named = [first[k] for k in layout.numeric] if len(first) == width else [], top in above
    mixed = named and any(map(is_value, tops))
    counted = len(tops := list(filter(None, tops))) > 1 and tops == list(map(str, range(len(tops))))
    if header is None and (mixed or (counted and (not first[0] or re.search(r"\d[.,]\d", str(sample))))):
        raise ValueError(
            f"starts with {first[:30]}, which may be names or data. Pass --header, --no-header, or for a title --skip."
        )
    if not (named if header is None else header):
        return layout.of(table, top, None)
    if len(first) == width - 1:
        # R leaves its row names out of the header.
        numbered = [row[0] for row in sample] == [str(k + 1) for k in range(max(len(sample), 3))]
        worded = sep == " " and (width > 2 or 0 not in layout.numeric or '"' in lines[top])
        first = ["", *first] if numbered or worded else first + [""] * all(row[-1] == "" for row in sample)
    first[0] = re.sub(r"^# (?=\S+$)", "", first[0])
    return layout.of({k: row for k, row in table.items() if k != top}, top + 1, first)
