"""Text files as tables."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from gpukde.edges.queries import MISSING, Query, quoted
from gpukde.edges.sources import default_names, is_number

_NOT_A_QUANTITY = quoted(r"^[-+]?(0\d|\d{16,}$)|_")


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
        self._decimal = dialect.decimal
        # A comment character is never guessed, because a wrong guess would drop rows.
        self._file = f"{quoted(glob.escape(str(path.absolute())))}, encoding = {quoted(dialect.encoding)}, comment = ''"
        lines = self._fetch(f"SELECT line FROM {self._lines(dialect.skip or 0)} LIMIT 50")
        if not lines:
            raise ValueError(f"{title} is empty.")
        if dialect.sep == " " or not self._delimited(dialect):
            self._spaced([line for (line,) in lines], dialect)

    def _lines(self, skip: int) -> str:
        options = (
            f"columns = {{'line': 'VARCHAR'}}, delim = {quoted(chr(1))}, quote = '', header = false, skip = {skip}"
        )
        return (
            f"(SELECT * FROM read_csv({self._file}, auto_detect = false, {options}) WHERE regexp_matches(line, '\\S'))"
        )

    def _delimited(self, dialect: Dialect, ragged: bool = False) -> bool:
        """Take DuckDB's view of the file, unless that is a single column."""
        given = {"delim": dialect.sep and quoted(dialect.sep), "skip": dialect.skip, "header": dialect.header}
        told = "".join(f", {name} = {value}" for name, value in given.items() if value is not None)
        told += f", decimal_separator = {quoted(dialect.decimal)}, auto_type_candidates = ['DOUBLE', 'VARCHAR']"
        fields = "Delimiter, SkipRows, HasHeader, Columns"
        ((sep, skip, header, columns),) = self._fetch(
            f"SELECT {fields} FROM sniff_csv({self._file}{told}, null_padding = {ragged})"
        )
        names = [column["name"] for column in columns]
        while ragged and len(names) > 2 and re.fullmatch(r"column\d+", names[-1]):
            names.pop()
        if len(names) == 1:
            # Its separator is in the header, but not equally often in each row. Reading it so names the row.
            own = (
                None
                if dialect.sep
                else next((sep for sep in ",;\t" if sep in names[0] and sep != dialect.decimal), None)
            )
            return own is not None and self._delimited(dialect._replace(sep=own), ragged=True)
        if dialect.header is None and header and all(map(is_number, names)):
            header = False
        if skip and dialect.skip is None and not header:
            raise ValueError(
                f"{self.title}: line {skip + 1} has more fields than those above it. If these are decimal commas, pass "
                f"--sep ';' --decimal ,. For a title, or a header that leaves out R's row names, pass --skip {skip}."
            )
        self.names = (
            [re.sub(rf"^column0*{k or 0}$|^# ", "", name) for k, name in enumerate(names)]
            if header
            else default_names(len(names))
        )
        types = ", ".join(f"'c{k}': 'VARCHAR'" for k in range(len(names)))
        options = f"""delim = {quoted(sep)}, quote = '"', escape = '"', skip = {skip}, header = {header}"""
        options += f", auto_detect = false, columns = {{{types}}}"
        filled = " OR ".join(f"c{k} <> ''" for k in range(len(names)))
        self.relation = f"(SELECT * FROM read_csv({self._file}, {options}) WHERE {filled})"
        return True

    def _spaced(self, lines: list[str], dialect: Dialect) -> None:
        """Columns apart by any white space, or just one, with # for comments as NumPy writes them."""
        token = r'"[^"]*"|\S+'
        rows = [
            [cell.strip('"') for cell in re.findall(token, line)] for line in lines if not line.lstrip().startswith("#")
        ]
        if not rows:
            raise ValueError(f"{self.title} starts with nothing but comments. Pass --skip with their number of lines.")
        header = dialect.header
        if header is None:
            header = not any(
                is_number(cell.replace(dialect.decimal, ".")) or cell.lower() in ("na", "nan") for cell in rows[0]
            )
        count = len(rows[header]) if len(rows) > header else len(rows[0])
        comments = [line.lstrip("# \t").split() for line in lines if line.lstrip().startswith("#")]
        self.names = (
            rows[0] if header else comments[-1] if comments and len(comments[-1]) == count else default_names(count)
        )
        if header and count == 1:
            self.names = [" ".join(self.names)]
        elif len(self.names) == count - 1:
            self.names = ["", *self.names]
        if len(self.names) != count:
            raise ValueError(
                f"{self.title}: its header has {len(self.names)} fields, and its first row {count}. "
                "For a title above the header, pass --skip."
            )
        split = f"SELECT regexp_extract_all(line, {quoted(token)}) AS cells, line FROM {self._lines(dialect.skip or 0)}"
        split += f" WHERE NOT regexp_matches(line, '^\\s*#') OFFSET {int(header)}"
        # A row of another length stays whole, so that it is reported as a cell that is not a number.
        cells = ", ".join(
            f"""CASE WHEN len(cells) = {count} THEN trim(cells[{k + 1}], '"') ELSE '[' || line || ']' END AS c{k}"""
            for k in range(count)
        )
        self.relation = f"(SELECT {cells} FROM ({split}))"

    def _explain(self, message: str) -> str:
        line = found[1] if (found := re.search(r"Line: (\d+)", message)) else "?"
        if found := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            side = "fewer" if int(found[2]) < int(found[1]) else "more"
            hint = (
                " For decimal commas, pass --sep ';' --decimal ,."
                if side == "more"
                else " Is it a note, or only spaces?"
            )
            return f"line {line} has {side} fields than the {found[1]} of the first.{hint}"
        if "unicode" in message:
            return f"line {line} is not UTF-8 text. Save it as UTF-8 CSV, or pass --encoding latin-1 or utf-16."
        if re.search("sniffing|detect|invalid state", message):
            return "its separator, quotes or line ends are not the same throughout. Try --sep and --skip."
        return " ".join(
            own for own in message.split("\n\n")[0].splitlines() if not own.startswith(("Original", "Possible", "*"))
        )[:300]

    def _number(self, k: int) -> str:
        # Points and commas trade places, so that a thousands separator is no number.
        return f"TRY_CAST(translate(c{k}, ',.', '.,') AS DOUBLE)" if self._decimal == "," else super()._number(k)

    def _bad_cell(self, row: int, k: int, cell: str) -> ValueError:
        hint = " Pick the columns with --columns, or for a title above the header pass --skip." if row < 6 else ""
        if cell.startswith("[") and cell.endswith("]"):
            return ValueError(f"{self.title}: row {row} does not have {len(self.names)} fields: {cell[1:-1][:60]!r}.")
        if self._decimal == "." and re.fullmatch(r"\s*[-+]?\d*[,; ][-+\d,;eE ]+", cell):
            hint = " For decimal commas, pass --decimal , and if need be --sep."
        return ValueError(f"{super()._bad_cell(row, k, cell)}{hint}")

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        columns = [f"c{k}" for k in range(len(self.names))]
        if typed:
            # A column becomes numbers only if that loses nothing, such as a leading zero or a long number's digits.
            tests = (
                f"bool_and(upper(trim({c})) IN {MISSING} OR {test})"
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
