"""Reads the chosen columns of some sources once, into memory maps that a job can pass over many times."""

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from tqdm import tqdm

from gpukde.edges.sources import BATCH_ROWS, ArrayFile, Source, is_number
from gpukde.engine.progress import DELAY
from gpukde.inputs.containers import Array
from gpukde.inputs.labels import Coded, is_missing
from gpukde.inputs.libraries import NUMPY

# Results of more bytes go to a file.
_HELD_BYTES = 1 << 26


class Wanted(NamedTuple):
    """Column names as the user typed them. No `points` means all columns that have no other use."""

    points: Sequence[str] | None
    weights: str | None = None
    factors: str | None = None
    by: str | None = None


class Loaded(NamedTuple):
    points: Array
    weights: NDArray | None
    factors: NDArray | None
    groups: Coded | None
    by: str | None


def find_column(source: Source, name: str) -> int:
    """By its name, in any letter case if that is clear, or else by its number from 1."""
    for same in (str, lambda text: text.strip().casefold()):
        if len(found := [k for k, own in enumerate(source.names) if same(own) == same(name)]) == 1:
            return found[0]
    if name.isdecimal() and 1 <= int(name) <= len(source.names):
        return int(name) - 1
    shown = ", ".join(map(repr, source.names[:30])) + ", ..." * (len(source.names) > 30)
    raise ValueError(
        f"{source.title} has no column {name!r}; it has {shown}. If these are wrong, try --skip, --header or --sep."
    )


def point_columns(source: Source, wanted: Wanted) -> list[int]:
    if wanted.points is not None:
        return [find_column(source, name) for name in wanted.points]
    taken = [find_column(source, name) for name in wanted[1:] if isinstance(name, str)]
    # R and pandas write row names in a first column without a name, and a separator at the end makes a last one.
    taken += [k for k in (0, len(source.names) - 1) if source.names[k] == ""] + [
        k for k, name in enumerate(source.names) if name.startswith("__index_level_")
    ]
    if not (columns := [k for k in range(len(source.names)) if k not in taken]):
        raise ValueError(f"{source.title} has no column left for the points. Name them with --columns.")
    return columns


def _mapped(file: IO[bytes], width: int) -> NDArray:
    file.flush()
    return np.memmap(file, np.float64, "r").reshape(-1, width) if file.tell() else np.empty((0, width))


def result_array(shape: tuple[int, ...], scratch: Path) -> NDArray:
    if (size := 8 * math.prod(shape)) <= _HELD_BYTES:
        return np.empty(shape)
    with tempfile.TemporaryFile(dir=scratch) as file:
        # Reserved now, because a full disk under a memory map would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.float64, "w+" if size > os.fstat(file.fileno()).st_size else "r+", shape=shape)


def _refuse_missing(source: Source, columns: Sequence[int], values: Sequence[NDArray], done: int) -> None:
    bad = [
        (int(np.isfinite(own).argmin()), k)
        for k, own in zip(columns, values, strict=True)
        if not np.isfinite(own).all()
    ]
    if bad:
        row, k = min(bad)
        raise ValueError(
            f"{source.place(done + row + 1)}, column {source.names[k]!r} is missing or infinite. "
            "Pass --nan-policy omit to leave such rows out."
        )


class _Labels:
    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}
        self._codes = [np.empty(0, np.int32)]

    def add(self, cells: Any) -> NDArray:
        """Return which of them are missing."""
        encoded = pc.dictionary_encode(cells, "encode")
        labels = encoded.dictionary.to_pylist()
        codes = [
            -1 if is_missing(label) or label == "" else self._seen.setdefault(label, len(self._seen))
            for label in labels
        ]
        self._codes.append(np.array([*codes, -1], np.int32)[encoded.indices.fill_null(-1).to_numpy()])
        return self._codes[-1] < 0

    def coded(self) -> Coded:
        kinds = set(map(type, self._seen))
        numeric = kinds == {str} and all(map(is_number, self._seen))
        labels = sorted(self._seen, key=float if numeric else str if len(kinds) > 1 else lambda label: label)
        ranks = np.append(np.argsort([self._seen[label] for label in labels]), -1).astype(np.int32)
        shown = labels if len(kinds) == 1 else map(str, labels)
        return Coded(np.fromiter(shown, object, len(labels)), ranks[np.concatenate(self._codes)])


def load(sources: Sequence[Source], wanted: Wanted, omit: bool, progress: bool, scratch: Path) -> Loaded:
    """Unless rows with missing values are to be `omit`ted later, the first is an error."""
    first = sources[0]
    names = tuple(first.names[k] for k in point_columns(first, wanted))
    extras, labels = [name for name in (wanted.weights, wanted.factors) if name is not None], _Labels()
    by = None if wanted.by is None else first.names[find_column(first, wanted.by)]
    whole = len(sources) == 1 and names == tuple(first.names) and not extras and by is None
    if whole and isinstance(first, ArrayFile) and first.array.ndim == 2:
        blocks = (first.array[start : start + BATCH_ROWS] for start in range(0, len(first.array), BATCH_ROWS))
        if omit or first.array.dtype.kind != "f" or all(np.isfinite(block).all() for block in blocks):
            return Loaded(Array(first.array, NUMPY, names=names), None, None, None, None)
    chosen = point_columns(first, wanted) + [find_column(first, name) for name in wanted[1:] if isinstance(name, str)]
    plans = []
    for source in sources:
        columns = chosen if source.names == first.names else [find_column(source, first.names[k]) for k in chosen]
        if wanted.points is None and len(set(source.names) - {""}) != len(set(first.names) - {""}):
            raise ValueError(f"{source.title} has other columns than {first.title}. Pick them with --columns.")
        plans.append((source, columns[: len(names) + len(extras)], None if by is None else columns[-1]))
    block = np.empty((BATCH_ROWS, len(names)))
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(1 + len(extras))]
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
        for source, columns, label in plans:
            done = 0
            for values, cells in source.numbers(columns, label):
                if not omit:
                    _refuse_missing(source, columns, values, done)
                if label is not None and (missing := labels.add(cells)).any() and not omit:
                    _refuse_missing(source, [label], [np.where(missing, np.nan, 0)], done)
                rows = block[: len(values[0])]
                for k in range(len(names)):
                    rows[:, k] = values[k]
                for file, own in zip(files, [rows, *values[len(names) :]], strict=True):
                    file.write(np.ascontiguousarray(own, np.float64).data)
                done += len(rows)
                bar.update(len(rows))
        x, *others = (_mapped(file, 1 if k else len(names)) for k, file in enumerate(files))
    weights, factors = (None if name is None else others.pop(0)[:, 0] for name in (wanted.weights, wanted.factors))
    return Loaded(Array(x, NUMPY, names=names), weights, factors, None if by is None else labels.coded(), by)
