"""The banded matrices that take one axis of a lattice to places along it. Lengths are in bandwidths."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND
from gpukde.backend.lattice import BandFormula
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Band, Buffer, Mesh
from gpukde.engine.lattice.spline import MOST_PHASE, Spline, envelope, sharpened, taps

UNIT = 2.0**-53
_ONE = np.ones(1)


def guard_edge(splines: tuple[Spline, ...], mesh: Mesh) -> float:
    """A guard's points lie up to this node, plus the half stencil by which a reader looks around."""
    return sum(s.order / 2 * s.step / splines[0].step for s in splines) + mesh.guard if mesh.guard else 0.0


def nodes_read(nodes: NDArray, group: int, reach: float, size: int, guard: int, edge: float) -> tuple[NDArray, ...]:
    """Places in groups, the first node that each reads and the one after its last, and those on an endless axis."""
    places = nodes.take(np.arange(len(nodes) + -len(nodes) % group), mode="clip").reshape(-1, group)
    places = np.minimum(np.maximum(places, -1e15), 1e15)
    start, stop = np.ceil(places.min(axis=1) - reach), np.floor(places.max(axis=1) + reach) + 1
    # A guard stands for all that lies beyond it, so every place on its side reads it.
    first = np.where(start <= edge, 0, np.minimum(start, size - guard))
    return places, first, np.where(stop >= size - edge, size, np.maximum(stop, guard)), start, stop


def _blocks(nodes: NDArray, reach: float, size: int, guard: int, edge: float) -> tuple[NDArray, NDArray, NDArray]:
    """Lay out a band to places that are `nodes` along an axis, with a `reach` in nodes.

    Return its blocks, those of them that have to be filled (each with its guard), and the places of those.
    """
    places, first, last, start, stop = nodes_read(nodes, BAND, reach, size, guard, edge)
    nodes = places.ravel()[: len(nodes)]
    pitch = float(nodes[1] - nodes[0]) if len(nodes) > BAND else 0.0
    filled = blocks = np.array([first, last, first - start, np.full(len(first), guard)], np.int64).T
    distinct: NDArray | slice = slice(None)
    # On places a whole number of nodes apart, every block that touches no guard is a part of one and the same block.
    if pitch % 1 == 0 < pitch and (nodes[1:] - nodes[:-1] == pitch).all():
        distinct = ((first == 0) | (last == size)).nonzero()[0] if guard else slice(0)
        filled = np.concatenate([blocks[distinct], [[int(start[0]), int(stop[0]), 0, 0]]])
        places = np.concatenate([places[distinct], places[:1]])
    lengths = filled[:, 1] - filled[:, 0]
    offsets = lengths.cumsum() - lengths
    blocks[:, 2] += offsets[-1]
    blocks[distinct, 2] = offsets[: len(first[distinct])]
    filled[:, 2] = offsets
    return blocks[:, :3].copy(), filled.copy(), places


class Bands:
    """From one `axis` of a mesh to places that are `nodes` along it, for a lattice that `splines` spread and gather.

    The mesh's points lie within the raw `extent` of its anchor. The places may be one of so many `images`.
    """

    def __init__(
        self,
        backend: Backend,
        splines: tuple[Spline, ...],
        reach: float,
        mesh: Mesh,
        axis: int,
        extent: NDArray,
        nodes: NDArray,
        images: int = 0,
    ) -> None:
        self._backend, self.splines, self.reach, self._outputs = backend, splines, reach, len(nodes)
        step, self._size = splines[0].step, mesh.sizes[axis]
        self._edge = guard_edge(splines, mesh)
        blocks, self._filled, self._places = _blocks(nodes, reach / step, self._size, mesh.guard, self._edge)
        self._blocks = backend.upload(blocks)
        # A position's rounding grows with the raw distances that go into it.
        self._blur = 4 * UNIT * (np.abs(mesh.transform[2 + axis]).dot(extent) + self._size + 2 * reach / step) * step
        # An image's position holds a wall's twice over, and adding up the images rounds once for each.
        self._blur += bool(images) * 3 * self._blur + images * UNIT
        self._hermites: dict[int, Band] = {}

    def _fill(self, value: NDArray, odd: bool, error: NDArray, weight: NDArray) -> list[Band]:
        step, valid = self.splines[0].step, MOST_PHASE / max(spline.step for spline in self.splines)
        formula = BandFormula(step, self.reach, valid, self._edge, value, odd, error, weight, self._blur)
        matrices = self._backend.lattice.band_matrices(self._places, self._filled, self._size, formula)
        return [Band(self._outputs, self._blocks, matrix) for matrix in matrices]

    def gaussian(self) -> list[Band]:
        """The Gaussian, and its upper bound."""
        bands = self._fill(sharpened(self.splines), False, envelope(self.splines), _ONE)
        self._hermites[0] = bands[0]
        return bands

    def hermite(self, order: int) -> Band:
        """The Gaussian times a Hermite polynomial in the offset from the place to the node."""
        if order not in self._hermites:
            self._hermites[order] = self._fill(sharpened(self.splines, order), order % 2 == 1, _ONE, _ONE)[0]
        return self._hermites[order]

    def slope_excess(self, tolerance: float, rounding: float) -> tuple[Band, Band]:
        """Stand-ins for the Gaussian and its upper bound, whose products sum to a slope's error less its allowance.

        A slope's error is at most `growth` times the Gaussian's, and its magnitude |t| at least t^2 / reach.
        """
        growth = np.array([1, max(spline.order for spline in self.splines) + 17]) / 8
        squares = np.polyadd(sharpened(self.splines, 2), sharpened(self.splines))
        credit = -np.polyadd(growth, 0.9 * tolerance / self.reach * squares)
        error = np.polyadd(1.1 * envelope(self.splines), [rounding])
        return self._fill(credit, False, _ONE, _ONE)[0], self._fill(_ONE, False, error, growth)[1]


def stencil_band(backend: Backend, firsts: NDArray, weights: NDArray) -> Band:
    """The band whose output i weighs the nodes from `firsts[i]` on by row i of `weights`."""
    (count, length), outputs = weights.shape, np.arange(len(firsts))
    lows, highs = (extreme.reduceat(firsts, outputs[::BAND]) for extreme in (np.minimum, np.maximum))
    sizes = highs + length - lows
    starts, matrix = np.cumsum(sizes) - sizes, np.zeros((sizes.sum(), BAND))
    entries = (firsts + (starts - lows)[outputs // BAND]) * BAND + outputs % BAND
    matrix.put(entries[:, None] + BAND * np.arange(length), weights)
    return Band(count, backend.upload(np.column_stack([lows, highs + length, starts])), backend.upload(matrix))


def spline_band(backend: Backend, order: int, positions: NDArray) -> Band:
    """The band that reads one axis of a lattice at these positions with a spline, as a gather would."""
    cells = positions.astype(np.int64)
    return stencil_band(backend, cells, np.vander(positions - cells - 0.5, order) @ taps(order))


def apply_bands(backend: Backend, bands: list[Band], mesh: Mesh, lattice: Buffer) -> Buffer:
    """One to each axis."""
    for size, band in zip(mesh.sizes, bands, strict=True):
        lattice = backend.lattice.band(lattice.reshape(size, lattice.size // size), band)
    return lattice.reshape(lattice.size)
