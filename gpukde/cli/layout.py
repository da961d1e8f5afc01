"""Where the table lies in a text file: its separator, and which lines are titles, comments and the header."""

import csv
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, takewhile
from statistics import mode
from typing import NamedTuple

from gpukde.cli.sources import DECIMAL_COMMAS
from gpukde.cli.spellings import is_date, is_missing, is_value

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


def _is_datum(cell: str) -> bool:
    return is_value(cell) or (is_missing(cell) and bool(cell.strip()))


def _sample(lines: Iterable[str], sep: str) -> dict[int, list[str]]:
    rows: dict[int, list[str]] = {}
    with suppress(csv.Error):
        rows.update(split(lines, sep))
    return rows


def _score(lines: Sequence[str], sep: str) -> tuple[bool, int] | None:
    """If it splits most rows alike: whether a header matches them, and how much of them is numbers and dates."""
    rows = [row for row in _sample(lines, sep).values() if sep != " " or row[0] != "#"]
    valued = [row for row in rows if row[0][:2] != "# " and any(map(_is_datum, row))]
    width = mode(map(len, valued)) if valued else 1
    body = [row for row in valued if len(row) == width]
    if width == 1 or 2 * len(body) + 1 < sum(not is_marked(line) and any(map(str.isdigit, line)) for line in lines):
        return None
    headed = (first := rows.index(body[0])) > 0 and len(rows[first - 1]) == width
    return headed, sum(len(cell) + 1 for cell in chain(*body) if is_value(cell))


def _is_lone(lines: Sequence[str]) -> bool:
    """Whether lines such as 1,5 are one column with decimal commas, and not two of whole numbers."""
    rows = [line.strip() for line in lines if not is_missing(line)]
    head = list(takewhile(lambda row: not re.search(r"\d,|^-?\d", row), rows))
    if not all(found := [re.fullmatch(r"-?\d+(?:,(\d+))?(?:[eE][-+]?\d+)?", row) for row in rows[len(head) :]]):
        return False
    ends = [match[1] or "" for match in found if match]
    # Only months, days, minutes and the like are whole numbers with a zero in front.
    padded = any(re.match(r"0\d", end) for end in ends) and any(len(end) > 2 or end > "59" for end in ends)
    if padded and not head:
        raise ValueError(f"may be one column or two, as in {rows[0]!r}. {DECIMAL_COMMAS} For two, pass --sep ,")
    return bool(head) and "," not in head[-1] and (padded or "" in ends)


def find_separator(lines: Sequence[str], decimal: str | None) -> str:
    """The one with the best score. Spaces also stand within cells, so they count only with a header or pure numbers."""
    lines, plain = [line[:9999] for line in lines], [line for line in lines if line.strip() and not is_marked(line)]
    commas = any('",' in line or ',"' in line for line in plain) or not (decimal == "," if decimal else _is_lone(plain))
    scores = {sep: score for sep in "\t;|" + "," * commas + " " if (score := _score(lines, sep))}
    spaced, last = scores.pop(" ", None), (plain or lines)[-1]
    if spaced and "\t" not in scores and not any(headed for headed, _ in scores.values()):
        proven = (spaced[0] or not scores) and not is_value(last)
        scores |= {" ": spaced} if proven or all(map(is_value, _WORD.findall(last))) else {}
    usual = [sep for sep in "," * commas + ";\t|" if plain and sep in plain[0]] or ["," if commas else ";"]
    return max(scores, key=scores.__getitem__, default=usual[0])


class Layout(NamedTuple):
    """Rows of `width` cells from the line with index `start` on. The `numeric` columns hold numbers or dates."""

    width: int
    numeric: Sequence[int]
    # Those of them that have no date.
    undated: Container[int]
    start: int = 0
    names: list[str] | None = None
    # The first rows of the table, and those of a title.
    sample: Sequence[list[str]] = ()
    above: Sequence[list[str]] = ()

    def of(self, table: dict[int, list[str]], top: int, start: int, names: list[str] | None) -> "Layout":
        """With any header at the line `top`, and its first row at `start`."""
        sample = [row for index, row in table.items() if index >= start]
        above = [row for index, row in table.items() if index < top]
        names = names and [re.sub(r"^#\s+(?=\S+$)", "", names[0].strip()), *(name.strip() for name in names[1:])]
        width = len(names or sample[0])
        return Layout(width, [k for k in self.numeric if k < width], self.undated, start, names, sample, above)

    def is_full(self, row: list[str]) -> bool:
        """Unlike a title, which is short, or padded with separators as a spreadsheet saves it."""
        return len(row) == self.width and (any(row[1:]) or not any(self.numeric))

    def is_word(self, row: list[str], k: int) -> bool:
        """A date is one too, if it stands over numbers."""
        cell = row[k]
        if is_value(cell):
            return k in self.undated and is_date(cell)
        return not (is_missing(cell.strip(" -?")) or _ERROR.match(cell))

    def tally(self, row: list[str]) -> tuple[int, int]:
        """How many words and how many values it has where the table has values."""
        if len(row) != self.width or not self.numeric:
            return sum(self.is_word(row, k) for k in range(len(row))), 0
        words = {k for k in self.numeric if self.is_word(row, k)}
        return len(words), sum(is_value(row[k]) for k in self.numeric if k not in words)

    def resembles(self, row: list[str]) -> bool:
        """Whether it is like a row of the table after its first cell."""
        return len(row) == self.width and any(_is_datum(row[k]) for k in self.numeric if k)

    def is_comment(self, row: list[str]) -> bool:
        if not is_marked(row[0]):
            return False
        # Without a space after it, the mark may be a part of the first cell.
        if not re.match(r"\s*#\S", row[0]):
            return 0 in self.numeric or not self.resembles(row)
        label = 0 not in self.numeric or is_value(row[0].lstrip(" #"))
        return not (self.resembles(row) or (label and len(row) == self.width))


def _columns(rows: Iterable[list[str]]) -> Layout:
    """As most of the rows that hold values have them."""
    valued = [row for row in rows if any(map(is_value, row))]
    valued = [row for row in valued if not is_marked(row[0])] or valued
    width = mode(map(len, valued)) if valued else 0
    columns = zip(*(row for row in valued if len(row) == width), strict=True)
    filled = [[cell for cell in column if not is_missing(cell)] for column in columns]
    numeric = [k for k, cells in enumerate(filled) if 2 * sum(map(is_value, cells)) >= len(cells) > 0]
    return Layout(width, numeric, {k for k in numeric if not is_date(filled[k][-1])})


def _noted(lines: Sequence[str], sep: str, width: int) -> list[str] | None:
    """The names in the last of these lines, if it is a comment that has one for each column."""
    note = next((line.strip(" \r\n") for line in reversed(lines) if line.strip()), "")
    sep = sep if width > 1 else " "
    names = _sample([note.lstrip("# \t") if sep == " " else note], sep).get(0, [])
    return names if is_marked(note.lstrip('"')) and len(names) == width else None


def _header(layout: Layout, table: dict[int, list[str]], gaps: Sequence[int]) -> int | None:
    """The line with the most names over the numbers. Of two it is the first, unless an empty line is between them."""
    ranks = {}
    for index, row in table.items():
        (words, values), named = layout.tally(row), [k for k in range(len(row)) if layout.is_word(row, k)]
        # A title may hold a number, but then it is short or padded.
        if not named or (not words and row[layout.numeric[-1]].strip()):
            break
        if words and layout.is_full(row):
            ranks[index] = not values, sum(map(bool, named)), sum(gap < index for gap in gaps)
    return max(ranks, key=ranks.__getitem__, default=None)


def find_layout(lines: Sequence[str], sep: str, header: bool | None, titled: bool) -> Layout:
    """From a file's first lines. Only if it may be `titled` are any but comments skipped above the header."""
    rows = _sample(lines, sep)
    width = (layout := _columns(rows.values())).width
    table = {index: row for index, row in rows.items() if not layout.is_comment(row)}
    if not table:
        raise ValueError("is empty." if not rows else "starts with nothing but comments. Pass --skip.")
    gaps = [index for index, line in enumerate(lines) if not line.strip(f'" \t\r\n{sep}')]
    if (top := _header(layout, table, gaps) if layout.numeric else min(table)) is None:
        top = next((k for k, row in table.items() if layout.is_full(row) or not layout.tally(row)[0]), min(table))
        if noted := _noted(lines[:top], sep, len(table[top])):
            return layout.of(table, top, top, noted)
        # A short line above is R's header, or shows that the rows are split wrongly, unless it is plainly a title.
        last = max((index for index in table if index < top and len(table[index]) != width), default=top)
        top = top if header and (top - 1 in gaps or len(table[last]) == 1 < width - 1) else last
    top = top if titled and header is not False else min(table)
    first, sample = [cell.strip() for cell in table[top]], [row for index, row in table.items() if index > top]
    words, values = layout.tally(first)
    # Numbers that count up from 0 are pandas's names, and others may be years.
    tops = [first[k] for k in layout.numeric if values and first[k]]
    origin = len(tops) > 1 and re.fullmatch(r"0|(18|19|20)\d\d", tops[0])
    counted = origin and tops == [str(int(tops[0]) + k) for k in range(len(tops))]
    if header is None and ((words and values) or (counted and (not first[0] or re.search(r"\d[.,]\d", str(sample))))):
        raise ValueError(
            f"starts with {first[:30]}, which may be names or data. Pass --header, --no-header, or for a title --skip."
        )
    if not (words if header is None else header):
        return layout.of(table, top, top, None)
    if len(first) == width - 1:
        # R leaves its row names out of the header.
        numbered = [row[0] for row in sample] == [str(k + 1) for k in range(max(len(sample), 3))]
        worded = sep == " " and (width > 2 or 0 not in layout.numeric or '"' in lines[top])
        first = ["", *first] if numbered or worded else first + [""] * all(row[-1] == "" for row in sample)
    # A name may go on over several lines.
    return layout.of(table, top, top + len(re.split(r"\r\n?|\n", sep.join(table[top]))), first)
