"""Colours: those of the user's style, or in place of Matplotlib's defaults, ones that suit colour blindness."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_hex

# Petroff (2021), "Accessible color sequences for data visualization".
_STAND_INS = dict(zip(map(to_hex, mpl.color_sequences["tab10"]), mpl.color_sequences["petroff10"], strict=True))
_DASHES = "-", "--", ":", "-."


class Look(NamedTuple):
    colour: Any
    dashes: Any = "-"


def _is_default(setting: Any) -> bool:
    return mpl.rcParams[setting] == mpl.rcParamsDefault[setting]


def next_look(ax: Axes) -> Look:
    """Take the next step of the axes' cycle."""
    (line,) = ax.plot([], [])
    line.remove()
    colour = line.get_color()
    return Look(
        _STAND_INS.get(to_hex(colour), colour) if _is_default("axes.prop_cycle") else colour, line.get_linestyle()
    )


def looks(ax: Axes, names: Sequence[Any], color: Any = None) -> list[Look]:
    """One for each class. `color` is one for all, a list, or a mapping from the names. Repeats are told by dashes."""
    if color is None:
        taken = [next_look(ax) for _ in names]
        repeats = [taken[:k].count(look) for k, look in enumerate(taken)]
        return [Look(a.colour, _DASHES[k % len(_DASHES)]) if k else a for a, k in zip(taken, repeats, strict=True)]
    if is_color_like(color):
        colours = [color] * len(names)
    else:
        colours = [color.get(name) for name in names] if isinstance(color, Mapping) else list(color)[: len(names)]
    if len(colours) < len(names) or not all(map(is_color_like, colours)):
        each = "" if len(names) == 1 else f", or a list or mapping with one for each of the {len(names)} classes"
        raise ValueError(f"color must be one of Matplotlib's colours{each}, not {color!r}.")
    return [Look(colour, mpl.rcParams["lines.linestyle"]) for colour in colours]


def colour_map(given: Any, usual: str) -> Any:
    """The one that was `given`, or else the style's, or else the `usual` one."""
    return mpl.colormaps.get_cmap(usual if given is None and _is_default("image.cmap") else given)


def ink() -> Any:
    """The colour of text, which stands out from the style's background."""
    return mpl.rcParams["text.color"]
