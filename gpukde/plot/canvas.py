"""Labels, legends, curves, maps and dots. Users' text is drawn as it is, never as mathematics or TeX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.text import Text
from numpy.typing import NDArray

from gpukde.plot.mesh import Mesh
from gpukde.queries.footprint import MOST_FILLED, Window, footprint_of_rows

# So many dots fit along an axis. What is narrower than one might not show.
_DOTS = 300
# A picture says so if it leaves out more than this share of the weight.
_UNREMARKED = 0.015
# Single points are out of view if they lie so many times the range of the others beyond them.
_MARGIN = 3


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


def note(ax: Axes, words: str) -> None:
    ax.annotate(words, (0, 1), (3, -3), "axes fraction", "offset points", va="top", size="x-small", color="dimgrey")


def note_left_out(ax: Axes, window: Window) -> None:
    if window.left_out > _UNREMARKED:
        note(ax, f"{window.left_out:.0%} of the weight lies far outside")


def _specks(x: NDArray, y: NDArray, z: NDArray) -> NDArray:
    """The flat indices of peaks that are too narrow for a pixel: each stands out among many nodes in one dot."""
    across, up = (((axis - axis.min()) * (_DOTS / (np.ptp(axis) or 1))).astype(np.intp) for axis in (x, y))
    dots, z = (across * (_DOTS + 1) + up).ravel(), np.where(np.isfinite(z), z, 0).ravel()
    counts, tops = np.bincount(dots), np.zeros(dots.max() + 1)
    np.maximum.at(tops, dots, z)
    narrow = (counts >= 8) & (tops * counts > 2 * np.bincount(dots, z)) & (tops > z.max() / 20)
    peaks = np.flatnonzero(narrow[dots] & (z == tops[dots]))
    return peaks[z[peaks].argsort()]


def mark_specks(ax: Axes, lines: Sequence[NDArray], window: Window, colour: Any) -> None:
    """A dot for each of these lines that is too small to be seen."""
    specks = [line[0] for line in lines if len(line) and (np.ptp(line, axis=0) < window.spans / _DOTS).all()]
    if specks:
        ax.plot(*np.transpose(specks), "o", color=colour, markersize=3, zorder=5)


def _corners(centres: NDArray) -> NDArray:
    """Of the cells of a sheared mesh. Matplotlib's own would stick out where the mesh is cut off at the window."""
    padded = np.pad(centres, 1, "edge")
    return (padded[1:, 1:] + padded[1:, :-1] + padded[:-1, 1:] + padded[:-1, :-1]) / 4


class HeatMap:
    """The values or colours `z` on a mesh.

    What would fall between the pixels is drawn as dots: by default narrow peaks, or else the nodes nearest to `marks`.
    """

    def __init__(self, ax: Axes, mesh: Mesh, z: NDArray, marks: Sequence[NDArray] | None = None, **style: Any) -> None:
        x, y, z = mesh.ordered(z)
        if x.ndim == 2:
            self.colours = ax.pcolormesh(_corners(x), _corners(y), z, rasterized=True, **style)
        else:
            self.colours = ax.pcolormesh(x, y, z, shading="nearest", rasterized=True, **style)
            x, y = np.meshgrid(x, y)
        nodes = _specks(x, y, z) if marks is None else [np.hypot(x - u, y - v).argmin() for u, v in marks]
        self._mesh, self._nodes, self._dots = mesh, np.unravel_index(np.array(nodes, np.intp), x.shape), None
        if len(nodes):
            scale: dict[str, Any] = {"cmap": self.colours.cmap, "norm": self.colours.norm} if z.ndim == 2 else {}
            self._dots = ax.scatter(x[self._nodes], y[self._nodes], 9, z[self._nodes], linewidths=0, **scale)
        if not mesh.even:
            # A peak at the very edge would hide under the frame.
            self.colours.sticky_edges.x.clear()
            self.colours.sticky_edges.y.clear()

    def show(self, z: NDArray) -> None:
        """Other values, in the same colours."""
        self.colours.set_array(z := self._mesh.ordered(z)[-1])
        if self._dots is not None:
            self._dots.set_array(z[self._nodes])


def curve(ax: Axes, mesh: Mesh, z: NDArray, **style: Any) -> Line2D:
    return ax.plot(*mesh.ordered(z), **style)[0]


def frame_bulk(ax: Axes, x: NDArray) -> NDArray:
    """Zoom in on the rows if far outliers would squeeze them together, and say how many are then out of view.

    Return which rows are in view.
    """
    if not (finite := np.isfinite(x).all(axis=1)).any():
        return finite
    window = footprint_of_rows(x[finite], None, np.ones(x.shape[1])).bulk(_MARGIN, MOST_FILLED)
    low, high = window.ends + np.outer([-0.05, 0.05], window.spans)
    if (outside := ((x < low) | (x > high)) & finite[:, None]).any():
        for k in np.flatnonzero(outside.any(axis=0)):
            (ax.set_xlim, ax.set_ylim)[k](low[k], high[k])
        count = np.count_nonzero(outside.any(axis=1))
        note(ax, f"{count:,} far {'point is' if count == 1 else 'points are'} out of view")
    return finite & ~outside.any(axis=1)


def coloured_dots(ax: Axes, x: NDArray, values: NDArray, area: float | None = None, cmap: Any = None) -> ScalarMappable:
    """Rows of two columns, with the highest values on top. The colour scale spans the finite values in view."""
    if len(finite := values[frame_bulk(ax, x) & np.isfinite(values)]):
        values = values.clip(finite.min(), finite.max())
    order, size = values.argsort(), np.clip(500 / np.sqrt(len(x) + 1), 1, 25) if area is None else area
    return ax.scatter(x[order, 0], x[order, 1], size, values[order], cmap=cmap, linewidths=0, rasterized=len(x) > 5000)
