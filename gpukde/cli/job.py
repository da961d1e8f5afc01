"""The estimate that the `evaluate` command makes of the rows that it has read, and its values."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.api.by_group import Grouping
from gpukde.api.fitting import Shape, fit, read_rows
from gpukde.api.group_grids import range_size, shared_grid
from gpukde.api.groups import estimate_groups
from gpukde.api.kde import KDE, estimator_of
from gpukde.cli.loading import Loaded, result_array
from gpukde.cli.outcomes import Outcome
from gpukde.geo.rasters import as_cells
from gpukde.interop.containers import Array
from gpukde.interop.dates import as_times, is_time
from gpukde.interop.grid import Grid
from gpukde.interop.options import Options
from gpukde.queries.density import warn_if_transposed


def for_each_axis(values: list | None, d: int, option: str) -> list | None:
    if values is not None and len(values) not in (1, d):
        raise ValueError(f"{option} needs one entry, or one for each of the {d} columns, not {len(values)}.")
    return values and values * (d // len(values))


def _axis(first: Any, last: Any, size: int) -> NDArray:
    if not (is_time(first) or is_time(last)):
        return np.linspace(first, last, size)
    ends = as_times(np.array([first, last], object), "--grid")
    ticks = np.asarray(ends).view(np.int64)
    return (ticks[0] + np.linspace(0, ticks[1] - ticks[0], size).round().astype(np.int64)).view(ends.dtype, type(ends))


def _grid(spans: list | None, cover: Callable[[Any], Grid]) -> Grid:
    """Each of `spans` is a size, or a first place, a last place and a size. `cover(sizes)` gives the other axes."""
    if spans is None:
        return cover(None)
    covered = cover([max(span[-1], 2) for span in spans]).axes if any(len(span) == 1 for span in spans) else spans
    return Grid(*(_axis(*span) if len(span) == 3 else axis for span, axis in zip(spans, covered, strict=True)))


class Job:
    """The estimate of the rows that were read, or one for each of their groups."""

    def __init__(self, data: Loaded, shape: Shape, options: Options) -> None:
        self._data = data
        self._rows, shape, _ = read_rows(data.points, data.weights, shape._replace(bw_factors=data.factors))
        if data.groups is None:
            # A lasting estimate would read a large memory map once more for each call, to see whether it has changed.
            self._model = fit(self._rows, shape, options, lasting=False)
            warn_if_transposed(self._rows)
        else:
            self._grouping = Grouping(self._rows, data.groups, shape, options)

    def _estimate(self, group: int) -> KDE | None:
        return estimator_of(self._model) if self._data.groups is None else self._grouping.estimator(group)

    def _covering(self, cells: bool, sizes: Any) -> Grid:
        if self._data.groups is None:
            grid, model = estimator_of(self._model).grid(sizes), self._model
        else:
            grid = shared_grid(self._grouping, sizes)
            model = next(filter(None, map(self._grouping.kept_model, range(len(self._grouping.labels)))))
        return as_cells(grid, self._rows.coordinates, model.sample.domain) if cells else grid

    def polygons(self, shares: Sequence[float]) -> dict[int, Any]:
        """For each group that has an estimate."""
        groups = self._data.groups
        estimates = map(self._estimate, range(1 if groups is None else len(groups.labels)))
        frames = {group: kde.polygons(shares) for group, kde in enumerate(estimates) if kde is not None}
        if groups is not None:
            self._grouping.warn()
        if not frames:
            raise ValueError("no group has an estimate, so there are no regions.")
        return frames

    def outcome(self, at: Array | None, arguments: Namespace, cells: bool, scratch: Path) -> Outcome:
        """A raster has `cells`, which end at any walls."""
        data, rows, log = self._data, self._rows, arguments.log
        own_rows, spans = (
            arguments.at_points or arguments.leave_one_out,
            for_each_axis(arguments.grid, rows.d, "--grid"),
        )
        at, size = data.points if own_rows else at, None
        locations: Any = None
        each: tuple[int, ...]
        if at is not None:
            locations, each = at.values, (len(at.values),)
        elif data.groups is not None and rows.d == 1 and not cells and (spans is None or len(spans[0]) == 1):
            each = (size := range_size(self._grouping) if spans is None else spans[0][0],)
        else:
            each = (locations := _grid(spans, partial(self._covering, cells))).shape
        labels = None if data.groups is None or own_rows else data.groups.labels
        out = result_array((*each, *rows.each) if labels is None else (len(labels), *each), scratch)
        if labels is not None:
            found = estimate_groups(self._grouping, at or locations, size, log, out)
            locations, labels = found.locations if locations is None else locations, found.labels
        elif data.groups is not None:
            self._grouping.at_own_points(arguments.leave_one_out, log, out)
            self._grouping.warn()
        elif arguments.leave_one_out:
            estimator_of(self._model).leave_one_out(log, out=out)
        else:
            (KDE.logpdf if log else KDE.pdf)(estimator_of(self._model), at or locations, out=out)
        return Outcome(
            out,
            "log_density" if log else "density",
            data.points.names or (),
            locations,
            labels=labels,
            keys=() if labels is None else data.keys,
            estimate=self._estimate if at is None and spans is None else None,
            weights=rows.weight_columns.names or () if rows.weight_columns else (),
            coordinates=rows.coordinates,
        )
