"""Curves, heat maps, contours and coloured points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from gpukde.interop.containers import read_probabilities
from gpukde.interop.options import choice, flag
from gpukde.plot import canvas, palette
from gpukde.plot.layers import Style, draw_estimates
from gpukde.plot.subjects import PictureData, given_columns, split_keywords


def read_shares(levels: Any) -> NDArray:
    if not len(shares := read_probabilities(levels, "levels").ravel()):
        raise ValueError("levels is empty. Leave it out, or pass shares such as [0.68, 0.95].")
    return shares


def _columns(x: Any, y: Any) -> list[tuple[str, Any]]:
    if x is None and y is not None:
        raise ValueError("y is the second of two columns. Pass x too, or for a curve only x.")
    return given_columns(x=x, y=y)


def _is_heat(kind: str | None, classes: bool, levels: bool, fill: bool, log: bool, label: bool) -> bool:
    """Whether 2-D points get a heat map, after a check that every option has an effect on the picture."""
    usual = "heat" if log or not (classes or levels or fill or label) else "contour"
    heat = choice(kind or usual, "kind", ("heat", "contour")) == "heat"
    if heat and classes:
        raise ValueError("a heat map cannot show several classes. Use kind='contour', or draw each on its own axes.")
    if heat and (fill or (label and not levels)):
        raise ValueError(f"{'fill' if fill else 'label'} is for curves and contours, and this is a heat map.")
    if log and not heat:
        raise ValueError("log is for curves and heat maps. Contours hold the same shares on any scale.")
    return heat


def density(
    points: Any,
    bw: Any = None,
    *,
    x: Any = None,
    y: Any = None,
    by: Any = None,
    weights: Any = None,
    ax: Axes | None = None,
    kind: str | None = None,
    levels: Sequence[float] | None = None,
    fill: bool = False,
    log: bool = False,
    band: float | bool | None = None,
    label: Any = None,
    grid: Any = None,
    rug: bool | None = None,
    histogram: Any = None,
    color: Any = None,
    cmap: Any = None,
    colorbar: bool = True,
    log_axes: bool = False,
    **keywords: Any,
) -> Axes:
    """Draw the density of one column as a curve, or of two columns as a heat map or as contours.

    Parameters
    ----------
    points : array or data frame
    bw : see `evaluate`
    x, y : names or positions of columns
        The default is every column that `by` and `weights` do not name.
    by, weights : a value for each point, or the name of such a column
        Each class of `by` gets an estimate with its own bandwidth and a mass of 1.
    ax : Matplotlib's `Axes`
        The default is the current one.
    kind : "heat" or "contour"
        In 2-D. The default is a heat map, or contours if there is a `by`, `levels`, `fill` or `label`.
    levels : shares of the mass
        In 2-D, what the contours hold: by default 50%, 80% and 95%. In 1-D, shade the regions that hold them.
    fill : bool
        Shade the area under a curve, or inside the contours.
    log : bool
        Show the density on a log scale: the vertical axis of a curve, or the colours of a heat map.
    band : a confidence level such as 0.95
        In 1-D, draw `KDE.band` around each curve.
    label : str
        An entry in the legend.
    grid : `Grid`, or its size
    rug, histogram : bool, and for a histogram also NumPy's `bins`
        Mark the points, and in 1-D draw bars behind the curve. A curve has both unless something else is shaded.
    color : one colour, or a list or mapping with one for each class
    cmap, colorbar
        The colours of a heat map or of the contours, and whether a heat map gets a colour bar.
    log_axes : bool
        With ``transform="log"``, use log axes, and draw the density per decade so that areas still stand for mass.
        With False, the axes are left as they are, and the density is `KDE.pdf`, in the data's units.
    **keywords
        The options of `KDE`. Any others style the curve, the contours or the heat map, as `linewidth` does.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = density([1, 2, 2.5, 4], fill=True, label="trial", linestyle="--", ax=Figure().subplots())
    >>> ax.get_ylabel(), ax.get_legend().get_texts()[0].get_text()
    ('density', 'trial')
    """
    (options, artist), fill, log = split_keywords(keywords), flag(fill, "fill"), flag(log, "log")
    data = PictureData(points, {"bw": bw, "weights": weights, **options}, by, _columns(x, y))
    data.need_columns("density", (1, 2), "Pick them with x and y")
    flat, band = data.x.shape[1] == 1, 0.95 if band is True else None if band is False else band
    if flat and kind is not None:
        raise ValueError("kind is for 2-D points, and these have one column.")
    if not flat and band is not None:
        raise ValueError("band is for a curve, and these points have two columns.")
    heat = not flat and _is_heat(kind, by is not None, levels is not None, fill, log, label is not None)
    shares = None if levels is None and (flat or heat) else read_shares((0.5, 0.8, 0.95) if levels is None else levels)
    bare = flat and not (fill or band is not None or levels is not None)
    rug, histogram = bare if rug is None else rug, bare if histogram is None else histogram
    color, log_axes = artist.pop("c", color), flag(log_axes, "log_axes")
    style = Style(heat, shares, rug, histogram, fill, log, band, color, cmap, colorbar, log_axes, artist=artist)
    subjects, ax = data.subjects(), canvas.axes_or_current(ax)
    keys = draw_estimates(ax, subjects, grid, style)
    subjects[0].scales(log_axes).label(ax, data.names)
    if by is not None or label is not None:
        for key, subject in zip(keys, subjects, strict=True):
            canvas.name(ax, key, label, subject.name)
        canvas.legend_of_all(ax, data.by_name)
    return ax


def scatter(
    points: Any,
    bw: Any = None,
    *,
    x: Any = None,
    y: Any = None,
    ax: Axes | None = None,
    log: bool = False,
    s: float | None = None,
    cmap: Any = None,
    colorbar: bool = True,
    log_axes: bool = False,
    **keywords: Any,
) -> Axes:
    """Draw 2-D points in the colours of their density, with the densest on top.

    Parameters
    ----------
    log : bool
        Colour by the log of the density.
    s : number
        The markers' area. The default shrinks as the points grow in number.
    **keywords
        The options of `KDE`. Any others style the markers. The remaining parameters are those of `density`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = scatter([[0, 0], [0, 1], [5, 5]], bw=1, ax=Figure().subplots())
    >>> ax.collections[0].get_offsets()[0].tolist()
    [5.0, 5.0]
    """
    options, artist = split_keywords(keywords)
    data = PictureData(points, {"bw": bw, **options}, None, _columns(x, y))
    data.need_columns("scatter", (2,), "Pick them with x and y")
    (subject,), ax = data.subjects(), canvas.axes_or_current(ax)
    scales, window = subject.scales(flag(log_axes, "log_axes")), subject.footprint().whole()
    at = scales.within(subject.rows().x, window)
    asked, gain = scales.asked(at), scales.gain(at)
    values = subject.kde.logpdf(asked) + np.log(gain) if log else subject.kde.pdf(asked) * gain
    scales.prepare(ax, window)
    dots = canvas.coloured_dots(ax, scales.placed(at), values, s, cmap=palette.colour_map(cmap, "viridis"), **artist)
    if colorbar:
        canvas.colour_bar(ax, dots, scales.title("log density" if log else "density"))
    scales.label(ax, data.names)
    return ax
