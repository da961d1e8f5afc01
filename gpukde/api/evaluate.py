"""The one call that builds an estimate and evaluates it, and its plan."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukde.api.fitting import Shape, fit, read_rows
from gpukde.autograd import differentiable
from gpukde.engine import dispatch
from gpukde.interop.arguments import Locations
from gpukde.interop.options import Options, check_options, flag
from gpukde.interop.results import Result
from gpukde.model.estimate import Model
from gpukde.queries.density import density, read_call, warn_if_transposed

if TYPE_CHECKING:
    from gpukde.engine.planner.explain import Plan


def _one_call(
    points: Any, weights: Any, grid: Any, out: Any, shape: Shape, options: Options
) -> tuple[Model, Locations, Result]:
    """Check every argument before the points are surveyed."""
    shape.refuse_idle_sample_size()
    settled, (data, shape, _) = check_options(options, settled=True), read_rows(points, weights, shape)
    locations, result = read_call(data, grid, out)
    # A lazy result must not see later changes to the points or the weights, nor give its tasks this process's cores.
    lazy = locations.lazy or data.table.lazy
    model = fit(data, shape, check_options(options) if lazy else settled, lasting=lazy)
    warn_if_transposed(data)
    return model, locations, result


@differentiable
def evaluate(
    points: Any,
    grid: Any,
    bw: Any = None,
    *,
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
) -> Any:
    """Evaluate the kernel density estimate of `points` at `grid`.

    The density at y is ``sum(w[i] * K(y - points[i])) / sum(w)``, where the kernel K has mass 1.
    Every value is within ``rtol * exact + atol`` of that sum, tails included.

    PyTorch and JAX can differentiate it in `points`, `grid`, `weights` and `bw`. See docs/autograd.md.

    Parameters
    ----------
    points : array or data frame, ``(n, d)`` or ``(n,)``
        One row for each point. It is read as float64 and never modified. A column may hold dates or time spans,
        which count in days. GeoPandas points are two columns.
    grid : array or data frame, ``(..., d)``, or `Grid`
        The locations; in 1-D also a number or ``(m,)``. Two data frames are matched by column name.
    bw : number, ``(d,)``, mapping from column names, ``(d, d)``, `Bandwidth`, or a selector's name
        The kernel's standard deviation in the data's units, or as a 2-D array its covariance. The default
        is "scott"; see `select_bandwidth`. For times it is a span, such as "3d" or a `timedelta`.
    log : bool
        Return the log density. It is within `rtol`, and a Gaussian's is finite however far out.
    out : array or memory map, float64 or float32
        Fill and return this instead of a new array.
    adjust : number
        Multiplies the width, however it was given.
    weights : array, ``(n,)``; or array, data frame or SciPy sparse matrix, ``(n, k)``
        Of any scale, with a positive sum. Negative weights rule out `log`, `adaptive` and selectors. With k columns,
        the result is ``(..., k)``. One width serves them all, and a selector looks at the points without weights.
    normalize : bool
        With False, do not divide by the sum of the weights.
    kernel : str
        "gaussian", "epanechnikov", "biweight" or "quartic", "triweight", "tricube", "triangular", "uniform",
        "cosine", "raised-cosine" or "exponential". All are radial.
    radius : number or ``(d,)``
        Where a compact kernel ends, in place of `bw`.
    bounds : ``(low, high)`` for each axis
        Walls at which the estimate is reflected, with None for an open end or axis. Like `period`, it may
        also be a mapping from column names.
    period : number, or one per axis
        The estimate wraps. None marks an axis that does not.
    adaptive : "abramson" or "balloon"
        A width for each point by the square-root law, or for each location such that the kernel weights there
        sum to `neighbors`.
    neighbors : number
        For "balloon". The default is the square root of n.
    bw_factors : array, ``(n,)``
        A factor on the width for each point.
    transform : "log", one value per axis, or a mapping from column names
        Smooth the logs of positive columns. Their `bw` is in log units, and all else stays in the data's units.
    sphere : number or "earth"
        The radius of a sphere on which the first two columns are longitude and latitude, in degrees. `bw` is then one
        length in the radius's unit, which for "earth" is km, and a width for each further column.
    sample_size : number
        For a selector, how many observations the points stand for, such as a Markov chain's effective size.
    nan_policy : "raise" or "omit"
        What to do with rows of `points` or `weights` that are missing, masked or infinite.
    rtol, atol : number
        The error allowed. `rtol` is at most 0.1; under 1e-12 it means 1e-12.
    backend : "auto", "cupy", "numba-cuda" or "cpu"
        The default is ``GPUKDE_BACKEND`` from the environment, or else "auto".
    method : "auto", "direct", "pruned" or "lattice"
        How to sum. All keep the same promise, and "auto" takes the fastest.
    threads : int
        CPU threads. The default is every core that the process may use.
    progress : bool
        Show a bar on a terminal or in a notebook once the job has run for two seconds.

    Returns
    -------
    array, ``(...)``, or ``(..., k)`` for k columns of weights
        Float64, in the library and on the device of `grid`, or of `points` if `grid` is a list or a `Grid`.

    Examples
    --------
    >>> evaluate([[0, 0], [1, 1], [2, 2]], [[1, 1]], bw=1).round(6)
    array([0.092085])
    """
    options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
    shape = Shape(bw, kernel, radius, bounds, period, adaptive, neighbors, bw_factors, transform, sphere, sample_size)
    log = flag(log, "log")
    return density(*_one_call(points, weights, grid, out, shape, options), log)


def explain(
    points: Any,
    grid: Any,
    bw: Any = None,
    *,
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
) -> "Plan":
    """Return the `Plan` that `evaluate` would follow with the same arguments, without running it.

    A selector and Abramson's pilot estimate do run. For a balloon estimate, the plan is that of one step of its search.

    Examples
    --------
    >>> explain([0, 1], [0.5], bw=1, backend="cpu").precision
    'float64'
    """
    from gpukde.adaptive.widths import balloon_request
    from gpukde.engine.planner.explain import make_plan
    from gpukde.queries.detours import with_nodes

    options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
    shape = Shape(bw, kernel, radius, bounds, period, adaptive, neighbors, bw_factors, transform, sphere, sample_size)
    model, locations, result = _one_call(points, weights, grid, out, shape, options)
    model = model.as_summed()
    request = model.request(locations.table, flag(log, "log"), locations.views + result.views, result.nbytes)
    if model.neighbors is not None:
        request = request._replace(spec=balloon_request(model, locations.table, np.ones(1)).spec)
    plan = dispatch.fastest(partial(make_plan, request), request, dry=True)
    return with_nodes(plan, request, model)
