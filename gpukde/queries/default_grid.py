"""An evenly spaced grid that covers some estimates and resolves their kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.notices import warn
from gpukde.interop.containers import read_per_axis
from gpukde.interop.domains import for_each, length
from gpukde.interop.grid import Grid
from gpukde.model.estimate import Model
from gpukde.queries.footprint import MOST_FILLED, Footprint, Window, footprint_of, union

# For each dimension: the fewest nodes on an axis by default, the most before outliers are left out, and the nodes to a
# standard deviation that the grid grows for beyond that.
_DEFAULTS = {
    1: (1024, 65536, 2),
    2: (256, 2048, 1),
    3: (64, 192, 1),
    4: (32, 48, 2 / 3),
    5: (16, 22, 2 / 3),
    6: (10, 13, 2 / 3),
}
MOST_DEFAULT_NODES = 1 << 25
_MOST_NODES = 1 << 28
# Outliers lie so many times the range of the other points beyond them.
_MARGIN = 3
# Fill values with up to this share of the weight are left out without a warning.
_FEW = 0.01


def widths_across(window: Window, resolution: NDArray) -> NDArray:
    """How many times a kernel fits along each axis."""
    with np.errstate(over="ignore"):
        return np.minimum(window.spans / resolution, 1e30)


def _finest(footprints: Sequence[Footprint]) -> NDArray:
    return np.min([footprint.resolution for footprint in footprints], axis=0)


def _bulk(footprints: Sequence[Footprint], most_filled: float) -> Window:
    return union([footprint.bulk(_MARGIN, most_filled) for footprint in footprints])


def window_for(footprints: Sequence[Footprint], sizes: NDArray | int) -> tuple[Window, bool]:
    """All of the estimates if so many nodes resolve that, or else their bulk. Also whether it lacks enough to warn."""

    def resolved(window: Window) -> bool:
        return bool((widths_across(window, _finest(footprints)) < sizes).all())

    if resolved(window := union([each.whole() for each in footprints])) or resolved(window := _bulk(footprints, _FEW)):
        return window, False
    return (narrow, True) if resolved(narrow := _bulk(footprints, MOST_FILLED)) else (window, False)


def warn_of_fill_values(share: float) -> None:
    warn(
        f"the grid leaves out up to {share:.0%} of the weight, which lies on a few far values. If they stand for "
        "missing data, leave those rows out. To cover them, give the grid's ends yourself."
    )


def warn_if_coarse(widths: NDArray, sizes: NDArray) -> None:
    if (widths > sizes).any():
        warn(
            f"the grid stops at {sizes.prod():,.0f} nodes, which lie up to {(widths / (sizes - 1)).max():.3g} kernel "
            "widths apart and may miss peaks. Give a grid for each part of the data, or a wider bw."
        )


def _shrunk(sizes: NDArray, most: int) -> NDArray:
    """With the longest axes cut until there are at most so many nodes."""
    sizes, room = sizes.copy(), float(most)
    for done, k in enumerate(sizes.argsort()):
        sizes[k] = max(min(sizes[k], math.floor(room ** (1 / (len(sizes) - done)) + 1e-9)), 2)
        room /= sizes[k]
    return sizes


def _default(footprints: Sequence[Footprint], most: int) -> tuple[Window, NDArray]:
    window, finest = union([footprint.whole() for footprint in footprints]), _finest(footprints)
    if len(finest) not in _DEFAULTS:
        raise ValueError(
            f"a grid in {len(finest)} dimensions has no default size: it would be huge or coarse. Pass size=."
        )
    fewest, usual, rate = _DEFAULTS[len(finest)]

    def needed(window: Window, rate: float = min(rate, 1)) -> NDArray:
        return np.ceil(widths_across(window, finest) * rate) + 1

    if (needed(window, rate) > usual).any():
        window = _bulk(footprints, _FEW)
    if needed(window).prod() > most and needed(narrow := _bulk(footprints, MOST_FILLED)).prod() <= most:
        warn_of_fill_values((window := narrow).left_out)
    least = needed(window)
    if least.prod() > most:
        warn_if_coarse(widths_across(window, finest), sizes := _shrunk(least, most))
        return window, sizes
    sizes = np.maximum(np.clip(needed(window, 2) - 1, fewest, usual), needed(window, rate))
    if sizes.prod() > most:
        sizes = np.minimum(sizes, np.floor(least * (most / least.prod()) ** (1 / len(least))))
    return window, sizes


def _stepped(footprints: Sequence[Footprint], steps: NDArray) -> tuple[Window, NDArray]:
    window, domain = union([footprint.whole() for footprint in footprints]), footprints[0].domain

    def in_data_units(ends: NDArray) -> NDArray:
        return np.column_stack([footprints[0].coordinates.unscaled(k, pair) for k, pair in enumerate(ends.T)])

    if widths_across(Window(in_data_units(window.ends)), steps).prod() > MOST_DEFAULT_NODES:
        window = _bulk(footprints, _FEW)
    walls = np.outer([-np.inf, np.inf], np.ones(len(steps))) if domain is None else np.array([domain.low, domain.high])
    (low, high), walls = in_data_units(window.ends), in_data_units(walls)
    sizes = np.minimum(np.ceil((high - low) / steps), np.floor((walls[1] - walls[0]) / steps + 1e-9)) + 1
    spans = (sizes - 1) * steps
    low = np.maximum(np.minimum(low - (spans - (high - low)) / 2, walls[1] - spans), walls[0])
    return Window(np.array([low, np.minimum(low + spans, walls[1])])), sizes


def read_sizes(size: Any, d: int) -> NDArray:
    sizes = read_per_axis(size, "size", d)
    if (sizes != np.floor(sizes)).any() or (sizes < 2).any():
        raise ValueError(f"size must be a whole number of at least 2, not {size!r}. For a spacing, pass step=.")
    return sizes


def even_grid(window: Window, sizes: NDArray) -> Grid:
    if sizes.max() > _MOST_NODES:
        raise ValueError(f"an axis would have {sizes.max():.3g} nodes. Pass a smaller size or a larger step.")
    return Grid(*(np.linspace(low, high, int(size)) for low, high, size in zip(*window.ends, sizes, strict=True)))


def grid_over(footprints: Sequence[Footprint], size: Any, step: Any = None, most: int = MOST_DEFAULT_NODES) -> Grid:
    """Without a `size` or a `step`, it has up to `most` nodes. It is in the caller's terms.

    On a log scale its nodes are even in the logs, unless they have a `step`.
    """
    d, coordinates = footprints[0].box.shape[1], footprints[0].coordinates
    if step is not None:
        if size is not None:
            raise ValueError("give a grid's size or its step, not both.")
        if coordinates.clocks and len(given := for_each(step, d)) == d:
            step = [length(each, "step", bool(coordinates.clock(k))) for k, each in enumerate(given)]
        window, sizes = _stepped(footprints, read_per_axis(step, "step", d))
        coordinates = coordinates._replace(logs={})
    elif size is None:
        window, sizes = _default(footprints, most)
    else:
        window, lacking = window_for(footprints, sizes := read_sizes(size, d))
        if lacking:
            warn_of_fill_values(window.left_out)
    axes = even_grid(window, sizes).axes
    return Grid(*(coordinates.column(k, coordinates.unscaled(k, axis)) for k, axis in enumerate(axes)))


def covering_grid(model: Model, size: Any, step: Any) -> Grid:
    return grid_over([footprint_of(model)], size, step)
