"""The mass of an estimate in boxes, and its quantiles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import DECAY, NEGATIVE
from gpukde.backend.records import GAUSSIAN
from gpukde.engine import dispatch, tuning
from gpukde.engine.boundaries.domain import wrap
from gpukde.engine.pairs.cumulative import Edges, MassTiles, add_masses, mass_tiles
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import Table
from gpukde.interop.tables import HostTable
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model
from gpukde.model.kernels import mass_series, reach_of
from gpukde.model.roots import solve
from gpukde.queries.cdf_table import CumulativeTable

# Numbers in the edges of one batch of boxes.
_BATCH_NUMBERS = 1 << 22


def check_cumulative(model: Model, member: str) -> None:
    d = model.sample.points.d
    if d > 1 and model.profile != GAUSSIAN:
        raise ValueError(f"above one dimension, {member} needs kernel='gaussian'. Count draws from sample instead.")
    if d > 2 and model.bandwidth.tilt is not None:
        raise ValueError(
            f"above two dimensions, {member} needs one width per axis, and this bw is tilted. "
            "Pass its .std as bw, or use marginal first."
        )


def _corners(edges: Sequence[Edges], m: int) -> Iterator[tuple[float, NDArray]]:
    """The sign and the places of each choice of one edge on every axis."""
    for corner in itertools.product(*edges):
        signs, places = zip(*corner, strict=True)
        yield (
            math.prod(signs),
            np.column_stack([np.broadcast_to(place, m if any(map(np.ndim, places)) else 1) for place in places]),
        )


class Distribution:
    """Works out masses in about `boxes` boxes, to an absolute `tolerance` of the sum of the weights' magnitudes."""

    def __init__(self, model: Model, tolerance: float, boxes: int) -> None:
        self._boxes = boxes
        self._model, self._sample, self._tolerance = model, model.sample, tolerance
        self._x, w, kept = model.sample.rows()
        self._factors = None if model.spec.factors is None else model.spec.factors[kept]
        self._magnitude = len(self._x) if w is None else float(np.abs(w).sum())
        self._w = np.full(len(self._x), 1 / self._magnitude) if w is None else w / self._magnitude
        widths = reach_of(model.profile, 1, tolerance / 1000) * model.spec.factor_range[1]
        self._reach = widths * model.bandwidth.std
        # Each edge errs alone, and the corners of a box multiply.
        self._count = [len(self._edges(k, np.zeros(1), np.zeros(1))) for k in range(model.sample.points.d)]

    def _edges(self, k: int, low: NDArray, high: NDArray) -> Edges:
        """Those of the interval from `low` to `high` on axis k and of its images."""
        domain, box, images = self._sample.domain, self._sample.points.box, [(1.0, 0.0)]
        if domain is not None and k in domain.axes:
            period, start, stop = domain.period[k], domain.low[k], domain.high[k]
            # An arc may start anywhere, but with an open end it is a part of the usual period.
            clipped = np.isinf(low) | np.isinf(high) if period else np.True_
            if clipped.any():
                low, high = (
                    end.clip(start, stop) if clipped.all() else np.where(clipped, end.clip(start, stop), end)
                    for end in (low, high)
                )
            if period:
                length = np.where(high < low, np.mod(high - low, period), np.minimum(high - low, period))
                low = wrap(low, box[:, k].mean(), period)
                high = low + length
            images = domain.images(k, box, self._reach[k] + period)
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
        return edges + [(sign, np.array(place)) for place, sign in fixed.items() if sign]

    def _nonzero(self, edges: Sequence[Edges], also_above: bool) -> list[Edges]:
        """Without the edges that lie below every kernel, or `also_above`."""
        (first, last), reach = self._sample.points.box, self._reach
        return [
            [
                (sign, place)
                for sign, place in own
                if ((place >= first[k] - reach[k]) & ((place <= last[k] + reach[k]) | (not also_above))).any()
            ]
            for k, own in enumerate(edges)
        ]

    @cached_property
    def _tiles(self) -> MassTiles:
        reach, series = mass_series(self._model.profile, max(self._tolerance / 2 / sum(self._count), 1e-14))
        reaches = reach * self._model.bandwidth.std
        return mass_tiles(self._x, self._w, self._factors, reaches, series, self._sample.threads, self._boxes)

    @cached_property
    def _table(self) -> CumulativeTable | None:
        """The table, if it is the faster."""
        m = self._boxes
        (n, d), method, corners = self._x.shape, self._sample.options.method, math.prod(self._count)
        if self._model.profile != GAUSSIAN or d > LATTICE_DIMENSIONS or method not in ("auto", "lattice"):
            return None
        direct = math.inf if method == "lattice" else n * m * tuning.MASS_PAIR * d
        least = tuning.MASS_TABLE + tuning.MASS_ROW * (n + m * corners / 2**d)
        if direct < least:
            return None
        tolerance = max(self._tolerance / 2 / corners, 4e-13)
        table = CumulativeTable(self._sample, self._x, self._w, self._factors, self._model.bandwidth.std, tolerance)
        fits = table.nodes <= tuning.MASS_NODES + n
        return table if fits and least + 2 * tuning.MASS_ROW * table.nodes <= direct else None

    def _untilted(self, edges: Sequence[Edges], m: int) -> NDArray:
        if table := self._table:
            corners = _corners(self._nonzero(edges, False), m)
            return sum((sign * table(places) for sign, places in corners), np.zeros(m))
        locations = HostTable(np.broadcast_to(self._x[0], (m, len(edges))))
        like = self._model.request(locations, False)._replace(method="direct")
        return dispatch.fastest(partial(add_masses, self._tiles, edges, m, self._sample.options.progress), like)

    def _tilt(self, edges: Sequence[Edges], m: int, tilt: NDArray) -> NDArray:
        """What a correlation adds in 2-D: by Plackett's identity, the density at the corners, integrated over it."""
        corners, std, sums = list(_corners(self._nonzero(edges, True), m)), self._model.bandwidth.std, np.zeros(m)
        if not corners:
            return sums
        tolerance, side = self._tolerance / 4 / len(corners), math.copysign(1, tilt[1, 0])
        w = self._w if self._factors is None else self._w * np.square(self._factors)
        sample = self._sample.with_rows(self._x, w, normalize=False, rtol=max(tolerance, 4e-13))
        table, ends = HostTable(np.concatenate([at for _, at in corners])), np.cumsum([len(at) for _, at in corners])
        # The correlation is the cosine of an angle, in whose log the integrand is smooth at every scale.
        first, last = math.log(math.atan2(tilt[1, 1], abs(tilt[1, 0]))), math.log(math.pi / 2)
        panels = np.linspace(first, last, math.ceil(last - first) + 1)
        for start, stop in itertools.pairwise(panels):
            gain = 2 * math.asinh(math.pi / 2 / (stop - start))
            nodes, weights = np.polynomial.legendre.leggauss(math.ceil(-math.log(tolerance) / gain))
            for node, weight in zip(nodes, weights * (stop - start) / 2, strict=True):
                angle = math.exp(start + (stop - start) * (node + 1) / 2)
                bandwidth = Bandwidth(std, np.array([[1, 0], [side * math.cos(angle), math.sin(angle)]]))
                model = make_model(sample, bandwidth, GAUSSIAN).with_factors(self._factors)
                # In units of the kernel's area.
                model = model._replace(log2_scale=model.log2_scale + bandwidth.whitening()[2])
                values = model.on_host(model.request(table, False)._replace(atol=tolerance / 2))
                for (sign, _), own in zip(corners, np.split(values, ends[:-1]), strict=True):
                    sums += own * (sign * side * weight * angle)
        return sums

    def shares(self, low: Sequence[NDArray], high: Sequence[NDArray], m: int) -> NDArray:
        """The masses in `m` boxes. Each axis has one end for all of them, or one for each."""
        edges = [self._edges(k, *ends) for k, ends in enumerate(zip(low, high, strict=True))]
        if not all(edges):
            return np.zeros(m)
        shares = self._untilted(edges, m)
        if (tilt := self._model.bandwidth.tilt) is not None:
            shares += self._tilt(edges, m, tilt)
        return shares if NEGATIVE in self._sample.points.counts else shares.clip(0, 1)

    def fill(self, low: Table | None, high: Table, out: NDArray) -> None:
        """Fill `out` with the estimate's mass in each box. A table of one row serves every box."""
        host, points, domain = registry.cpu(self._sample.threads), self._sample.points, self._sample.domain
        # The weights' unit comes last, since their whole sum may overflow where a part of it does not.
        scale, unit = self._magnitude, 2.0**points.weight_exponent
        if self._sample.options.normalize:
            scale, unit = scale * (1 / points.total), 1.0
        step = max(1, _BATCH_NUMBERS // max(sum(self._count), math.prod(self._count) if points.d == 2 else 0))
        for start in range(0, len(out), step):
            stop = min(start + step, len(out))
            lows, highs = (
                np.full((1, points.d), -np.inf)
                if ends is None
                else ends.rows(host, *((start, stop) if ends.n > 1 else (0, 1)))
                for ends in (low, high)
            )
            if ((lows > highs) & (True if domain is None else domain.period == 0)).any():
                raise ValueError("low is above high on an axis that has no period. Pass the lower corner first.")
            missing = np.isnan(lows).any(axis=1) | np.isnan(highs).any(axis=1)
            first, last = ([np.where(np.isnan(c), 0, c).squeeze() for c in ends.T] for ends in (lows, highs))
            shares = self.shares(first, last, stop - start)
            out[start:stop] = np.where(missing, np.nan, shares * scale * unit)


def quantiles(model: Model, p: NDArray) -> NDArray:
    """Of a 1-D estimate whose weights are not negative. `p` is flat."""
    sample, std, domain = model.sample, float(model.bandwidth.std[0]), model.sample.domain
    x, w, kept = sample.rows()
    reach = reach_of(model.profile, 1, 1e-17) * std * (1 if model.spec.factors is None else model.spec.factors[kept])
    ends = np.array([(x[:, 0] - reach).min(), (x[:, 0] + reach).max()])
    support = np.array([-np.inf, np.inf]) if model.profile.family == DECAY else ends
    if domain is not None:
        walls = domain.low[0], domain.high[0]
        wraps = domain.period[0] and (support[0] < walls[0] or support[1] > walls[1])
        # What passes one wall comes back no farther than the kernel that it left reaches on its other side.
        ends, support = (np.array(walls) if wraps else own.clip(*walls) for own in (ends, support))
    result, inner = np.where(p < 0.5, *support), np.flatnonzero((p > 0) & (p < 1))
    if len(inner):
        wanted = p[inner]
        # Tighter in the tails, where an absolute error would say little about the place.
        tolerances = np.maximum(np.minimum(sample.options.rtol, np.minimum(wanted, 1 - wanted) / 1000), 1e-12) / 4
        distribution = Distribution(model, float(tolerances.min()), 5 * len(inner))

        def excess(places: NDArray, rows: NDArray) -> NDArray:
            return distribution.shares([np.array(-np.inf)], [places], len(rows)) - wanted[rows]

        values = (
            x[:, 0]
            if domain is None or not domain.period[0]
            else walls[0] + np.mod(x[:, 0] - walls[0], domain.period[0])
        )
        guesses = np.quantile(values, np.append(wanted, [0.25, 0.75]), weights=w, method="inverted_cdf")
        spread = float(guesses[-1] - guesses[-2]) + std
        result[inner] = solve(
            excess, guesses[:-2].clip(*ends), 0.5 / spread, tuple(ends), (std, math.inf), 0, tolerances
        )
    return result
