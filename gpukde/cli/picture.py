"""The picture of a result that `--plot` asks for."""

import math
from typing import IO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from numpy.typing import NDArray

from gpukde.cli.outcomes import Outcome
from gpukde.engine.tables import scattered_rows
from gpukde.interop.grid import Grid
from gpukde.plot import canvas, palette
from gpukde.plot.layers import Style, draw_estimates
from gpukde.plot.mesh import Mesh, mesh_of, picture_window
from gpukde.plot.scales import Scales
from gpukde.plot.subjects import Subject
from gpukde.queries.footprint import in_one_stretch

_MOST_PANELS, _MOST_NAMED, _MOST_DOTS, _MOST_NODES = 36, 12, 200_000, 4_000_000


def check_picture(suffix: str, d: int, groups: int) -> None:
    if suffix not in ("png", "pdf", "svg", "jpg", "jpeg", "eps", "tif", "tiff", "webp"):
        raise ValueError(f"--plot must end in the suffix of a picture, such as .png, .pdf or .svg, not {suffix!r}.")
    if d > 2:
        raise ValueError(f"--plot draws one or two columns, not {d}. Pick them with --columns.")
    if d == 2 and groups > _MOST_PANELS:
        raise ValueError(f"--plot draws up to {_MOST_PANELS} groups of two columns, not {groups}.")


def _thinned(grid: Grid, values: NDArray) -> tuple[Grid, NDArray]:
    """No more nodes than a picture can show. Each has the highest value of those that it stands for."""
    axes, most = list(grid.axes), round(_MOST_NODES ** (1 / len(grid.axes)))
    for k, axis in enumerate(axes):
        if (step := len(axis) // most + 1) > 1:
            axes[k], values = axis[::step], np.fmax.reduceat(values, np.arange(0, len(axis), step), axis=k)
    return Grid(*axes), np.asarray(values)


def _values(ax: Axes, outcome: Outcome, group: int) -> tuple[Mesh | NDArray, NDArray]:
    """One group's mesh or some of its rows of locations, and its values there, as they go on these axes."""
    values, at = outcome.values if outcome.labels is None else outcome.values[group], outcome.locations
    scales = Scales(outcome.coordinates)
    if isinstance(at, Grid) or not outcome.sources:
        at, values = _thinned(scales.mesh(at if isinstance(at, Grid) else Grid(at[group])).locations, values)
        scales.prepare(ax, mesh_of(at).window)
    else:
        rows = scattered_rows(len(at), _MOST_DOTS)
        at = np.column_stack([outcome.coordinates.scaled(k, column) for k, column in enumerate(at[rows].T)])
        values = values[rows]
        if outcome.coordinates.sphere is not None and len(at):
            at[:, 0] = in_one_stretch(at[:, 0])
        scales.prepare(ax, mesh_of(Grid(*at.T)).window)
    with np.errstate(divide="ignore"):
        values = values * scales.gain(at) if outcome.title == "density" else values + np.log(scales.gain(at))
    return scales.shown(mesh_of(at)) if isinstance(at, Grid) else scales.placed(at), values


def _subjects(outcome: Outcome, labels: list) -> dict[int, Subject]:
    """The groups whose estimates can be drawn as `plot.density` does, because no locations were asked for."""
    if outcome.estimate is None or outcome.title != "density":
        return {}
    estimates = map(outcome.estimate, range(len(labels)))
    return {group: Subject(labels[group], kde) for group, kde in enumerate(estimates) if kde is not None}


def _curves(outcome: Outcome, labels: list) -> Figure:
    figure, few = Figure(figsize=(7, 4.2), layout="constrained"), len(labels) <= _MOST_NAMED
    ax, subjects = figure.subplots(), _subjects(outcome, labels) if few else {}
    if subjects:
        keys, labels = draw_estimates(ax, list(subjects.values()), None, Style()), [labels[k] for k in subjects]
    else:
        keys = []
        for group, (colour, dashes) in enumerate(palette.looks(ax, labels, None if few else palette.ink())):
            at, values = _values(ax, outcome, group)
            mesh = at if isinstance(at, Mesh) else mesh_of(Grid(at[:, 0]))
            keys.append(canvas.curve(ax, mesh, values, color=colour, linestyle=dashes, linewidth=1.5 if few else 0.4))
        if keys and not isinstance(at, Mesh):
            canvas.frame_bulk(ax, at)
    Scales(outcome.coordinates).label(ax, outcome.names, outcome.title.replace("_", " "))
    if outcome.labels is not None and keys and few:
        canvas.legend(ax, keys, labels, outcome.by)
    return figure


def _maps(outcome: Outcome, labels: list) -> Figure:
    across, subjects = math.ceil(math.sqrt(len(labels))) or 1, _subjects(outcome, labels)
    down, size = math.ceil(len(labels) / across) or 1, 5 if across == 1 else 3
    figure = Figure(figsize=(1.3 * size * across, size * down), layout="compressed")
    # Panels share their window, so that they can be compared.
    window = picture_window([subject.footprint() for subject in subjects.values()], core=True) if subjects else None
    scales = Scales(outcome.coordinates)
    for group, label in enumerate(labels):
        ax = figure.add_subplot(down, across, group + 1)
        if group in subjects:
            draw_estimates(ax, [subjects[group]], None, Style(), window)
        else:
            at, values = _values(ax, outcome, group)
            if isinstance(at, Mesh):
                colours: ScalarMappable = canvas.HeatMap(ax, at, values, cmap=palette.colour_map(None, "Blues")).colours
            else:
                colours = canvas.coloured_dots(ax, at, values)
            canvas.colour_bar(ax, colours, scales.title(outcome.title.replace("_", " ")))
        scales.label(ax, outcome.names)
        if outcome.labels is not None:
            canvas.literal(ax.title, label)
    return figure


def draw(outcome: Outcome, stream: IO[bytes], suffix: str) -> None:
    labels = [None] if outcome.labels is None else outcome.labels.tolist()
    (_curves if len(outcome.names) == 1 else _maps)(outcome, labels).savefig(stream, format=suffix, dpi=130)
