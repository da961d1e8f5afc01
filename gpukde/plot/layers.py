"""Draws estimates on axes: the one path that `density`, `corner` and the command line share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import Collection
from matplotlib.colors import LogNorm, to_rgba
from matplotlib.contour import ContourSet
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from gpukde.api.kde import estimator_of
from gpukde.interop.grid import Grid
from gpukde.plot import canvas, palette
from gpukde.plot.mesh import Mesh, quantiles
from gpukde.plot.palette import Look
from gpukde.plot.scales import Scales
from gpukde.plot.subjects import Subject
from gpukde.queries.footprint import Footprint, Window

# A kernel this many times as wide as the range of its points leaves their bars too thin to see.
_TOO_WIDE = 4
# A log scale ends at this share of the peak.
_LOG_FLOOR = 1e-6
_PALE = 0.25
# The share of the mass by which a region may be off.
_SLACK = 0.004


class Style(NamedTuple):
    """The options of `density`. Regions hold the `shares`, and `artist` has Matplotlib's keywords."""

    heat: bool = True
    shares: NDArray | None = None
    rug: bool = False
    histogram: Any = False
    fill: bool = False
    log: bool = False
    band: float | None = None
    color: Any = None
    cmap: Any = None
    colorbar: bool = True
    log_axes: bool = True
    # Whether contours say what they hold, and the picture what it leaves out.
    remarks: bool = True
    artist: Mapping[str, Any] = {}


class Layer(NamedTuple):
    """One estimate on its `mesh`. The values `z` are drawn at the nodes that are `shown`."""

    subject: Subject
    scales: Scales
    mesh: Mesh
    shown: Mesh
    z: NDArray

    @classmethod
    def of(cls, subject: Subject, scales: Scales, mesh: Mesh) -> "Layer":
        z = subject.kde.pdf(scales.asked(mesh.locations)) * scales.gain(mesh.locations)
        return cls(subject, scales, mesh, scales.shown(mesh), z)

    def points(self) -> NDArray:
        """Where those in the window are drawn."""
        x = self.scales.within(self.subject.rows().x, self.mesh.window)
        return self.scales.placed(x[self.mesh.covers(x)])

    def levels(self, shares: NDArray) -> NDArray:
        """As `KDE.levels`. They are read off a mesh that has nearly all of the mass, in small enough pieces."""
        model = self.subject.kde._mixture("levels", drawable=True)
        scales, at = self.scales, self.mesh.locations
        if self.mesh.resolves and model.sample.options.normalize and scales.coordinates.sphere is None:
            order = self.z.argsort(axis=None)[::-1]
            sizes = self.mesh.cells() * (math.log(10) ** -scales.decades if scales.decades else scales.stretch(at))
            masses = (self.z * sizes).ravel()[order]
            totals = masses.cumsum()
            whole = abs(totals[-1] - 1) < min(_SLACK, (1 - shares.max()) / 5)
            if whole and masses[totals.searchsorted(shares)].max() < _SLACK:
                return np.interp(shares, totals - masses / 2, self.z.ravel()[order])
        model = model.in_engine_units() if scales.decades else model
        return estimator_of(model).levels(shares) * math.log(10) ** scales.decades


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def region_shades(colour: Any, count: int, alpha: float | None = None) -> list:
    """From the outermost region inwards, where they reach `alpha`."""
    alpha = (0.6 if count > 1 else 0.35) if alpha is None else alpha
    return [to_rgba(colour, alpha * ((k + 1) / count) ** 1.3) for k in range(count)]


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


def _histogram(ax: Axes, layer: Layer, bins: Any, colour: Any) -> None:
    (x, weights, _), model = layer.subject.rows(), layer.subject.kde._model
    if not len(shown := x[layer.mesh.covers(x) & (weights is None or weights != 0), 0]):
        return
    span = shown.min(), shown.max()
    if bins is True:
        bins, span = _default_bins(shown, model.bandwidth.std[0])
    elif np.ndim(bins):
        bins = layer.scales.given(0, bins, "histogram")
    masses, edges = np.histogram(x[:, 0], bins, span, weights=weights)
    places = layer.scales.place(0, edges)
    widths = np.diff(edges / math.log(10) if layer.scales.decades else places)
    total = (len(x) if weights is None else weights.sum()) if model.sample.options.normalize else 1
    ax.stairs(masses / total / widths, places, fill=True, color=colour, alpha=0.2, linewidth=0)


def _shade_regions(ax: Axes, x: NDArray, y: NDArray, levels: NDArray, colour: Any, alpha: float | None) -> None:
    """Under the parts of a curve that lie between each of the rising `levels` and the next."""
    for level in levels:
        k = np.flatnonzero((y[:-1] >= level) != (y[1:] >= level))
        crossings = x[k] + (level - y[k]) / (y[k + 1] - y[k]) * (x[k + 1] - x[k])
        x, y = np.insert(x, k + 1, crossings), np.insert(y, k + 1, level)
    for low, high, shade in zip(levels, [*levels[1:], np.inf], region_shades(colour, len(levels), alpha), strict=True):
        ax.fill_between(x, y, where=(low <= y) & (y <= high), color=shade, linewidth=0, antialiased=False)


def _curve(ax: Axes, layer: Layer, style: Style, look: Look) -> Line2D:
    x, y = layer.shown.ordered(layer.z)
    keywords = {"color": look.colour, "linestyle": look.dashes} | normalize_kwargs(dict(style.artist), Line2D)
    alpha = keywords.pop("alpha", None) if style.fill else None
    (line,) = ax.plot(x, y, **keywords)
    line.sticky_edges.y.append(0)
    colour = line.get_color()
    if style.histogram is not False:
        _histogram(ax, layer, style.histogram, colour)
    if style.shares is not None:
        _shade_regions(ax, x, y, np.unique(layer.levels(style.shares)), colour, alpha)
    elif style.fill:
        ax.fill_between(x, y, color=colour, alpha=_PALE if alpha is None else alpha, linewidth=0)
    if style.band is not None:
        ends = layer.subject.kde.band(layer.scales.asked(layer.mesh.locations), style.band, rng=0)
        low, high = (layer.shown.ordered(end * layer.scales.gain(layer.mesh.locations))[1] for end in ends)
        ax.fill_between(x, low, high, color=colour, alpha=0.3, linewidth=0)
    if style.rug:
        canvas.rug(ax, layer.points()[:, 0], colour)
    if style.log:
        # The far tails would take up all the room.
        tops = [np.nanmax(each.get_ydata(orig=False), initial=0) for each in ax.lines]
        ax.set(yscale="log", ylim=(max(np.nanmin(y), _LOG_FLOOR * min(filter(None, tops))), 2 * max(tops)))
    return line


def _heat(ax: Axes, layer: Layer, style: Style) -> None:
    z, keywords = layer.z, dict(style.artist)
    cmap, least, most = palette.colour_map(style.cmap, "Blues"), np.nanmin(z), np.nanmax(z)
    if style.log:
        keywords["norm"] = LogNorm(keywords.pop("vmin", max(least, _LOG_FLOOR * most)), keywords.pop("vmax", most))
        cmap = cmap.with_extremes(bad=cmap.get_under())
    elif "norm" not in keywords:
        keywords.setdefault("vmin", min(0, least))
    colours = canvas.HeatMap(ax, layer.shown, z, cmap=cmap, **keywords).colours
    if style.colorbar:
        canvas.colour_bar(ax, colours, layer.scales.title(), extend="min" if style.log else None)


def _contours(ax: Axes, layer: Layer, style: Style, shares: NDArray, look: Look) -> Line2D:
    """Return a line that stands for them in a legend, which cannot show contours."""
    mesh, z, keywords = layer.shown, layer.z, {} if style.heat else normalize_kwargs(dict(style.artist), Collection)
    (heights, first), colour = np.unique(layer.levels(shares), return_index=True), look.colour
    widths = keywords.pop("linewidth", np.linspace(1, 1 if style.fill else 1.8, len(heights)))
    dashes, nodes = keywords.pop("linestyle", look.dashes), mesh.ordered(z)
    mapped = None
    if style.cmap is not None and not style.heat:
        mapped = mpl.colormaps.get_cmap(style.cmap)(np.linspace(0.3, 0.9, len(heights)), keywords.get("alpha"))
    mapped = keywords.pop("colors", mapped)
    if style.fill:
        shades = region_shades(colour, len(heights), keywords.pop("alpha", None)) if mapped is None else mapped
        top = np.nextafter(max(np.nanmax(z), heights[-1]), np.inf)
        regions = ax.contourf(*nodes, [*heights, top], colors=shades, **keywords)
        canvas.allow_margins(regions)
    lines = ax.contour(
        *nodes, heights, colors=[colour] if style.fill or mapped is None else mapped, linewidths=widths, **keywords
    )
    lines.set_linestyle(dashes)
    if style.remarks:
        names = dict(zip(heights, map(percent, shares[first]), strict=True))
        # A gap for its label would take much of a small or thin contour away.
        for text in ax.clabel(lines, fmt=names, fontsize="x-small", inline=False):
            text.set(path_effects=[withStroke(linewidth=3, foreground=ax.get_facecolor())], usetex=False)
        # A legend looks for a place that is free of lines, and does not see contours.
        ax.add_artist(Line2D(*np.transpose(np.vstack([path.vertices for path in lines.get_paths()])), visible=False))
    if not mesh.even:
        canvas.mark_specks(ax, lines.allsegs[0], mesh.window, colour)
        canvas.allow_margins(lines)
    return Line2D([], [], color=colour, linestyle=dashes[0] if isinstance(dashes, list) else dashes)


def _map(ax: Axes, layer: Layer, style: Style, look: Look) -> Line2D:
    key = Line2D([], [], color=look.colour)
    if style.heat:
        _heat(ax, layer, style)
    if style.shares is not None:
        key = _contours(ax, layer, style, style.shares, look)
    if style.rug:
        ax.plot(*layer.points().T, ".", color=look.colour, markersize=3, alpha=0.6)
    return key


def _zoom(ax: Axes, before: NDArray, footprints: Sequence[Footprint], scales: Scales, bare: bool) -> None:
    """Leave out of view the empty rim around `bare` contours, and the long tail of logs on a linear axis.

    What was within the data limits `before` stays in view.
    """
    contours = [each for each in ax.collections if isinstance(each, ContourSet)]
    outlines = [np.asarray(each.get_paths()[0].vertices) for each in contours]
    if bare and footprints[0].domain is None and scales.coordinates.sphere is None:
        # Without walls there is room for a margin, so that a narrow class does not hide under the frame.
        canvas.allow_margins(*contours)
    for k, axis in enumerate((ax.xaxis, ax.yaxis)[: footprints[0].box.shape[1]]):
        if not (bare or (k in scales.coordinates.logs and axis.get_scale() == "linear")):
            continue
        ends = [quantiles(each, [0.01, 0.99])[:, k] + each.bandwidth.std[k] * np.array([-2, 2]) for each in footprints]
        kept = np.concatenate([scales.place(k, np.ravel(ends)), *(each[:, k] for each in outlines)])
        low, high = np.clip([kept.min() if bare else 0, kept.max()], *axis.get_data_interval())
        axis.set_data_interval(min(low, before[0, k]), max(high, before[1, k]), ignore=True)
        ax.autoscale_view()


def draw_estimates(
    ax: Axes,
    subjects: Sequence[Subject],
    grid: Any,
    style: Style,
    window: Window | None = None,
    looks: Sequence[Look] | None = None,
) -> list[Line2D]:
    """Draw each on a mesh that resolves it, in one window. Return their keys for a legend."""
    footprints, keys = [subject.footprint() for subject in subjects], []
    flat = footprints[0].box.shape[1] == 1
    heat, scales = style.heat and not flat, subjects[0].scales(style.log_axes)
    subjects[0].kde._model.check_log(style.log)
    meshes = scales.meshes(grid, footprints, window, core=heat and style.shares is None and not style.log)
    scales.prepare(ax, meshes[0].window)
    before = ax.dataLim.get_points().copy()
    color = "black" if heat and style.color is None else style.color
    looks = looks or palette.looks(ax, [subject.name for subject in subjects], color)
    for subject, mesh, look in zip(subjects, meshes, looks, strict=True):
        layer = Layer.of(subject, scales, mesh)
        if style.log and not (layer.z > 0).any():
            raise ValueError("the density is zero all over the grid, so it has no log scale. Leave out log or grid.")
        keys.append((_curve if flat else _map)(ax, layer, style, look))
    if window is None and not isinstance(grid, Grid) and not style.log:
        _zoom(ax, before, footprints, scales, not (flat or heat or style.rug))
    if style.remarks:
        canvas.note_left_out(ax, mesh.window)
    return keys
