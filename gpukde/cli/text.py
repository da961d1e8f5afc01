"""Text files as tables. DuckDB finds their separator and title, and what it might misread is refused."""

import csv
import glob
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from gpukde.cli.queries import Query, quoted
from gpukde.cli.sources import MISSING, default_names, is_number

# Text that a number would not give back: padding, a plus, a leading zero, or a long identifier.
_NOT_A_QUANTITY = quoted(r"^[\s+]|\s$|^-?(0\d|\d{16,}$)")
# The lines that are looked at to tell a header from data.
_SAMPLE = 100
_THOUSANDS = "If it has thousands separators, save it without them."
_DECIMAL_COMMAS = "For decimal commas, pass --decimal , and if need be --sep."
_SPACES = "If spaces and tabs both separate its columns, pass --sep space."
# Digits in groups, as in 1,118.5 or 1'118. Such a cell is no number, and no name either.
_GROUPED = r"[-+]?\d{1,3}([,.'\u2019\s]\d{2,3})*[,.'\u2019\s]\d{3}([,.]\d*)?"


class Dialect(NamedTuple):
    """What the user said of text files. None leaves it to DuckDB."""

    sep: str | None
    decimal: str
    skip: int | None
    header: bool | None
    encoding: str


class TextFile(Query):
    def __init__(self, path: Path, title: str, dialect: Dialect, threads: int) -> None:
        super().__init__(title, threads)
        self._dialect, self._decimal, self._hint = dialect, dialect.decimal, ""
        # The first column whose cells may be several, apart by spaces.
        self._crowded: tuple[int, str] | None = None
        # A comment character is never guessed, because a wrong guess would drop rows. Nor does the path mean anything.
        self._file = f"{quoted(glob.escape(str(path.absolute())))}, encoding = {quoted(dialect.encoding)}, comment = ''"
        self._file += ", compression = 'none', hive_partitioning = false"
        options = f"columns = {{'line': 'VARCHAR'}}, delim = {quoted(chr(1))}, quote = '', skip = {dialect.skip or 0}"
        self._lines = f"read_csv({self._file}, auto_detect = false, header = false, {options})"
        lines = [line or "" for (line,) in self._fetch(f"SELECT line FROM {self._lines} LIMIT {_SAMPLE}")]
        if not (filled := [line for line in lines if line.strip()]):
            raise ValueError(f"{title} is empty.")
        sep = dialect.sep
        if sep is None and dialect.decimal == ",":
            sep = next((own for own in ";\t|" if own in filled[-1]), "," if re.search('",|,"', filled[-1]) else " ")
        if sep == " " or not self._delimited(sep, lines):
            self._spaced(filled)

    def _is_value(self, cell: str | None) -> bool:
        text = (cell or "").strip()
        digits = all(map(is_number, text.replace(self._decimal, ".").split())) or bool(re.fullmatch(_GROUPED, text))
        return digits or text.upper().lstrip("+-") in (*MISSING, "NAN", "INF")

    def _has_header(self, rows: Sequence[Sequence[str | None]]) -> bool:
        """Whether the first row has names where the others have numbers."""
        if self._dialect.header is not None:
            return self._dialect.header
        first, others = [(cell or "").strip() for cell in rows[0]], rows[1:]
        columns = zip(first, *others, strict=False)
        tops = [top for top, *cells in columns if top and 2 * sum(map(self._is_value, cells)) >= len(cells)]
        values = list(map(self._is_value, tops))
        counted = len(tops) > 1 and tops == list(map(str, range(len(tops))))
        fractions = any(self._decimal in (cell or "") for row in others for cell in row)
        if (others and any(values) and not all(values)) or (counted and (fractions or not first[0])):
            raise ValueError(
                f"{self.title}: its first row, {first}, may be names or data. Pass --header or --no-header."
            )
        return not all(values) if tops else not all(map(self._is_value, first))

    def _name_columns(self, names: list[str] | None, count: int) -> None:
        self.is_named, self.names = names is not None, default_names(count) if names is None else names

    def _delimited(self, sep: str | None, lines: list[str]) -> bool:
        """Take DuckDB's view of the file, unless that is a single column."""
        given = {"delim": sep and quoted(sep), "skip": self._dialect.skip}
        told = "".join(f", {name} = {value}" for name, value in given.items() if value is not None)
        ((sep, skip, count),) = self._fetch(
            f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({self._file}{told})"
        )
        start, top = self._dialect.skip or 0, next(line for line in lines if line.strip())
        if count == 1:
            sep = next((own for own in ",;\t" if own in top and own != self._decimal and top[0] != "#"), None)
            if sep is None:
                return False
        assert sep is not None
        # What else gives rows of different lengths.
        self._hint = {"\t": f" {_SPACES}", ",": f" {_THOUSANDS}"}.get(sep, "")
        above = [row for row in csv.reader(lines[: skip - start], delimiter=sep[0]) if any(row)]
        if (
            count == 1
            or skip - start >= _SAMPLE
            or any(row[0][:1] != "#" and any(map(is_number, row)) for row in above)
        ):
            # The rows differ in length, or those taken for a title are data. Reading them all names the odd one.
            skip, count, above = start, len(next(csv.reader([top], delimiter=sep[0]))), []

        types = ", ".join(f"'c{k}': 'VARCHAR'" for k in range(count))
        options = f"""auto_detect = false, delim = {quoted(sep)}, quote = '"', escape = '"', columns = {{{types}}}"""
        reader = f"read_csv({self._file}, {options}, skip = {skip}"
        rows = self._fetch(f"SELECT * FROM {reader}, header = false) LIMIT {_SAMPLE}")
        if sep == "," and all(any(re.fullmatch(r"\d+[;\t]-?\d+", cell or "") for cell in row) for row in rows):
            raise ValueError(f"{self.title} has both commas and other separators. {_DECIMAL_COMMAS}")
        header = self._has_header(rows)
        names = [(cell or "").strip() for cell in rows[0]] if header else None
        if names and names[0].startswith("# ") and " " not in names[0][2:]:
            names[0] = names[0][2:]
        if above and not header and above[-1][0][:1] != "#":
            # R leaves its row names out of the header.
            if len(above[-1]) != count - 1 or [row[0] for row in rows] != [
                str(k + 1) for k in range(max(len(rows), 3))
            ]:
                raise ValueError(
                    f"{self.title}: line {skip + 1} has more fields than those above it. {_DECIMAL_COMMAS} "
                    f"For R's row names, save with row.names = FALSE. For a title without a header, pass --skip {skip}."
                    + self._hint
                )
            names = ["", *above[-1]]
        self._name_columns(names, count)
        if self._dialect.sep is None:
            self._crowded = self._first_crowded(rows[header:], any if sep == "\t" else all)
        filled = " OR ".join(f"c{k} <> ''" for k in range(count))
        self.relation = f"(SELECT * FROM {reader}, header = {header}) WHERE {filled})"
        return True

    def _first_crowded(self, rows: list[tuple], enough: Callable[..., bool]) -> tuple[int, str] | None:
        """A column, and a cell of it that has several words, `enough` of them numbers. A one-word name clears it."""
        for k, name in enumerate(self.names):
            for row in () if self.is_named and len(name.split()) == 1 else rows:
                if len(words := (row[k] or "").split()) > 1 and enough(map(self._is_value, words)):
                    return k, row[k]
        return None

    def check_position(self, k: int) -> None:
        if self._crowded is not None and k > self._crowded[0]:
            raise ValueError(
                f"{self.title} has both spaces and other separators, as in {self._crowded[1][:60]!r}, so it is not "
                f"clear which column is number {k + 1}. {_SPACES} Or else name the separator, as in --sep tab."
            )

    def _spaced(self, lines: list[str]) -> None:
        """Columns apart by any white space, or just one. Comments may come first, as NumPy writes them."""
        # A spreadsheet's error, such as #N/A or #DIV/0!, is a cell and not a comment.
        token, comment = r'"[^"]*"|\S+', r"\s*#(?![A-Z0/]+[!?A]\b|[A-Z0/]+[!?])"
        comments = next((k for k, line in enumerate(lines) if not re.match(comment, line)), len(lines))
        rows = [[cell.strip('"') for cell in re.findall(token, line)] for line in lines[comments:]]
        if not rows:
            raise ValueError(f"{self.title} starts with nothing but comments. Pass --skip with their number of lines.")
        count = len(rows[min(1, len(rows) - 1)])
        if count == 1:
            rows[0] = [" ".join(rows[0])]
        # R leaves its row names out of the header.
        short = len(rows[0]) == count - 1 and not any(map(self._is_value, rows[0]))
        header = self._has_header([[""] * short + rows[0], *rows[1:]])
        names = [""] * short + rows[0] if header else lines[comments - 1].lstrip("# \t").split() if comments else None
        if header and len(rows[0]) + short != count:
            raise ValueError(
                f"{self.title}: its header has {len(rows[0])} fields, and its first row {count}. "
                "For a title above the header, pass --skip."
            )
        self._name_columns(names if names and len(names) == count else None, count)
        split = f"SELECT regexp_extract_all(line, {quoted(token)}) AS cells, line FROM {self._lines}"
        split += f" WHERE regexp_matches(line, '\\S') OFFSET {comments + header}"
        # A row of another length stays whole, so that it is reported as a cell that is not a number.
        cell = (
            f"""CASE WHEN len(cells) = {count} THEN trim(cells[{{0}} + 1], '"') ELSE '[' || line || ']' END AS c{{0}}"""
        )
        self.relation = f"(SELECT {', '.join(map(cell.format, range(count)))} FROM ({split}))"

    def _explain(self, message: str) -> str:
        line = found[1] if (found := re.search(r"Line: (\d+)", message)) else "?"
        if found := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            side = "fewer" if int(found[2]) < int(found[1]) else "more"
            hint = f"For a title, pass --skip. {_DECIMAL_COMMAS}" if side == "more" else "Is it a note, or only spaces?"
            return f"line {line} has {side} fields than the {found[1]} of the first. {hint}{self._hint}"
        if "unicode" in message or "encoded" in message:
            where = "it" if line == "?" else f"line {line}"
            hint = "Save it as UTF-8, or pass its --encoding." + " If it is compressed, unpack it." * (
                line in ("1", "?")
            )
            return f"{where} is not {self._dialect.encoding.upper()} text. {hint}"
        if re.search("sniffing|detect|invalid state", message):
            return "its separator, quotes or line ends are not the same throughout. Try --sep and --skip."
        return " ".join(
            own for own in message.split("\n\n")[0].splitlines() if not own.startswith(("Original", "Possible", "*"))
        )[:300]

    def _digits(self, k: int) -> str:
        # Points and commas trade places, so that a thousands separator is no number.
        return f"translate(c{k}, ',.', '.,')" if self._decimal == "," else super()._digits(k)

    def _bad_cell(self, row: int, k: int, cell: str) -> ValueError:
        if cell.startswith("[") and cell.endswith("]"):
            return ValueError(f"{self.place(row)} does not have {len(self.names)} fields: {cell[1:-1][:60]!r}.")
        hints = [_THOUSANDS] if re.fullmatch(_GROUPED, cell.strip()) else []
        if self._decimal == "." and re.fullmatch(r"\s*[-+]?\d*,[-+\deE]+([; ][-+\d,;eE ]*)?|[-+\d,]*;[-+\d,;]+", cell):
            hints.append(_DECIMAL_COMMAS)
        elif len(cell.split()) > 1 and self._is_value(cell):
            hints.append(_SPACES)
        if not hints and row < 6:
            hints = ["Pick the columns with --columns, or for a title above the header pass --skip."]
        return ValueError(" ".join([str(super()._bad_cell(row, k, cell)), *hints]))

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        columns = [f"c{k}" for k in range(len(self.names))]
        if typed:
            # A column becomes numbers only if that loses nothing, such as a leading zero or a long number's digits.
            tests = (
                f"bool_and({c} IN ('', 'NA') OR {test}) AND bool_or({self._number(k)} IS NOT NULL)"
                for k, c in enumerate(columns)
                for test in (
                    f"TRY_CAST({c} AS BIGINT)::VARCHAR IS NOT DISTINCT FROM {c} OR {c} IS NULL",
                    f"{c} IS NULL OR {self._number(k)} IS NOT NULL AND NOT regexp_matches({c}, {_NOT_A_QUANTITY})",
                )
            )
            (fits,) = self._fetch(f"SELECT {', '.join(tests)} FROM {self.relation}")
            columns = [
                f"TRY_CAST({c} AS BIGINT)" if fits[2 * k] else self._number(k) if fits[2 * k + 1] else c
                for k, c in enumerate(columns)
            ]
        return (
            batch.rename_columns(self.names)
            for batch in self._stream(f"SELECT {', '.join(columns)} FROM {self.relation}")
        )
