"""The two stages that a block's channels can share: a lattice, and pairs. Each certifies every channel by itself."""

import math
from collections.abc import Hashable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.channels import ChannelCertificate, Channels
from gpukde.backend.constants import DECAY, LATTICE_SHIFT, PAIR_BITS, PAIR_SHIFT, POSITIVE, TILE, UNITS
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Band, Buffer, Details, Mesh, Report, Tiles
from gpukde.engine.boundaries.bands import FoldedBands
from gpukde.engine.job import Job, Targets
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.lattice.method import LatticeMethod, grid_places, lattice_mesh, longest_sum, second_lattice
from gpukde.engine.lattice.spline import taps
from gpukde.engine.pairs.details import source_details
from gpukde.engine.pairs.tiles import localise, pack, spatial_order
from gpukde.engine.payload.columns import Block


class Allowance(NamedTuple):
    """What a sum may be off by: `tolerance` of itself, `share` of what it is added to, and its channel's floor.

    Floors are 2^log2_floors in the channels' units, less 2^log2_lost of a channel's weight.
    """

    tolerance: float
    share: float
    log2_floors: NDArray
    log2_lost: float

    def certificate(self, job: Job, block: Block, shift: float, rounding: float, bits: float) -> ChannelCertificate:
        """For sums that are stored times 2^shift, and lack up to 2^-bits of a channel's weight."""
        lost = block.weights * (2 ** (shift - bits) + 2 ** (shift + self.log2_lost))
        floors = np.exp2(self.log2_floors + shift) * (1 - rounding) - lost
        return ChannelCertificate(self.tolerance - rounding, self.share, job.backend.upload(floors))


class Sources:
    """The points in an order in which neighbours follow each other. Every block shares what is made of them."""

    def __init__(self, job: Job, sample_size: int) -> None:
        self._job, backend = job, job.backend
        (self._chunk,) = job.points.chunks(backend, POSITIVE)
        self.order = spatial_order(backend, self._chunk.x, job.whitening, sample_size)
        self.rows = self.order if self._chunk.rows is None else backend.take(self._chunk.rows, self.order)

    @cached_property
    def x(self) -> Buffer:
        return self._job.backend.take(self._chunk.x, self.order)

    @cached_property
    def places(self) -> NDArray:
        """On the host, the place in that order of each row of the table, or -1."""
        places = np.full(self._job.points.table.n, -1, np.int32)
        places[self._job.backend.download(self.rows)] = np.arange(len(self.rows), dtype=np.int32)
        return places

    @cached_property
    def packed(self) -> tuple[Tiles, Buffer, Details]:
        """Their tiles, the heap of those tiles' boxes, and their widths."""
        job, backend = self._job, self._job.backend
        by_source = source_details(job, self._chunk, self.order)
        tiles = pack(backend, self._chunk.x, self.order, job.whitening, None, 0, by_source.gains)
        boxes = localise(backend, job.spec.term(job.points.d, "float64"), tiles, by_source.scales).boxes
        nothing, no_rows = backend.empty((0,)), backend.empty((0,), np.int32)
        widths = (nothing, nothing.reshape(0, 2)) if by_source.scales is None else (by_source.scales, by_source.ranges)
        return (
            tiles,
            boxes,
            Details(job.spec.profile, *widths, nothing, no_rows, nothing, no_rows.reshape(0, 0, 2), 0.0),
        )


def pair_rounding(n: int) -> float:
    """The relative rounding of a sum over `n` points: within a tile, and then tile by tile."""
    return UNIT * (2 * TILE + n / TILE)


class SharedPairs:
    """Sums are stored times 2^shift."""

    def __init__(self, job: Job, sources: Sources, block: Block, channels: Channels, prune: bool) -> None:
        self._job, self._sources, self.block, self._channels, self._prune = job, sources, block, channels, prune
        # The narrowest kernel is the highest.
        self._gain = math.ceil(-job.points.d * math.log2(job.spec.factor_range[0]))
        self.shift = float(PAIR_SHIFT - self._gain)

    def add(self, targets: Targets, allowance: Allowance, sums: Buffer, report: Report) -> Buffer:
        job, block, backend = self._job, self.block, self._job.backend
        tiles, boxes, details = self._sources.packed
        bits = PAIR_BITS - 1 - self._gain if job.spec.profile.family == DECAY else math.inf
        certificate = allowance.certificate(job, block, self.shift, pair_rounding(tiles.size), bits)
        sources = tiles, boxes if self._prune else None, details, self.shift
        payload = self._channels, backend.upload(block.weights)
        packed = pack(backend, targets.x(), None, job.whitening)
        backend.channels.sum_tiles(*sources, packed, *payload, certificate, targets.rows, sums, report)
        return sums


class Workspace:
    """Large buffers that serve one block after another. Fresh memory would cost more than the work done in it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._buffers = backend, dict[Hashable, Buffer]()

    def get(self, name: Hashable, *shape: int) -> Buffer:
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self._backend.empty((size + size // 16,))
        return self._buffers[name][:size].reshape(*shape)


class SharedLattice:
    """Sums are stored times 2^shift."""

    def __init__(
        self, job: Job, sources: Sources, block: Block, channels: Channels, method: LatticeMethod, workspace: Workspace
    ) -> None:
        self._job, self._sources, self.block, self._channels = job, sources, block, channels
        self._method, self._workspace = method, workspace
        # The order of the axes that the points are spread in, and the lattices that locations are gathered from.
        self._axes: tuple[int, ...] = ()
        self._blurred: list[Buffer] = []
        self.shift = float(job.points.d * LATTICE_SHIFT)

    def _product(self, layers: Buffer, name: Hashable, main: Band, band: Band) -> Buffer:
        """It goes to the workspace of that `name`, unless the band is that of an image."""
        out = self._workspace.get(name if band is main else "image", len(layers), band.outputs, layers.shape[2])
        self._job.backend.channels.band(layers, band, out)
        return out

    def _blur(self, mesh: Mesh, axes: tuple[int, ...], places: list[NDArray]) -> list[Buffer]:
        """The values and their upper bounds, at every combination of the places."""
        job, method, room, width = self._job, self._method, self._workspace.get, len(self.block.columns)
        lattice = room("lattice", math.prod(mesh.sizes), width)
        if axes != self._axes:
            inputs = self._sources.x, self._channels, mesh, taps(method.spline.order)
            job.backend.channels.spread(*inputs, lattice, room(0, *lattice.shape))
            self._axes = axes
        splines = (method.spline, method.reader) if method.reader else (method.spline,)
        extent, results = method.window.raw_extent(job), []
        bands = [FoldedBands(job, splines, method.reach, mesh, a, extent, nodes) for a, nodes in enumerate(places)]
        for name, *chain in zip(("value", "upper"), *(band.gaussian() for band in bands), strict=True):
            result, outer = lattice, 1
            for axis, (size, band) in enumerate(zip(mesh.sizes, chain, strict=True)):
                layers = result.reshape(outer, size, result.size // outer // size)
                product = partial(self._product, layers, name if axis == len(axes) - 1 else axis, band.band)
                result, outer = band.apply(job.backend, product), outer * band.band.outputs
            results.append(result.reshape(outer, width))
        return results

    def add(self, targets: Targets, allowance: Allowance, sums: Buffer, report: Report) -> Buffer:
        job, method, block, d = self._job, self._method, self.block, self._job.points.d
        reader, grid = method.reader, None if method.reader else targets.grid
        axes = grid.columns if grid else tuple(range(d))
        mesh = lattice_mesh(job, method, axes)
        if grid:
            at, (value, upper) = None, self._blur(mesh, axes, grid_places(method, mesh, grid))
        else:
            assert reader is not None
            wider, places = second_lattice(method, mesh)
            self._blurred = self._blurred or self._blur(mesh, axes, places)
            at, (value, upper) = (targets.x(), wider, taps(reader.order)), self._blurred
        rounding = UNIT * longest_sum(job, int(block.counts.max()), method.spline, method.reach)
        bits = min((method.reach * UNITS) ** 2 - math.log2(3 * d), 1060) - 1 - math.log2(job.image_gain)
        certificate = allowance.certificate(job, block, self.shift, rounding, bits)
        job.backend.channels.gather(at, value, upper, certificate, targets.rows, sums)
        report(1.0)
        return sums
