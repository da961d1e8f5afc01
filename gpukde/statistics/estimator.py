"""The estimator, and the one call that builds and evaluates it."""

import math
import warnings
from functools import partial
from typing import Any

from gpukde.backend import registry
from gpukde.backend.base import Backend
from gpukde.backend.constants import NEGATIVE
from gpukde.engine import dispatch
from gpukde.engine.accuracy import make_frame
from gpukde.engine.plan import Plan, make_plan
from gpukde.engine.points import Points
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.engine.run import run
from gpukde.inputs.arguments import Data, Locations, read_data, read_locations
from gpukde.inputs.grid import Grid
from gpukde.inputs.libraries import NUMPY
from gpukde.inputs.options import Options, check_options, choice, flag
from gpukde.inputs.results import Result
from gpukde.statistics.bandwidth import Bandwidth, given_bandwidth
from gpukde.statistics.covering import covering_grid
from gpukde.statistics.selectors import RULES, rule_of_thumb


def _check_points(points: Points, options: Options) -> None:
    if points.bad_rows and options.nan_policy == "raise":
        names = "points" if points.weights is None else "points or weights"
        raise ValueError(
            f"{points.bad_rows} row{'s' * (points.bad_rows > 1)} of {names} hold{'s' * (points.bad_rows == 1)} a "
            f"missing, masked or infinite value; the first is row {points.first_bad_row}. "
            "Pass nan_policy='omit' to leave such rows out."
        )
    if not options.normalize:
        return
    if points.bad_rows == points.table.n:
        cause = "no row of points is free of missing values" if points.bad_rows else "points is empty"
        raise ValueError(f"{cause}, and a density needs at least one point. With normalize=False it would be zero.")
    if points.total <= 0:
        raise ValueError("weights must have a positive sum. Pass normalize=False to use them as they are.")


class KDE:
    """A Gaussian kernel density estimate that is prepared once and evaluated many times.

    It takes the arguments of `evaluate`. It keeps its own copy of the points, unless they are a memory map,
    and it can be pickled.

    Examples
    --------
    >>> kde = KDE([0.0, 1.0], bw=1.0)
    >>> print(f"{kde.pdf(0.0):.6f} {kde.logpdf(100.0):.6f}")
    0.320457 -4902.112086
    """

    def __init__(
        self,
        points: Any,
        bw: Any = None,
        *,
        adjust: float = 1.0,
        weights: Any = None,
        normalize: bool = True,
        nan_policy: str = "raise",
        rtol: float = 1e-5,
        atol: float = 0.0,
        backend: str | None = None,
        method: str = "auto",
        threads: int | None = None,
        progress: bool = True,
    ) -> None:
        options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
        self._prepare(read_data(points, weights), bw, check_options(options), lasting=True)

    def _prepare(self, data: Data, bw: Any, options: Options, lasting: bool, threads: int = 0) -> None:
        """An estimator that is not `lasting` serves one call, so it copies and keeps nothing."""
        self._options, self._lasting = options, lasting
        if options.method == "lattice" and data.table.d > LATTICE_DIMENSIONS:
            raise ValueError(
                f"method='lattice' works in up to {LATTICE_DIMENSIONS} dimensions, and points has {data.table.d}. "
                f"Use method='auto'.{data.hint}"
            )
        if bw is None or isinstance(bw, str):
            bw = choice("scott" if bw is None else bw, "a bw given by name", RULES)
        else:
            bw = given_bandwidth(bw, data.table.d, data.hint)

        def survey(backend: Backend) -> None:
            self._data = data
            if lasting:
                weights = data.weights and data.weights.snapshot(backend)
                self._data = data._replace(table=data.table.snapshot(backend), weights=weights)
            self._points = Points(self._data.table, self._data.weights, backend)
            _check_points(self._points, options)
            chosen = rule_of_thumb(bw, self._points, backend, data) if isinstance(bw, str) else bw
            self._bandwidth = chosen.scaled(options.adjust)

        dispatch.beside_data(survey, options.backend, threads or self._threads(), data.views)
        std, unmix, log2_height = self._bandwidth.whitening()
        self._frame = make_frame(self._points.box, std, unmix)
        weight = -math.log2(self._points.total) if options.normalize else self._points.weight_exponent
        self._log2_scale = log2_height + weight
        if data.table.n in (2, 3) and data.table.d > 32:
            warnings.warn(data.hint.strip(), stacklevel=3 if lasting else 4)

    def __getstate__(self) -> dict[str, Any]:
        # Points on a GPU are pickled as a NumPy array, so that they load on any machine.
        data = self._data._replace(library=NUMPY) if self._data.library.on_gpu else self._data
        return {**self.__dict__, "_data": data}

    def __repr__(self) -> str:
        return f"<KDE of {self._points.n:,} points in {self._points.d}-D, {self._bandwidth!r}>"

    def _threads(self) -> int:
        return self._options.threads or registry.default_threads()

    @property
    def bandwidth(self) -> Bandwidth:
        """The kernel's widths and covariance, with `adjust` applied."""
        return self._bandwidth

    def pdf(self, grid: Any, *, out: Any = None) -> Any:
        """The density at `grid`. See `evaluate`."""
        return self._evaluate(*_read_call(self._data, grid, out), log=False)

    def logpdf(self, grid: Any, *, out: Any = None) -> Any:
        """The log density at `grid`, finite however far out. See `evaluate`."""
        return self._evaluate(*_read_call(self._data, grid, out), log=True)

    def grid(self, size: Any = None, *, step: Any = None) -> Grid:
        """A `Grid` that covers the estimate, to four bandwidths beyond the points.

        Give the number of nodes as `size`, or their spacing as `step`: one value, or one per axis.
        """
        if not self._points.n:
            raise ValueError("there are no points for a grid to cover. Make one with gpukde.Grid.")
        return covering_grid(self._points.box, self._bandwidth.std, size, step)

    def _request(self, locations: Locations, result: Result, log: bool, threads: int) -> Request:
        options, log = self._options, flag(log, "log")
        if log and NEGATIVE in self._points.counts:
            raise ValueError("some weights are negative, so the density may be too, and has no log. Use log=False.")
        return Request(
            points=self._points,
            frame=self._frame,
            log2_scale=self._log2_scale,
            locations=locations.table,
            log=log,
            rtol=options.rtol,
            atol=options.atol,
            method=options.method,
            backend=options.backend,
            threads=threads or self._threads(),
            views=self._data.views + locations.views + result.views,
            lasting=self._lasting,
            result_bytes=result.nbytes,
        )

    def _evaluate(self, locations: Locations, result: Result, log: bool, threads: int = 0) -> Any:
        request = self._request(locations, result, log, threads)
        return dispatch.fastest(
            lambda backend: result.fill(backend, partial(run, request, backend, self._options.progress)),
            request,
        )


def _read_call(data: Data, grid: Any, out: Any) -> tuple[Locations, Result]:
    locations = read_locations(grid, data)
    inputs = data.table, data.weights, locations.table
    return locations, Result(locations.shape, locations.library or data.library, out, inputs)


def _one_call(
    points: Any, weights: Any, grid: Any, bw: Any, out: Any, options: Options
) -> tuple[KDE, Locations, Result, int]:
    """Check every argument before the points are surveyed."""
    options, data = check_options(options), read_data(points, weights)
    locations, result = _read_call(data, grid, out)
    kde, threads = KDE.__new__(KDE), options.threads or registry.default_threads()
    kde._prepare(data, bw, options, lasting=False, threads=threads)
    return kde, locations, result, threads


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
    nan_policy: str = "raise",
    rtol: float = 1e-5,
    atol: float = 0.0,
    backend: str | None = None,
    method: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Any:
    """Evaluate the Gaussian kernel density estimate of `points` at `grid`.

    The density at y is ``sum(w[i] * N(y; points[i], H)) / sum(w)``, where H is the kernel's covariance.
    Every value is within ``rtol * exact + atol`` of that sum, tails included.

    Parameters
    ----------
    points : array or data frame, ``(n, d)`` or ``(n,)``
        One row for each point. It is read as float64 and never modified.
    grid : array or data frame, ``(..., d)``, or `Grid`
        The locations; in 1-D also a number or ``(m,)``. Two data frames are matched by column name.
    bw : number, ``(d,)``, ``(d, d)``, `Bandwidth`, "scott" or "silverman"
        The kernel's standard deviation in the data's units, or as a 2-D array its covariance. The default
        is "scott".
    log : bool
        Return the log density. It is within `rtol`, and finite however far out.
    out : array or memory map, float64 or float32
        Fill and return this instead of a new array.
    adjust : number
        Multiplies the width, however it was given.
    weights : array, ``(n,)``
        Of any scale, with a positive sum. Negative weights rule out `log` and a `bw` given by name.
    normalize : bool
        With False, do not divide by the sum of the weights.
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
    array, ``(...)``
        Float64, in the library and on the device of `grid`, or of `points` if `grid` is a list or a `Grid`.

    Examples
    --------
    >>> evaluate([[0, 0], [1, 1], [2, 2]], [[1, 1]], bw=1).round(6)
    array([0.092085])
    """
    options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
    kde, locations, result, threads = _one_call(points, weights, grid, bw, out, options)
    return kde._evaluate(locations, result, log, threads)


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
    nan_policy: str = "raise",
    rtol: float = 1e-5,
    atol: float = 0.0,
    backend: str | None = None,
    method: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Plan:
    """Return the `Plan` that `evaluate` would follow with the same arguments, without running it.

    Examples
    --------
    >>> explain([0, 1], [0.5], bw=1, backend="cpu").precision
    'float64'
    """
    options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
    kde, locations, result, threads = _one_call(points, weights, grid, bw, out, options)
    request = kde._request(locations, result, log, threads)
    return dispatch.fastest(partial(make_plan, request), request, dry=True)
