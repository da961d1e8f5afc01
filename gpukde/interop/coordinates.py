"""The change of coordinates between the data's units and the engine's.

Reading turns dates into days and geometry into x and y, so that all columns are numbers *in the data's units*. From
there, a column on a log scale becomes its log, and longitude and latitude become three coordinates on the sphere.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.dates import ZONED, Clock, Clocks, as_objects
from gpukde.interop.tables import changed

EARTH = 6371.0088
DEGREE = math.pi / 180
# Steps that are added up, as `arange` does, can end just beyond a pole.
_POLE = 90 + 1e-9


def check_latitudes(latitudes: Array, name: str) -> None:
    if ((size := abs(latitudes)) > _POLE).any() and len(wrong := latitudes[(size > _POLE) & (size < math.inf)]):
        raise ValueError(
            f"{name} has the latitude {float(wrong[0])}, which is beyond ±90. Are the columns swapped? "
            "Longitude comes first, and both are in degrees."
        )


def _check_positive(values: Array, k: int) -> None:
    if (values <= 0).any() and len(wrong := values[(values <= 0) & (values > -math.inf)]):
        raise ValueError(
            f"transform='log' needs positive points, and column {k} holds {float(wrong[0])}. "
            "Leave such rows out, or add a constant to the column."
        )


def cosines_and_sines(degrees: Array) -> tuple[Array, Array]:
    """From the tangent of half the angle, which NumPy works out many times as fast as either."""
    tangents = namespace(degrees).tan(degrees * (DEGREE / 2))
    twice = 2 / (1 + tangents * tangents)
    return twice - 1, twice * tangents


@np.errstate(invalid="ignore")
def _put_on_sphere(longitudes: Array, latitudes: Array, radius: float, z: Array) -> None:
    xp, (cos, sin), (ring, up) = namespace(z), cosines_and_sines(longitudes), cosines_and_sines(latitudes)
    ring *= radius
    z[:, 0], z[:, 1], z[:, 2] = ring * cos, ring * sin, up * radius
    if xp.isnan(z[:, 0]).any():
        # As on a plane, an infinite location is far from every point.
        xp.copyto(z[:, :3], math.inf, where=xp.isinf(abs(longitudes) + abs(latitudes))[:, None])


class Coordinates(NamedTuple):
    """What the caller's columns are. Column k is the engine's axis `axis(k)`.

    `logs` has the bounds of each column that is on a log scale. `sphere` is the radius, if the first two are longitude
    and latitude. `crs` is anything that pyproj takes. `frames` names the library of a data frame that held times.
    """

    logs: dict[int, tuple[float, float]] = {}  # noqa: RUF012
    sphere: float | None = None
    clocks: Clocks = ()
    crs: Any = None
    frames: str | None = None

    @property
    def is_identity(self) -> bool:
        """Whether the engine works in the data's units."""
        return self.sphere is None and not self.logs

    @property
    def extra(self) -> int:
        """How many more axes the engine has than the data have columns."""
        return 0 if self.sphere is None else 1

    def axis(self, k: int) -> int:
        return k + self.extra

    def clock(self, k: int) -> Clock | None:
        return self.clocks[k] if self.clocks else None

    def kind(self, k: int) -> str:
        """One of "longitude", "latitude", "log", "time" and "plain"."""
        if self.sphere is not None and k < 2:
            return ("longitude", "latitude")[k]
        return "log" if k in self.logs else "time" if self.clock(k) else "plain"

    def refuse_sphere(self, what: str, remedy: str) -> None:
        if self.sphere is not None:
            raise ValueError(f"{what} is not supported on a sphere. {remedy}")

    def of_columns(self, chosen: list[int]) -> "Coordinates":
        """The sphere and the CRS are kept only if the first two columns stay the first."""
        clocks, is_map = tuple(map(self.clock, chosen)), chosen[:2] == [0, 1]
        logs = {place: self.logs[k] for place, k in enumerate(chosen) if k in self.logs}
        sphere, crs = (self.sphere, self.crs) if is_map else (None, None)
        return Coordinates(logs, sphere, clocks if any(clocks) else (), crs, self.frames)

    def scaled(self, k: int, values: Array) -> Array:
        """Column k on the scale on which it is smoothed. The log of what is not positive is minus infinity."""
        if k not in self.logs:
            return values
        xp, (low, high) = namespace(values), self.logs[k]
        with np.errstate(divide="ignore"):
            logs = xp.log(xp.maximum(values, 0.0))
            if low <= 0 and high == math.inf:
                return logs
            # Two routines for the log may round differently, and that must not take a value through a wall.
            walls = np.log([max(low, 0), high]).tolist()
        return xp.where((values >= low) & (values <= high), logs.clip(*walls), logs)

    def unscaled(self, k: int, values: Array) -> Array:
        """The inverse of `scaled`, within the column's bounds. Their logs give them back exactly."""
        if k not in self.logs:
            return values
        xp, bounds = namespace(values), self.logs[k]
        low, high = self.scaled(k, np.array(bounds)).tolist()
        with np.errstate(over="ignore"):
            inside = xp.exp(values).clip(*bounds)
        return xp.where(values <= low, max(bounds[0], 0.0), xp.where(values >= high, bounds[1], inside))

    def to_engine(self, x: Array, name: str = "grid", positive: bool = False) -> Array:
        """Rows in the data's units, as the engine's. Points must be `positive` on a log scale; locations need not."""
        xp = namespace(x)
        z = xp.empty((len(x), x.shape[1] + self.extra))
        if self.sphere is not None:
            check_latitudes(x[:, 1], name)
            _put_on_sphere(x[:, 0], x[:, 1], self.sphere, z)
        for k in range(2 * self.extra, x.shape[1]):
            if positive and k in self.logs:
                _check_positive(x[:, k], k)
            z[:, self.axis(k)] = self.scaled(k, x[:, k])
        return z

    def unrolled(self, z: Array) -> Array:
        """The engine's rows with longitude and latitude in place of its first three axes. Logs stay logs."""
        if self.sphere is None:
            return z
        xp = namespace(z)
        east, north = xp.arctan2(z[:, 1], z[:, 0]), xp.arctan2(z[:, 2], xp.hypot(z[:, 0], z[:, 1]))
        return xp.column_stack([east / DEGREE, north / DEGREE, z[:, 3:]])

    def from_engine(self, z: Array) -> Array:
        """The inverse of `to_engine`, with longitudes from -180 to 180."""
        x = self.unrolled(z)
        return namespace(z).column_stack([self.unscaled(k, x[:, k]) for k in range(x.shape[1])]) if self.logs else x

    def engine_table(self, table: Table, name: str, positive: bool = False) -> Any:
        """`to_engine` for a table, whose rows are changed when they are read."""
        if self.is_identity:
            return table
        if isinstance(table, GridTable) and self.sphere is None:
            return GridTable(tuple(map(self.scaled, table.columns, table.axes)), table.columns)
        return changed(table, partial(self.to_engine, name=name, positive=positive), table.d + self.extra)

    def log_jacobians(self, z: Array) -> Array:
        """For the engine's rows, the log of a density in the data's units over the engine's. It is always finite."""
        xp = namespace(z)
        with np.errstate(invalid="ignore"):
            logs = -sum(z[:, self.axis(k)] for k in self.logs)
        return xp.where(xp.isfinite(logs), logs, 0.0)

    def engine_widths(self, widths: NDArray) -> NDArray:
        """From one length for the sphere, and a width for each further column."""
        return widths if self.sphere is None else np.concatenate([widths[:1], widths[:1], widths])

    @property
    def given_widths(self) -> slice:
        """The inverse of `engine_widths`."""
        return slice(2 * self.extra, None)

    def column(self, k: int, numbers: NDArray) -> Any:
        """Column k on the host as the caller would give it: with times in place of days."""
        if (clock := self.clock(k)) is None:
            return numbers if numbers.ndim else numbers[()]
        times = clock.times(numbers)
        return times if times.ndim else as_objects(times)[()]

    def rows(self, x: NDArray, names: tuple | None) -> Any:
        """The same for rows with times: a data frame if those came in one, and else an array of objects."""
        columns = [self.column(k, x[:, k]) for k in range(x.shape[1])]
        if names is None and len(columns) == 1:
            return columns[0][:, None]
        if self.frames is None or names is None:
            return np.column_stack(
                [as_objects(column) if self.clocks[k] else column for k, column in enumerate(columns)]
            )
        import narwhals.stable.v2 as nw

        frame = nw.from_dict(dict(zip(names, map(np.asarray, columns), strict=True)), backend=self.frames)  # type: ignore[arg-type]
        zoned = [name for name, clock in zip(names, self.clocks, strict=True) if clock and clock.kind == ZONED]
        return frame.with_columns(frame.get_column(name).dt.replace_time_zone("UTC") for name in zoned).to_native()


PLAIN_COLUMNS = Coordinates()
