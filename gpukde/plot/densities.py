"""Curves, heat maps, contours and coloured points."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from gpukde.inputs.containers import read_probabilities
from gpukde.inputs.grid import Grid
from gpukde.inputs.options import choice
from gpukde.plot import canvas
from gpukde.plot.subjects import PictureData, Subject, picture_grid


def _histogram(ax: Axes, subject: Subject, axis: NDArray, bins: Any, colour: Any, normalize: bool) -> None:
    values = subject.x[:, 0]
    shown = values[(axis.min() <= values) & (values <= axis.max())]
    if not len(shown):
        return
    if bins is True:
        bins = int(
            np.clip(
                math.ceil(1.5 * np.ptp(shown) / subject.kde.bandwidth.std[0]), 12, min(max(len(shown) // 4, 12), 200)
            )
        )
    masses, edges = np.histogram(values, bins, (shown.min(), shown.max()), weights=subject.weights)
    total = (len(values) if subject.weights is None else subject.weights.sum()) if normalize else 1
    ax.stairs(masses / total / np.diff(edges), edges, fill=True, color=colour, alpha=0.2, linewidth=0)


def _contours(ax: Axes, subject: Subject, grid: Grid, z: NDArray, shares: NDArray, colour: Any) -> None:
    heights, first = np.unique(subject.kde.levels(shares), return_index=True)
    across, up = (axis.argsort() for axis in grid.axes)
    widths = np.linspace(1, 1.8, len(heights))
    lines = ax.contour(
        grid.axes[0][across], grid.axes[1][up], z[np.ix_(across, up)].T, heights, colors=[colour], linewidths=widths
    )
    ax.clabel(
        lines,
        fmt={height: f"{100 * share:.4g}%" for height, share in zip(heights, shares[first], strict=True)},
        fontsize="x-small",
    )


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
    data = PictureData(points, by, (1, 2), "density")
    flat = data.x.shape[1] == 1
    if flat and (kind is not None or levels is not None):
        raise ValueError("kind and levels are for 2-D points, and these have one column.")
    kind = choice(kind or ("heat" if by is None and levels is None else "contour"), "kind", ("heat", "contour"))
    if kind == "heat" and by is not None:
        raise ValueError("a heat map cannot show several classes. Use kind='contour', or draw each on its own axes.")
    shares = read_probabilities((0.5, 0.8, 0.95) if levels is None else levels, "levels").ravel()
    if not len(shares):
        raise ValueError("levels is empty. Leave it out, or pass shares such as [0.68, 0.95].")
    subjects, ax, keys = data.subjects(bw, options), canvas.axes_or_current(ax), []
    grid, normalize = picture_grid(subjects, grid), options.get("normalize", True)
    for subject in subjects:
        z = subject.kde.pdf(grid)
        colour = color if color is not None else canvas.next_colour(ax) if flat or kind == "contour" else "black"
        keys.append(Line2D([], [], color=colour))
        if flat:
            (axis,) = grid.axes
            if histogram is not False and histogram is not None:
                _histogram(ax, subject, axis, histogram, colour, normalize)
            (line,) = ax.plot(np.sort(axis), z[axis.argsort()], color=colour)
            line.sticky_edges.y.append(0)
            if rug or rug is None:
                canvas.rug(ax, subject.x[:, 0], colour, axis)
            continue
        if kind == "heat":
            colours = canvas.heat_map(ax, grid.axes, z, cmap=cmap, vmin=min(0, np.nanmin(z)))
            if colorbar:
                canvas.colour_bar(ax, colours, "density")
        if kind == "contour" or levels is not None:
            _contours(ax, subject, grid, z, shares, colour)
        if rug:
            ax.plot(*subject.x.T, ".", color=colour, markersize=3, alpha=0.6, scalex=False, scaley=False)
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
    data = PictureData(points, None, (2,), "scatter")
    ((_, x, _, kde, _),), ax = data.subjects(bw, options), canvas.axes_or_current(ax)
    dots = canvas.coloured_dots(ax, x, kde.logpdf(x) if log else kde.pdf(x), s, cmap)
    if colorbar:
        canvas.colour_bar(ax, dots, "log density" if log else "density")
    canvas.label(ax, *data.names[:2])
    return ax
