"""The mass of an estimate in boxes, and its quantiles."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.classes import densities
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.constants import DECAY, NEGATIVE
from gpukde.backend.records import GAUSSIAN
from gpukde.backend.reductions import fetch, values_at_shares
from gpukde.engine import tuning
from gpukde.engine.boundaries.domain import Domain, wrap
from gpukde.engine.cache import Cache
from gpukde.engine.kernel_spec import KernelSpec, Masses
from gpukde.engine.planner import routes
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import Table, scattered_rows
from gpukde.interop.tables import table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model
from gpukde.model.kernels import mass_series, reach_of
from gpukde.model.roots import solve
from gpukde.queries.cdf_table import CumulativeTable

# On one axis, the mass that counts is the sum of sign times the mass below a place: one place, or one for each box.
Edges = list[tuple[float, Array]]
# Numbers in the edges of one batch of boxes.
_BATCH_NUMBERS = 1 << 22
# The shares of the points, at each end of each axis, that may be left to pairs so that a table fits the others.
_OUTERMOST = 1e-4, 1e-3, 1e-2, 1e-1


def check_cumulative(model: Model, member: str) -> None:
    d = model.sample.points.d
    if d > 1 and model.profile != GAUSSIAN:
        raise ValueError(f"above one dimension, {member} needs kernel='gaussian'. Count draws from sample instead.")
    if d > 2 and model.bandwidth.tilt is not None:
        raise ValueError(
            f"above two dimensions, {member} needs one width per axis, and this bw is tilted. "
            "Pass its .std as bw, or use marginal first."
        )


def _as_columns(xp: Any, places: Sequence[Array], m: int) -> Array:
    """`m` rows, with a column for each of the places."""
    rows = xp.empty((m, len(places)))
    for k, place in enumerate(places):
        rows[:, k] = place
    return rows


def _corners(xp: Any, edges: Sequence[Edges], m: int) -> Iterator[tuple[float, Array]]:
    """The sign and the places of each choice of one edge on every axis."""
    for corner in itertools.product(*edges):
        signs, places = zip(*corner, strict=True)
        yield math.prod(signs), _as_columns(xp, places, 1 if all(isinstance(place, float) for place in places) else m)


def _arc(domain: Domain, k: int, centre: float, low: Array, high: Array) -> tuple[Array, Array]:
    """The ends of arcs on a periodic axis, the first within half a period of `centre`."""
    period, start, stop = domain.period[k], domain.low[k], domain.high[k]
    # An arc may start anywhere, but with an open end it is a part of the usual period.
    open_ended = (abs(low) == np.inf) | (abs(high) == np.inf)
    xp = namespace(open_ended)
    if open_ended.all():
        low, high = low.clip(start, stop), high.clip(start, stop)
    elif open_ended.any():
        low, high = (xp.where(open_ended, end.clip(start, stop), end) for end in (low, high))
    span = high - low
    rest = xp.fmod(span, period)
    length = xp.where(span < 0, xp.where(rest < 0, rest + period, 0.0), xp.minimum(span, period))
    low = wrap(low, centre, period)[()]
    return low, low + length


class Distribution:
    """Works out masses in about `boxes` boxes, to an absolute `tolerance` of the sum of the weights' magnitudes.

    An end of the boxes on one axis is an array of the sample's kind, or one NumPy float for all of them.
    """

    def __init__(self, model: Model, tolerance: float, boxes: int) -> None:
        self._boxes, self._cache = boxes, Cache(tuning.CACHE_SHARE)
        self._model, self._sample, self._tolerance = model, model.sample, tolerance
        self._x, w, kept = model.sample.rows()
        self._xp, self._factors = model.sample.xp, model.factors_at(kept)
        self._magnitude = len(self._x) if w is None else float(abs(w).sum())
        self._w = self._xp.full(len(self._x), 1 / self._magnitude) if w is None else w / self._magnitude
        widths = reach_of(model.profile, 1, tolerance / 1000) * model.spec.factor_range[1]
        self._reach = widths * model.bandwidth.std
        # Each edge errs alone, and the corners of a box multiply.
        self._count = [len(self._edges(k, np.zeros(1), np.zeros(1))) for k in range(model.sample.points.d)]

    def _edges(self, k: int, low: Array, high: Array) -> Edges:
        """Those of the interval from `low` to `high` on axis k and of its images."""
        domain, box, images = self._sample.domain, self._sample.points.box, [(1.0, 0.0)]
        if domain is not None and k in domain.axes:
            if domain.period[k]:
                low, high = _arc(domain, k, box[:, k].mean(), low, high)
            else:
                low, high = (end.clip(domain.low[k], domain.high[k]) for end in (low, high))
            images = domain.images(k, box, self._reach[k] + domain.period[k])
        edges: Edges = []
        fixed: dict[float, float] = {}
        for (sign, offset), (side, end) in itertools.product(images, ((1, high), (-1, low))):
            place = sign * end + offset
            if place.ndim:
                edges.append((sign * side, place))
            else:
                beyond = not box[0, k] - self._reach[k] <= place <= box[1, k] + self._reach[k]
                key = math.copysign(math.inf, place - box[0, k]) if beyond else float(place)
                fixed[key] = fixed.get(key, 0) + sign * side
        return edges + [(sign, np.float64(place)) for place, sign in fixed.items() if sign]

    def _nonzero(self, edges: Sequence[Edges], also_above: bool) -> list[Edges]:
        """Without the edges that lie below every kernel, or `also_above`."""
        (first, last), reach = self._sample.points.box, self._reach

        def counts(k: int, place: Array) -> bool:
            above_first = place >= first[k] - reach[k]
            return bool((above_first & (place <= last[k] + reach[k]) if also_above else above_first).any())

        return [[(sign, place) for sign, place in axis if counts(k, place)] for k, axis in enumerate(edges)]

    def _table(self, rows: Array) -> CumulativeTable:
        factors = None if self._factors is None else self._factors[rows]
        tolerance = max(self._tolerance / 2 / math.prod(self._count), 4e-13)
        return CumulativeTable(self._model, self._x.take(rows, axis=0), self._w[rows], factors, tolerance)

    def _tabulated(self, rows: Array) -> list[tuple[CumulativeTable | None, Array]]:
        """Runs of those rows, each with its table if that is the faster.

        A table resolves its narrowest kernel as far out as any reaches. So widths far apart get one each, and the
        outermost points may be left out.
        """
        sample, xp, m, d = self._sample, self._xp, self._boxes, len(self._count)
        forced = sample.options.method == "lattice"
        if (most_nodes := routes.most_table_nodes(sample.backend, len(rows), d, m, math.prod(self._count), forced)) < 0:
            return [(None, rows)]
        least, most = (table := self._table(rows)).factor_range
        if self._factors is not None and most > 2 * least and routes.splits_table(table.nodes, most_nodes, m):
            narrow = self._factors[rows] < math.sqrt(least * most)
            return [run for kept in (narrow, ~narrow) for run in self._tabulated(rows[xp.flatnonzero(kept)])]
        if table.nodes <= most_nodes:
            return [(table, rows)]
        x = self._x.take(rows, axis=0)
        some = np.sort(to_host(x[scattered_rows(len(x), 1 << 14)]), axis=0)
        for left_out in (int(share * len(some)) for share in _OUTERMOST):
            inner = ((x >= xp.asarray(some[left_out])) & (x <= xp.asarray(some[-1 - left_out]))).all(axis=1)
            if (table := self._table(kept := rows[xp.flatnonzero(inner)])).nodes <= most_nodes:
                return [(table, kept), (None, rows[xp.flatnonzero(~inner)])]
        return [(None, rows)]

    def _summed(self, rows: Array | None) -> Model:
        """The model of those rows, or of all, with weights that are shares."""
        model, sample, log2_scale = self._model, self._sample, -math.log2(self._magnitude)
        factors = model.spec.factors
        if rows is not None or sample.data.table.lazy:
            some = slice(None) if rows is None else rows
            sample = sample.with_rows(self._x[some], self._w[some])
            factors, log2_scale = None if self._factors is None else self._factors[some], sample.points.weight_exponent
        return Model(sample, model.bandwidth, KernelSpec(model.profile, factors), model.whitening, log2_scale)

    @cached_property
    def _shares(self) -> tuple[list[CumulativeTable], Model | None]:
        """The tables of some of the points, and the model of the others."""
        (n, d), method = self._x.shape, self._sample.options.method
        if self._model.profile == GAUSSIAN and d <= LATTICE_DIMENSIONS and method in ("auto", "lattice"):
            runs = self._tabulated(self._xp.arange(n))
            if tables := [table for table, _ in runs if table]:
                left = [rows for table, rows in runs if not table and len(rows)]
                return tables, self._summed(self._xp.concatenate(left)) if left else None
        return [], self._summed(None)

    def _untilted(self, edges: Sequence[Edges], m: int) -> Array:
        (tables, model), sums = self._shares, self._xp.zeros(m)
        for sign, places in _corners(self._xp, self._nonzero(edges, False), m) if tables else ():
            sums += sign * sum(table(places) for table in tables)
        if model is None:
            return sums
        reach, series = mass_series(model.profile, max(self._tolerance / 2 / sum(self._count), 1e-14))
        layout = [(k, sign, None if at.ndim else float(at)) for k, axis in enumerate(edges) for sign, at in axis]
        summed = Masses(tuple(layout), reach * model.bandwidth.std, series, self._boxes, self._cache)
        boxes = table_of(_as_columns(self._xp, [at for axis in edges for _, at in axis], m))
        request = model.request(boxes, False)._replace(spec=model.spec._replace(masses=summed), rtol=self._tolerance)
        return sums + model.values(request)

    def _tilt(self, edges: Sequence[Edges], m: int, tilt: NDArray) -> Array:
        """What a correlation adds in 2-D: by Plackett's identity, the density at the corners, integrated over it."""
        xp, std = self._xp, self._model.bandwidth.std
        corners, sums = list(_corners(xp, self._nonzero(edges, True), m)), xp.zeros(m)
        if not corners:
            return sums
        tolerance, side = self._tolerance / 4 / len(corners), math.copysign(1, tilt[1, 0])
        w = self._w if self._factors is None else self._w * xp.square(self._factors)
        sample = self._sample.with_rows(self._x, w, normalize=False, rtol=max(tolerance, 4e-13))
        table = table_of(xp.concatenate([places for _, places in corners]))
        fixed, integral = make_model(sample, Bandwidth(std), GAUSSIAN).with_factors(self._factors), xp.zeros(table.n)
        # The correlation is the cosine of an angle, in whose log the integrand is smooth at every scale.
        first, last = math.log(math.atan2(tilt[1, 1], abs(tilt[1, 0]))), math.log(math.pi / 2)
        panels = np.linspace(first, last, math.ceil(last - first) + 1)
        for start, stop in itertools.pairwise(panels):
            gain = 2 * math.asinh(math.pi / 2 / (stop - start))
            nodes, weights = np.polynomial.legendre.leggauss(math.ceil(-math.log(tolerance) / gain))
            for node, weight in zip(nodes, weights * (stop - start) / 2, strict=True):
                angle = math.exp(start + (stop - start) * (node + 1) / 2)
                bandwidth = Bandwidth(std, np.array([[1, 0], [side * math.cos(angle), math.sin(angle)]]))
                model = make_model(sample, bandwidth, GAUSSIAN)._replace(spec=fixed.spec)
                # In units of the kernel's area.
                model = model._replace(log2_scale=model.log2_scale + bandwidth.whitening()[2])
                request = model.request(table, False)._replace(atol=tolerance / 2)
                integral += densities(model, request) * (weight * angle)
        for sign, places in corners:
            sums += sign * side * integral[: len(places)]
            integral = integral[len(places) :]
        return sums

    def shares(self, low: Sequence[Array], high: Sequence[Array], m: int) -> Array:
        """The masses in `m` boxes."""
        edges = [self._edges(k, *ends) for k, ends in enumerate(zip(low, high, strict=True))]
        if not all(edges):
            return self._xp.zeros(m)
        shares = self._untilted(edges, m)
        if (tilt := self._model.bandwidth.tilt) is not None:
            shares += self._tilt(edges, m, tilt)
        return shares if NEGATIVE in self._sample.points.counts else shares.clip(0, 1)

    def _ends(self, corners: Table | None, start: int, stop: int) -> tuple[list[Array], Array]:
        """Each axis's ends, and the corners that hold a NaN. Those are left to the caller, and are at zero here."""
        if corners is None:
            return [np.float64(-np.inf)] * self._sample.points.d, np.False_
        rows = self._sample.read(corners, *((start, stop) if corners.n > 1 else (0, 1)))
        rows = rows if len(rows) > 1 else to_host(rows)[0]
        xp = namespace(rows)
        missing = xp.isnan(rows)
        return list(xp.where(missing, 0.0, rows).T), reduce(operator.or_, missing.T)

    def fill(self, low: Table | None, high: Table, out: Array) -> None:
        """Fill `out` with the estimate's mass in each box. A table of one row serves every box."""
        points, domain = self._sample.points, self._sample.domain
        straight = [k for k in range(points.d) if domain is None or not domain.period[k]]
        # The weights' unit comes last, since their whole sum may overflow where a part of it does not.
        scale, unit = self._magnitude, 2.0**points.weight_exponent
        if self._sample.options.normalize:
            scale, unit = scale * (1 / points.total), 1.0
        step = max(1, _BATCH_NUMBERS // max(sum(self._count), math.prod(self._count) if points.d == 2 else 0))
        for start in range(0, len(out), step):
            stop = min(start + step, len(out))
            (lows, no_low), (highs, no_high) = self._ends(low, start, stop), self._ends(high, start, stop)
            missing = no_low | no_high
            if low is not None and any(((lows[k] > highs[k]) & ~missing).any() for k in straight):
                raise ValueError("low is above high on an axis that has no period. Pass the lower corner first.")
            values = self.shares(lows, highs, stop - start) * scale * unit
            out[start:stop] = self._xp.where(self._xp.asarray(missing), np.nan, values)


def masses(low: Table | None, high: Table, model: Model, out: Array) -> None:
    """Fill `out` with the mass in each box. Without `low`, the boxes are open below."""
    if model.sample.points.n:
        Distribution(model, model.sample.options.rtol, len(out)).fill(low, high, out)
    else:
        out.fill(0)


def quantiles(p: NDArray, model: Model) -> NDArray:
    """Of a 1-D estimate whose weights are not negative. `p` is flat, and like the result on the host."""
    sample, std, domain = model.sample, float(model.bandwidth.std[0]), model.sample.domain
    (x, w, kept), reach = sample.rows(), reach_of(model.profile, 1, 1e-17) * std
    values, ends = x[:, 0], sample.points.box[:, 0] + [-reach, reach]
    if (factors := model.factors_at(kept)) is not None:
        ends = fetch((values - reach * factors).min(), (values + reach * factors).max())
    support = np.array([-np.inf, np.inf]) if model.profile.family == DECAY else ends
    if domain is not None:
        walls = domain.low[0], domain.high[0]
        wraps = domain.period[0] and (support[0] < walls[0] or support[1] > walls[1])
        # What passes one wall comes back no farther than the kernel that it left reaches on its other side.
        ends, support = (np.array(walls) if wraps else pair.clip(*walls) for pair in (ends, support))
        if domain.period[0]:
            values = domain.bring_in(0, values, np.array([domain.low, domain.high]))
    result, inner = np.where(p < 0.5, *support), np.flatnonzero((p > 0) & (p < 1))
    if len(inner):
        wanted = p[inner]
        # Tighter in the tails, where an absolute error would say little about the place.
        tolerances = np.maximum(np.minimum(sample.options.rtol, np.minimum(wanted, 1 - wanted) / 1000), 1e-12) / 4
        distribution = Distribution(model, float(tolerances.min()), 5 * len(inner))

        def excess(places: NDArray, rows: NDArray) -> NDArray:
            shares = distribution.shares([np.float64(-np.inf)], [sample.array(places)], len(rows))
            return to_host(shares) - wanted[rows]

        guesses = values_at_shares(values, np.append(wanted, [0.25, 0.75]), w)
        spread = float(guesses[-1] - guesses[-2]) + std
        result[inner] = solve(
            excess, guesses[:-2].clip(*ends), 0.5 / spread, tuple(ends), (std, math.inf), 0, tolerances
        )
    return result
