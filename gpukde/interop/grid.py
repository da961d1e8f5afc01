"""A grid of locations, kept as one array for each axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.containers import read
from gpukde.saving import Saved


def _read_axis(axis: Any, number: int) -> NDArray:
    values = np.array(read(axis, f"axis {number} of Grid").to_host(), np.float64, ndmin=1)
    if values.ndim != 1:
        raise ValueError(
            f"axis {number} of Grid has shape {values.shape}. Pass the 1-D axes themselves, as in Grid(x, y), "
            "not what meshgrid makes of them."
        )
    values.setflags(write=False)
    return values


class Grid(Saved):
    """Every combination of the coordinates on some axes, without writing them out.

    The axes may have any order and spacing. A result ``z`` has ``z[i, j]`` at ``(x[i], y[j])``, so
    ``imshow(z.T, origin="lower", extent=grid.extent)`` draws it.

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
        return {"axes": self._axes}

    def _from_state(self, state: dict[str, Any]) -> None:
        Grid.__init__(self, *state["axes"])

    @property
    def axes(self) -> tuple[NDArray, ...]:
        """The coordinates on each axis."""
        return self._axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a result."""
        return tuple(map(len, self._axes))

    @property
    def extent(self) -> tuple[float, ...]:
        """The outer edges of the first and last cell on each axis. A lone cell is one unit wide."""
        if not all(self.shape):
            raise ValueError("a Grid with an empty axis has no extent.")
        edges: list[float] = []
        for axis in self._axes:
            first, last = (axis[1] - axis[0], axis[-1] - axis[-2]) if len(axis) > 1 else (1, 1)
            edges += [float(axis[0] - first / 2), float(axis[-1] + last / 2)]
        return tuple(edges)

    def __repr__(self) -> str:
        axes = (f"{len(axis)} from {axis[0]:g} to {axis[-1]:g}" if len(axis) else "none" for axis in self._axes)
        return f"<Grid: {', '.join(axes)}>"
