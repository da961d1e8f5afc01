"""The records that the methods share while they work on one job."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import UNITS
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Budget, Buffer, Whitening
from gpukde.engine import tuning
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.cache import Cache
from gpukde.engine.kernel_spec import PLAIN, KernelSpec
from gpukde.engine.points import Chunk, Points
from gpukde.engine.tables import GridTable, listed_rows, scattered_rows

Value = TypeVar("Value")
_identity = functools.lru_cache(maxsize=4)(np.eye)


class PointSet(NamedTuple):
    """`n` points whose weights have one sign, and add up to at most `weight`.

    Sums over point sets add up, and so do their errors. `key` names it in a cache; None keeps it out.
    One that serves only for planning may have just a sample of so many points `listed` in its chunks.
    """

    n: int
    weight: float
    sign: int
    key: Hashable
    chunks: Callable[[], Iterable[Chunk]]
    listed: int | None = None


class Totals(NamedTuple):
    """For each location of a batch, sum(w 2^-|z - z'|^2) is sums / 2^shifts. Each moment has totals of its own."""

    sums: Buffer
    shifts: Buffer


class Targets:
    """Locations that belong to the totals at `rows`, or to all of them. A `grid` is written out only if need be.

    If they are all or some of a grid's nodes, they lie `within` it, and their rows are their numbers there.
    """

    def __init__(self, backend: Backend, locations: Buffer | GridTable, rows: Buffer | None = None) -> None:
        self._backend, self.rows = backend, rows
        self.within = self.grid = locations if isinstance(locations, GridTable) else None
        self._x: Buffer = None if isinstance(locations, GridTable) else locations
        self._sample: NDArray | None = None
        self.size: int = locations.n if isinstance(locations, GridTable) else len(locations)

    def x(self) -> Buffer:
        if self._x is None and self.grid:
            self._x = self.grid.rows(self._backend, 0, self.size)
        return self._x

    def subset(self, indices: Buffer) -> "Targets":
        backend = self._backend
        x = self.grid.nodes(backend, 0, indices) if self.grid else backend.take(self._x, indices)
        subset = Targets(backend, x, indices if self.rows is None else backend.take(self.rows, indices))
        subset.within = self.within
        return subset

    def batch_rows(self) -> Array:
        """Their rows in the batch."""
        return listed_rows(self._backend, self.rows, self.size)

    def sample(self, count: int) -> NDArray:
        """At most so many of them, on the host."""
        if self._sample is None or len(self._sample) != min(count, self.size):
            self.sample_beside([], count)
        return cast(NDArray, self._sample)

    def sample_beside(self, shares: Iterable[tuple[Buffer, int]], count: int) -> list[NDArray]:
        """On the host, so many rows of each of some buffers. The targets' own sample shares the wait for them."""
        backend, grid = self._backend, self.grid
        asked = chain(shares, [] if grid else [(self._x, count)])
        parts = [
            backend.array(backend.take(x, backend.upload(scattered_rows(len(x), size).astype(np.int32))))
            for x, size in asked
        ]
        if parts and backend.xp is not np:
            parts = np.split(
                to_host(backend.xp.concatenate(parts)), np.cumsum([len(part) for part in parts[:-1]], dtype=int)
            )
        self._sample = grid.sample(scattered_rows(self.size, count)) if grid else parts.pop()
        return parts


class Image(NamedTuple):
    """Says that the targets are images of locations: reflected on the axes whose `signs` are negative, and moved.

    Their errors may take `share` of what the totals hold already.
    """

    signs: NDArray
    share: float


class Job(NamedTuple):
    """The work on the batch of locations from `start` on. There is a `cache` if what is prepared can serve twice.

    `tag` tells the whitenings apart that share a cache. `at_points` says if the locations are the table of points.
    Images beyond `walls` are still to be added: a lattice folds them into its bands. Otherwise, if it `has_images`,
    they come as targets of their own. One that is `shared` by several processes must be the same on any back end.
    Lattices are planned as if the sum that judges a slope were `slope_margin` times smaller than the plain sum.
    """

    backend: Backend
    points: Points
    whitening: Whitening
    budget: Budget
    cache: Cache | None
    spec: KernelSpec = PLAIN
    log: bool = False
    tag: Hashable = None
    has_images: bool = False
    at_points: bool = False
    start: int = 0
    image: Image | None = None
    walls: Domain | None = None
    shared: bool = False
    slope_margin: float = tuning.SLOPE_MARGINS[0]

    @property
    def lattice_tolerance(self) -> float:
        """The error beside the plain sum that a lattice must reach."""
        return self.budget.tolerance / (self.slope_margin if self.spec.slopes else 1)

    @property
    def image_gain(self) -> float:
        """With their images, the points lose as much to a lattice's cut-offs as if they were so many times as heavy."""
        if self.walls is None:
            return 1.0
        lengths = (self.walls.length(k) * float(self.to_bandwidths[k, k]) for k in self.walls.axes)
        return 2 * math.prod(2 + math.sqrt(2 * math.pi) / length for length in lengths)

    def sign(self, point_set: PointSet, output: int) -> float:
        """The sign with which a point set's moment counts."""
        slopes = self.spec.slopes
        return float(point_set.sign * (self.image.signs[slopes[output]] if slopes and self.image else 1))

    @property
    def to_bandwidths(self) -> NDArray:
        """The (d, d) matrix from raw differences to whitened ones, in bandwidths."""
        matrix = self.whitening.matrix / UNITS
        return matrix * _identity(len(matrix)) if self.whitening.is_diagonal else matrix

    def prepared(self, key: Hashable, details: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` prepares from the points named by `key`, kept if it may serve again."""
        if key is None or self.cache is None:
            return make()
        return self.cache.get(self.backend, (key, self.tag, self.whitening.wide, self.backend.threads, details), make)
