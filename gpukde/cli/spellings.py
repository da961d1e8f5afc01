"""Numbers and dates as people spell them. All the cells of a column have one spelling."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = ("", "NA", "N/A", "NULL", "NONE", "#N/A", "NAN", "NAT")
NUMBER, DATE, BLANK, WORD = "ndbw"
# A spreadsheet's error, such as #N/A or #DIV/0!, is a cell and not a comment.
ERROR = r"#(?:N/A|(?-i:[A-Z0/])+[!?])"
_INEXACT = r"^[\s+#]|\s$|^-?(0\d|\d{16,}$)|^(?i:n(a|at|/a|ull|one))$"
# What may stand between groups of digits, for each decimal mark.
_GAPS = "'\u2019\u00a0\u202f"
_GROUPERS = {"": "", ".": f",{_GAPS}", ",": f". {_GAPS}"}
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
# These patterns mean the same to Python and to Arrow.
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d\d?|[a-z]{3,9})", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
_TIME = f"(?:(?:t|,? +){_CLOCK}[ \u00a0\u202f]?(?P<half>[ap]m)?)?"
_ZONE = r" ?(?:z|utc|gmt|(?:utc|gmt)?(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)"
_ORDERS = {
    "ymd": f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    "dmy": f"{_WEEKDAY}{_DAY}[-/. ] ?{_MONTH}[-/., ] ?{_YEAR}",
    "mdy": f"{_WEEKDAY}{_MONTH}[-/. ] ?{_DAY}[-/., ] ?{_YEAR}",
}


def _number_pattern(mark: str) -> str:
    whole, point = r"\d+", f"[{mark or '.'}]"
    if mark:
        whole += rf"|[1-9]\d{{0,2}}(?:[{_GROUPERS[mark]}]\d{{2,3}})*[{_GROUPERS[mark]}]\d{{3}}"
    return rf"[-+{chr(0x2212)}]?(?:(?:(?:{whole})(?:{point}\d*)?|{point}\d+)(?:e[-+]?\d+)?|inf|infinity|nan)"


def _floats(text: pa.Array) -> NDArray:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _times(parts: pa.StructArray) -> NDArray:
    """From the parts of dates, in UTC if they have a zone, with NaT for those that no calendar or clock has."""
    fields = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))

    def part(name: str) -> NDArray:
        digits = pc.replace_substring(fields.get(name, pa.repeat("", len(parts))).fill_null(""), ",", ".")
        return _floats(pc.utf8_lpad(digits, 1, "0"))

    def holds(name: str, text: str) -> NDArray:
        return np.asarray(pc.equal(fields[name], text).fill_null(False)) if name in fields else np.zeros(1, bool)

    spelled = [item for k, name in enumerate(_MONTHS, 1) for item in (str(k), f"{k:02}", name[:3], name[:4], name)]
    month = _floats(pc.index_in(fields["month"], pa.array(spelled))) // 5
    start = (12 * (part("year") - 1970) + np.nan_to_num(month)).astype(np.int64).astype("M8[M]")
    first, following = (item.astype("M8[D]").astype(np.float64) for item in (start, start + np.timedelta64(1, "M")))
    day, hour, minute, second = first + part("day") - 1, part("hour"), part("minute"), part("second")
    halved = holds("half", "am") | holds("half", "pm")
    real = (month >= 0) & (first <= day) & (day < following) & (minute < 60) & (second < 61)
    real &= np.where(halved, hour <= 12, 60 * hour + minute + second / 60 <= 1440)
    ahead = (60 * part("hours") + part("minutes")) * np.where(holds("sign", "-"), -1, 1)
    minutes = 1440 * day + 60 * np.where(halved, hour % 12 + 12 * holds("half", "pm"), hour) + minute - ahead
    ticks = minutes.astype(np.int64) * 60_000_000 + np.rint(1e6 * second).astype(np.int64)
    return np.where(real, ticks.view("M8[us]"), np.datetime64("NaT", "us"))


class Spelling(NamedTuple):
    """Dates with their parts in an `order`, or else numbers. Those with a decimal `mark` may group their digits."""

    mark: str = ""
    order: str = ""
    zoned: bool = False

    @property
    def pattern(self) -> str:
        return _ORDERS[self.order] + _TIME + _ZONE * self.zoned if self.order else _number_pattern(self.mark)

    def fits(self, cell: str) -> bool:
        return re.fullmatch(self.pattern, cell.strip().lower(), re.ASCII) is not None

    def read(self, cells: pa.Array) -> tuple[NDArray, NDArray]:
        """As float64 or datetime64. Also which cells are neither values nor missing."""
        text = pc.utf8_trim_whitespace(cells)
        text = pc.if_else(pc.is_in(pc.ascii_upper(text), pa.array(MISSING)), None, text)
        # Arrow itself reads the usual spellings.
        with suppress(pa.ArrowInvalid):
            if self.order == "ymd" or not (self.order or self.mark == ","):
                dtype = pa.timestamp("ns", "UTC" if self.zoned else None) if self.order else pa.float64()
                return text.cast(dtype).to_numpy(zero_copy_only=False), np.zeros(len(text), bool)
        text, pattern = pc.ascii_lower(text), f"^(?:{self.pattern})$"
        if self.order:
            values = _times(pc.extract_regex(text, pattern))
            return values, np.isnat(values) & np.asarray(text.is_valid())
        valid = pc.match_substring_regex(text, pattern)
        digits = pc.replace_substring_regex(pc.if_else(valid, text, None), f"[+{_GROUPERS[self.mark]}]", "")
        digits = pc.replace_substring(pc.replace_substring(digits, ",", "."), "\u2212", "-")
        return _floats(digits), ~np.asarray(valid.fill_null(True))

    def is_exact(self, cells: pa.Array, dtype: pa.DataType) -> bool:
        """Whether int64 or float64 loses nothing of them, such as a leading zero or a long number's digits."""
        if self.order or not self.fits(cells[0].as_py()):
            return False
        if dtype == pa.float64():
            return not (pc.any(pc.match_substring_regex(cells, _INEXACT)).as_py() or self.read(cells)[1].any())
        with suppress(pa.ArrowInvalid):
            return cells[0].as_py().lstrip("-").isdigit() and cells.cast(dtype).cast(pa.string()).equals(cells)
        return False

    def as_type(self, cells: pa.Array, dtype: pa.DataType) -> pa.Array:
        """As text, or in a type that `is_exact`."""
        if dtype == pa.float64():
            return pa.array(self.read(cells)[0], from_pandas=True)
        missing = pa.array(["", "NA"] if dtype == pa.int64() else [""])
        return pc.if_else(pc.is_in(cells, missing), None, cells).cast(dtype)


PLAIN, POINT, COMMA = Spelling(), Spelling("."), Spelling(",")
CALENDARS = tuple(Spelling("", order, zoned) for order in _ORDERS for zoned in (False, True))
_DATE = re.sub(r"\?P<\w+>", "?:", f"(?:{'|'.join(_ORDERS.values())}){_TIME}(?:{_ZONE})?")
_BLANK = f"[ ?-]*(?:{'|'.join(MISSING)})[ ?-]*|{ERROR}.*"
# A comma at the end of a number is punctuation.
_KINDS = rf"\s*(?:(?P<n>{POINT.pattern}|{COMMA.pattern})(?<!,)|(?P<d>{_DATE})|(?P<b>{_BLANK}))\s*"
_KIND = re.compile(_KINDS, re.IGNORECASE | re.ASCII)


def kind(cell: str) -> str:
    """NUMBER or DATE if it is one in some spelling, BLANK if it stands for none, or else WORD."""
    return ((found := _KIND.fullmatch(cell)) and found.lastgroup) or WORD


def calendars(cell: str, order: str | None) -> list[Spelling]:
    """Those that a column with this cell may have, if the user gave that `order` for dates such as 01/02/2020."""
    if re.search(r"(?i)[a-z]{3}.*\d{4}", cell):
        order = None
    elif order is None and re.match(r"\s*\d\d?\.", cell):
        order = "dmy"
    return [calendar for calendar in CALENDARS if order in (None, calendar.order) or calendar.order == "ymd"]


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    marked = (cell for cell in set(cells) if "," in cell or cell.count(".") == 1)
    return {"." if point else "," for cell in marked if (point := POINT.fits(cell)) != COMMA.fits(cell)}


def narrow(spellings: Sequence[Spelling], batches: Iterable[pa.Array]) -> tuple[Sequence[Spelling], str | None]:
    """Those that fit a column best, and the first cell that had two readings when it was reached."""
    doubt = None
    # A few cells rule out most spellings, at little cost.
    for cells in (part for batch in batches for part in (batch[:256], batch[256:])):
        readings = [spelling.read(cells) for spelling in spellings]
        misfits = [int(wrong.sum()) for _, wrong in readings]
        kept = [k for k, count in enumerate(misfits) if count == min(misfits)]
        spellings, first, last = [spellings[k] for k in kept], readings[kept[0]][0], readings[kept[-1]][0]
        if len(kept) == 1 or min(misfits):
            return spellings[:1], doubt
        if doubt is None and first.dtype == last.dtype and (differ := np.isfinite(first) & (first != last)).any():
            doubt = cells[int(differ.argmax())].as_py()
    return spellings, doubt
