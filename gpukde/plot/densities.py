"""Curves, heat maps, contours and coloured points."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from gpukde.interop.containers import read_probabilities
from gpukde.interop.grid import Grid
from gpukde.interop.options import choice
from gpukde.plot import canvas
from gpukde.plot.mesh import Mesh, picture_window, read_mesh
from gpukde.plot.subjects import PictureData, Subject
from gpukde.queries.footprint import Window

# A kernel this many times as wide as the range of its points leaves their bars too thin to see.
_TOO_WIDE = 4


def _default_bins(values: NDArray, width: float) -> tuple[int, tuple[float, float]]:
    """Their number and range. Bars much narrower than the kernel, or than rounding, would tower over the curve."""
    low, high = values.min(), values.max()
    if width > _TOO_WIDE * (high - low):
        return 1, ((low + high) / 2 - width, (low + high) / 2 + width)
    bins = int(np.clip(math.ceil(1.5 * (high - low) / width), 12, min(max(len(values) // 4, 12), 200)))
    distinct = np.unique(values[:: len(values) // 10_000 + 1])
    if 1 < len(distinct) <= min(bins, len(values) / 2) and (step := np.diff(distinct).min()) * bins > high - low:
        return round((high - low) / step) + 1, (low - step / 2, high + step / 2)
    return bins, (low, high)


def _histogram(ax: Axes, subject: Subject, ends: NDArray, bins: Any, colour: Any) -> None:
    values, normalize = subject.x[:, 0], subject.kde._model.sample.options.normalize
    shown = values[(ends[0] <= values) & (values <= ends[1]) & (subject.weights is None or subject.weights != 0)]
    if not len(shown):
        return
    span = shown.min(), shown.max()
    if bins is True:
        bins, span = _default_bins(shown, subject.kde.bandwidth.std[0])
    masses, edges = np.histogram(values, bins, span, weights=subject.weights)
    total = (len(values) if subject.weights is None else subject.weights.sum()) if normalize else 1
    ax.stairs(masses / total / np.diff(edges), edges, fill=True, color=colour, alpha=0.2, linewidth=0)


def _contours(ax: Axes, subject: Subject, mesh: Mesh, z: NDArray, shares: NDArray, colour: Any) -> None:
    heights, first = np.unique(subject.kde.levels(shares), return_index=True)
    lines = ax.contour(*mesh.ordered(z), heights, colors=[colour], linewidths=np.linspace(1, 1.8, len(heights)))
    names = {height: f"{100 * share:.4g}%" for height, share in zip(heights, shares[first], strict=True)}
    # A gap for its label would take much of a small or thin contour away.
    for text in ax.clabel(lines, fmt=names, fontsize="x-small", inline=False):
        text.set_path_effects([withStroke(linewidth=3, foreground=ax.get_facecolor())])
    if not mesh.even:
        canvas.mark_specks(ax, lines.allsegs[0], mesh.window, colour)
        lines.sticky_edges.x.clear()
        lines.sticky_edges.y.clear()


class Style(NamedTuple):
    """The options of `density`. `shares` are those of the contours, if there are any."""

    heat: bool = True
    shares: NDArray | None = None
    rug: bool = False
    histogram: Any = False
    color: Any = None
    cmap: Any = "Blues"
    colorbar: bool = True


def _curve(ax: Axes, subject: Subject, mesh: Mesh, z: NDArray, style: Style, colour: Any) -> None:
    if style.histogram is not False and style.histogram is not None:
        _histogram(ax, subject, mesh.window.ends[:, 0], style.histogram, colour)
    canvas.curve(ax, mesh, z, color=colour).sticky_edges.y.append(0)
    if style.rug:
        canvas.rug(ax, subject.x[:, 0], colour, mesh.window.ends[:, 0])


def _map(ax: Axes, subject: Subject, mesh: Mesh, z: NDArray, style: Style, colour: Any) -> None:
    if style.heat:
        colours = canvas.HeatMap(ax, mesh, z, cmap=style.cmap, vmin=min(0, np.nanmin(z))).colours
        if style.colorbar:
            canvas.colour_bar(ax, colours, "density")
    if style.shares is not None:
        _contours(ax, subject, mesh, z, style.shares, colour)
    if style.rug:
        low, high = mesh.window.ends
        shown = subject.x[((low <= subject.x) & (subject.x <= high)).all(axis=1)]
        ax.plot(*shown.T, ".", color=colour, markersize=3, alpha=0.6)


def draw_estimates(
    ax: Axes, subjects: Sequence[Subject], grid: Any, style: Style, window: Window | None = None
) -> list[Line2D]:
    """Draw each on a mesh that resolves it, in one window. Return their keys for a legend."""
    footprints, keys = [subject.footprint() for subject in subjects], []
    window = None if isinstance(grid, Grid) else window or picture_window(footprints)
    for subject, footprint in zip(subjects, footprints, strict=True):
        mesh, flat = read_mesh(grid, [footprint], window), footprint.box.shape[1] == 1
        if (colour := style.color) is None:
            colour = canvas.next_colour(ax) if flat or not style.heat else "black"
        (_curve if flat else _map)(ax, subject, mesh, subject.kde.pdf(mesh.locations), style, colour)
        keys.append(Line2D([], [], color=colour))
    canvas.note_left_out(ax, mesh.window)
    return keys


def density(
    points: Any,
    bw: Any = None,
    *,
    ax: Axes | None = None,
    by: Any = None,
    kind: str | None = None,
    levels: Sequence[float] | None = None,
    grid: Any = None,
    rug: bool | None = None,
    histogram: Any = True,
    color: Any = None,
    cmap: Any = "Blues",
    colorbar: bool = True,
    **options: Any,
) -> Axes:
    """Draw the estimate of 1-D or 2-D `points`, and return the axes. `bw` and `options` are those of `KDE`.

    Parameters
    ----------
    by : a class for each point, or the name of such a column of `points`
        Draw one estimate for each class, each with its own bandwidth and a mass of 1.
    kind : "heat" or "contour"
        In 2-D. The default is a heat map, or contours if there are classes or `levels`.
    levels : shares of the mass
        What the contours hold. The default is 50%, 80% and 95%. With ``kind="heat"``, they are drawn on the map.
    grid : `Grid`, or its size
    rug : bool
        Mark the points. The default is to do so in 1-D.
    histogram : bool, or NumPy's `bins`
        In 1-D, draw one behind the curve.
    """
    data = PictureData(points, by, options, (1, 2), "density")
    flat = data.x.shape[1] == 1
    if flat and (kind is not None or levels is not None):
        raise ValueError("kind and levels are for 2-D points, and these have one column.")
    kind = choice(kind or ("heat" if by is None and levels is None else "contour"), "kind", ("heat", "contour"))
    if kind == "heat" and by is not None:
        raise ValueError("a heat map cannot show several classes. Use kind='contour', or draw each on its own axes.")
    shares = read_probabilities((0.5, 0.8, 0.95) if levels is None else levels, "levels").ravel()
    if not len(shares):
        raise ValueError("levels is empty. Leave it out, or pass shares such as [0.68, 0.95].")
    subjects, ax = data.subjects(bw), canvas.axes_or_current(ax)
    contours, rug = shares if kind == "contour" or levels is not None else None, flat if rug is None else rug
    keys = draw_estimates(ax, subjects, grid, Style(kind == "heat", contours, rug, histogram, color, cmap, colorbar))
    canvas.label(ax, data.names[0], "density" if flat else data.names[1])
    if by is not None:
        canvas.legend(ax, keys, [subject.name for subject in subjects], data.by_name)
    return ax


def scatter(
    points: Any,
    bw: Any = None,
    *,
    ax: Axes | None = None,
    log: bool = False,
    s: float | None = None,
    cmap: Any = "viridis",
    colorbar: bool = True,
    **options: Any,
) -> Axes:
    """Draw 2-D `points` in the colours of their density, with the densest on top, and return the axes.

    With `log`, colours follow the log density. `s` is the markers' area. `bw` and `options` are those of `KDE`.
    """
    data = PictureData(points, None, options, (2,), "scatter")
    ((_, kde, x, *_),), ax = data.subjects(bw), canvas.axes_or_current(ax)
    dots = canvas.coloured_dots(ax, x, kde.logpdf(x) if log else kde.pdf(x), s, cmap)
    if colorbar:
        canvas.colour_bar(ax, dots, "log density" if log else "density")
    canvas.label(ax, *data.names[:2])
    return ax
