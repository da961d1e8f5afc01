"""Many columns of weights beside points in Dask's partitions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.engine.payload.columns import tally_columns
from gpukde.interop.dask_tables import blocks_of, on_host
from gpukde.interop.tables import HostTable
from gpukde.interop.weight_columns import SparseWeights


def column_blocks(points: Any, weights: Any, others: Sequence[Any], sizes: Sequence[int]) -> list[tuple]:
    """As `blocks_of`, for the points, their weights, which may be sparse columns, and other tables."""
    import dask

    if not isinstance(weights, SparseWeights):
        return blocks_of((points, weights, *others), sizes)
    matrix, spans = weights.matrix.tocsr(), pairwise(np.cumsum([0, *sizes]).tolist())
    parts = (dask.delayed(SparseWeights(matrix[start:stop].tocsc()), traverse=False) for start, stop in spans)
    return [(x, part, *rest) for part, (x, *rest) in zip(parts, blocks_of((points, *others), sizes), strict=True)]


def table_of(block: Any, columns: slice = slice(None)) -> HostTable | SparseWeights:
    """Some columns of a block of weights."""
    if isinstance(block, SparseWeights):
        return SparseWeights(block.matrix[:, columns])
    return HostTable(on_host(block)[:, columns])


def _tally(x: Any, w: Any, scales: NDArray) -> NDArray:
    return tally_columns(table_of(w), HostTable(on_host(x)), registry.cpu(1), scales)


def tally_partitions(weights: Any, points: Any, scales: NDArray) -> NDArray:
    """`tally_columns`, by the workers."""
    import dask

    blocks = column_blocks(points, weights, (), points.array.chunks[0])
    return np.concatenate(dask.compute(*(dask.delayed(_tally)(x, w, scales) for x, w in blocks)))
