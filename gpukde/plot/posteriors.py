"""The probability of each class against one or two features."""

import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from gpukde.interop.grid import Grid
from gpukde.interop.options import whole_number
from gpukde.plot import canvas, palette
from gpukde.plot.mesh import mesh_of, picture_mesh, picture_window


def posterior(model: Any, *, ax: Axes | None = None, grid: Any = None, classes: Any = None, **style: Any) -> Axes:
    """Draw the class probabilities of a fitted `KDEClassifier`, or of a `ConditionalKDE`, and return the axes.

    One feature gives a curve for each class, which takes Matplotlib's `style`. Two give a map: of the probability if
    one class is drawn, and otherwise of the likeliest class, paler where it is less sure.

    Parameters
    ----------
    grid : `Grid`, or its size
        The default covers the data, but not far outliers.
    classes : list
        Those to draw. The default is the second of two classes, and otherwise all of them.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from gpukde import KDEClassifier
    >>> model = KDEClassifier(bw=1).fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"])
    >>> posterior(model, ax=Figure().subplots()).get_ylabel()
    'probability of yes'
    """
    if not hasattr(model, "predict_proba") or not hasattr(model, "_footprints"):
        raise TypeError(f"model must be a fitted KDEClassifier or a ConditionalKDE, not {type(model).__name__}.")
    footprints = [] if isinstance(grid, Grid) else model._footprints()
    if (d := footprints[0].box.shape[1] if footprints else len(grid.axes)) > 2:
        raise ValueError(f"posterior draws one or two features, and the model has {d}.")
    if footprints:
        size = None if grid is None else whole_number(grid, "grid, if it is not a Grid,")
        mesh = picture_mesh(footprints, picture_window(footprints), size, shear=False)
    else:
        mesh = mesh_of(grid)
    grid = mesh.locations
    nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), axis=-1).reshape(-1, len(grid.axes))
    names = [*getattr(model, "feature_names_in_", ()), None, None]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        chances = model.predict_proba(nodes).reshape(*grid.shape, -1)
    known = model.classes_.tolist()
    if classes is None:
        # Of two classes, the second says it all.
        classes = known[1:] if len(known) == 2 else known
    drawn = [classes] if np.ndim(classes) == 0 else list(classes)
    if not drawn or not set(drawn) <= set(known):
        raise ValueError(f"classes must be some of {known}, not {classes!r}.")
    chances, ax = chances[..., [known.index(name) for name in drawn]], canvas.axes_or_current(ax)
    title = f"probability of {drawn[0]}" if len(drawn) == 1 else "probability"
    # A class that is too narrow to be seen gets a dot.
    narrow = [each for each in footprints if (picture_window([each]).spans < mesh.window.spans / 100).all()]
    marks = [np.median(each.sketch().x, axis=0) for each in narrow]
    keys: list[Any]
    if len(grid.axes) == 1:
        style = normalize_kwargs(style, Line2D)
        keys = [
            canvas.curve(ax, mesh, curve, **{"linestyle": look.dashes, **style, "color": look.colour})
            for curve, look in zip(chances.T, palette.looks(ax, drawn, style.get("color")), strict=True)
        ]
        ax.set_ylim(-0.02, 1.02)
    elif len(drawn) == 1:
        style = {"cmap": "RdBu_r", "vmin": 0, "vmax": 1, **style}
        canvas.colour_bar(ax, canvas.HeatMap(ax, mesh, chances[..., 0], marks, **style).colours, title)
    else:
        colours = np.array([to_rgb(look.colour) for look in palette.looks(ax, drawn)])
        shades = 1 - (1 - colours[chances.argmax(axis=2)]) * chances.max(axis=2, keepdims=True).clip(0, 1) ** 2
        canvas.HeatMap(ax, mesh, shades, marks, **style)
        keys = [Patch(color=colour) for colour in colours]
    canvas.label(ax, names[0], title if len(grid.axes) == 1 else names[1])
    canvas.note_left_out(ax, mesh.window)
    if len(drawn) > 1:
        canvas.legend(ax, keys, drawn)
    return ax
