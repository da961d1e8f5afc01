"""One estimate for each label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.api.by_group import Grouping
from gpukde.api.fitting import Shape, read_rows
from gpukde.interop.arguments import read_locations
from gpukde.interop.containers import portable, restored
from gpukde.interop.options import Options, check_options, flag, whole_number
from gpukde.interop.results import Result
from gpukde.saving import Saved


@dataclass(frozen=True, eq=False)
class GroupEstimates(Saved):
    """What `evaluate_groups` returns, for g groups.

    Attributes
    ----------
    labels : ndarray, ``(g,)``
        The labels, sorted. The other fields follow this order.
    density : array, ``(g, ...)``
        NaN for a group that has no estimate.
    counts : ndarray, ``(g,)``
        How many points had weight.
    bandwidths, covariances : ndarray, ``(g, d)`` and ``(g, d, d)``
        The kernels' standard deviations and covariances.
    locations : array or `Grid`
        The grid as it was given, or with a `size`, an array ``(g, size)``.

    Examples
    --------
    >>> from gpukde import evaluate_groups
    >>> groups = evaluate_groups([0, 1, 10], ["a", "a", "b"], bw=1, size=50)
    >>> groups.counts.tolist(), groups.density.shape
    ([2, 1], (2, 50))
    """

    labels: NDArray
    density: Any
    counts: NDArray
    bandwidths: NDArray
    covariances: NDArray
    locations: Any

    __module__ = "gpukde"
    _unsaved = "density", "locations"

    def _to_state(self) -> dict[str, Any]:
        return {name: portable(getattr(self, name)) for name in self._unsaved}

    def _from_state(self, state: dict[str, Any]) -> None:
        self._set_attributes({name: restored(*saved) for name, saved in state.items()})


def evaluate_groups(
    points: Any,
    groups: Any,
    grid: Any = None,
    bw: Any = None,
    *,
    size: int | None = None,
    log: bool = False,
    out: Any = None,
    adjust: float = 1.0,
    weights: Any = None,
    normalize: bool = True,
    kernel: str = "gaussian",
    radius: Any = None,
    bounds: Any = None,
    period: Any = None,
    adaptive: str | None = None,
    neighbors: float | None = None,
    bw_factors: Any = None,
    transform: Any = None,
    sphere: float | str | None = None,
    sample_size: float | None = None,
    nan_policy: str = "raise",
    rtol: float = 1e-5,
    atol: float = 0.0,
    backend: str | None = None,
    method: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> GroupEstimates:
    """Make one estimate for each label in `groups`, each with its own bandwidth. The options are those of `evaluate`.

    Groups that have no estimate, as when a selector fails, get NaN, and one warning names them. `sample_size`
    is that of all the points, and the groups share it by their weights.

    Parameters
    ----------
    groups : ``(n,)``
        A label for each point, of any kind that can be sorted.
    size : int
        In 1-D and in place of `grid`: so many locations over each group's own range, as for violins.

    Examples
    --------
    >>> result = evaluate_groups([0, 1, 10], ["a", "a", "b"], [0, 10], bw=1)
    >>> result.labels.tolist(), result.density.round(3).tolist()
    (['a', 'b'], [[0.32, 0.0], [0.0, 0.399]])
    """
    options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
    shape = Shape(bw, kernel, radius, bounds, period, adaptive, neighbors, bw_factors, transform, sphere, sample_size)
    shape.refuse_idle_sample_size()
    options, log = check_options(options, settled=True), flag(log, "log")
    data, shape, (groups,) = read_rows(points, weights, shape, groups=groups)
    return estimate_groups(Grouping(data, groups, shape, options), grid, size, log, out)


def estimate_groups(grouping: Grouping, grid: Any, size: int | None, log: bool, out: Any) -> GroupEstimates:
    data = grouping.data
    if (grid is None) == (size is None):
        raise ValueError("pass either grid, for locations that the groups share, or size, for each group's own range.")
    at: Any
    if size is None:
        locations = read_locations(grid, data)
        at, each, library, views = locations.table, locations.shape, locations.library, locations.views
    else:
        each, library, views = (whole_number(size, "size"),), None, ()
        if data.d > 1 or size < 2:
            raise ValueError(f"size must be at least 2, and is for 1-D points. Otherwise pass grid.{data.hint}")
        at = np.full((len(grouping.labels), *each), np.nan)
    result = Result((len(grouping.labels), *each), library or data.library, out, (data.table, data.weights, at))
    values = grouping.answer(result, at, views, log)
    grouping.warn()
    coordinates, given = data.coordinates, data.coordinates.given_widths
    std, correlations = grouping.widths.std[:, given], grouping.widths.correlations[:, given, given]
    if size is not None:
        grid = coordinates.column(0, coordinates.unscaled(0, at))
    with np.errstate(over="ignore"):
        covariances = correlations * std[:, None] * std[:, :, None]
    return GroupEstimates(grouping.labels, values, grouping.counts, std, covariances, grid)
