"""The results of the `evaluate` command, as tables and as arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpukde.edges.sources import BATCH_ROWS, Source
from gpukde.engine.tables import GridTable
from gpukde.inputs.grid import Grid


def unused_name(name: str, taken: Sequence[str]) -> str:
    lower = {own.casefold() for own in taken}
    return next(
        own for own in (name, *(f"{name}_{k}" for k in range(2, len(taken) + 3))) if own.casefold() not in lower
    )


class Outcome(NamedTuple):
    """`values`, which are called `title`, at locations whose columns are `names`.

    Those are a `Grid`, or rows that came from `sources`. With `labels` from the column `by`, the values have a first
    axis for the groups, and the locations may be a row of one coordinate for each group.
    """

    values: NDArray
    title: str
    names: tuple
    locations: Grid | NDArray
    sources: Sequence[Source] = ()
    labels: NDArray | None = None
    by: str | None = None
    # If the grid is the default one: a group's `KDE`, or None where it has none. A picture is drawn from that.
    estimate: Callable[[int], Any] | None = None

    def _places(self, group: NDArray, start: int, stop: int) -> list[NDArray]:
        indices = np.arange(start, stop)
        if not isinstance(self.locations, Grid):
            return [self.locations.reshape(-1)[indices]]
        table = GridTable(self.locations.axes, tuple(range(len(self.names))))
        return list(table.sample(indices - group * table.n).T)

    def _made_rows(self) -> Iterator[pa.RecordBatch]:
        flat, labels = self.values.reshape(-1), None if self.labels is None else pa.array(self.labels.tolist())
        each = len(flat) // (1 if self.labels is None else len(self.labels) or 1) or 1
        for start in range(0, max(len(flat), 1), BATCH_ROWS):
            stop = min(start + BATCH_ROWS, len(flat))
            group = np.arange(start, stop) // each
            columns: list[Any] = [*self._places(group, start, stop), flat[start:stop]]
            names = [*self.names] if labels is None else [str(self.by), *self.names]
            yield pa.record_batch(
                columns if labels is None else [labels.take(group), *columns], [*names, unused_name(self.title, names)]
            )

    def _source_rows(self, typed: bool) -> Iterator[pa.RecordBatch]:
        names = self.sources[0].names
        orders = [
            range(len(names)) if own.names == names else list(map(own.names.index, names)) for own in self.sources
        ]
        readers = (
            [next(own.records(typed)).select(order).schema for own, order in zip(self.sources, orders, strict=True)]
            if typed and len(orders) > 1
            else []
        )
        types = [{schema.field(k).type for schema in readers} for k in range(len(names))]
        # Where files disagree on a column's type, it takes one that holds all of them.
        common = [
            None
            if len(own) < 2
            else pa.float64()
            if all(pa.types.is_floating(t) or pa.types.is_integer(t) for t in own)
            else pa.string()
            for own in types
        ]
        flat, done = self.values.reshape(-1), 0
        for label in [None] if self.labels is None else self.labels.tolist():
            for source, order in zip(self.sources, orders, strict=True):
                for batch in source.records(typed):
                    columns = [
                        batch[k] if kind is None else batch[k].cast(kind) for k, kind in zip(order, common, strict=True)
                    ]
                    own = names
                    if self.labels is not None:
                        columns, own = (
                            [pa.repeat(label, len(batch)), *columns],
                            [unused_name(str(self.by), names), *names],
                        )
                    values = flat[done : done + len(batch)]
                    yield pa.record_batch([*columns, values], [*own, unused_name(self.title, own)])
                    done += len(batch)
        if done != len(flat):
            raise ValueError("an input changed while it was being read.")

    def batches(self, typed: bool) -> Iterator[pa.RecordBatch]:
        """A table with any group first and the values last. Text stays as it was read, unless `typed`."""
        return self._source_rows(typed) if self.sources else self._made_rows()

    def arrays(self) -> dict[str, NDArray]:
        """For an .npz file."""
        arrays = {self.title: self.values, "columns": np.array(self.names)}
        if self.labels is not None:
            labels = np.array(self.labels.tolist())
            arrays["labels"] = labels.astype(str) if labels.dtype == object else labels
        if isinstance(self.locations, Grid):
            return arrays | {f"axis{k}": axis for k, axis in enumerate(self.locations.axes)}
        return arrays | {"locations": self.locations}
