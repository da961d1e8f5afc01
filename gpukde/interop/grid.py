"""A grid of locations, kept as one array for each axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.containers import read
from gpukde.interop.dates import UtcTimes, as_times
from gpukde.interop.libraries import is_dask
from gpukde.saving import Saved


def _read_axis(axis: Any, number: int) -> NDArray:
    name = f"axis {number} of Grid"
    axis = axis.compute() if is_dask(axis) else axis
    if (array := read(axis, name, clocks=None)).clocks and array.names is None:
        from gpukde.interop.frames import as_frame, series_values

        series = None if isinstance(axis, np.ndarray) else as_frame(axis)
        times = as_times(np.asanyarray(axis) if series is None else series_values(series, name), name)
        values = np.array(times, ndmin=1, subok=True)
    else:
        values = np.array(array.to_host(), np.float64, ndmin=1)
    if values.ndim != 1:
        raise ValueError(
            f"{name} has shape {values.shape}. Pass the 1-D axes themselves, as in Grid(x, y), "
            "not what meshgrid makes of them."
        )
    values.setflags(write=False)
    return values


def _edges(axis: NDArray) -> list:
    unit: Any = 1
    if axis.dtype.kind in "Mm":
        # Half a step needs a finer unit than days.
        axis, unit = np.asarray(axis) + np.timedelta64(0, "ms"), np.timedelta64(86_400_000, "ms")
    first, last = (axis[1] - axis[0], axis[-1] - axis[-2]) if len(axis) > 1 else (unit, unit)
    edges = [axis[0] - first / 2, axis[-1] + last / 2]
    return list(map(float, edges)) if axis.dtype.kind == "f" else edges


def _describe(axis: NDArray) -> str:
    style = "g" if axis.dtype.kind == "f" else ""
    ends = axis[[0, -1]] if style else axis[[0, -1]].astype(str)
    return f"{len(axis)} from {ends[0]:{style}} to {ends[1]:{style}}"


class Grid(Saved):
    """Every combination of the coordinates on some axes, without writing them out.

    The axes may have any order and spacing. A result ``z`` has ``z[i, j]`` at ``(x[i], y[j])``, so
    ``imshow(z.T, origin="lower", extent=grid.extent)`` draws it. An axis may hold dates or time spans.

    Examples
    --------
    >>> Grid([0, 1, 2], [10, 20]).extent
    (-0.5, 2.5, 5.0, 25.0)
    """

    __module__ = "gpukde"
    _unsaved = ("_axes",)

    def __init__(self, *axes: Any) -> None:
        if not axes:
            raise TypeError("Grid needs one array of coordinates for each axis, as in Grid(x, y).")
        self._axes = tuple(_read_axis(axis, number) for number, axis in enumerate(axes))

    def _to_state(self) -> dict[str, Any]:
        zoned = [k for k, axis in enumerate(self._axes) if isinstance(axis, UtcTimes)]
        return {"axes": tuple(map(np.asarray, self._axes)), "in_utc": zoned}

    def _from_state(self, state: dict[str, Any]) -> None:
        zoned = state.get("in_utc", ())
        Grid.__init__(self, *(axis.view(UtcTimes) if k in zoned else axis for k, axis in enumerate(state["axes"])))

    @property
    def axes(self) -> tuple[NDArray, ...]:
        """The coordinates on each axis. Times that had a zone are in UTC."""
        return self._axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a result."""
        return tuple(map(len, self._axes))

    @property
    def extent(self) -> tuple[Any, ...]:
        """The outer edges of the first and last cell on each axis. A lone cell is one unit, or one day, wide."""
        if not all(self.shape):
            raise ValueError("a Grid with an empty axis has no extent.")
        return tuple(edge for axis in self._axes for edge in _edges(axis))

    def __repr__(self) -> str:
        axes = (_describe(axis) if len(axis) else "none" for axis in self._axes)
        return f"<Grid: {', '.join(axes)}>"
