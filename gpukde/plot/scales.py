"""How columns go on a picture's axes: as plain numbers, on a log scale, as dates, or as longitude and latitude.

A mesh is laid out where the smoothing is done, in logs and in days. The estimate is asked in the data's units, and
Matplotlib gets those too, with dates as its own numbers.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from numpy.typing import NDArray

from gpukde.interop.containers import Array, read
from gpukde.interop.coordinates import DEGREE, EARTH, PLAIN_COLUMNS, Coordinates
from gpukde.interop.dates import SPANS
from gpukde.interop.geometry import COLUMNS
from gpukde.interop.grid import Grid
from gpukde.interop.libraries import NUMPY
from gpukde.plot import canvas
from gpukde.plot.mesh import Mesh, mesh_of, picture_mesh, picture_window
from gpukde.queries.footprint import Footprint, Window

_EPOCH = np.datetime64("1970-01-01")


def _by_column(change: Callable[[int, NDArray], NDArray], rows: NDArray) -> NDArray:
    return np.stack([change(k, rows[..., k]) for k in range(rows.shape[-1])], axis=-1)


class Scales(NamedTuple):
    """With `log_axes`, a column that is smoothed in logs gets a log axis, and the density is drawn per decade of it.

    Only then do areas in the picture stand for mass.
    """

    coordinates: Coordinates = PLAIN_COLUMNS
    log_axes: bool = True

    @property
    def decades(self) -> int:
        """The number of log axes."""
        return len(self.coordinates.logs) if self.log_axes else 0

    def _has_dates(self, k: int) -> bool:
        return (clock := self.coordinates.clock(k)) is not None and clock.kind != SPANS

    def given(self, k: int, values: Any, name: str) -> NDArray:
        """Values that the caller gave for column k, as a mesh has them."""
        clock = self.coordinates.clock(k)
        numbers = read(values, name, clocks=() if clock is None else (clock,)).to_host()
        return self.coordinates.scaled(k, np.asarray(numbers, np.float64))

    def mesh(self, grid: Grid) -> Mesh:
        """For a grid that the caller gave."""
        return mesh_of(Grid(*(self.given(k, axis, f"axis {k} of grid") for k, axis in enumerate(grid.axes))))

    def meshes(
        self, grid: Any, footprints: Sequence[Footprint], window: Window | None = None, core: bool = False, **how: bool
    ) -> list[Mesh]:
        """One for each estimate, over one window. `grid` is a `Grid`, its size, or None. See `picture_mesh`."""
        if not isinstance(grid, Grid):
            window = window or picture_window(footprints, core)
            return [picture_mesh([footprint], window, grid, **how) for footprint in footprints]
        if len(grid.axes) != (d := footprints[0].box.shape[1]):
            raise ValueError(f"grid has {len(grid.axes)} axes, but points has {d} columns.")
        return [self.mesh(grid)] * len(footprints)

    def asked(self, at: Grid | NDArray) -> Any:
        """A mesh's locations, or rows like them, as an estimate takes them."""
        coordinates = self.coordinates
        if isinstance(at, Grid):
            return Grid(*(coordinates.column(k, coordinates.unscaled(k, axis)) for k, axis in enumerate(at.axes)))
        return Array(_by_column(coordinates.unscaled, at), NUMPY, clocks=coordinates.clocks)

    def place(self, k: int, values: NDArray) -> NDArray:
        """Where the values of column k in a mesh are drawn."""
        origin = self.coordinates.clock(k).origin + dates.date2num(_EPOCH) if self._has_dates(k) else 0  # type: ignore[union-attr]
        return self.coordinates.unscaled(k, values) + origin

    def placed(self, rows: NDArray) -> NDArray:
        return _by_column(self.place, rows)

    def shown(self, mesh: Mesh) -> Mesh:
        at, window = mesh.locations, mesh.window._replace(ends=self.placed(mesh.window.ends))
        at = Grid(*map(self.place, range(len(at.axes)), at.axes)) if isinstance(at, Grid) else self.placed(at)
        return mesh._replace(locations=at, window=window)

    def stretch(self, at: Grid | NDArray) -> NDArray | float:
        """At a mesh's locations, the data's volume in a unit of the mesh's."""
        if not (logs := self.coordinates.logs):
            return 1.0
        columns = np.ix_(*at.axes) if isinstance(at, Grid) else np.moveaxis(at, -1, 0)
        return reduce(np.multiply, (np.exp(columns[k]) for k in logs))

    def gain(self, at: Grid | NDArray) -> NDArray | float:
        """What is drawn at a mesh's locations, over the density in the data's units."""
        return self.stretch(at) * math.log(10) ** self.decades if self.decades else 1.0

    def within(self, rows: NDArray, window: Window) -> NDArray:
        """The rows, with any longitudes in the turn that starts with the window."""
        if self.coordinates.sphere is None:
            return rows
        return np.column_stack([(rows[:, 0] - window.ends[0, 0]) % 360 + window.ends[0, 0], rows[:, 1:]])

    def title(self, quantity: str = "density") -> str:
        """With the units that the axes do not show."""
        units = ["km²"] * (self.coordinates.sphere == EARTH) + ["day"] * any(self.coordinates.clocks)
        units += ["square decade" if self.decades > 1 else "decade"] * (self.decades > 0)
        return " per ".join([quantity, *units])

    def names(self, columns: Sequence[Any]) -> list:
        """For the axes."""
        names = list(columns)
        if self.coordinates.sphere is not None and tuple(names) in (COLUMNS, (None, None)):
            return ["longitude", "latitude"]
        for k, clock in enumerate(self.coordinates.clocks):
            if clock is not None and clock.kind == SPANS:
                names[k] = "days" if names[k] is None else f"{names[k]} (days)"
        return names

    def label(self, ax: Axes, columns: Sequence[Any], quantity: str = "density") -> None:
        """For a picture of one column or two."""
        canvas.label(ax, *[*self.names(columns), self.title(quantity)][:2])

    def prepare_axis(self, k: int, axis: Axis) -> None:
        if self.log_axes and k in self.coordinates.logs and axis.get_scale() != "log":
            (axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale)("log")
        if self._has_dates(k) and axis.get_converter() is None:
            # Matplotlib's usual dates are so long and so many that they run into each other.
            axis.update_units(np.array([_EPOCH]))
            most = int(np.clip(0.75 * axis.get_tick_space(), 6, 11))
            axis.set_major_locator(locator := dates.AutoDateLocator(minticks=2 if most < 8 else 3, maxticks=most))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))

    def prepare(self, ax: Axes, window: Window) -> None:
        """Give the axes their scales, and a map its true shape in the middle of the window."""
        for k, axis in enumerate((ax.xaxis, ax.yaxis)[: window.ends.shape[1]]):
            self.prepare_axis(k, axis)
        if (self.coordinates.sphere is not None or self.coordinates.crs is not None) and ax.get_aspect() == "auto":
            aspect, (across, up) = 1.0, window.spans
            if self.coordinates.sphere is not None and 0 <= across < 180:
                aspect = 1 / max(math.cos(window.ends[:, 1].mean() * DEGREE), 0.1)
            elif self.coordinates.sphere is not None and up > 0:
                # A belt around the globe, as at a pole, would be a mere line.
                aspect = max(1, across / up / 4)
            ax.set_aspect(aspect)
