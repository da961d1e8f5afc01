"""Reads the chosen columns of some sources once, into memory maps that a job can pass over many times."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from gpukde.cli.arrays import ArrayFile
from gpukde.cli.sources import BATCH_ROWS, Source, as_text, columns_named, same_columns
from gpukde.cli.spellings import PLAIN
from gpukde.engine.progress import DELAY
from gpukde.interop.arguments import MOST_DIMENSIONS
from gpukde.interop.containers import Array
from gpukde.interop.dates import Clock, Clocks
from gpukde.interop.labels import Coded, is_missing
from gpukde.interop.libraries import NUMPY

# Results of more bytes go to a file.
_HELD_BYTES = 1 << 26


class Chosen(NamedTuple):
    """Columns by their positions in a source. `factors` has one or none."""

    points: Sequence[int]
    weights: Sequence[int] = ()
    factors: Sequence[int] = ()
    by: Sequence[int] = ()


class Loaded(NamedTuple):
    """`keys` has a name for each column that makes the `groups`, and each group's label in it."""

    points: Array
    weights: NDArray | Array | None = None
    factors: NDArray | None = None
    groups: Coded | None = None
    keys: Sequence[tuple[str, NDArray]] = ()


def _no_column(source: Source, name: str) -> ValueError:
    shown = ", ".join(map(repr, source.names[:30])) + ", ..." * (len(source.names) > 30)
    if name in source.names:
        return ValueError(f"it is not clear which column of {source.title} is {name!r}, because that name repeats.")
    return ValueError(
        f"{source.title} has no column {name!r}; it has {shown}. If these are wrong, try --skip, --header or --sep."
    )


def find_column(source: Source, name: str) -> int:
    """By its name, in any letter case if that is clear, or else by its number from 1."""
    found = columns_named(source.names, name)
    if len(found) == 1 and source.is_named:
        return found[0]
    if len(found) != 1 and name.isdecimal() and 1 <= int(name) <= len(source.names):
        found = [int(name) - 1]
    if len(found) > 1:
        options = " or ".join(f"{k + 1} ({source.names[k]!r})" for k in found[:5])
        raise ValueError(f"{source.title}: {name!r} may be column {options}. Pick one by its number.")
    if not found:
        raise _no_column(source, name)
    source.check_position(found[0])
    return found[0]


def _find_columns(source: Source, lists: Sequence[str]) -> list[int]:
    """Each of `lists` is a column's name, or several with commas between."""
    names = (name for text in lists for name in ([text] if columns_named(source.names, text) else text.split(",")))
    return [find_column(source, name.strip() if name not in source.names else name) for name in names]


def choose(
    sources: Sequence[Source],
    points: Sequence[str] | None,
    weights: Sequence[str] | None = None,
    factors: str | None = None,
    by: Sequence[str] | None = None,
) -> Chosen:
    """From names as the user typed them, in the first source. No `points` means all that have no other use."""
    first = sources[0]
    others = [list(dict.fromkeys(_find_columns(first, names or ()))) for names in (weights, by)]
    others.insert(1, [] if factors is None else [find_column(first, factors)])
    if points is not None:
        return Chosen(_find_columns(first, points), *others)
    for source in sources:
        if len(set(source.names) - {""}) != len(set(first.names) - {""}):
            raise ValueError(f"{source.title} has other columns than {first.title}. Pick them with --columns.")
    # R and pandas write row names in a first column without a name, and a separator at the end makes a last one.
    taken = [k for k in (0, len(first.names) - 1) if first.names[k] == ""] + [
        k for k, name in enumerate(first.names) if name.startswith("__index_level_")
    ]
    if not (columns := sorted(set(range(len(first.names))).difference(taken, first.blank, *others))):
        raise ValueError(f"{first.title} has no column left for the points. Name them with --columns.")
    if len(columns) > MOST_DIMENSIONS:
        raise ValueError(
            f"{first.title} has {len(columns):,} columns, and the limit is {MOST_DIMENSIONS} dimensions. Is it "
            "transposed? Save it with one row for each point, or pick the coordinates with --columns."
        )
    return Chosen(columns, *others)


def matching(first: Source, columns: Sequence[int], source: Source) -> list[int]:
    """Where `source` has those columns of `first`."""
    places, found = same_columns(first.names, source.names), []
    for k in columns:
        if (place := places[k]) is None:
            raise _no_column(source, first.names[k])
        if not source.is_named:
            source.check_position(place)
        found.append(place)
    return found


def _append(files: Sequence[IO[bytes]], widths: Sequence[int], columns: Sequence[NDArray]) -> None:
    """So many of the columns to each file, as rows."""
    remaining = iter(columns)
    for file, width in zip(files, widths, strict=True):
        if width:
            file.write(np.column_stack(list(islice(remaining, width))).reshape(-1).data)


def _mapped(file: IO[bytes], width: int) -> NDArray:
    file.flush()
    return np.memmap(file, np.float64, "r").reshape(-1, width) if file.tell() else np.empty((0, width))


def result_array(shape: tuple[int, ...], scratch: Path) -> NDArray:
    if (size := 8 * math.prod(shape)) <= _HELD_BYTES:
        return np.empty(shape)
    if size > (free := shutil.disk_usage(scratch).free):
        raise ValueError(
            f"the result is too large: its {math.prod(shape):.3g} values, of shape {shape}, need {size / 1e9:.3g} GB, "
            f"and the temporary folder has {free / 1e9:.3g} GB of space left. Pass a --grid with fewer nodes."
        )
    with tempfile.TemporaryFile(dir=scratch) as file:
        # Reserved now, because a full disk under a memory map would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.float64, "w+" if size > os.fstat(file.fileno()).st_size else "r+", shape=shape)


def _refuse_missing(source: Source, columns: Sequence[int], values: Sequence[NDArray], done: int) -> None:
    bad = [
        (int(np.isfinite(cells).argmin()), k)
        for k, cells in zip(columns, values, strict=True)
        if not np.isfinite(cells).all()
    ]
    if bad:
        row, k = min(bad)
        raise ValueError(
            f"{source.place(done + row + 1)}, column {source.names[k]!r} is missing or infinite. "
            "Pass --nan-policy omit to leave such rows out."
        )


class _Times:
    """The clock of each column that holds dates, and None for each that is known to hold numbers."""

    def __init__(self, clocks: dict[int, Clock | None]) -> None:
        self.clocks = clocks

    def as_numbers(self, values: NDArray, place: int, source: Source, k: int) -> NDArray:
        name, dated = f"column {source.names[k]!r} of {source.title}", values.dtype.kind == "M"
        if place not in self.clocks or dated != bool(self.clocks[place]):
            # Missing cells do not say what a column holds.
            if not np.isfinite(values).any():
                return np.full(len(values), np.nan) if dated else values
            if dated != bool(self.clocks.setdefault(place, Clock.of(values, name) if dated else None)):
                held, needed = ("dates", "numbers") if dated else ("numbers", "dates")
                raise ValueError(f"{name} holds {held}, where {needed} are needed.")
        return values if (clock := self.clocks[place]) is None else clock.days(values, name)


class _Labels:
    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}
        self._codes = [np.empty(0, np.int32)]

    def add(self, cells: Any) -> NDArray:
        """Return which of them are missing."""
        if pa.types.is_floating(kind := cells.type):
            cells = cells.cast(pa.float64())
        elif pa.types.is_nested(kind) or pa.types.is_duration(kind) or isinstance(kind, pa.BaseExtensionType):
            cells = as_text(cells)
        encoded = pc.dictionary_encode(cells, "encode")
        labels = encoded.dictionary.to_pylist()
        codes = [
            -1 if is_missing(label) or label == "" else self._seen.setdefault(label, len(self._seen))
            for label in labels
        ]
        self._codes.append(np.array([*codes, -1], np.int32)[encoded.indices.fill_null(-1).to_numpy()])
        return self._codes[-1] < 0

    def coded(self) -> Coded:
        seen, kinds = list(self._seen), set(map(type, self._seen))
        if len(kinds) > 1:
            # Files differ in type, so a 7 in one is the text "7" in another.
            seen = [str(int(label) if isinstance(label, float) and label.is_integer() else label) for label in seen]
        numeric = all(
            isinstance(label, str) and label[-1].isdigit() and PLAIN.fits(label) and label.isascii() for label in seen
        )
        labels = sorted(dict.fromkeys(seen), key=float if numeric else lambda label: label)
        ranks = {label: rank for rank, label in enumerate(labels)}
        codes = np.array([*map(ranks.get, seen), -1], np.int32)[np.concatenate(self._codes)]
        return Coded(np.fromiter(labels, object, len(labels)), codes)


def _groups(columns: Sequence[Coded]) -> tuple[Coded, list[NDArray]]:
    """A group for each combination of labels that occurs, and each group's label in each column."""
    groups, keys = columns[0], [columns[0].labels]
    for labels, codes in columns[1:]:
        known = (groups.codes >= 0) & (codes >= 0)
        pairs, found = np.unique(groups.codes[known] * np.int64(len(labels)) + codes[known], return_inverse=True)
        earlier, last = np.divmod(pairs, max(len(labels), 1))
        keys = [*(key[earlier] for key in keys), labels[last]]
        shown = np.array([", ".join(map(str, row)) for row in zip(*keys, strict=True)], object)
        groups = Coded(shown, np.full(len(codes), -1, np.int32))
        groups.codes[known] = found
    return groups, keys


def load(
    sources: Sequence[Source], chosen: Chosen, omit: bool, progress: bool, scratch: Path, clocks: Clocks | None = None
) -> Loaded:
    """Unless rows with missing values are to be `omit`ted later, the first is an error.

    Dates become days: on the given `clocks`, or else on their own.
    """
    first = sources[0]
    names = tuple(first.names[k] for k in chosen.points)
    extras, labels = [*chosen.weights, *chosen.factors], [_Labels() for _ in chosen.by]
    whole = len(sources) == 1 and names == tuple(first.names) and not extras and not labels
    if whole and isinstance(first, ArrayFile) and first.array.dtype.kind in "biuf" and not clocks:
        parts = (first.array[start : start + BATCH_ROWS] for start in range(0, len(first.array), BATCH_ROWS))
        if omit or first.array.dtype.kind != "f" or all(np.isfinite(block).all() for block in parts):
            return Loaded(Array(first.array, NUMPY, names=names))
    plans = [
        (source, matching(first, [*chosen.points, *extras], source), matching(first, chosen.by, source))
        for source in sources
    ]
    widths = len(names), len(chosen.weights), len(chosen.factors)
    times = _Times(dict.fromkeys(range(len(names) * (clocks is None), sum(widths))) | dict(enumerate(clocks or ())))
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in widths]
        bar = stack.enter_context(
            tqdm(
                desc="gpukde reads",
                unit=" rows",
                unit_scale=True,
                delay=DELAY,
                leave=False,
                disable=None if progress else True,
            )
        )
        # One batch is written while the next is read.
        writer = stack.enter_context(ThreadPoolExecutor(1))
        written = writer.submit(lambda: None)
        for source, columns, by in plans:
            done = 0
            for values, cells in source.numbers(columns, by):
                values = [
                    times.as_numbers(read_values, place, source, k)
                    for place, (k, read_values) in enumerate(zip(columns, values, strict=True))
                ]
                if not omit:
                    _refuse_missing(source, columns, values, done)
                for k, seen, column in zip(by, labels, cells, strict=True):
                    if (missing := seen.add(column)).any() and not omit:
                        _refuse_missing(source, [k], [np.where(missing, np.nan, 0)], done)
                written.result()
                written = writer.submit(_append, files, widths, values)
                done += len(values[0])
                bar.update(len(values[0]))
        written.result()
        x, *others = map(_mapped, files, widths)
    weights, factors = (read_values[:, 0] if read_values.shape[1] == 1 else None for read_values in others)
    several = Array(others[0], NUMPY, names=tuple(first.names[k] for k in chosen.weights)) if widths[1] > 1 else None
    groups, keys = _groups([seen.coded() for seen in labels]) if labels else (None, [])
    named = [(first.names[k], key) for k, key in zip(chosen.by, keys, strict=True)]
    clocks = tuple(map(times.clocks.get, range(len(names))))
    return Loaded(
        Array(x, NUMPY, names=names, clocks=clocks if any(clocks) else ()), several or weights, factors, groups, named
    )
