"""The results of the `evaluate` command, as tables and as arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpukde.cli.sources import BATCH_ROWS, Source, common_type, converted, same_columns
from gpukde.interop.coordinates import PLAIN_COLUMNS, Coordinates
from gpukde.interop.dates import UtcTimes
from gpukde.interop.grid import Grid


def unused_name(name: str, taken: Sequence[str]) -> str:
    lower = {word.casefold() for word in taken}
    return next(
        word for word in (name, *(f"{name}_{k}" for k in range(2, len(taken) + 3))) if word.casefold() not in lower
    )


def plain_labels(labels: NDArray) -> NDArray:
    """As numbers or text, which a file can hold without a pickle."""
    labels = np.array(labels.tolist())
    return labels.astype(str) if labels.dtype == object else labels


def _cells(places: NDArray) -> pa.Array:
    """Times come without the decimals that none of them needs."""
    if places.dtype.kind != "M":
        return pa.array(places)
    times = np.asarray(places)
    unit = next(
        resolution
        for resolution in ("s", "ms", "us", "ns")
        if np.array_equal(times.astype(f"M8[{resolution}]"), times, True)
    )
    return pa.array(times.astype(f"M8[{unit}]"), pa.timestamp(unit, "UTC" if isinstance(places, UtcTimes) else None))


class Outcome(NamedTuple):
    """`values`, which are called `title`, at locations whose columns are `names`.

    Those are a `Grid`, or rows that came from `sources`. With `labels`, the values have a first axis for the groups,
    and the locations may be a row of one coordinate for each group. `keys` are the columns that made the groups.
    """

    values: NDArray
    title: str
    names: tuple
    locations: Grid | NDArray
    sources: Sequence[Source] = ()
    labels: NDArray | None = None
    keys: Sequence[tuple[str, NDArray]] = ()
    # If the grid is the default one: a group's `KDE`, or None where it has none. A picture is drawn from that.
    estimate: Callable[[int], Any] | None = None
    # The names of several columns of weights, for which the values then have a last axis.
    weights: tuple = ()
    # What the columns are. Rows from `sources` hold days in place of dates, and other locations the dates themselves.
    coordinates: Coordinates = PLAIN_COLUMNS

    @property
    def by(self) -> str:
        """What the labels stand for."""
        return ", ".join(name for name, _ in self.keys)

    def _header(self, names: Sequence[str]) -> list[str]:
        """With the keys before those names and the titles after them, none taking another's name."""
        keys: list[str] = []
        for name, _ in self.keys:
            keys.append(unused_name(name, [*keys, *names]) if name in (*keys, *names) else name)
        header = [*keys, *names]
        for title in [f"{self.title}_{name}" for name in self.weights] or [self.title]:
            header.append(unused_name(title, header))
        return header

    def _rows(self) -> NDArray:
        """The values, with a column for each column of weights."""
        return self.values.reshape(-1, len(self.weights) or 1)

    def _made_rows(self) -> Iterator[pa.RecordBatch]:
        flat, keys = self._rows(), [pa.array(key.tolist()) for _, key in self.keys]
        each = len(flat) // (1 if self.labels is None else len(self.labels) or 1) or 1
        at = self.locations
        axes = list(map(_cells, at.axes if isinstance(at, Grid) else [at.reshape(-1)]))
        for start in range(0, max(len(flat), 1), BATCH_ROWS):
            group, node = np.divmod(rows := np.arange(start, min(start + BATCH_ROWS, len(flat))), each)
            places = map(pa.Array.take, axes, np.unravel_index(node, at.shape) if isinstance(at, Grid) else [rows])
            columns = [*(key.take(group) for key in keys), *places, *flat[start : start + BATCH_ROWS].T]
            yield pa.record_batch(columns, self._header(self.names))

    def _source_rows(self, typed: bool) -> Iterator[pa.RecordBatch]:
        names = self.sources[0].names
        orders: list[Any] = [same_columns(names, source.names) for source in self.sources]
        readers = (
            [next(part.records(typed)).select(order).schema for part, order in zip(self.sources, orders, strict=True)]
            if typed and len(orders) > 1
            else []
        )
        types = [common_type(kinds) for kinds in zip(*(schema.types for schema in readers), strict=True)]
        flat, done, header = self._rows(), 0, self._header(names)
        for labels in zip(*(key for _, key in self.keys), strict=True) if self.keys else [()]:
            for source, order in zip(self.sources, orders, strict=True):
                for batch in source.records(typed):
                    columns = [batch[k] for k in order]
                    for k, kind in enumerate(types):
                        columns[k] = converted(columns[k], kind, f"column {names[k]!r}")
                    keys = [pa.repeat(label, len(batch)) for label in labels]
                    values = flat[done : done + len(batch)]
                    yield pa.record_batch([*keys, *columns, *values.T], header)
                    done += len(batch)
        if done != len(flat):
            raise ValueError("an input changed while it was being read.")

    def batches(self, typed: bool) -> Iterator[pa.RecordBatch]:
        """A table with any group first and the values last. Text stays as it was read, unless `typed`."""
        return self._source_rows(typed) if self.sources else self._made_rows()

    def arrays(self) -> dict[str, Any]:
        """For an .npz file."""
        arrays = {self.title: self.values, "columns": np.array(self.names)}
        if self.weights:
            arrays["weights"] = np.array(self.weights)
        if self.labels is not None:
            keys = [plain_labels(key) for _, key in self.keys]
            arrays["labels"] = np.column_stack([key.astype(str) for key in keys]) if len(keys) > 1 else keys[0]
        if isinstance(self.locations, Grid):
            return arrays | {f"axis{k}": np.asarray(axis) for k, axis in enumerate(self.locations.axes)}
        if self.sources and (clocks := self.coordinates.clocks):
            return arrays | {"locations": np.add(self.locations, [(clock and clock.origin) or 0 for clock in clocks])}
        return arrays | {"locations": np.asarray(self.locations)}
