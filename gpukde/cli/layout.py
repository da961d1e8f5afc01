"""Where the table lies in a text file: its separator, and which lines are titles, comments and the header."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from statistics import multimode
from typing import NamedTuple

from gpukde.backend.notices import warn
from gpukde.cli.cells import split
from gpukde.cli.spellings import BLANK, DATE, ERROR, NUMBER, WORD, kind

# The mark of a comment, and one that stands apart from what follows.
COMMENT, _APART = re.compile(rf"\s*(?!{ERROR})#"), re.compile(r"\s*#(\s|$)")
_WHICH_ROW = "Pass --header, --no-header, or for a title --skip."
_WHICH_WIDTH = "For one with decimal commas, pass --decimal , and for two, --sep ,"


class Row(NamedTuple):
    """It starts at that `line`, after so many `gaps` of empty lines. `kinds` has a letter for each cell."""

    line: int
    gaps: int
    cells: list[str]
    kinds: str

    @property
    def height(self) -> int:
        return 1 + "".join(self.cells).count("\n")


def _holds_data(row: Row) -> bool:
    return any(cell.strip() and own != WORD for cell, own in zip(row.cells, row.kinds, strict=True))


class Layout:
    """The `rows` that a separator makes of a file's first lines. `numeric` has the kind of each column of values."""

    def __init__(self, lines: Sequence[str], sep: str) -> None:
        self.lines, self.sep, self.rows = lines, sep, list[Row]()
        with suppress(csv.Error):
            for line, cells in split(lines, sep):
                self.rows.append(Row(line, line - len(self.rows), cells, "".join(map(kind, cells))))
        plain = [row for row in self.rows if not COMMENT.match(row.cells[0])]
        if not any(row.kinds.strip(WORD + BLANK) for row in plain):
            plain = [row for row in self.rows if sep != " " or not _APART.match(row.cells[0])]
        likely = [row for row in plain if _holds_data(row) or re.search(r"\d", lines[row.line])] or plain
        self.width = max(multimode(len(row.cells) for row in likely), default=0)
        self.body = [row for row in likely if len(row.cells) == self.width and _holds_data(row)]
        valued = (row.kinds for row in self.body if row.kinds.strip(WORD + BLANK))
        columns = ("".join(kinds).replace(BLANK, "") for kinds in zip(*valued, strict=True))
        self.numeric = {k: kinds[-1] for k, kinds in enumerate(columns) if 2 * kinds.count(WORD) <= len(kinds) > 0}

    def _above(self, row: Row) -> Row:
        return max((other for other in self.rows if other < row), default=Row(-1, 0, [""], ""))

    def merit(self) -> tuple[int, bool, int]:
        """How many lines agree, with their header; whether the separator is to be trusted; and how much is values."""
        above = [row for row in self.rows if self.body and row < self.body[0]]
        tops = above[-1:] + [row for row in above if not COMMENT.match(row.cells[0])][-1:]
        headed = any(len(row.cells) == self.width for row in tops)
        # Spaces also stand within cells. They beat another separator only by a header, or by leaving only values.
        trusted = bool(self.body) and (self.sep != " " or (not headed and len(self.numeric) == self.width))
        values = (row.cells[k] for row in self.body for k in self.numeric if row.kinds[k] != WORD)
        return sum(row.height for row in self.body) + headed, trusted, sum(len(cell) + 1 for cell in values)

    def fits(self, cells: list[str]) -> bool:
        """Whether all but the first are like a row of the table."""
        return len(cells) == self.width and any(cells[k].strip() and kind(cells[k]) != WORD for k in self.numeric if k)

    def is_comment(self, cells: list[str]) -> bool:
        """A row that fits the table is none, if the mark may belong to its first cell."""
        if not COMMENT.match(cells[0]):
            return False
        if _APART.match(cells[0]):
            return 0 in self.numeric or self.sep == " " or not self.fits(cells)
        label = 0 not in self.numeric or kind(cells[0].lstrip(" #")) == NUMBER
        return not (self.fits(cells) or (label and len(cells) == self.width))

    def _tops(self, row: Row) -> str:
        """The kinds of its cells over the values, or of all if it is ragged. A date over numbers is a name."""
        if len(row.cells) != self.width or not self.numeric:
            return row.kinds
        return "".join(row.kinds[k].replace(DATE, DATE if own == DATE else WORD) for k, own in self.numeric.items())

    def _after_title(self, table: list[Row], header: bool | None) -> Row:
        """The header, or else the first row of data. A title is short, or padded with separators."""
        last = max(self.numeric)
        full = [row for row in table if len(row.cells) == self.width and (any(row.cells[1:]) or not last)]
        first = next((row for row in table if row in full or WORD not in self._tops(row)), table[0])
        opening = takewhile(lambda row: WORD in self._tops(row) or (WORD in row.kinds and not row.cells[last]), full)
        if WORD in first.kinds + self._tops(first) and (named := [row for row in opening if WORD in self._tops(row)]):
            return max(named, key=lambda row: (NUMBER not in self._tops(row), row.kinds[1:].count(WORD), row.gaps))
        # A ragged line above is R's header, or shows that the rows are split wrongly, unless it is plainly a title.
        above = self._above(first)
        titled = header and (above.gaps < first.gaps or len(above.cells) == 1 < self.width - 1)
        return above if above in table and len(above.cells) != self.width and not titled else first

    def _counts_up(self, cells: list[str]) -> bool:
        """Whether they may be years, or the names that pandas makes up."""
        tops = [cells[k] for k in self.numeric if cells[k]]
        start = len(tops) > 1 and re.fullmatch(r"0|(18|19|20)\d\d", tops[0])
        unlike = not cells[0] or any(re.search(r"\d[.,]\d", cell) for row in self.body for cell in row.cells)
        return bool(start and unlike) and tops == [str(int(tops[0]) + k) for k in range(len(tops))]

    def find_header(self, header: bool | None, titled: bool) -> tuple[list[Row], list[str] | None, int]:
        """The rows of any title, the names, and the line where data start. The width becomes that of the names."""
        if not (table := [row for row in self.rows if not self.is_comment(row.cells)]):
            raise ValueError("starts with nothing but comments. Pass --skip." if self.rows else "is empty.")
        top = self._after_title(table, header) if titled and self.numeric and header is not False else table[0]
        (_, *data), names, start = table[table.index(top) :], None, top.line
        tops, note, whole = self._tops(top), self._above(top), self.body and len(top.cells) == self.width
        words = [cell for _, cells in split([self.lines[note.line].lstrip("# \t")], " ") for cell in cells]
        noted = words if self.sep == " " or self.width == 1 else note.cells
        if WORD not in tops and header is not False and COMMENT.match(note.cells[0]) and len(noted) == len(top.cells):
            names = noted
        elif header is None and whole and ((WORD in tops and tops.strip(WORD + BLANK)) or self._counts_up(top.cells)):
            raise ValueError(f"starts with {top.cells[:30]}, which may be names or data. {_WHICH_ROW}")
        elif WORD in tops if header is None else header:
            names, start = top.cells, start + top.height
        if names and len(names) == self.width - 1:
            # R leaves its row names out of the header.
            numbered = [row.cells[0] for row in data] == [str(k + 1) for k in range(max(len(data), 3))]
            spaced = self.sep == " " and (self.width > 2 or 0 not in self.numeric or '"' in self.lines[top.line])
            names = ["", *names] if numbered or spaced else names + [""] * all(not row.cells[-1] for row in data)
        self.width = len(names or top.cells)
        self.numeric = {k: own for k, own in self.numeric.items() if k < self.width}
        names = names and [re.sub(r"^#\s+(?=\S+$)", "", name.strip()) for name in names]
        return table[: table.index(top)], names, start


def _is_one_column(lines: Sequence[str], title: str) -> bool:
    """Whether lines such as 1,5 are numbers with decimal commas. Only one name above them makes them so."""
    head = ["#", *takewhile(lambda line: not re.search(r"\d,|^-?\d", line), lines)]
    rows = [line.strip() for line in lines[len(head) - 1 :] if kind(line) != BLANK and not COMMENT.match(line)]
    if "," in head[-1] or not rows or not all(re.fullmatch(r"-?\d+(,\d+)?([eE][-+]?\d+)?", row) for row in rows):
        return False
    ends, named = [row.partition(",")[2] for row in rows], not COMMENT.match(head[-1])
    # Only months, days, minutes and the like are whole numbers with a zero in front.
    padded = any(re.match(r"0\d", end) for end in ends) and any(len(end) > 2 or end > "59" for end in ends)
    if padded and not named:
        raise ValueError(f"may be one column or two, as in {rows[0]!r}. {_WHICH_WIDTH}")
    if all(ends) and not padded:
        warn(f"{title}: rows such as {rows[0]!r} are read as {'one column' if named else 'two'}. {_WHICH_WIDTH}")
    return named


def best_layout(lines: Sequence[str], decimal: str | None, title: str) -> Layout:
    """That of the separator with the most merit."""
    filled = [line for line in lines if line.strip()]
    plain = [line for line in filled if not COMMENT.match(line)] or filled or [""]
    commas = re.search('",|,"', "".join(plain)) or not (decimal == "," if decimal else _is_one_column(filled, title))
    seps = [sep for sep in "\t;|, " if any(sep in line for line in filled) and (commas or sep != ",")]
    wide = {sep: layout for sep in seps if (layout := Layout(lines, sep)).width > 1}
    if " " in wide:
        # Spaces may pad another separator, or stand within one value, such as a date.
        last = next((line for line in reversed(plain) if kind(line) != BLANK), plain[-1])
        pads = re.fullmatch(r"\s*(\S+[,;|] +)+\S+\s*", last) and len(wide) > 1
        if pads or "\t" in wide or (kind(last) != WORD and len(wide[" "].numeric) < wide[" "].width):
            del wide[" "]
    usual = next((sep for sep in seps if sep != " " and sep in plain[0]), "," if commas else ";")
    return max(wide.values(), key=Layout.merit) if wide else Layout(lines, usual)
