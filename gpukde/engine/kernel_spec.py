"""What is summed over the points."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import BY_SOURCE, BY_TARGET, DECAY, SLOPE_REACH, UNSCALED
from gpukde.backend.records import GAUSSIAN, Profile, Term
from gpukde.engine.cache import Cache


class Moments(NamedTuple):
    """Sums of Hermite polynomials beside the plain sum. `gpukde.backend.records.Details` defines `hermites`.

    Output k is 2^log2_scales[k] times moment k, or if there is a `mix`, times its row k applied to all of them.
    With `axes`, the outputs are the gradient along those raw axes, and each is held to the tolerance. Otherwise
    they are as good as the plain sum, times their polynomials.
    """

    hermites: NDArray
    log2_scales: NDArray
    axes: tuple[int, ...] = ()
    mix: NDArray | None = None

    def orders(self, d: int) -> list[tuple[int, ...]]:
        """For each moment, its order on each whitened axis."""
        return [tuple(np.bincount(axes, orders, d).astype(int).tolist()) for axes, orders in self.hermites.mT]


class Groups(NamedTuple):
    """Small groups of the points, each summed apart, in a whitening of its own and times a scale of its own.

    `gpukde.backend.records.SmallGroups` defines `spans` and `matrices`. The results come group by group, with `size`
    for each. The groups share the locations if there are only that many.
    """

    spans: NDArray
    matrices: NDArray
    log2_scales: NDArray
    size: int


class Masses(NamedTuple):
    """The kernels' masses in boxes, to an absolute tolerance. A kernel is a product of one shape along each raw axis.

    A location lists a box's edges. On an axis, the mass is the sum of each edge's sign times the mass below it. `edges`
    holds each one's axis, in order; its sign; and its place, if all boxes share that. `PairKernels.cumulate` defines
    `reach` and `series`. The points will be asked about so many `boxes` in all, and `cache` is for those requests.
    """

    edges: tuple[tuple[int, float, float | None], ...]
    reach: NDArray
    series: NDArray
    boxes: int
    cache: Cache


class KernelSpec(NamedTuple):
    """A profile, widened by `factors` for each row of the points or `location_factors` for each location.

    A point's term is divided by its factor^d. If it `skips`, location i leaves out row i of the points.
    With more locations than rows, the rows come round again. `gpukde.backend.records.Details` defines `caps`.
    `log2_weights`, none of them over 0, scale each row's weight by more than float64 could hold.
    """

    profile: Profile = GAUSSIAN
    factors: Array | None = None
    location_factors: Array | None = None
    # The least and the largest of either kind.
    factor_range: tuple[float, float] = (1.0, 1.0)
    skips: bool = False
    moments: Moments | None = None
    caps: NDArray | None = None
    log2_weights: Array | None = None
    groups: Groups | None = None
    masses: Masses | None = None

    @property
    def scaling(self) -> int:
        return BY_SOURCE if self.factors is not None else UNSCALED if self.location_factors is None else BY_TARGET

    @property
    def is_gaussian(self) -> bool:
        """Whether the terms are Gaussians of one width, with ordinary weights."""
        return self.profile == GAUSSIAN and self.scaling == UNSCALED and self.caps is None and self.log2_weights is None

    @property
    def is_plain(self) -> bool:
        return self is PLAIN or (self.is_gaussian and not (self.skips or self.moments or self.groups or self.masses))

    @property
    def is_by_row(self) -> bool:
        """Whether a term depends on which row of the points it comes from."""
        return self.skips or self.factors is not None or self.log2_weights is not None

    @property
    def is_fallback(self) -> bool:
        """Whether pairs need the float64 fallback throughout."""
        return self.moments is not None or self.caps is not None or self.log2_weights is not None

    @property
    def slopes(self) -> tuple[int, ...]:
        """The raw axes of a gradient."""
        return () if self.moments is None else self.moments.axes

    @property
    def fits_lattice(self) -> bool:
        return self.is_gaussian and (self.moments is None or self.moments.mix is None)

    @property
    def fits_mixture(self) -> bool:
        """Whether it is the exponential kernel or its gradient, in a job that would fit a lattice with Gaussians."""
        is_exponential = self.profile.family == DECAY and self.profile != GAUSSIAN
        return is_exponential and self._replace(profile=GAUSSIAN).fits_lattice and bool(self.slopes or not self.moments)

    @property
    def steepness(self) -> float:
        return 3 - math.log2(min(self.factor_range[0], 1)) if self.slopes else 0.0

    def term(self, d: int, precision: str) -> Term:
        return Term(d, precision, self.profile, self.scaling, self.skips, self.is_fallback)

    def squared_reach(self, bits: Array | float) -> Array | float:
        """The squared whitened distance beyond which a term of factor 1, and its slope, are under 2^-bits."""
        if self.profile.family != DECAY:
            return 1.0
        bits = namespace(bits).maximum(bits + self.steepness, 0)
        with np.errstate(over="ignore"):
            return (bits if self.profile.a == 2 else bits * bits) / (SLOPE_REACH if self.slopes else 1)


PLAIN = KernelSpec()
