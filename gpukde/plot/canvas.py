"""Labels, legends, curves, maps and dots. Users' text is drawn as it is, never as mathematics or TeX."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cbook import normalize_kwargs
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.legend import Legend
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
# The entries in one column of a legend.
_ROWS = 12
# The signs that each of Matplotlib's typesetters would not draw as they are.
_MARKUP = {"parse_math": "$", "usetex": '$_\\^{}%&#~<>|"'}
_NAMES: WeakKeyDictionary[Artist, str] = WeakKeyDictionary()


def axes_or_current(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def as_written(words: str) -> dict[str, Any]:
    """The properties that keep `words` literal. Harmless words get none, and so follow the user's style."""
    return {name: False for name, signs in _MARKUP.items() if any(sign in words for sign in signs)}


def literal(text: Text, words: Any) -> None:
    text.set(text=str(words), **as_written(str(words)))


def label(ax: Axes, across: Any, up: Any) -> None:
    """Label the axes that have no label yet."""
    for axis, words in ((ax.xaxis, across), (ax.yaxis, up)):
        if words is not None and not axis.get_label_text():
            axis.set_label_text(str(words), **as_written(str(words)))


def name(ax: Axes, artist: Line2D, *parts: Any) -> None:
    """Give it an entry in the axes' legends. Its label is escaped, for the user's own call of `legend`."""
    if artist.axes is None:
        ax.add_line(artist)
    _NAMES[artist] = words = ": ".join(str(part) for part in parts if part is not None)
    artist.set_label(" " * words.startswith("_") + words.replace("$", r"\$"))


def legend(ax: Axes, handles: Sequence[Artist], names: Sequence[Any], title: Any = None, **place: Any) -> Legend:
    # Matplotlib would hide a name that starts with an underscore.
    box = ax.legend(handles, ["name"] * len(handles), title=None if title is None else "title", **place)
    for text, words in zip(box.get_texts(), names, strict=True):
        literal(text, words)
    if title is not None:
        literal(box.get_title(), title)
    return box


def legend_of_all(ax: Axes, title: Any = None, more: Sequence[Artist] = (), **place: Any) -> Legend:
    """For everything on the axes that has a label, and some `more`. The user's own artists keep their mathematics."""
    if title is None and (earlier := ax.get_legend()) is not None:
        title = earlier.get_title().get_text() or None
    handles, labels = ax.get_legend_handles_labels()
    names = [*(_NAMES.get(handle, "") for handle in handles), *(artist.get_label() for artist in more)]
    box = legend(ax, [*handles, *more], names, title, ncols=-(-len(names) // _ROWS), **place)
    for text, handle, words in zip(box.get_texts(), handles, labels, strict=False):
        if handle not in _NAMES:
            text.set_text(words)
    return box


def colour_bar(ax: Axes, colours: ScalarMappable, words: Any, **style: Any) -> None:
    """Axes with a fixed shape may be lower than their place, and then so is the bar."""
    height = ax.get_position().height / ax.get_position(original=True).height
    # A compressed layout sees to that itself.
    compressed = getattr(ax.get_figure(root=True).get_layout_engine(), "_compress", False)  # type: ignore[union-attr]
    style["shrink"] = 1 if height > 0.99 or compressed else max(0.9 * height, 0.3)
    literal(ax.figure.colorbar(colours, ax=ax, label="label", **style).long_axis.label, words)


def allow_margins(*artists: Artist) -> None:
    for artist in artists:
        artist.sticky_edges.x.clear()
        artist.sticky_edges.y.clear()


def _dots_along(axis: Axis, values: NDArray, dots: int) -> NDArray:
    """Which of so many dots each value falls on, if the values span the axis."""
    places = axis.get_transform().transform(values.ravel()).reshape(values.shape)
    return ((places - places.min()) * (dots / (np.ptp(places) or 1))).astype(np.intp)


def rug(ax: Axes, values: NDArray, colour: Any) -> None:
    """A tick for each value. Ticks that would cover each other are drawn once."""
    pixels = np.full(4001, np.nan)
    if len(values):
        pixels[_dots_along(ax.xaxis, values, 4000)] = values
    ticks = pixels[~np.isnan(pixels)]
    lines: Any = np.stack([np.column_stack([ticks, np.full(len(ticks), up)]) for up in (0, 0.035)], axis=1)
    ticks = LineCollection(lines, colors=[colour], linewidths=0.8, alpha=0.6, transform=ax.get_xaxis_transform())
    ax.add_collection(ticks, autolim=False)


def note(ax: Axes, words: str) -> None:
    style = {"va": "top", "size": "x-small", "alpha": 0.65, **as_written(words)}
    ax.annotate(words, (0, 1), (3, -3), "axes fraction", "offset points", **style)


def note_left_out(ax: Axes, window: Window) -> None:
    if window.left_out > _UNREMARKED:
        note(ax, f"{window.left_out:.0%} of the weight lies far outside")


def _specks(ax: Axes, x: NDArray, y: NDArray, z: NDArray) -> NDArray:
    """The flat indices of peaks that are too narrow for a pixel: each stands out among many nodes in one dot."""
    across, up = _dots_along(ax.xaxis, x, _DOTS), _dots_along(ax.yaxis, y, _DOTS)
    dots, z = (across * (_DOTS + 1) + up).ravel(), np.where(np.isfinite(z), z, 0).ravel()
    counts, tops = np.bincount(dots), np.zeros(dots.max() + 1)
    np.maximum.at(tops, dots, z)
    narrow = (counts >= 8) & (tops * counts > 2 * np.bincount(dots, z)) & (tops > z.max() / 20)
    peaks = np.flatnonzero(narrow[dots] & (z == tops[dots]))
    return peaks[z[peaks].argsort()]


def mark_specks(ax: Axes, lines: Sequence[NDArray], window: Window, colour: Any) -> None:
    """A dot for each of these lines that is too small to be seen."""
    least = np.ptp(ax.transScale.transform(window.ends), axis=0) / _DOTS
    specks = [line[0] for line in lines if len(line) and (np.ptp(ax.transScale.transform(line), axis=0) < least).all()]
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
        nodes = _specks(ax, x, y, z) if marks is None else [np.hypot(x - u, y - v).argmin() for u, v in marks]
        self._mesh, self._nodes, self._dots = mesh, np.unravel_index(np.array(nodes, np.intp), x.shape), None
        if len(nodes):
            scale: dict[str, Any] = {"cmap": self.colours.cmap, "norm": self.colours.norm} if z.ndim == 2 else {}
            self._dots = ax.scatter(x[self._nodes], y[self._nodes], 9, z[self._nodes], linewidths=0, **scale)
        if not mesh.even:
            # A peak at the very edge would hide under the frame.
            allow_margins(self.colours)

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
    scales = [axis.get_transform() for axis in (ax.xaxis, ax.yaxis)[: x.shape[1]]]
    x = np.column_stack([scale.transform(values) for scale, values in zip(scales, x.T, strict=True)])
    window = footprint_of_rows(x[finite], None, np.ones(x.shape[1])).bulk(_MARGIN, MOST_FILLED)
    low, high = window.ends + np.outer([-0.05, 0.05], window.spans)
    if (outside := ((x < low) | (x > high)) & finite[:, None]).any():
        for k in np.flatnonzero(outside.any(axis=0)):
            (ax.set_xlim, ax.set_ylim)[k](*scales[k].inverted().transform(np.array([low[k], high[k]])))
        count = np.count_nonzero(outside.any(axis=1))
        note(ax, f"{count:,} far {'point is' if count == 1 else 'points are'} out of view")
    return finite & ~outside.any(axis=1)


def coloured_dots(ax: Axes, x: NDArray, values: NDArray, area: Any = None, **style: Any) -> ScalarMappable:
    """Rows of two columns, with the highest values on top. The colour scale spans the finite values in view."""
    if len(finite := values[frame_bulk(ax, x) & np.isfinite(values)]):
        values = values.clip(finite.min(), finite.max())
    order, size = values.argsort(), np.clip(500 / np.sqrt(len(x) + 1), 1, 25) if area is None else area
    style = {"linewidth": 0, "rasterized": len(x) > 5000} | normalize_kwargs(style, PathCollection)
    return ax.scatter(x[order, 0], x[order, 1], size, values[order], **style)
