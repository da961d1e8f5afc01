"""Where an estimate lies and how fine its features are: what default grids and pictures are made from."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.widths import first_guess
from gpukde.backend.records import Profile
from gpukde.backend.reductions import values_at_shares
from gpukde.engine.boundaries.domain import Domain
from gpukde.interop.coordinates import DEGREE, PLAIN_COLUMNS, Coordinates
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model
from gpukde.model.kernels import reach_of
from gpukde.queries.sketch import Sketch, sketch_of, sketch_rows

# A Gaussian falls to this share of its height in four bandwidths, and 3e-5 of its mass lies farther out on each side.
_FAINT = math.exp(-8)
_NEGLIGIBLE = 2e-4
# The share of the weight at each end that may be outliers. It is more in a small sample, so that one point can be.
_FRINGE, _MOST_FRINGE = 0.005, 0.075
# Outliers are left out only if they make a range so many times as long.
_STRETCH = 3
# Fill values, such as -9999, are at most so many, and so many times the spread of the other values away from them.
_FILL_VALUES, _FILL_DISTANCE = 5, 20
MOST_FILLED = 0.4
# About so many times wider is a balloon at the edge of the points than in their middle.
_BALLOON_GROWTH = 8


def padding_of(profile: Profile, d: int) -> float:
    """The standard deviations by which a grid reaches beyond the points."""
    return reach_of(profile, d, _FAINT if profile.a == 2 else _FAINT**1.5)


class Window(NamedTuple):
    """The low and the high `ends` of each axis, and the share of the weight that is `left_out`."""

    ends: NDArray
    left_out: float = 0.0

    @property
    def spans(self) -> NDArray:
        return self.ends[1] - self.ends[0]


def union(windows: Sequence[Window]) -> Window:
    ends = np.array([window.ends for window in windows])
    return Window(np.array([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)]), max(each.left_out for each in windows))


def _fill_values(values: NDArray, padding: float) -> NDArray:
    """Mark the rows that hold one of a few values far from all the others."""
    distinct = np.unique(values)
    low, high = distinct[[len(distinct) // 4, -1 - len(distinct) // 4]]
    distance = _FILL_DISTANCE * (high - low + 2 * padding)
    far = (values < low - distance) | (values > high + distance)
    return far & (len(np.unique(values[far])) <= _FILL_VALUES)


class Footprint(NamedTuple):
    """Points in a `box`, whose kernels reach `padding` beyond them, or that times their factor.

    `factors` are the narrowest and the widest that matter. `sketch` reads the points, so it is called only at need.
    It has an axis for each of the caller's columns, in logs on a log scale, days for times and degrees on a sphere.
    """

    box: NDArray
    bandwidth: Bandwidth
    padding: NDArray
    sketch: Callable[[], Sketch]
    factors: tuple[float, float] = (1.0, 1.0)
    domain: Domain | None = None
    coordinates: Coordinates = PLAIN_COLUMNS

    @property
    def resolution(self) -> NDArray:
        """The narrowest kernel's standard deviation on a line along each axis. A tilt makes it less than `std`."""
        std, unmix, _ = self.bandwidth.whitening()
        return self.factors[0] * (std if unmix is None else std / np.linalg.norm(unmix, axis=0))

    def _within_walls(self, low: NDArray, high: NDArray) -> NDArray:
        if self.domain is None:
            return np.array([low, high])
        walls = self.domain.low, self.domain.high
        return np.where(self.domain.period > 0, walls, np.clip([low, high], *walls))

    def whole(self) -> Window:
        padding = self.padding * self.factors[1]
        return Window(self._within_walls(self.box[0] - padding, self.box[1] + padding))

    def bulk(self, margin: float, most_filled: float) -> Window:
        """Without far outliers, nor fill values that have up to `most_filled` of the weight.

        Outliers lie beyond all but the fringe of the weight, by `margin` times the range of the rest.
        """
        (x, shares, factors), whole = self.sketch(), self.whole()
        straight = np.ones(x.shape[1], bool) if self.domain is None else self.domain.period == 0
        kept, fringe = np.ones(len(x), bool), min(max(_FRINGE, 1.5 / len(x)), _MOST_FRINGE)
        for k in np.flatnonzero(straight):
            without = kept & ~_fill_values(x[:, k], self.padding[k])
            if shares[~without].sum() <= max(most_filled, fringe):
                kept = without
        low, high = np.quantile(x[kept], [fringe, 1 - fringe], 0, method="inverted_cdf", weights=shares[kept])
        room = np.where(straight, margin * (high - low) + self.padding, np.inf)
        inner = kept & ((low - room <= x) & (x <= high + room)).all(axis=1)
        if not inner.any():
            return whole
        padding = self.padding
        if factors is not None:
            # The few widest kernels would take most of the room for next to no mass.
            widest = np.quantile(factors[inner], 1 - 4 * _FRINGE, method="inverted_cdf", weights=shares[inner])
            padding = padding * np.minimum(factors[inner, None], widest)
        bulk = Window(self._within_walls((x[inner] - padding).min(axis=0), (x[inner] + padding).max(axis=0)))
        ends = np.where((whole.spans / _STRETCH > bulk.spans) & (bulk.spans > 0), bulk.ends, whole.ends)
        return Window(ends, float(shares[(((x < ends[0]) | (x > ends[1])) & straight).any(axis=1)].sum()))


def _widest_factor(model: Model) -> float:
    """The largest factor on the width, leaving out wider kernels that together weigh next to nothing."""
    _, w, kept = model.sample.rows()
    weights = None if w is None else abs(w)
    return float(values_at_shares(model.factors_at(kept), np.array([1 - _NEGLIGIBLE]), weights)[0])


def in_one_stretch(longitudes: NDArray) -> NDArray:
    """Those that lie within half a turn across the date line go on beyond 180."""
    eastward = longitudes % 360
    return eastward if np.ptp(eastward) < min(np.ptp(longitudes) - 1, 180) else longitudes


def _in_degrees(footprint: Footprint, radius: float) -> Footprint:
    """The ends of longitude and latitude are those of the sketch. Round a pole or the globe, longitude is a period."""
    sketch, std, widest = footprint.sketch(), footprint.bandwidth.std, footprint.factors[1]
    x = footprint.coordinates.unrolled(sketch.x)
    x[:, 0] = in_one_stretch(x[:, 0])
    box = np.hstack([[x[:, :2].min(axis=0), x[:, :2].max(axis=0)], footprint.box[:, 3:]])
    arc = 2 * math.asin(min(footprint.padding[0] * widest / (2 * radius), 1))
    farthest, nearest = np.abs(box[:, 1]).max() * DEGREE, max(box[0, 1], -box[1, 1], 0) * DEGREE
    across = math.pi if farthest + arc >= math.pi / 2 else math.asin(math.sin(arc) / math.cos(farthest))
    first, last = box[:, 0] + np.array([-across, across]) / DEGREE
    # A wide stretch that passes the date line is better shown as the usual map.
    wraps = last - first > 270 and (first < -180 or last > 180)
    ends = [(-180, 180, 360) if wraps else (-np.inf, np.inf, 0), (-90, 90, 0)]
    ends += (
        [(-np.inf, np.inf, 0)] * (len(std) - 3)
        if footprint.domain is None
        else list(zip(*footprint.domain, strict=True))[3:]
    )
    width = min(std[0] / radius, 1) / DEGREE
    return footprint._replace(
        box=box,
        bandwidth=Bandwidth(np.array([min(width / math.cos(nearest), 90), width, *std[3:]])),
        padding=np.array([across / DEGREE / widest, arc / DEGREE / widest, *footprint.padding[3:]]),
        sketch=lambda: sketch._replace(x=x),
        domain=Domain(*np.array(ends, np.float64).T),
    )


def footprint_of(model: Model) -> Footprint:
    points, narrowest = model.sample.points, model.spec.factor_range[0]
    padding = padding_of(model.profile, model.sample.data.d) * model.bandwidth.std
    if model.neighbors is not None:
        # A balloon's bandwidth gives only its shape, and one far value may have made that very wide.
        narrowest = min(math.exp(first_guess(model, model.neighbors)) * model.sample.options.adjust, 1)
        padding *= min(_BALLOON_GROWTH * narrowest, 1)
    sketch = cache(partial(model.resident, sketch_of))
    factors = narrowest, 1.0 if model.spec.factors is None else model.resident(_widest_factor)
    footprint = Footprint(
        points.box, model.bandwidth, padding, sketch, factors, model.sample.domain, model.sample.coordinates
    )
    return footprint if (radius := model.sample.coordinates.sphere) is None else _in_degrees(footprint, radius)


def footprint_of_rows(x: NDArray, w: NDArray | None, std: NDArray, padding: float = 0.0) -> Footprint:
    """For finite rows that have no `Model`. The `padding` is in units of `std`."""
    box = np.array([x.min(axis=0), x.max(axis=0)])
    return Footprint(box, Bandwidth(std), padding * std, cache(partial(sketch_rows, x, w)))
