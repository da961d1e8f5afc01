"""Violins and ridges: the densities of many groups, side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgb, to_rgba_array
from matplotlib.textpath import text_to_path
from numpy.typing import NDArray

from gpukde.api.groups import evaluate_groups
from gpukde.api.kde import KDE
from gpukde.backend.reductions import values_at_shares
from gpukde.interop.labels import Coded
from gpukde.interop.options import choice, flag, number, whole_number
from gpukde.interop.transforms import is_selector
from gpukde.model.bandwidth import Bandwidth
from gpukde.plot import canvas, palette
from gpukde.plot.scales import Scales
from gpukde.plot.subjects import PictureData, given_columns, split_keywords

_MOST_GROUPS = 1000
# The nodes of a violin: usually, at most, and to a standard deviation of the kernel where it needs more than usual.
_SIZE, _MOST_SIZE, _RATE = 256, 8192, 3
_FAINT = 0.01
_SHARES = np.array([0, 0.25, 0.5, 0.75, 1])


class _Shapes(NamedTuple):
    """A row for each group, with NaN where it has nothing to show. `summaries` are its values at `_SHARES`."""

    places: NDArray
    heights: NDArray
    summaries: NDArray


def _summary(x: NDArray, weights: NDArray | None) -> NDArray:
    kept = np.isfinite(x) if weights is None else np.isfinite(x) & np.isfinite(weights) & (weights != 0)
    if not kept.any():
        return np.full(len(_SHARES), np.nan)
    if weights is not None:
        return values_at_shares(x[kept], _SHARES, abs(weights[kept]))
    ranked = np.sort(x[kept])
    below, part = np.divmod(_SHARES * (len(ranked) - 1), 1)
    lower, upper = (ranked[np.minimum(below.astype(np.intp) + step, len(ranked) - 1)] for step in (0, 1))
    return lower + part * (upper - lower)


def _shapes(data: PictureData, scales: Scales, names: list, size: int | None) -> _Shapes:
    spans, weights, bw = [data.classes[name] for name in names], data.options["weights"], data.options["bw"]
    summaries = np.array([_summary(data.x[rows, 0], None if weights is None else weights[rows]) for rows in spans])
    # A selector finds no width for a group with one value.
    given = data.options.get("radius") is not None or not (bw is None or is_selector(bw))
    drawn = np.flatnonzero(summaries[:, 0] <= summaries[:, -1] if given else summaries[:, 0] < summaries[:, -1])
    if len(others := np.r_[(*(spans[k] for k in np.setdiff1d(range(len(spans)), drawn)), slice(0, 0))]):
        # They get no estimate, but their rows must be as valid as the others. A tiny width fits any bounds.
        plain: dict[str, Any] = dict.fromkeys(("radius", "sample_size", "adaptive", "neighbors"))
        plain.update(bw=Bandwidth(np.array([1e-30])), normalize=False)
        KDE(**data.arguments(others) | plain)
    drawn = drawn[np.argsort([spans[k].start for k in drawn])]
    counts = [spans[k].stop - spans[k].start for k in drawn]
    rows = slice(None) if sum(counts) == len(data.x) else np.r_[(*(spans[k] for k in drawn), slice(0, 0))]
    labels = np.fromiter((names[k] for k in drawn), object, len(drawn))
    groups, arguments = Coded(labels, np.arange(len(drawn), dtype=np.int32).repeat(counts)), data.arguments(rows)

    def estimate(size: int) -> tuple[NDArray, NDArray, float]:
        result = evaluate_groups(groups=groups, size=size, **arguments)
        at = scales.given(0, result.locations.ravel(), "locations").reshape(result.density.shape)
        return at, result.density, np.fmax.reduce(np.ptp(at, axis=1) / result.bandwidths[:, 0], initial=0)

    at, density, widths = estimate(_SIZE if size is None else size)
    if size is None and widths > _SIZE / 2:
        at, density, _ = estimate(int(min(_RATE * widths, _MOST_SIZE)))
    places, heights = np.full((2, len(names), at.shape[1]), np.nan)
    places[drawn], heights[drawn] = scales.place(0, at), density * scales.gain(at[..., None])
    summaries = scales.place(0, scales.coordinates.scaled(0, summaries))
    # Beyond the points, the kernels' faint rims would be drawn as long hairs.
    among = (summaries[:, :1] <= places) & (places <= summaries[:, -1:])
    shown = among | (abs(heights) >= _FAINT * np.fmax.reduce(heights, axis=1, keepdims=True))
    nodes = np.arange(shown.shape[1]).clip(
        shown.argmax(1)[:, None], shown.shape[1] - 1 - shown[:, ::-1].argmax(1)[:, None]
    )
    return _Shapes(np.take_along_axis(places, nodes, 1), np.take_along_axis(heights, nodes, 1), summaries)


def _read_order(order: Sequence | None, data: PictureData) -> list:
    names = list(data.classes if order is None else order)
    if not names or len(set(names)) < len(names) or not any(name in data.classes for name in names):
        raise ValueError(f"order must list some of the groups, each once, such as {list(data.classes)[:3]}.")
    if len(names) > _MOST_GROUPS:
        raise ValueError(f"violins draws up to {_MOST_GROUPS:,} groups, not {len(names):,}. Pick some with order.")
    data.classes = dict.fromkeys(names, slice(0, 0)) | data.classes
    return names


def _segments(starts: tuple[NDArray, NDArray], stops: tuple[NDArray, NDArray], turn: slice) -> list:
    """Between places that are given along the values and across them."""
    segments = np.array([starts, stops]).transpose(2, 0, 1)[..., turn]
    return list(segments[np.isfinite(segments).all(axis=(1, 2))])


def _name_groups(ax: Axes, upright: bool, names: list) -> None:
    words, axis = list(map(str, names)), ax.xaxis if upright else ax.yaxis
    style = canvas.as_written("".join(words))
    # In points, the room for each name, the size of a letter, and the length of the longest name.
    room = ax.bbox.size[0 if upright else 1] * 72 / ax.figure.dpi / len(words)
    font = axis.get_major_ticks(1)[0].label1.get_fontproperties()
    em, longest = font.get_size(), max("\n".join(words).split("\n"), key=len)
    turned = upright and text_to_path.get_text_width_height_descent(longest, font, False)[0] + em / 3 > room
    if turned:
        axis.set_tick_params(labelrotation=90)
    if (turned or not upright) and room < em:
        axis.set_tick_params(labelsize=max(room, 4))
    axis.set_ticks(range(len(words)), words, **style)


def violins(
    points: Any,
    bw: Any = None,
    *,
    by: Any = None,
    x: Any = None,
    y: Any = None,
    weights: Any = None,
    ax: Axes | None = None,
    ridge: bool = False,
    order: Sequence | None = None,
    orientation: str | None = None,
    width: float | None = None,
    common_scale: bool | None = None,
    quartiles: bool = True,
    color: Any = None,
    grid: int | None = None,
    log_axes: bool = False,
    **keywords: Any,
) -> Axes:
    """Draw a violin for each group, or with `ridge` a ridge. Each group has its own bandwidth.

    The groups stand at 0, 1, 2 and so on. An empty one keeps its place, and one with a single value is a line.

    Parameters
    ----------
    points : array, series or data frame
    bw : see `evaluate`
    by, weights : a value for each point, or the name of such a column
    x, y : the name or position of a column
        The values, if `points` has several columns. They run along that axis.
    ridge : bool
        Draw one half of each violin, so that they overlap like hills.
    order : list of groups
        Those to draw. The default is the order of a categorical column, or else sorted.
    orientation : "vertical" or "horizontal"
        How the values run. By default violins stand upright, and ridges lie flat.
    width : number
        Of the widest, where neighbours are 1 apart. The default is 0.85, and for ridges 1.8.
    common_scale : bool
        Draw every density on one scale, so that the areas are equal, or with ``normalize=False`` show the groups'
        weights. The default is to do so only in that case, and otherwise to make all equally wide.
    quartiles : bool
        Mark the middle half of each group's points with a bar, and their median with a dot.
    grid : int
        The number of nodes in each violin.
    **keywords
        The options of `KDE`. Any others style the `PolyCollection`.
        `ax`, `color` and `log_axes` are as in `density`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = violins([1, 2, 4, 3, 5, 6], by=list("aaabbb"), ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_xticklabels()]
    ['a', 'b']
    """
    (options, artist), ridge = split_keywords(keywords), flag(ridge, "ridge")
    if x is not None and y is not None:
        raise ValueError("x and y both name the column of values. Pass one of them, and the groups as by.")
    data = PictureData(points, {"bw": bw, "weights": weights, **options}, by, given_columns(x=x, y=y))
    data.need_columns("violins", (1,), "Pick the values with x or y")
    usual = "horizontal" if x is not None or (ridge and y is None) else "vertical"
    upright = choice(orientation or usual, "orientation", ("vertical", "horizontal")) == "vertical"
    if not 0 < (width := number((1.8 if ridge else 0.85) if width is None else width, "width")) < np.inf:
        raise ValueError(f"width must be positive and finite, not {width}.")
    names, scales = _read_order(order, data), Scales(data.coordinates(), flag(log_axes, "log_axes"))
    places, heights, summaries = _shapes(data, scales, names, None if grid is None else whole_number(grid, "grid"))
    if np.isnan(summaries).all():
        raise ValueError("no group has a point with any weight, so there is nothing to draw.")
    peaks = np.fmax.reduce(heights, axis=1, keepdims=True)
    if not options.get("normalize", True) if common_scale is None else common_scale:
        peaks = np.fmax.reduce(peaks, axis=None)
    ax, slots, turn = canvas.axes_or_current(ax), np.arange(len(names)), slice(None, None, -1 if upright else 1)
    scales.prepare_axis(0, ax.yaxis if upright else ax.xaxis)
    # Flat groups are read from the top, so that axis is inverted, and a ridge rises towards lower numbers.
    sides = np.array(([0, 1] if upright else [0, -1]) if ridge else [-0.5, 0.5]) * width
    near, far = (slots[:, None] + side * heights / peaks for side in sides)
    outlines = np.stack([np.hstack([places, places[:, ::-1]]), np.hstack([far, near[:, ::-1]])], axis=-1)[..., turn]
    color = artist.pop("c", color)
    chosen = palette.looks(ax, names, palette.next_look(ax).colour if color is None else color)
    colours, drawn = to_rgba_array([look.colour for look in chosen]), np.isfinite(heights).all(axis=1)
    # A ridge hides those behind it, so its colour is made pale by mixing, and they are drawn from the back.
    faces = 0.55 * colours[:, :3] + 0.45 * np.array(to_rgb(ax.get_facecolor()))
    rows = np.flatnonzero(drawn)[:: -1 if ridge and upright else 1]
    style = {"facecolor": faces[rows], "edgecolor": colours[rows], "linewidth": 0.8}
    ax.add_collection(PolyCollection(list(outlines[rows]), **style | normalize_kwargs(artist, PolyCollection)))
    low, first, median, third, high = summaries.T
    if (single := low == high).any():
        reach = np.where(single & ~drawn, slots, np.nan) + sides[:, None] / max(width, 1)
        lines = _segments((low, reach[0]), (low, reach[1]), turn)
        ax.add_collection(LineCollection(lines, colors=colours[single & ~drawn], linewidths=2))
    if quartiles and data.options.get("period") is None:
        thickness = np.clip(60 / len(names), 1.2, 2 if ridge else 3.5)
        bars = _segments((first, slots), (third, slots), turn)
        ax.add_collection(LineCollection(bars, colors=[palette.ink()], linewidths=thickness))
        dots = {"markerfacecolor": ax.get_facecolor(), "markersize": 1.5 + thickness, "markeredgewidth": 0.6}
        ax.plot(*(median, slots)[turn], "o", color=palette.ink(), **dots)
    ax.autoscale_view()
    ends = min(sides.min(), -0.45) - 0.15, len(names) - 1 + max(sides.max(), 0.45) + 0.15
    ax.set_xlim(ends) if upright else ax.set_ylim(ends[::-1])
    _name_groups(ax, upright, [""] if by is None else names)
    canvas.label(ax, *(*scales.names(data.names), data.by_name)[turn])
    return ax
