"""The corner plot: every marginal of one column and of two."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import blended_transform_factory
from numpy.typing import NDArray

from gpukde.interop.libraries import is_instance
from gpukde.interop.options import flag
from gpukde.interop.transforms import is_selector
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.sample import NoEstimateError
from gpukde.plot import canvas, palette
from gpukde.plot.densities import read_shares
from gpukde.plot.layers import Style, draw_estimates, percent, region_shades
from gpukde.plot.mesh import central_window
from gpukde.plot.scales import Scales
from gpukde.plot.subjects import PictureData, Subject, split_keywords
from gpukde.queries.footprint import Window, union
from gpukde.selectors import SELECTORS

_MOST_COLUMNS = 30
# In ems: the side of a panel, and the margins with and without labels.
_PANEL, _LABELLED, _BARE = 14, 6, 1.5
# An axis leaves out this much of what the largest region does, at each end.
_TAIL = 0.01


def _label(row: int, column: int) -> str:
    return f"corner {row}, {column}"


def _new_panels(figure: Figure | SubFigure | None, d: int) -> dict[tuple[int, int], Axes]:
    """The margins are set here, because a layout engine would take longer than all the estimates."""
    em = mpl.rcParams["font.size"] / 72
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(em * (_PANEL * max(d, 2.5) + _LABELLED + _BARE),) * 2)
    across, up = em * figure.dpi / figure.bbox.size
    margins = {"left": _LABELLED * across, "bottom": _LABELLED * up, "right": 1 - _BARE * across, "top": 1 - _BARE * up}
    fits = max(across, up) * (_LABELLED + _BARE) < 0.5
    cells, panels = figure.add_gridspec(d, d, wspace=0.06, hspace=0.06, **margins if fits else {}), {}
    for row, column in np.transpose(np.tril_indices(d)).tolist():
        panels[row, column] = ax = figure.add_subplot(cells[row, column], label=_label(row, column))
        if row > column:
            ax.sharex(panels[column, column])
        if row > column > 0:
            ax.sharey(panels[row, 0])
    return panels


def _panels(ax: Any, figure: Figure | SubFigure | None, d: int) -> dict[tuple[int, int], Axes]:
    """Those on and below the diagonal: of the user's array, of an earlier corner plot on the figure, or new ones."""
    places = [(row, column) for row in range(d) for column in range(row + 1)]
    if ax is not None:
        if figure is not None or np.shape(axes := np.atleast_2d(ax)) != (d, d):
            raise ValueError(f"for {d} columns, pass either a figure or, as ax, the array from subplots({d}, {d}).")
        if any(len(each.get_shared_y_axes().get_siblings(each)) > 1 for each in axes.diagonal()):
            raise ValueError("the diagonal shows densities, so it needs y axes of its own. Make ax without sharey.")
        for unused in axes[np.triu_indices(d, 1)]:
            unused.set_axis_off()
        return {place: axes[place] for place in places}
    earlier = {each.get_label(): each for each in getattr(figure, "axes", ()) if each.get_label().startswith("corner ")}
    if earlier and len(earlier) != len(places):
        raise ValueError(f"figure holds a corner plot of {math.isqrt(2 * len(earlier))} columns, and points has {d}.")
    return {place: earlier[_label(*place)] for place in places} if earlier else _new_panels(figure, d)


def _singles(data: PictureData, column: int) -> list[Subject]:
    try:
        return data.only([column]).subjects()
    except NoEstimateError as error:
        which = repr(data.names[column] or column)
        raise ValueError(f"in the panel of column {which}, {error} To leave it out, pass columns.") from None


def _pair(data: PictureData, first: Subject, second: Subject) -> Subject:
    """With its own bandwidth if there can be one, and else with the widths of its two columns."""
    bw = data.options["bw"]
    partly_named = isinstance(bw, Mapping) and len(bw) == 1
    if not (partly_named or (is_selector(bw) and SELECTORS[bw][1] == 1)):
        try:
            return data.subject(first.name)
        except NoEstimateError:
            pass
    # The best width falls as n^(-1/5) in one dimension, and as n^(-1/6) in two.
    points, named = first.kde._model.sample.points, bw if isinstance(bw, Mapping) else ()
    wider = (first.kde._model.sample_size or points.total**2 / points.squares) ** (1 / 30)
    widths = [
        each.kde.bandwidth.std[0] * (1 if key in named else wider)
        for key, each in zip(data.columns or (0, 1), (first, second), strict=True)
    ]
    return data.subject(first.name, bw=Bandwidth(np.array(widths)), adjust=1)


def _read_truths(truths: Any, data: PictureData, scales: Scales) -> dict[int, float]:
    """Where each column that has one is marked."""
    keys = data.columns or range(data.x.shape[1])
    if truths is None or isinstance(truths, Mapping):
        truths = [(truths or {}).get(key) for key in keys]
    elif np.ndim(truths) != 1 or len(truths) != len(keys):
        raise ValueError(f"truths must have a value or None for each of the {len(keys)} columns, or be a mapping.")
    given = {k: scales.given(k, [value], "truths") for k, value in enumerate(truths) if value is not None}
    return {k: float(scales.place(k, value)[0]) for k, value in given.items()}


def _frame(ax: Axes, names: Sequence[Any], ends: Sequence[NDArray], edges: tuple[bool, bool]) -> None:
    """Set the limits and the ticks of a panel, and label it if it is at the bottom or the left `edges`."""
    for axis, name, (low, high), edge in zip((ax.xaxis, ax.yaxis), names, ends, edges, strict=False):
        if edge:
            canvas.label(ax, *((name, None) if axis is ax.xaxis else (None, name)))
        axis.set_tick_params(label1On=edge, labelrotation=45 if axis is ax.xaxis else 0, labelsize="small")
        axis.get_offset_text().set(visible=edge, size="small")
        if axis is ax.yaxis:
            # Above the panel, a common factor would run into the next one.
            axis.get_offset_text().set(x=0.03, va="top")
            axis.OFFSETTEXTPAD = -3
        if axis.get_scale() == "linear" and not axis.have_units():
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
        (ax.set_xlim if axis is ax.xaxis else ax.set_ylim)(low, high)


def _legend(first: Axes, last: Axes, title: Any, shares: Any, colour: Any) -> None:
    """In the empty corner. It has what was named on the `first` panel, and the shades of the regions."""
    named = first.get_legend_handles_labels()[0]
    shades = region_shades(palette.ink() if len(named) > 1 else colour, len(shares))[::-1]
    regions = [Patch(facecolor=shade, label=percent(share)) for shade, share in zip(shades, shares, strict=True)]
    if named or regions:
        corner = blended_transform_factory(last.transAxes, first.transAxes)
        place = {"loc": "upper right", "bbox_to_anchor": (1, 1), "bbox_transform": corner, "frameon": False}
        canvas.legend_of_all(first, title, regions, **place).set_in_layout(False)


def corner(
    points: Any,
    bw: Any = None,
    *,
    columns: Sequence | None = None,
    by: Any = None,
    weights: Any = None,
    levels: Sequence[float] = (0.68, 0.95),
    fill: bool = True,
    truths: Any = None,
    label: Any = None,
    color: Any = None,
    grid: int | None = None,
    log_axes: bool = False,
    figure: Figure | SubFigure | None = None,
    ax: Any = None,
    **keywords: Any,
) -> Figure | SubFigure:
    """Draw the density of every column, and of every pair of columns, with their 68% and 95% regions.

    Each panel has an estimate of its own, so a selector suits the width to one dimension or to two.

    Parameters
    ----------
    points : array or data frame
    bw : see `evaluate`
        Like `bounds`, `period` and `transform`, it may map the names of any of the columns to their values.
    columns : names or positions
        Those to draw, in this order. The default is every column that `by` and `weights` do not name.
    by, weights : a value for each point, or the name of such a column
        The classes of `by`, such as several chains, are drawn over each other.
    levels : shares of the mass
        What the regions hold. Each is the smallest that holds its share in its panel.
    fill : bool
        Shade the regions. Without that, there are only curves and contours.
    truths : a value or None for each column, or a mapping from their names
        Mark these with lines.
    label : str
        An entry in the legend.
    grid : int
        The number of nodes on each axis of a panel.
    figure : Matplotlib's `Figure` or `SubFigure`
        Draw on this, over any corner plot that it holds. The default is a new figure of pyplot's.
    ax : array of Matplotlib's `Axes`, ``(d, d)``
        Draw on these, in place of a `figure`.
    **keywords
        The options of `KDE`. Any others style the curves and the contours.
        `color` and `log_axes` are as in `density`.

    Returns
    -------
    Figure
        Its `axes` are the panels, row by row.

    Examples
    --------
    >>> import numpy as np
    >>> from matplotlib.figure import Figure
    >>> chain = np.random.default_rng(0).normal(size=(500, 3))
    >>> len(corner(chain, truths=[0, 0, 0], figure=Figure()).axes)
    6
    """
    (options, artist), shares = split_keywords(keywords), read_shares(levels)
    columns = () if columns is None else [columns] if isinstance(columns, str) else columns
    chosen = [("each of columns", column) for column in columns]
    truths = truths.to_dict() if is_instance(truths, "pandas", "Series") else truths
    data = PictureData(points, {"bw": bw, "weights": weights, "truths": truths, **options}, by, chosen)
    if not 1 <= (d := data.x.shape[1]) <= _MOST_COLUMNS:
        raise ValueError(f"corner draws up to {_MOST_COLUMNS} columns, not {d}. Pass columns, or are they transposed?")
    truths, scales = data.options.pop("truths"), Scales(data.coordinates(), flag(log_axes, "log_axes"))
    scales.coordinates.refuse_sphere("a corner plot", "Draw longitude and latitude with plot.density.")
    marks = _read_truths(truths, data, scales)
    # Each panel reads its columns in one piece, and a row that is omitted from one panel is omitted from all.
    data.x = np.array(data.x, order="F")
    if options.get("nan_policy") == "omit":
        data.x[~np.isfinite(data.x).all(axis=1)] = np.nan
    singles, tail = [_singles(data, k) for k in range(d)], _TAIL * (1 - shares.max())
    windows = [union([central_window(each.footprint(), tail) for each in column]) for column in singles]
    panels, ends = _panels(ax, figure, d), [window.ends[:, 0] for window in windows]
    first = panels[0, 0]
    looks = palette.looks(first, [subject.name for subject in singles[0]], artist.pop("c", color))
    style = Style(heat=False, shares=shares, fill=flag(fill, "fill"), log_axes=log_axes, remarks=False, artist=artist)
    curves = style if fill else style._replace(shares=None)
    names, limits = scales.names(data.names), [scales.place(k, ends[k]) for k in range(d)]
    if first.has_data():
        limits = [np.sort([*panels[k, k].get_xlim(), *limits[k]])[[0, -1]] for k in range(d)]
    for k in range(d):
        keys = draw_estimates(panel := panels[k, k], singles[k], grid, curves, Window(ends[k][:, None]), looks)
        _frame(panel, [names[k]], [limits[k]], (k == d - 1, False))
        panel.set_yticks([])
        canvas.note_left_out(panel, windows[k])
        if panel is first and (by is not None or label is not None):
            for key, subject in zip(keys, singles[0], strict=True):
                canvas.name(first, key, label, subject.name)
    for i, j in combinations(range(d), 2):
        pair, window = data.only([i, j]), Window(np.column_stack([ends[i], ends[j]]))
        subjects = [_pair(pair, *both) for both in zip(singles[i], singles[j], strict=True)]
        draw_estimates(panels[j, i], subjects, grid, style, window, looks)
        _frame(panels[j, i], [names[i], names[j]], [limits[i], limits[j]], (j == d - 1, i == 0))
    line = {"color": palette.ink(), "linewidth": 0.8, "linestyle": "--", "alpha": 0.7}
    for (j, i), panel in panels.items():
        if i in marks:
            panel.axvline(marks[i], **line)
        if j in marks and j > i:
            panel.axhline(marks[j], **line)
    first.figure.align_xlabels([panels[d - 1, k] for k in range(d)])
    first.figure.align_ylabels([panels[k, 0] for k in range(d)])
    _legend(first, panels[d - 1, d - 1], data.by_name, np.unique(shares) if fill else [], looks[0].colour)
    return first.figure
