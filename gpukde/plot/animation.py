"""An estimate that grows a kernel at a time."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import animation
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from gpukde.api.evaluate import evaluate
from gpukde.interop.options import flag, whole_number
from gpukde.plot import canvas, palette
from gpukde.plot.subjects import PictureData

_WRITERS = {".gif": "pillow", ".mp4": "ffmpeg"}


def _writer(path: Path) -> str:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise ValueError(f"path must end in .gif or .mp4, not {path.name!r}.")
    if not animation.writers.is_available(writer):
        raise ValueError("an MP4 needs the program ffmpeg, which was not found. Install it, or save a .gif.")
    return writer


def animate(
    points: Any,
    bw: Any = None,
    *,
    ax: Axes | None = None,
    path: str | os.PathLike | None = None,
    frames: int = 200,
    fps: int = 20,
    grid: Any = None,
    log_axes: bool = False,
    **options: Any,
) -> animation.FuncAnimation:
    """Add the kernels of 1-D or 2-D `points`, in their order, to a running sum. Return the animation.

    Each frame adds one kernel, or with more points than `frames`, as many as it takes. The last frame is the estimate.
    A `path` that ends in .gif or .mp4 saves it; the latter needs ffmpeg. `bw` and `options` are those of `KDE`,
    and `ax`, `grid` and `log_axes` those of `density`.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> film = animate([0, 1, 3], bw=1, ax=Figure().subplots())
    >>> "<img" in film.to_jshtml()
    True
    """
    writer = None if path is None else _writer(Path(path))
    if whole_number(frames, "frames") < 1 or whole_number(fps, "fps") < 1:
        raise ValueError(f"frames and fps must be at least 1, not {frames} and {fps}.")
    if options.get("adaptive") == "balloon":
        raise ValueError("a balloon estimate is not a sum of kernels, so animate cannot build it up.")
    data = PictureData(points, {"bw": bw, **options})
    data.need_columns("animate", (1, 2))
    (subject,), ax = data.subjects(), canvas.axes_or_current(ax)
    kde, (x, weights, kept), scales = subject.kde, subject.rows(), subject.scales(flag(log_axes, "log_axes"))
    (laid_out,) = scales.meshes(grid, [subject.footprint()], light=True)
    mesh, x = scales.shown(laid_out), scales.placed(scales.within(x, laid_out.window))
    weights = np.ones(len(x)) if weights is None else weights
    weights = weights / weights.sum() if options.get("normalize", True) else weights
    factors, numbers = None if kde.bw_factors is None else kde.bw_factors[kept], np.flatnonzero(kept)
    settled = {"bw": kde.bandwidth, "radius": None, "adjust": 1, "adaptive": None, "sample_size": None}
    ends = np.linspace(0, len(x), min(frames, len(x)) + 1).round().astype(int)
    at, gain = scales.asked(laid_out.locations), scales.gain(laid_out.locations)

    def added(frame: int) -> Any:
        rows = slice(ends[frame], ends[frame + 1])
        by_row = {
            "weights": weights[rows],
            "bw_factors": None if factors is None else factors[rows],
            "normalize": False,
        }
        arguments: dict[str, Any] = data.arguments(numbers[rows]) | settled | by_row
        return evaluate(grid=at, **arguments) * gain

    scales.prepare(ax, laid_out.window)
    sums, flat = np.cumsum([added(frame).astype(np.float32) for frame in range(len(ends) - 1)], axis=0), x.shape[1] == 1
    colour, limits = palette.next_look(ax).colour, {"vmin": min(0, sums.min()), "vmax": sums.max()}
    if flat:
        total = canvas.curve(ax, mesh, sums[-1], color=colour)
        newest = canvas.curve(ax, mesh, sums[0], color=palette.next_look(ax).colour)
        (dots,) = ax.plot([], [], "|", color=colour, markersize=14, alpha=0.6)
        ax.set_ylim(limits["vmin"] * 1.05, limits["vmax"] * 1.05)
    else:
        heat = canvas.HeatMap(ax, mesh, sums[-1], cmap=palette.colour_map(None, "Blues"), **limits)
        (dots,) = ax.plot([], [], ".", color="black", markersize=3)
    count = ax.text(0.98, 0.97, "", ha="right", va="top", transform=ax.transAxes)
    scales.label(ax, data.names)
    canvas.note_left_out(ax, mesh.window)

    def draw(frame: int) -> list[Artist]:
        shown = x[: ends[frame + 1] : len(x) // 5000 + 1]
        count.set_text(f"{ends[frame + 1]:,} of {len(x):,}")
        dots.set_data(shown[:, 0], np.zeros(len(shown)) if flat else shown[:, 1])
        if flat:
            total.set_data(*mesh.ordered(sums[frame]))
            newest.set_data(*mesh.ordered(sums[frame] - (sums[frame - 1] if frame else 0)))
        else:
            heat.show(sums[frame])
        return []

    film = animation.FuncAnimation(ax.get_figure(root=True), draw, len(sums), interval=1000 / fps)  # type: ignore[arg-type]
    if path is not None:
        # The file appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            film.save(partial := Path(folder) / f"film{Path(path).suffix.lower()}", writer, fps)
            partial.replace(path)
    return film
