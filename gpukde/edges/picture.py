"""The picture of a result that `--plot` asks for."""

import math
from typing import IO

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from gpukde.edges.outcomes import Outcome
from gpukde.engine.tables import scattered_rows
from gpukde.inputs.grid import Grid
from gpukde.plot import canvas

_MOST_PANELS, _MOST_NAMED, _MOST_DOTS = 36, 12, 200_000


def check_picture(suffix: str, d: int, groups: int) -> None:
    if suffix not in ("png", "pdf", "svg", "jpg", "jpeg", "eps", "tif", "tiff", "webp"):
        raise ValueError(f"--plot must end in the suffix of a picture, such as .png, .pdf or .svg, not {suffix!r}.")
    if d > 2:
        raise ValueError(f"--plot draws one or two columns, not {d}. Pick them with --columns.")
    if d == 2 and groups > _MOST_PANELS:
        raise ValueError(f"--plot draws up to {_MOST_PANELS} groups of two columns, not {groups}.")


def _shown(outcome: Outcome, group: int) -> tuple[NDArray, NDArray]:
    """Some rows of locations, and their values."""
    values, at = outcome.values if outcome.labels is None else outcome.values[group], outcome.locations
    x = at.axes[0][:, None] if isinstance(at, Grid) else at if outcome.sources else at[group][:, None]
    rows = scattered_rows(len(x), _MOST_DOTS)
    return x[rows], values[rows]


def _curves(outcome: Outcome, labels: list) -> Figure:
    figure, lines = Figure(figsize=(7, 4.2), layout="constrained"), []
    ax = figure.subplots()
    for group in range(len(labels)):
        x, values = _shown(outcome, group)
        order = x[:, 0].argsort()
        lines += ax.plot(x[order, 0], values[order], linewidth=1.5 if len(labels) <= _MOST_NAMED else 0.4)
    canvas.label(ax, outcome.names[0], outcome.title.replace("_", " "))
    if outcome.labels is not None and 0 < len(labels) <= _MOST_NAMED:
        canvas.legend(ax, lines, labels, outcome.by)
    return figure


def _maps(outcome: Outcome, labels: list) -> Figure:
    across = math.ceil(math.sqrt(len(labels))) or 1
    down, size = math.ceil(len(labels) / across) or 1, 5 if across == 1 else 3
    figure = Figure(figsize=(1.3 * size * across, size * down), layout="constrained")
    for group, label in enumerate(labels):
        ax = figure.add_subplot(down, across, group + 1)
        if isinstance(outcome.locations, Grid):
            values = outcome.values if outcome.labels is None else outcome.values[group]
            steps = [len(axis) // 2000 + 1 for axis in outcome.locations.axes]
            axes = [axis[::step] for axis, step in zip(outcome.locations.axes, steps, strict=True)]
            colours = canvas.heat_map(ax, axes, np.array(values[:: steps[0], :: steps[1]]), cmap="viridis")
        else:
            x, values = _shown(outcome, group)
            colours = canvas.coloured_dots(ax, x, values)
        canvas.colour_bar(ax, colours, outcome.title.replace("_", " "))
        canvas.label(ax, *outcome.names)
        if outcome.labels is not None:
            canvas.literal(ax.title, label)
    return figure


def draw(outcome: Outcome, stream: IO[bytes], suffix: str) -> None:
    labels = [None] if outcome.labels is None else outcome.labels.tolist()
    (_curves if len(outcome.names) == 1 else _maps)(outcome, labels).savefig(stream, format=suffix, dpi=130)
