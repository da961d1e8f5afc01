"""The estimator, which is prepared once and answers many questions."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.api.fitting import Shape, fit, read_rows
from gpukde.backend.arrays import to_host
from gpukde.interop.arguments import Data, Locations, read_locations
from gpukde.interop.containers import read_probabilities
from gpukde.interop.dask_alignment import unordered_error
from gpukde.interop.extras import needs
from gpukde.interop.grid import Grid
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options, check_options, flag, whole_number
from gpukde.interop.results import Result
from gpukde.model.bandwidth import Bandwidth, as_given
from gpukde.model.estimate import Model
from gpukde.model.overflow import exp_in_range, too_large
from gpukde.model.states import model_from_state, model_state
from gpukde.queries.band import band
from gpukde.queries.cdf import check_cumulative, masses, quantiles
from gpukde.queries.default_grid import covering_grid
from gpukde.queries.density import density, read_call, slopes, warn_if_transposed
from gpukde.queries.intervals import intervals
from gpukde.queries.jacobian import in_data_units
from gpukde.queries.leave_one_out import leave_one_out
from gpukde.queries.marginal import marginal
from gpukde.queries.modes import Modes, check_modes, find_modes
from gpukde.queries.sampling import draws, log_levels
from gpukde.saving import Saved

_LOG_SLOPE_TOO_LARGE = "the gradient of the log is too large for {}. Use larger units, or locations nearer the points."
_MASS_TOO_LARGE = "the sum of the weights is too large for {}. Scale them down, or pass normalize=True."


class KDE(Saved):
    """A kernel density estimate that is prepared once and evaluated many times.

    It takes the arguments of `evaluate`. It can be pickled, and it keeps its own copy of the points. A large memory
    map stays in its file instead, and then it is an error to use the estimate after the file has changed.

    Examples
    --------
    >>> kde = KDE([0.0, 1.0], bw=1.0)
    >>> print(f"{kde.pdf(0.0):.6f} {kde.logpdf(100.0):.6f} {kde.cdf(0.5):.4f}")
    0.320457 -4902.112086 0.5000
    """

    __module__ = "gpukde"
    _unsaved = ("_model",)

    def __init__(
        self,
        points: Any,
        bw: Any = None,
        *,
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
    ) -> None:
        options = Options(adjust, normalize, nan_policy, rtol, atol, backend, method, threads, progress)  # type: ignore[arg-type]
        shape = Shape(
            bw, kernel, radius, bounds, period, adaptive, neighbors, bw_factors, transform, sphere, sample_size
        )
        options, (data, shape, _) = check_options(options), read_rows(points, weights, shape)
        self._model = fit(data, shape, options, lasting=True)
        warn_if_transposed(data)

    def _to_state(self) -> dict[str, Any]:
        return model_state(self._model)

    def _from_state(self, state: dict[str, Any]) -> None:
        self._model = model_from_state(state)

    def __repr__(self) -> str:
        points = self._model.sample.points
        columns = "".join(f" with {k:,} column{'s' * (k > 1)} of weights" for k in self._data.each)
        return f"<KDE of {points.n:,} points in {self._data.d}-D{columns}, {self.bandwidth!r}>"

    @property
    def _data(self) -> Data:
        return self._model.sample.data

    def _mixture(self, member: str, drawable: bool = False) -> Model:
        """The model, for a member that needs one kernel for each point, or even a `drawable` distribution."""
        self._data.refuse_columns(member, "With many columns of weights, a KDE gives pdf, logpdf and grid.")
        if self._model.neighbors is not None:
            raise ValueError(
                f"{member} is not defined for adaptive='balloon', which gives only pdf and logpdf. "
                "Use adaptive='abramson'."
            )
        self._model.sample.check_unchanged()
        if drawable:
            self._model.sample.refuse_negative_weights(f"{member} needs one that is not.")
            self._model.sample.refuse_no_points(f"for {member}.")
        return self._model

    @property
    def bandwidth(self) -> Bandwidth:
        """The kernel's widths and covariance, with `adjust` applied."""
        return as_given(self._model.bandwidth, self._data.coordinates)

    @property
    def crs(self) -> Any:
        """The coordinate reference system of GeoPandas points, as pyproj's `CRS`, or else None."""
        if (crs := self._data.coordinates.crs) is None:
            return None
        with needs("geo", "KDE.crs"):
            from pyproj import CRS
        return CRS.from_user_input(crs)

    @property
    def bw_factors(self) -> NDArray | None:
        """Each point's factor on the width, as given or by Abramson's law, with NaN for rows that do not count."""
        factors = self._model.spec.factors
        return None if factors is None else to_host(factors).copy()

    def pdf(self, grid: Any, *, out: Any = None) -> Any:
        """The density at some locations.

        Parameters
        ----------
        grid : array or data frame, ``(..., d)``, or `Grid`
            The locations. In 1-D, a number or ``(m,)`` will do.
        out : array or memory map, optional
            Fill and return this instead of a new array.

        Returns
        -------
        array, ``(...)``, or ``(..., k)`` for k columns of weights
            Each value is within ``rtol * exact + atol``. See `evaluate`.

        Examples
        --------
        >>> KDE([0.0], bw=1.0).pdf([0.0, 1.0]).round(4)
        array([0.3989, 0.242 ])
        """
        return density(self._model, *read_call(self._data, grid, out), log=False)

    def logpdf(self, grid: Any, *, out: Any = None) -> Any:
        """The log of `pdf`, within `rtol`. With the Gaussian kernel, it is finite however far out.

        Examples
        --------
        >>> KDE([0.0], bw=1.0).logpdf([0.0, 100.0]).round(2).tolist()
        [-0.92, -5000.92]
        """
        return density(self._model, *read_call(self._data, grid, out), log=True)

    def gradient(self, grid: Any, log: bool = False, *, out: Any = None) -> Any:
        """The gradient at `grid`, of shape ``(..., d)``: of the density, or with `log` of the log density.

        The latter stays finite in a Gaussian's tails, and is NaN where the density is exactly zero.

        Examples
        --------
        >>> KDE([0.0], bw=1.0).gradient([100.0], log=True).round(6)
        array([[-100.]])
        """
        model, d = self._mixture("gradient"), self._data.d
        locations, result = read_call(self._data, grid, out, (d,))
        model.check_log(log := flag(log, "log"))
        message = _LOG_SLOPE_TOO_LARGE if log else too_large("the gradient")
        return model.answer(result, partial(slopes, locations, log), locations.views, message)

    def leave_one_out(self, log: bool = False, *, out: Any = None) -> Any:
        """The density at each point from all the others, ``(n,)``, with NaN for rows that were omitted.

        Use it to find outliers: in many dimensions, a point's own kernel hides everything else.

        Examples
        --------
        >>> KDE([0.0, 1.0, 9.0], bw=1.0).leave_one_out(log=True).round(1)
        array([ -2.1,  -2.1, -33.6])
        """
        if not self._data.ordered:
            raise unordered_error("points")
        model, log = self._mixture("leave_one_out"), flag(log, "log")
        table, weights, library, *_ = self._data

        def compute(model: Model, flat: Any) -> None:
            in_data_units(model, table, log, flat, partial(leave_one_out, log))

        result = Result((table.n,), library, out, (table, weights))
        return model.answer(result, compute, (), None if log else too_large("a density"))

    def grid(self, size: Any = None, *, step: Any = None) -> Grid:
        """A `Grid` that covers the estimate, within its walls or over one period.

        Parameters
        ----------
        size : int, or one for each axis, optional
            The number of nodes. The default shows the narrowest kernel. With ``transform="log"``, the nodes are evenly
            spaced in the logs.
        step : number, or one for each axis, optional
            The spacing of the nodes, in place of `size`.

        Examples
        --------
        >>> KDE([0.5], bw=1.0, bounds=(0, 1)).grid(3).axes
        (array([0. , 0.5, 1. ]),)
        """
        self._model.sample.refuse_no_points("for a grid to cover. Make one with gpukde.Grid.")
        self._model.sample.check_unchanged()
        return covering_grid(self._model._replace(payload=None), size, step)

    def _masses(self, member: str, low: Locations | None, high: Locations) -> Any:
        model, shape = self._mixture(member), high.shape
        self._data.coordinates.refuse_sphere(member, "Count draws from sample, or take the marginal of other columns.")
        check_cumulative(model, member)
        if low is not None and low.shape != shape:
            if 1 not in (low.table.n, high.table.n):
                raise ValueError(f"low and high must be as many, or one a single corner, not {low.shape} and {shape}.")
            shape = np.broadcast_shapes(low.shape, shape)
        result = Result(shape, high.library or (low and low.library) or self._data.library, None, ())
        views = high.views + (low.views if low else ())
        return model.answer(result, partial(masses, low and low.table, high.table), views, _MASS_TOO_LARGE)

    def cdf(self, grid: Any) -> Any:
        """The mass that is at or below `grid` on every axis, to an absolute `rtol`.

        On a periodic axis, it counts from the start of the period that `grid()` covers.

        Examples
        --------
        >>> KDE([0.0], bw=1.0).cdf([0.0, 1.96]).round(3)
        array([0.5  , 0.975])
        """
        return self._masses("cdf", None, read_locations(grid, self._data))

    def probability(self, low: Any, high: Any) -> Any:
        """The mass in the boxes between the corners `low` and `high`, to an absolute `rtol`.

        Either may be infinite, or a single corner. On a periodic axis, the arc runs upwards from `low` to `high`.

        Examples
        --------
        >>> print(f"{KDE([0.0], bw=1.0).probability(-1, 1):.4f}")
        0.6827
        """
        corners = read_locations(low, self._data, "low"), read_locations(high, self._data, "high")
        return self._masses("probability", *corners)

    def quantile(self, p: Any) -> Any:
        """In 1-D, the locations below which lie the shares `p` of the mass, to an absolute `rtol` in `p`.

        Examples
        --------
        >>> KDE([10.0], bw=1.0).quantile([0.5, 0.975]).round(2)
        array([10.  , 11.96])
        """
        model, shares = self._mixture("quantile", drawable=True), read_probabilities(p, "p")
        if self._data.d > 1:
            raise ValueError(f"quantile needs one dimension, not {self._data.d}. Use marginal(axis).quantile(p).")
        return self._on_axis(model.resident(partial(quantiles, shares.ravel())).reshape(shares.shape))

    def _on_axis(self, places: NDArray) -> Any:
        """In 1-D, places in the engine's coordinates as the caller would give them."""
        coordinates = self._data.coordinates
        return coordinates.column(0, np.asarray(coordinates.unscaled(0, places)))

    def levels(self, probabilities: Any, log: bool = False) -> Any:
        """The densities whose contours enclose some shares of the mass.

        Parameters
        ----------
        probabilities : number or array
            The shares, from 0 to 1. Each is met to within 1% of the mass.
        log : bool
            Return the logs of the densities.

        Returns
        -------
        ndarray with the shape of `probabilities`

        Examples
        --------
        >>> KDE([[0.0, 0.0]], bw=1.0).levels([0.95, 0.5]).round(2)
        array([0.01, 0.08])
        """
        model, log = self._mixture("levels", drawable=True), flag(log, "log")
        logs = log_levels(model, read_probabilities(probabilities, "probabilities"))
        return NUMPY.from_host(logs if log else exp_in_range(logs, too_large("a level")))

    def intervals(self, probability: float) -> Any:
        """In 1-D, the highest-density region: the shortest set of intervals that holds a share of the mass.

        Parameters
        ----------
        probability : float
            The share, from 0 to 1. The intervals hold it to an absolute `rtol`.

        Returns
        -------
        ndarray of shape (k, 2)
            The low and the high end of each interval, in rising order. One across a period's seam is two rows.

        Examples
        --------
        >>> KDE([0.0, 10.0], bw=1.0).intervals(0.95).round(2)
        array([[-1.96,  1.96],
               [ 8.04, 11.96]])
        """
        model = self._mixture("intervals", drawable=True).in_engine_units()
        return self._on_axis(intervals(model, probability, bool(self._data.coordinates.logs)))

    def band(self, grid: Any, confidence_level: float = 0.95, n_resamples: int = 1000, rng: Any = None) -> Any:
        """A pointwise confidence band for the smoothed density, by the percentile bootstrap at the fixed width.

        Rows are resampled with their weights. With `sample_size`, that many draws are made in proportion to weight.
        The band covers at its stated rate where about 20 points or more lie within two widths.

        Parameters
        ----------
        grid : array or Grid
            The locations, as in `pdf`.
        confidence_level : float
            The share of the resamples' densities that lie within the band, at each location.
        n_resamples : int
            How many resamples to draw.
        rng : numpy.random.Generator or int, optional
            A generator or a seed.

        Returns
        -------
        low, high : arrays with the shape of ``pdf(grid)``

        Examples
        --------
        >>> low, high = KDE([0.0] * 50 + [9.0] * 50, bw=1.0).band([0.0], rng=0)
        >>> low.round(2), high.round(2)
        (array([0.16]), array([0.24]))
        """
        model = self._mixture("band", drawable=True)
        return band(model, read_locations(grid, self._data), confidence_level, n_resamples, rng, model.sample_size)

    def modes(self, starts: Any = None, *, log: bool = False) -> Modes:
        """Climb the density from each of `starts`, by default the points, to its local maxima.

        It returns their `locations`, ``(k, d)``, and their `density` or with `log` its log, ``(k,)``, highest first.
        Its `labels` say which of them each start reaches. The kernel must be the Gaussian, of one width.

        Examples
        --------
        >>> modes = KDE([1.0, 2.0, 9.0], bw=1.0).modes()
        >>> modes.locations.round(3).tolist(), modes.labels.tolist()
        ([[1.5], [9.0]], [0, 0, 1])
        """
        model, log = self._mixture("modes", drawable=True), flag(log, "log")
        check_modes(model)
        if starts is None and not self._data.ordered:
            raise unordered_error("points")
        locations = None if starts is None else read_locations(starts, self._data, "starts")
        return model.resident(partial(find_modes, locations, log), locations.views if locations else ())

    def sample(self, size: int, rng: Any = None) -> Any:
        """Random draws: ``(size, d)``, or ``(size,)`` for ``(n,)`` points. `rng` is a NumPy generator or a seed.

        Draws from a data frame that has times among its columns come as a data frame.

        Examples
        --------
        >>> KDE([[0.0, 0.0], [5.0, 5.0]], bw=1.0).sample(100, rng=0).shape
        (100, 2)
        """
        model, data, generator = self._mixture("sample", drawable=True), self._data, np.random.default_rng(rng)
        if (size := whole_number(size, "size")) < 0:
            raise ValueError(f"size must be at least 0, not {size}.")
        shape, coordinates = (size,) if data.flat else (size, data.d), data.coordinates
        result = Result(shape, NUMPY if coordinates.clocks else data.library, None, ())
        x = model.answer(result, partial(draws, generator))
        return (
            x if not coordinates.clocks else coordinates.column(0, x) if data.flat else coordinates.rows(x, data.names)
        )

    def to_xarray(self, grid: Any = None) -> Any:
        """The density as an xarray `DataArray`, with a coordinate named after each column. It needs the `geo` extra.

        On a sphere or with a CRS it is a raster as rioxarray reads it: its last dimensions are y, from north to
        south, and x. Otherwise they are in the order of the columns. Columns of weights make a first dimension.

        Parameters
        ----------
        grid : Grid or size, optional
            By default, the centres of cells that cover the estimate. They end at any walls, and tile a period once.

        Examples
        --------
        >>> KDE([10.0], bw=20.0, period=360).to_xarray(4).x.values
        array([ 45., 135., 225., 315.])
        """
        with needs("geo", "KDE.to_xarray"):
            from gpukde.geo.rasters import to_xarray

            return to_xarray(self._model, grid)

    def polygons(self, probabilities: Any) -> Any:
        """In 2-D, the smallest regions that hold those shares of the mass, to 1% of it. It needs the `geo` extra.

        Returns
        -------
        geopandas.GeoDataFrame
            A row for each share, with its `probability`, the `level` of the density on its edge, its `area`, and
            its `geometry`: a MultiPolygon, cut at the date line or a period's seam. On a sphere, `area` is in the
            square of the radius's unit.

        Examples
        --------
        >>> KDE([[0.0, 0.0]], bw=1.0).polygons([0.5, 0.95])["area"].round().tolist()
        [4.0, 19.0]
        """
        with needs("geo", "KDE.polygons"):
            from gpukde.geo.regions import regions
        return regions(self._mixture("polygons", drawable=True), probabilities)

    def marginal(self, axes: Any) -> "KDE":
        """The estimate over some axes, given by position or by column name, with the others integrated out.

        Examples
        --------
        >>> KDE([[0.0, 7.0]], bw=[1.0, 2.0]).marginal(1).pdf([7.0]).round(4)
        array([0.1995])
        """
        return estimator_of(marginal(self._mixture("marginal"), axes))


def estimator_of(model: Model) -> KDE:
    kde = KDE.__new__(KDE)
    kde._model = model
    return kde
