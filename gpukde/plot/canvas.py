"""Axes, labels, legends and rugs. Users' text is drawn as it is, never as mathematics or TeX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.text import Text
from numpy.typing import NDArray


def axes_or_current(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def literal(text: Text, words: Any) -> None:
    text.set(text=str(words), parse_math=False, usetex=False)


def label(ax: Axes, across: Any, up: Any) -> None:
    """Label the axes that have no label yet."""
    for axis, words in ((ax.xaxis, across), (ax.yaxis, up)):
        if words is not None and not axis.get_label_text():
            axis.set_label_text(" ")
            literal(axis.label, words)


def legend(ax: Axes, handles: Sequence[Artist], names: Sequence[Any], title: Any = None) -> None:
    # Matplotlib would hide a name that starts with an underscore.
    box = ax.legend(handles, ["name"] * len(handles), title=None if title is None else "title")
    for text, name in zip(box.get_texts(), names, strict=True):
        literal(text, name)
    if title is not None:
        literal(box.get_title(), title)


def colour_bar(ax: Axes, colours: ScalarMappable, words: Any) -> None:
    literal(ax.figure.colorbar(colours, ax=ax, label="label").long_axis.label, words)


def next_colour(ax: Axes) -> Any:
    """Take the next colour of the axes' cycle."""
    (line,) = ax.plot([], [])
    line.remove()
    return line.get_color()


def rug(ax: Axes, values: NDArray, colour: Any, ends: NDArray) -> None:
    """A tick for each value between `ends`. Ticks that would cover each other are drawn once."""
    values = values[(ends.min() <= values) & (values <= ends.max())]
    pixels = np.full(4001, np.nan)
    pixels[((values - ends.min()) * (4000 / (np.ptp(ends) or 1))).astype(np.int64)] = values
    ticks = pixels[~np.isnan(pixels)]
    ax.vlines(ticks, 0, 0.035, colors=[colour], linewidths=0.8, alpha=0.6, transform=ax.get_xaxis_transform())


def heat_map(ax: Axes, axes: Sequence[NDArray], z: NDArray, **style: Any) -> ScalarMappable:
    """Of `z[i, j]` at `(axes[0][i], axes[1][j])`, on axes of any order and spacing."""
    across, up = (axis.argsort() for axis in axes)
    x, y, values = axes[0][across], axes[1][up], z[np.ix_(across, up)].swapaxes(0, 1)
    return ax.pcolormesh(x, y, values, shading="nearest", rasterized=True, **style)


def coloured_dots(ax: Axes, x: NDArray, values: NDArray, area: float | None = None, cmap: Any = None) -> ScalarMappable:
    """Rows of two columns, with the highest values on top."""
    order, size = values.argsort(), np.clip(500 / np.sqrt(len(x) + 1), 1, 25) if area is None else area
    return ax.scatter(x[order, 0], x[order, 1], size, values[order], cmap=cmap, linewidths=0, rasterized=len(x) > 5000)
