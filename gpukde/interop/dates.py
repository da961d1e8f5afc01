"""Dates and time spans as numbers of days, and back."""

import contextlib
import datetime
import math
import re
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.libraries import is_instance
from gpukde.interop.numbers import real_array

DATES, ZONED, SPANS = "dates without a time zone", "times with a time zone", "time spans"

_DAY, _NANOSECONDS = np.timedelta64(1, "D"), 864 * 10**11
# An origin is a multiple of one such part of a day, which both float64 and nanoseconds hold exactly.
_PARTS = 1 << 16
_UNITS_IN_A_DAY = {"w": 1 / 7, "d": 1, "h": 24, "min": 1440, "s": 86400, "ms": 864e5, "us": 864e8, "ns": 864e11}
_WORDS = {"week": "w", "day": "d", "hour": "h", "minute": "min", "second": "s"}
_SPAN = (
    rf"(?i)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?:({'|'.join(_UNITS_IN_A_DAY)})|({'|'.join(_WORDS)})s?)\s*"
)
_NO_ZONE = r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?)?"
# So many days from 1970, nanoseconds and microseconds still fit in 64 bits.
_REACHES = {"ns": 106_750, "us": 106_750_000, "s": math.inf}
_TIME_TYPES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64


class UtcTimes(np.ndarray):
    """An array of `datetime64` that says that they are in UTC, which NumPy's own cannot."""


def _kind(times: NDArray) -> str:
    return SPANS if times.dtype.kind == "m" else ZONED if isinstance(times, UtcTimes) else DATES


def _mixed(name: str, found: str, wanted: str) -> Exception:
    if {found, wanted} == {DATES, ZONED}:
        return ValueError(
            f"{name} holds {found}, and they cannot be mixed with {wanted}. Give them all a zone, as "
            "tz_localize does in pandas, or take the zone away from all."
        )
    return TypeError(f"{name} holds {found}, where {wanted} are needed.")


def parse_span(text: str) -> float | None:
    """The days in text such as "3d" or "90 minutes", or None if it is no span."""
    # To pandas, MS is the start of a month.
    if (match := re.fullmatch(_SPAN, text)) is None or match[2] == "MS":
        return None
    return float(match[1]) / _UNITS_IN_A_DAY[(match[2] or _WORDS[match[3].lower()]).lower()]


def _scalar(value: Any, name: str) -> tuple[Any, str | None]:
    """As one of NumPy's, and its kind. What is missing has none."""
    if is_instance(value, "pyarrow", "Scalar"):
        value = value.as_py()
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            # Only NumPy reads a month and nanoseconds, and only Python a zone.
            value = np.datetime64(value) if re.fullmatch(_NO_ZONE, value) else datetime.datetime.fromisoformat(value)
    if value is None or is_instance(value, "pandas.api.typing", "NAType") or value != value:
        return None, None
    if isinstance(value, datetime.time) and value.tzinfo is None:
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return np.timedelta64(getattr(value, "asm8", value)), SPANS
    if not isinstance(value, datetime.date | np.datetime64):
        raise TypeError(f"{name} is on an axis of time, and {value!r} is neither a date nor a time span.")
    offset = value.utcoffset() if isinstance(value, datetime.datetime) else None
    if hasattr(value, "asm8"):
        # A Timestamp of pandas has nanoseconds, and keeps them in UTC.
        return value.asm8, DATES if offset is None else ZONED
    if offset is None:
        return np.datetime64(value), DATES
    return np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset), ZONED  # type: ignore[call-arg,union-attr]


def is_time(value: Any) -> bool:
    return isinstance(value, _TIME_TYPES)


def holds_times(values: NDArray) -> bool:
    return values.dtype.kind in "Mm" or (values.dtype.kind == "O" and any(map(is_time, values.flat)))


def as_times(values: NDArray, name: str) -> NDArray:
    """As `datetime64`, `UtcTimes` or `timedelta64`, with NaT for what is missing."""
    if values.dtype.kind in "Mm":
        return values.filled(values.dtype.type("NaT")) if isinstance(values, np.ma.MaskedArray) else values
    scalars = [_scalar(value, name) for value in values.astype(object).flat]
    kind, *others = sorted({kind for _, kind in scalars if kind}) or [DATES]
    if others:
        raise _mixed(name, others[0], kind)
    given, code = [time for time, _ in scalars], "m8" if kind == SPANS else "M8"
    times = np.array(given, code).reshape(values.shape)
    # They take the finest unit among them, in which a far one would wrap round.
    if times.dtype == f"{code}[ns]":
        wide = np.array(given, f"{code}[us]").reshape(values.shape)
        times = wide if (abs(wide - times.astype(wide.dtype)) > _DAY).any() else times
    return times.view(UtcTimes) if kind == ZONED else times


def _split(times: NDArray, name: str) -> tuple[NDArray, NDArray]:
    """Whole days and the nanoseconds beyond them, which are the same whatever the unit."""
    unit = np.datetime_data(times.dtype)[0]
    if times.dtype.kind == "m" and unit in ("Y", "M", "generic"):
        raise ValueError(f"{name} is in {times.dtype}, which has no fixed length. Give it in days, such as 365.25d.")
    unit = "D" if unit in ("Y", "M", "W", "generic") else "ns" if unit in ("ps", "fs", "as") else unit
    ticks = np.asarray(times, f"{times.dtype.kind}8[{unit}]").view(np.int64)
    whole = ticks // (in_a_day := int(_DAY // np.timedelta64(1, unit)))  # type: ignore[call-overload]
    return whole, (ticks - whole * in_a_day) * (_NANOSECONDS // in_a_day)


class Clock(NamedTuple):
    """How a column of one `kind` is counted: in days from an `origin`, which is itself in days after 1970.

    Near that origin, float64 still tells nanoseconds apart. It is None for spans, and if there are no dates.
    """

    kind: str
    origin: float | None = None

    @classmethod
    def of(cls, times: NDArray, name: str) -> "Clock":
        """The one that starts at the earliest, or up to 1.4 s before it."""
        if _kind(times) == SPANS or not times.size or np.isnat(first := np.fmin.reduce(np.asarray(times), None)):
            return cls(_kind(times))
        whole, rest = map(int, _split(np.array(first), name))
        return cls(_kind(times), whole + rest * _PARTS // _NANOSECONDS / _PARTS)

    def earlier(self, other: "Clock", name: str) -> "Clock":
        if other.origin is not None and self.origin is not None and other.kind != self.kind:
            raise _mixed(name, other.kind, self.kind)
        return min(self, other, key=lambda clock: math.inf if clock.origin is None else clock.origin)

    def offset(self, other: "Clock", name: str) -> float:
        """What must be added to the days of another clock to give those of this one."""
        if other.kind != self.kind:
            raise _mixed(name, other.kind, self.kind)
        return (other.origin or 0) - (self.origin or 0)

    def days(self, values: NDArray, name: str) -> NDArray:
        """Float64, with NaN for what is missing. Of bare numbers it takes only infinity, which is an open end."""
        if values.dtype.kind not in "Mm":
            objects = values.astype(object)
            ends = np.array([value if isinstance(value, float) else 0.0 for value in objects.flat], np.float64)
            if (infinite := np.isinf(ends := ends.reshape(values.shape))).any():
                return np.where(infinite, ends, self.days(np.where(infinite, None, objects), name))  # type: ignore[call-overload]
            if self.kind == SPANS and all(isinstance(value, str) for value in objects.flat):
                return np.array([span_days(text, name) for text in objects.flat]).reshape(values.shape)
        missing = np.isnat(np.asarray(times := as_times(values, name)))
        if missing.all():
            return np.full(values.shape, np.nan)
        shift, (whole, rest) = self.offset(Clock(_kind(times), 0), name), _split(times, name)
        # Both terms are exact, so nothing cancels near the origin.
        days = ((whole + shift // 1) * float(_NANOSECONDS) + (rest + int(shift % 1 * _NANOSECONDS))) / _NANOSECONDS
        return np.where(missing, np.nan, days) if missing.any() else np.asarray(days)

    def times(self, days: NDArray) -> NDArray:
        """The inverse of `days`, in nanoseconds where those reach. What is not finite becomes NaT."""
        finite = np.isfinite(days)
        days = np.where(finite, days, 0)
        first, part = divmod(self.origin or 0, 1)
        whole, rest = np.rint(days) + first, days - np.rint(days) + part
        unit = next(unit for unit, reach in _REACHES.items() if np.abs(whole).max(initial=0) < reach)
        in_a_day = int(_UNITS_IN_A_DAY[unit])
        ticks = whole.astype(np.int64) * in_a_day + np.rint(rest * in_a_day).astype(np.int64)
        times = np.where(finite, ticks, np.iinfo(np.int64).min).view(f"{'m' if self.kind == SPANS else 'M'}8[{unit}]")
        return times.view(UtcTimes) if self.kind == ZONED else times


# For each column, its clock if it holds times. It is empty if none does.
Clocks = tuple[Clock | None, ...]


def as_objects(times: NDArray) -> NDArray:
    """Each as a scalar of its own. Only Python's can say their zone, and they stop at microseconds."""
    if not isinstance(times, UtcTimes):
        return np.fromiter(times.flat, object, times.size).reshape(times.shape)
    plain = times.astype("M8[us]").ravel().tolist()
    return np.array([time and time.replace(tzinfo=datetime.UTC) for time in plain], object).reshape(times.shape)


def span_days(value: Any, name: str) -> float:
    """A length on an axis of time."""
    if isinstance(value, str) and (days := parse_span(value)) is not None:
        return days
    if not isinstance(value, datetime.timedelta | np.timedelta64):
        fault = f"is not a number followed by one of {', '.join(_UNITS_IN_A_DAY)}"
        raise TypeError(
            f"{name} needs a time span such as '3d' or np.timedelta64(3, 'D'), as its column holds dates or spans. "
            f"{value!r} {'does not say whether it is days or seconds' if isinstance(value, Real) else fault}."
        )
    return float(Clock(SPANS).days(as_times(np.array([value]), name), name)[0])


def read_column(values: NDArray, name: str, clocks: Clocks | None, k: int = 0) -> tuple[NDArray, Clock | None]:
    """Column k as real numbers, and its clock: the one in `clocks`, or if that is None, one of its own."""
    if clocks is None and holds_times(values):
        clock: Clock | None = Clock.of(values := as_times(values, name), name)
    else:
        clock = clocks[k] if clocks and k < len(clocks) else None
    return real_array(values, name) if clock is None else clock.days(values, name), clock


def read_array(values: NDArray, name: str, clocks: Clocks | None) -> tuple[NDArray, Clocks]:
    """`read_column`, for an array whose last axis lists the columns unless there is only one."""
    if clocks == () or (clocks is None and not holds_times(values)):
        return real_array(values, name), ()
    if (len(clocks) if clocks else values.shape[1] if values.ndim == 2 else 1) == 1:
        numbers, clock = read_column(values, name, clocks)
        return numbers, (clock,)
    if clocks and values.shape[-1:] != (len(clocks),):
        # The caller has more to say about the shape.
        return np.full(values.shape, np.nan), clocks
    read = [read_column(values[..., k], f"column {k} of {name}", clocks, k) for k in range(values.shape[-1])]
    return np.stack([numbers for numbers, _ in read], axis=-1), tuple(clock for _, clock in read)
