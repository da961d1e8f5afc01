"""Default locations for groups, which follow each group's own width."""

from typing import Any

import numpy as np

from gpukde.api.by_group import Grouping
from gpukde.interop.grid import Grid
from gpukde.queries.default_grid import MOST_DEFAULT_NODES, grid_over, warn_if_coarse, widths_across, window_for
from gpukde.queries.footprint import footprint_of

_RANGE_SIZE = 256
# The groups share the nodes that one grid may have, but each gets at least so many if it needs them.
_LEAST_SHARE = {"range": 4096, "grid": 1 << 20}


def _share(grouping: Grouping, kind: str) -> int:
    return max(MOST_DEFAULT_NODES // max(len(grouping.labels), 1), _LEAST_SHARE[kind])


def shared_grid(grouping: Grouping, size: Any) -> Grid:
    """One grid over all the groups' estimates."""
    models = map(grouping.kept_model, range(len(grouping.labels)))
    footprints = [footprint_of(model) for model in models if model is not None and model.sample.points.n]
    if not footprints:
        grouping.warn()
        raise ValueError("no group has an estimate, so there is nothing for a grid to cover.")
    return grid_over(footprints, size, most=_share(grouping, "grid"))


def range_size(grouping: Grouping) -> int:
    """In 1-D, a number of locations that resolves each group over its own range."""
    widths = np.zeros(1)
    for footprint in grouping.wide_footprints(_RANGE_SIZE):
        widths = np.maximum(widths, widths_across(window_for([footprint], _RANGE_SIZE)[0], footprint.resolution))
    size = _RANGE_SIZE if widths[0] < _RANGE_SIZE else int(min(2 * widths[0], _share(grouping, "range")))
    warn_if_coarse(widths, np.array([size]))
    return size
