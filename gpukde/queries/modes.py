"""The modes of a Gaussian estimate, by mean shift. docs/modes.md gives the method. Lengths are in bandwidths.

A step of mean shift is the gradient of the log density, in whitened coordinates.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.notices import warn
from gpukde.backend.records import GAUSSIAN
from gpukde.engine.boundaries.domain import Domain, wrap
from gpukde.engine.kernel_spec import Moments
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.sorting import sorting_order
from gpukde.interop.arguments import Locations
from gpukde.interop.results import Result
from gpukde.interop.tables import table_of
from gpukde.model.estimate import Model, single_axis_moments
from gpukde.model.overflow import exp_in_range, in_range, too_large
from gpukde.queries.density import flat_density
from gpukde.queries.gradient import gradient


class Modes(NamedTuple):
    """What `KDE.modes` returns.

    Attributes
    ----------
    locations : array, ``(k, d)``
        The maxima of the density, highest first.
    density : array, ``(k,)``
        The density at each, or its log.
    labels : array of integers
        For each start, the row of the mode that it reaches, or -1 if it is missing or infinite.

    Examples
    --------
    >>> from gpukde import KDE
    >>> locations, density, labels = KDE([1.0, 2.0, 9.0], bw=1.0).modes()
    >>> labels
    array([0, 0, 1])
    """

    locations: Any
    density: Any
    labels: Any


Modes.__module__ = "gpukde"


class _Stage(NamedTuple):
    """Sums are good to `rtol`, curvature is measured over a `probe`, and a move under `least` is the last."""

    rtol: float
    probe: float
    least: float


# Every start climbs to the first precision, and then each place that they reach to the second.
_ROUGH, _FINE = _Stage(1e-5, 1e-2, 2e-3), _Stage(1e-11, 1e-5, 1e-7)
# How far many steps may go at once, and how far where the last leap changed the step by under a share of it.
_LEAP, _LONG_LEAP, _STEADY = 0.25, 1.0, 0.2
# Climbers in one cell of this size have met, and modes in one are the same.
_SAME = 1 / 128
# The first cells whose corners climb for the starts in them, and how many starts make that worth while.
_CELL, _MANY_STARTS = 0.5, 5000
# Cells are shifted by this share, so that round numbers do not lie on their edges.
_OFF_ROUND = 0.37
# A push of this length lets mean shift fall off a saddle.
_PUSH = 2e-3
# How many steps may be taken in which no climber gets far, and how many others for each point: a long ramp needs those.
_MOST_STEPS, _STEPS_A_POINT = 3000, 8
# How many entries of Hessians to hold at once.
_BATCH = 1 << 21


class _Climbers(NamedTuple):
    """Where they are, how far they may leap, and their last step of mean shift and last move."""

    x: Array
    limits: Array
    steps: Array
    moves: Array

    def some(self, rows: Array | slice) -> "_Climbers":
        return _Climbers(*(field[rows] if isinstance(rows, slice) else field.take(rows, axis=0) for field in self))


def _lengths(rows: Array) -> Array:
    xp = namespace(rows)
    return xp.sqrt(xp.einsum("ik,ik->i", rows, rows))


def _groups(cells: Array) -> tuple[Array, Array]:
    """One of each set of equal rows of whole numbers, and each row's set. A hash lets a single sort serve all axes."""
    xp, bits = namespace(cells), (cells + 0.0).view(np.int64)
    factors = np.random.default_rng(0).integers(1 << 62, size=cells.shape[1]) * 2 + 1
    keys = xp.einsum("ik,k->i", bits ^ (bits >> 32), xp.asarray(factors))
    order, firsts, places = sorting_order(keys), xp.ones(len(keys), bool), xp.empty(len(keys), np.int64)
    keys = keys[order]
    firsts[1:] = keys[1:] != keys[:-1]
    places[order] = firsts.cumsum() - 1
    return order[xp.flatnonzero(firsts)], places


def _leaps(steps: Array, growth: Array, limits: Array) -> Array:
    """The sum of as many steps as stay within the `limits`, if each is `growth` times the one before.

    Their number doubles until more add little. Near a mode that gives Newton's step, and beside a ridge the step onto
    it. The last axis runs over climbers.
    """
    xp = namespace(steps)
    leaps, rows = xp.empty(steps.shape), xp.arange(len(limits))
    for _ in range(40):
        more = xp.einsum("klm,lm->km", growth, steps)
        squares = xp.square(further := steps + more).sum(axis=0)
        leaps[:, rows] = xp.where(within := squares <= limits * limits, further, steps)
        if not len(going := xp.flatnonzero(within & (xp.square(more).sum(axis=0) > 1e-4 * squares))):
            break
        rows, steps, growth, limits = (array.take(going, axis=-1) for array in (rows, further, growth, limits))
        growth = xp.einsum("klm,lnm->knm", growth, growth)
    return leaps


class _Landscape:
    """A model's log density in the data's units, and the ways to climb it. Positions are the engine's rows."""

    def __init__(self, model: Model) -> None:
        self._model, self._xp, self._d = model, model.sample.xp, model.sample.points.d
        (std, unmix, _), coordinates = model.bandwidth.whitening(), model.sample.coordinates
        self._std, self._sphere = self._xp.asarray(std), coordinates.sphere
        self._tilt, self._unmix = (m if m is None else self._xp.asarray(m) for m in (model.bandwidth.tilt, unmix))
        # A float64's relative rounding, as whitening magnifies it.
        self._rounding = 2.0**-50 * (1 if unmix is None else np.abs(unmix).sum(axis=1).max())
        endless = np.full(self._d, np.inf)
        self._domain = domain = model.sample.domain or Domain(-endless, endless, np.zeros(self._d))
        self._logs, walls = (
            [coordinates.axis(k) for k in coordinates.logs],
            [k for k in domain.axes if not domain.period[k]],
        )
        if domain.period[self._logs].any():
            raise ValueError("modes needs each column to have a transform or a period, but not both.")
        # The density is its own mirror image in a wall, except on a log scale. There a mode can lean on the wall.
        self._mirrors, self._stops = [k for k in walls if k not in self._logs], [k for k in walls if k in self._logs]
        # Walls mirror a tilted kernel, and beside a mirrored one a plain step can overshoot.
        self._overshoots = bool(walls) and unmix is not None

    def _whitened(self, x: Array) -> Array:
        return x / self._std if self._unmix is None else x / self._std @ self._unmix.T

    def _as_steps(self, slopes: Array) -> Array:
        return slopes * self._std if self._tilt is None else slopes * self._std @ self._tilt

    def _inside(self, x: Array) -> Array:
        """Move rows, in place, into the domain."""
        domain, box = self._domain, self._model.sample.points.box
        for k in domain.axes:
            x[:, k] = domain.fold(k, x[:, k], box)[0] if k in self._stops else domain.bring_in(k, x[:, k], box)
        if self._sphere is not None:
            x[:, :3] *= self._sphere / _lengths(x[:, :3])[:, None]
        return x

    def _stopped(self, x: Array, steps: Array) -> Array:
        """The nearest steps that pass no wall on a log scale. With a tilt the walls interact, so they take turns."""
        domain, pushes = self._domain, dict.fromkeys(self._stops, 0.0)
        normals = self._model.bandwidth.colour(self._xp.asarray(np.eye(self._d))) / self._std
        for k in self._stops * (50 if self._overshoots and len(self._stops) > 1 else 1):
            free = steps @ normals[:, k] - pushes[k]
            low, high = ((float(wall[k]) - x[:, k]) / self._std[k] for wall in (domain.low, domain.high))
            push = free.clip(low, high) - free
            steps, pushes[k] = steps + (push - pushes[k])[:, None] * normals[:, k], push
        return steps

    def _means(self, x: Array, at: Array, stage: _Stage) -> Array:
        """The offsets from rows to the kernel-weighted means of the points. `at` are those rows in the domain."""
        model, xp, d = self._model, self._xp, self._d
        request = model.request(table_of(at), True)._replace(rtol=stage.rtol)
        if stage is _ROUGH and not (self._mirrors or self._stops):
            # First moments are far cheaper than a gradient that is exact on each axis, but no wall turns them round.
            spec = request.spec._replace(moments=Moments(single_axis_moments(range(d), 1), np.zeros(d)))
            means = xp.concatenate(
                model.moments(request._replace(spec=spec), lambda _, sums: xp.column_stack(sums[1:]))
            )
            if xp.isfinite(means).all():
                return means
        gradient(request, model, (slopes := xp.empty(x.shape)).reshape(-1))
        for k in self._mirrors:
            slopes[:, k] = xp.where(at[:, k] == x[:, k], slopes[:, k], -slopes[:, k])
        return self._as_steps(slopes)

    def _steps(self, x: Array, stage: _Stage) -> Array:
        """One step of mean shift from each row, which may lie a little outside the domain."""
        xp, at = self._xp, self._inside(x.copy())
        steps = self._means(x, at, stage)
        if self._logs:
            # The density in the data's units is that of the logs, over the values.
            steps -= self._as_steps(xp.asarray(1.0 * np.isin(range(self._d), self._logs)))
        if self._sphere is not None:
            # The mean lies inside the sphere. At its very centre, no direction is better than staying.
            means = at[:, :3] + steps[:, :3] * self._std[0]
            lengths = _lengths(means)[:, None]
            ahead = xp.where(lengths > 1e-9 * self._sphere, means * (self._sphere / lengths), at[:, :3])
            steps[:, :3] = (ahead - x[:, :3]) / self._std[0]
        return self._stopped(x, steps) if self._stops else steps

    def _long_moves(self, climbers: _Climbers, probes: Array, stage: _Stage) -> tuple[Array, Array]:
        """The steps, and the leaps that the Hessian predicts. That comes from steps a little way along each axis."""
        xp, d = self._xp, self._d
        offsets = self._model.bandwidth.colour(xp.asarray(np.eye(d + 1, d, -1)))
        probed = climbers.x + offsets[:, None] * probes[:, None]
        around = self._steps(probed.reshape(-1, d), stage).reshape(probed.shape)
        steps, around = around[0], xp.ascontiguousarray(around.transpose(2, 0, 1))
        first, hessians = around[:, 0], (around[:, 1:] - around[:, :1]) / probes
        if self._overshoots:
            damping = 1 / xp.maximum(xp.sqrt(xp.square(hessians).sum(axis=(0, 1))), 1.0)
            first, hessians = first * damping, hessians * damping
        steady = _lengths(steps - climbers.steps) < _STEADY * _lengths(steps)
        limits = xp.maximum(climbers.limits, steady * xp.minimum(2.1 * _lengths(climbers.moves), _LONG_LEAP))
        return steps, _leaps(first, hessians + xp.asarray(np.eye(d))[..., None], limits).T

    def _advance(self, climbers: _Climbers, stage: _Stage, leaping: bool) -> tuple[_Climbers, Array]:
        """The climbers after one more move, and which of them have arrived."""
        xp, x = self._xp, climbers.x
        blur = _lengths(x / self._std * self._rounding)
        if leaping:
            probes, size = xp.minimum(stage.probe + 100 * blur, 0.1), max(_BATCH // self._d**2, 1)
            batches = (slice(start, start + size) for start in range(0, len(x), size))
            parts = [self._long_moves(climbers.some(rows), probes[rows], stage) for rows in batches]
            steps, moves = (xp.concatenate(part) for part in zip(*parts, strict=True))
        else:
            steps = moves = self._steps(x, stage)
        # A slope within the sums' error is no slope, which is what ends a climb along a flat ridge.
        flat = _lengths(steps) <= stage.rtol * math.sqrt(self._d)
        moves = xp.where(flat[:, None], steps, moves)
        # Plain steps never turn back, so a turn comes from too long a leap, or from the sums' error.
        turned = xp.einsum("ik,ik->i", moves, climbers.moves) < 0
        limits = xp.where(turned, climbers.limits / 2, xp.minimum(climbers.limits * 1.5, _LEAP))
        arrived = flat | (_lengths(moves) <= blur + stage.least * leaping) | (limits < stage.least)
        return _Climbers(self._inside(x + self._model.bandwidth.colour(moves)), limits, steps, moves), arrived

    def _merged(self, x: Array) -> tuple[Array, Array]:
        """Distinct places, and the one of each row. Shifted cells join what a cell's edge or a period's seam parts."""
        xp, period, labels = self._xp, self._domain.period, self._xp.arange(len(x))
        for shift in (0.19, 0.52, 0.85):
            moved = x.copy()
            for k in np.flatnonzero(period).tolist():
                moved[:, k] = wrap(x[:, k], shift * period[k], period[k])
            firsts, places = _groups(xp.floor(self._whitened(moved) / _SAME + shift))
            x, labels = x.take(firsts, axis=0), places[labels]
        return x, labels

    def _climb(self, x: Array, stage: _Stage) -> tuple[Array, Array]:
        """The places that these starts reach, and the one of each."""
        xp, m = self._xp, len(x)
        ends, leaders, rows = x.copy(), xp.arange(m), xp.arange(m)
        climbers = _Climbers(x, xp.full(m, _LEAP), xp.zeros(x.shape), xp.zeros(x.shape))
        short = 0
        for count in itertools.count():
            # A Hessian costs d steps, so in many dimensions it is only for those that plain steps leave under way.
            climbers, arrived = self._advance(climbers, stage, self._overshoots or count >= 3 * (self._d - 3))
            ends[rows] = climbers.x
            if not len(going := xp.flatnonzero(~arrived)):
                break
            firsts, places = _groups(xp.floor(self._whitened(climbers.x[going]) / _SAME + _OFF_ROUND))
            leaders[rows[going]] = rows[kept := going[firsts]][places]
            climbers, rows = climbers.some(kept), rows[kept]
            short += bool(_lengths(climbers.moves).max() < _LEAP / 4)
            if short >= _MOST_STEPS or count >= _MOST_STEPS + _STEPS_A_POINT * self._model.sample.points.n:
                warn(f"{len(rows):,} climbs reached no mode in {count + 1:,} steps, and count as one where they ended.")
                break
        for _ in range(count.bit_length()):
            leaders = leaders[leaders]
        finishers, labels = xp.flatnonzero(leaders == xp.arange(m)), xp.empty(m, np.int64)
        ends, labels[finishers] = self._merged(ends.take(finishers, axis=0))
        return ends, labels[leaders]

    def _by_corners(self, x: Array, cell: float) -> tuple[Array, Array]:
        """A rough `_climb`. Where starts crowd in a cell whose corners all reach one place, they need not climb."""
        xp, d = self._xp, self._d
        if d > LATTICE_DIMENSIONS or len(x) < _MANY_STARTS or cell < _SAME:
            return self._climb(x, _ROUGH)
        cells = xp.floor(self._whitened(x) / cell + _OFF_ROUND)
        firsts, places = _groups(cells)
        corners = cells.take(firsts, axis=0)[:, None] + xp.asarray(np.array([*itertools.product((0.0, 1.0), repeat=d)]))
        distinct, corner_places = _groups(corners := corners.reshape(-1, d))
        if len(distinct) > len(x) / 2:
            return self._climb(x, _ROUGH)
        starts = self._model.bandwidth.colour((corners.take(distinct, axis=0) - _OFF_ROUND) * cell)
        ends, reached = self._climb(self._inside(starts), _ROUGH)
        reached = reached[corner_places].reshape(-1, 2**d)
        labels = xp.where((reached == reached[:, :1]).all(axis=1), reached[:, 0], -1)[places]
        if not len(rest := xp.flatnonzero(labels < 0)):
            return ends, labels
        more, labelled = self._by_corners(x.take(rest, axis=0), cell / 4)
        labels[rest] = labelled + len(ends)
        return xp.concatenate([ends, more]), labels

    def modes(self, x: Array) -> tuple[Array, Array]:
        """The modes that these starts reach, and the one of each."""
        xp, (ends, labels) = self._xp, self._by_corners(self._inside(x), _CELL)
        used = xp.zeros(len(ends), bool)
        used[labels] = True
        ends, merged = self._merged(ends.take(xp.flatnonzero(used), axis=0))
        # No saddle has its way down exactly across a random direction.
        push = np.random.default_rng(0).normal(size=self._d)
        push = self._model.bandwidth.colour(xp.asarray(push * _PUSH / np.linalg.norm(push)))
        modes, reached = self._climb(self._inside(ends + push), _FINE)
        return modes, reached[merged][used.cumsum() - 1][labels]


def check_modes(model: Model) -> None:
    if model.profile != GAUSSIAN:
        raise ValueError("modes needs kernel='gaussian'. The others have flat tails or corners, where a climb stalls.")
    if model.spec.factors is not None:
        raise ValueError("modes needs one width for all points. Leave out adaptive and bw_factors.")


def find_modes(starts: Locations | None, log: bool, model: Model) -> Modes:
    """From the model's points, if there are no `starts`."""
    sample, xp, data = model.sample, model.sample.xp, model.sample.data
    x, library = sample.read(starts.table if starts else data.table), (starts and starts.library) or data.library
    finite = xp.isfinite(x).all(axis=1)
    if starts is None and sample.points.bad_rows and data.weights is not None:
        finite &= xp.isfinite(sample.given_weights())
    rows, labels, modes, logs = xp.flatnonzero(finite), xp.full(len(x), -1), xp.empty((0, x.shape[1])), xp.empty(0)
    if len(rows):
        with np.errstate(all="ignore"):
            modes, reached = _Landscape(model).modes(x.take(rows, axis=0))
        logs = flat_density(model, table_of(modes), True)
        order = (-logs).argsort()
        modes, logs, labels[rows] = modes.take(order, axis=0), logs[order], order.argsort()[reached]

    coordinates, message = sample.coordinates, too_large("the density at a mode")
    modes, density = coordinates.from_engine(modes), logs if log else exp_in_range(logs, message)
    places, heights = (Result(values.shape, library, None, ()) for values in (modes, density))
    return Modes(
        coordinates.rows(to_host(modes), data.names) if coordinates.clocks else places.fill_with(sample.gpu, modes),
        heights.fill_with(sample.gpu, in_range(density, message, heights.dtype)),
        library.from_host(to_host(labels).reshape(starts.shape if starts else -1)),
    )
