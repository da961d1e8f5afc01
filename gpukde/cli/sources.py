"""What every input file provides: columns by name, and their cells as numbers or dates."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from gpukde.cli import spellings
from gpukde.cli.spellings import COMMA, DATE, NUMBER, POINT, Spelling, calendars, narrow
from gpukde.interop.dates import UtcTimes

BATCH_ROWS = 1 << 18
PARQUET = (".parquet", ".pq")
THOUSANDS = "If it has thousands separators, save it without them."
DECIMAL_COMMAS = "For decimal commas, pass --decimal , and if need be --sep."
SPACES = "If spaces and tabs both separate its columns, pass --sep space."
_WHICH_MARK = "For decimal commas, pass --decimal , and for commas as thousands separators, pass --decimal ."
_WHICH_ORDER = "If the day comes first, pass --date-order dmy, and if the month does, --date-order mdy."


class Dialect(NamedTuple):
    """What the user said of the files. None leaves it to what they hold."""

    sep: str | None
    decimal: str | None
    skip: int | None
    header: bool | None
    encoding: str
    date_order: str | None
    sheet: str | None


class Source(ABC):
    """`names` has an empty string for a column without one, such as R's row names.

    Unless it `is_named`, they are all made up. `mark` is the decimal mark that its first rows show, if any.
    """

    # The columns that have neither a name nor, in the first rows, any cell.
    blank: Sequence[int] = ()

    def __init__(self, title: str, names: list[str], is_named: bool, dialect: Dialect, mark: str = "") -> None:
        self.title, self.names, self.is_named, self._dialect = title, names, is_named, dialect
        self._usual, self._spellings = Spelling(dialect.decimal or mark), dict[int, Spelling]()

    @abstractmethod
    def batches(self, columns: Sequence[int], numeric: Sequence[int] = ()) -> Iterator[list[pa.Array]]:
        """Those columns, in the same batches each time. Text that is to be `numeric` may come as numbers already."""

    def records(self, typed: bool) -> Iterator[pa.RecordBatch]:
        """The same rows whole, in at least one batch. Cells of a text file stay text, unless `typed`."""
        return (pa.record_batch(batch, self.names) for batch in self.batches(range(len(self.names))))

    def place(self, row: int) -> str:
        """The file that holds a row, and its number there. Rows count from 1."""
        return f"{self.title}: row {row}"

    def check_position(self, k: int) -> None:
        """Refuse to pick a column by its position, if the file leaves that in doubt."""
        return

    def spelling(self, k: int) -> Spelling:
        return self._spellings.get(k, self._usual)

    def _uniform(self, cells: pa.Array, k: int) -> pa.Array:
        """As a label is compared: in one type for all batches, and if typed by hand, without spaces around it."""
        return cells

    def _respell(self, k: int, cell: str, started: bool) -> bool:
        """Find the spelling that fits a column, and say whether it is new. Rows that were read must not change."""
        numbers = [self._usual] if self._dialect.decimal else [POINT, COMMA]
        texts = (as_text(cells) for (cells,) in self.batches([k]) if _is_text(cells.type))
        (best, *others), doubt = narrow([*numbers, *calendars(cell, self._dialect.date_order)], texts)
        before, self._spellings[k] = self.spelling(k), best
        if doubt is not None and (others or (started and best != before and COMMA in (best, before))):
            remedy = _WHICH_ORDER if best.order else _WHICH_MARK
            raise ValueError(f"{self.title}: column {self.names[k]!r} holds {doubt!r}, which is ambiguous. {remedy}")
        return best != before

    def _bad_cell(self, row: int, k: int, cell: str) -> ValueError:
        dated, hint = bool(self.spelling(k).order), ""
        if dated or spellings.kind(cell) == DATE:
            hint = "A column's dates must be real, in one --date-order, and all with a time zone or all without."
        elif re.match(r"\s*\d\d?([-/.])\w+\1\d\d?\b", cell):
            hint = "If it is a date, save it with a year of four digits."
        elif re.search(r"\d:\d\d|\d{4}-\d\d|\d{8}T", cell):
            hint = "If it is a time, save it with its whole date, and any zone as an offset: 2020-01-31 13:05+01:00."
        elif re.fullmatch(r"[-+\d\s]*\d[,.'\s][-+\d\s,.;'eE]*\d", cell.strip()):
            hint = SPACES if re.search(r"\s(?!\d{3}\b)", cell.strip()) else f"{DECIMAL_COMMAS} {THOUSANDS}"
        elif re.search(r"\d ?[%$€£]|[$€£] ?\d", cell):
            hint = "Save it without its unit."
        elif row < 6:
            hint = (
                "Pick the columns with --columns. For a title, pass --skip. If it is a row of units, start it with #."
            )
        what = "a date like the others" if dated else "a number"
        return ValueError(
            f"{self.place(row)}, column {self.names[k]!r} holds {cell[:60]!r}, which is not {what}. {hint}".strip()
        )

    def _values(self, cells: pa.Array, k: int, done: int) -> NDArray | None:
        """None if the column turns out to have another spelling."""
        kind, types = plain_type(cells.type), pa.types
        if _is_text(kind):
            values, wrong = self.spelling(k).read(cells := as_text(cells))
            if not wrong.any():
                return values.view(UtcTimes) if self.spelling(k).zoned else values
            cell = cells[row := int(wrong.argmax())].as_py()
            if spellings.kind(cell) in (NUMBER, DATE) and self._respell(k, cell, done > 0):
                return None
            raise self._bad_cell(done + row + 1, k, cell)
        if types.is_timestamp(kind) or types.is_date(kind):
            times = cells.cast(kind).to_numpy(zero_copy_only=False)
            return times.view(UtcTimes) if getattr(kind, "tz", None) else times
        if types.is_decimal(kind):
            cells = converted(cells, pa.float64(), self.title)
        elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_null(kind)):
            raise ValueError(
                f"{self.title}: column {self.names[k]!r} holds values of type {str(kind).upper()}, not numbers or "
                "dates. Convert it, or pick others with --columns."
            )
        return (cells if cells.type == pa.float64() else cells.cast(pa.float64(), safe=False)).to_numpy(False)

    def numbers(self, columns: Sequence[int], labels: Sequence[int]) -> Iterator[tuple[list[NDArray], list[pa.Array]]]:
        """In batches: those columns as float64 or datetime64, and the columns of `labels` as they are."""
        done = count = 0
        numeric = [k for k in columns if k not in labels]
        while True:
            for batch in islice(self.batches([*columns, *labels], numeric), count, None):
                found = [self._values(cells, k, done) for k, cells in zip(columns, batch, strict=False)]
                if len(values := [column_values for column_values in found if column_values is not None]) < len(
                    columns
                ):
                    # Batches that were read ahead have the old spelling.
                    break
                yield values, list(map(self._uniform, batch[len(columns) :], labels))
                done, count = done + len(batch[0]), count + 1
            else:
                return


def plain_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return plain_type(kind) in (pa.string(), pa.large_string(), pa.string_view())


def _folded(name: str) -> str:
    return name.strip().removeprefix("#").strip().casefold()


def columns_named(names: Sequence[str], name: str) -> list[int]:
    """Those that have exactly that name, or else those that have it in another letter case."""
    exact = [k for k, other in enumerate(names) if other == name]
    return exact or [k for k, other in enumerate(names) if _folded(other) == _folded(name)]


def same_columns(names: Sequence[str], others: Sequence[str]) -> list[int | None]:
    """Where a table with the columns `others` has each of `names`, if that is clear."""
    places: dict[int, int] = {}
    for spelling in (str, _folded):
        # A name that is taken exactly is not free for one in another letter case.
        mine, theirs, taken = defaultdict[str, list](list), defaultdict[str, list](list), set(places.values())
        for k, name in enumerate(names):
            mine[spelling(name)] += [] if k in places else [k]
        for k, name in enumerate(others):
            theirs[spelling(name)] += [] if k in taken else [k]
        for name, found in mine.items():
            if len(found) == len(theirs[name]) and (len(found) == 1 or spelling is str):
                places.update(zip(found, theirs[name], strict=True))
    return [places.get(k) for k in range(len(names))]


def common_type(kinds: Collection[pa.DataType]) -> pa.DataType:
    """One that holds the values of all of them."""
    kinds = {kind for kind in kinds if not pa.types.is_null(kind)} or {pa.null()}
    if len(kinds) == 1:
        return kinds.pop()
    if all(map(pa.types.is_integer, kinds)):
        signed = any(map(pa.types.is_signed_integer, kinds))
        return pa.int64() if pa.uint64() not in kinds else pa.decimal128(20) if signed else pa.uint64()
    if any(map(pa.types.is_floating, kinds)):
        numeric = all(pa.types.is_floating(k) or pa.types.is_integer(k) or pa.types.is_decimal(k) for k in kinds)
        return pa.float64() if numeric else pa.string()
    with suppress(pa.ArrowException):
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    return pa.string()


def converted(cells: pa.Array, kind: pa.DataType, title: str) -> pa.Array:
    """In their `common_type`, unless that would change one."""
    if cells.type == kind:
        return cells
    try:
        # Decimals are rounded correctly only by way of their digits.
        return (as_text(cells) if kind == pa.string() or pa.types.is_decimal(cells.type) else cells).cast(kind)
    except pa.ArrowException:
        raise ValueError(
            f"{title} has different types in different files, and {kind} cannot hold all of its {cells.type} values. "
            "Save the files with one type."
        ) from None


def as_text(cells: pa.Array) -> pa.Array:
    kind = plain_type(cells.type)
    if pa.types.is_nested(kind) or "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType):
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())
    return cells.cast(kind).cast(pa.string())


def default_names(count: int) -> list[str]:
    return ["x"] if count == 1 else [f"x{k}" for k in range(count)]
