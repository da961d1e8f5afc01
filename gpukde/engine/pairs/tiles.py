"""Orders rows in space and packs them into tiles."""

import numpy as np

from gpukde.backend import registry
from gpukde.backend.constants import FULL_AXES, TILE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, FastTiles, Term, Tiles, Whitening
from gpukde.engine import tuning
from gpukde.engine.tables import some_rows

_SHEAR = 1e-5 * np.sin(np.arange(FULL_AXES**2)).reshape(FULL_AXES, FULL_AXES)


def spatial_order(backend: Backend, x: Buffer, whitening: Whitening, sample_size: int) -> Buffer:
    """An order in which neighbours in the list are neighbours in space.

    A k-d tree over a sample follows any outliers and scales. A larger sample gives more compact tiles. A GPU draws
    its own samples, and splits every row in the last levels.
    """
    if 1 < (d := x.shape[1]) <= FULL_AXES:
        # Rows that tie with a cut all go to one side, unlike their sample. A shear lets the other axes part them.
        matrix = whitening.matrix * np.eye(d) if whitening.is_diagonal else whitening.matrix
        whitening = whitening._replace(matrix=matrix + _SHEAR[:d, :d] @ matrix)
    if backend.device is not None:
        return backend.pairs.order(x, whitening, None)
    z = registry.host(backend).whiten_sample(some_rows(backend, x, sample_size), whitening)
    if len(z) == len(x):
        return backend.upload(registry.host(backend).build_tree(z, TILE)[1])
    leaf = max(tuning.SAMPLE_LEAF, TILE * len(z) // len(x) // 2)
    return backend.pairs.order(x, whitening, registry.host(backend).build_tree(z, leaf)[0])


def pack(
    backend: Backend,
    x: Buffer,
    order: Buffer | None,
    whitening: Whitening,
    w: Buffer | None = None,
    weight_exponent: int | None = None,
    gains: Buffer | None = None,
) -> Tiles:
    """Whitened tiles of targets, or with a `weight_exponent` of sources."""
    n, d = x.shape
    count = -(-n // TILE)
    exact = backend.empty((count, d if weight_exponent is None else d + 2, TILE))
    tiles = Tiles(n, exact, backend.empty((count if whitening.wide else 0, d, TILE)))
    backend.pairs.whiten(x, w, order, whitening, weight_exponent or 0, gains, tiles)
    return tiles


def localise(backend: Backend, term: Term, tiles: Tiles, scales: Buffer | None) -> FastTiles:
    count, d, real = len(tiles.exact), term.d, np.dtype(term.precision)
    span = 1 << (count - 1).bit_length()
    fast = FastTiles(
        backend.empty((count, d + (1 if term.folded else 3), TILE), real),
        backend.empty((count, d + 3), real),
        backend.empty((span + count, 2 * d + 1), real),
    )
    backend.pairs.localise(term, tiles, scales, fast)
    return fast
