"""The plain sum for any kernel, widths, walls and periods, with its gradient. It shares no code with gpukde."""

import functools
import itertools

import numpy as np
from scipy import integrate, special

from tests.reference import as_rows

# Each compact kernel and its derivative, for a distance r from 0 to 1.
COMPACT = {
    "epanechnikov": (lambda r: 1 - r**2, lambda r: -2 * r),
    "biweight": (lambda r: (1 - r**2) ** 2, lambda r: -4 * r * (1 - r**2)),
    "triweight": (lambda r: (1 - r**2) ** 3, lambda r: -6 * r * (1 - r**2) ** 2),
    "tricube": (lambda r: (1 - r**3) ** 3, lambda r: -9 * r**2 * (1 - r**3) ** 2),
    "triangular": (lambda r: 1 - r, lambda r: -np.ones_like(r)),
    "uniform": (np.ones_like, np.zeros_like),
    "cosine": (lambda r: np.cos(np.pi * r / 2), lambda r: -np.pi / 2 * np.sin(np.pi * r / 2)),
    "raised-cosine": (lambda r: np.cos(np.pi * r / 2) ** 2, lambda r: -np.pi / 2 * np.sin(np.pi * r)),
}
KERNELS = ["gaussian", *COMPACT, "exponential"]


@functools.cache
def constants(kernel, d):
    """The kernel's standard deviation on an axis, and the log of its mass."""
    if kernel == "gaussian":
        return 1.0, d / 2 * np.log(2 * np.pi)
    log_sphere = np.log(2) + d / 2 * np.log(np.pi) - special.gammaln(d / 2)
    if kernel == "exponential":
        return np.sqrt(d + 1), log_sphere + special.gammaln(d)
    mass, second = (
        integrate.fixed_quad(lambda r, p=p: COMPACT[kernel][0](r) * r**p, 0, 1, n=d // 2 + 15)[0]
        for p in (d - 1, d + 1)
    )
    return np.sqrt(second / mass / d), log_sphere + np.log(mass)


class Mixture:
    """Takes the arguments of `KDE`, with `bounds` and `period` spelled out for each axis.

    Images go `cells` walls or periods out.
    """

    def __init__(
        self, points, bw, kernel="gaussian", weights=None, bw_factors=None, bounds=None, period=None, cells=3, **options
    ):
        self.points, self.kernel = as_rows(points), kernel
        n, d = self.points.shape
        self.weights = np.ones(n) if weights is None else np.asarray(weights, np.float64)
        self.normalize = options.get("normalize", True)
        self.factors = np.ones(n) if bw_factors is None else np.asarray(bw_factors)
        units, log_mass = constants(kernel, d)
        root = np.linalg.cholesky(bw) if np.ndim(bw) == 2 else np.diag(np.full(d, bw, np.float64))
        self.unmix = np.linalg.inv(root) * units
        self.kappa = np.linalg.cond(root / np.linalg.norm(root, axis=1)[:, None]) ** 2
        self.log_height = np.log(np.diag(self.unmix)).sum() - log_mass
        walls = [(None, None) if pair is None else pair for pair in bounds or [None] * d]
        self.low = np.array([-np.inf if low is None else low for low, _ in walls])
        self.high = np.array([np.inf if high is None else high for _, high in walls])
        self.images = []
        for (low, high), length in zip(walls, period or [None] * d, strict=True):
            if length:
                self.images.append([(1, j * length) for j in range(-cells, cells + 1)])
            elif low is None or high is None:
                self.images.append([(1, 0), *((-1, 2 * wall) for wall in (low, high) if wall is not None)])
            else:
                even = [(1, j * (high - low)) for j in range(-cells, cells + 1) if j % 2 == 0]
                odd = [(-1, 2 * low + (j + 1) * (high - low)) for j in range(-cells, cells + 1) if j % 2]
                self.images.append(even + odd)

    def _sums(self, locations, stretch, slopes, own):
        """The log of a scale for each location; in its units, the sum and its magnitude, and those of the slopes."""
        d, parts = self.points.shape[1], []
        for image in itertools.product(*self.images):
            signs, offsets = np.array(image).T
            z = (locations[:, None] * signs + offsets - self.points) @ self.unmix.T / self.factors[:, None]
            r = np.sqrt(np.einsum("ijk,ijk->ij", z, z)) * stretch
            logs = np.log(np.abs(self.weights)) - d * np.log(self.factors) + np.zeros_like(r)
            if self.kernel in COMPACT:
                logs[r >= 1], exponent = -np.inf, np.zeros_like(r)
                value, slope = (formula(np.minimum(r, 1)) for formula in COMPACT[self.kernel])
            else:
                value, slope, exponent = (1, -r, r**2 / 2) if self.kernel == "gaussian" else (1, -1, r)
            if own is not None:
                logs[np.arange(len(own)), own] = -np.inf
            dominant = np.arange(len(r)), (logs - exponent).argmax(axis=1)
            top = np.maximum((logs - exponent)[dominant], -1e300)
            terms = np.exp(logs - exponent - top[:, None]) * np.sign(self.weights)
            sums = [(terms * value).sum(axis=1), np.abs(terms * value).sum(axis=1)]
            if slopes:
                each = np.where(r > 0, terms * slope / r, 0)[..., None] * (z @ self.unmix) * signs
                each /= self.factors[:, None]
                sums += [*each.sum(axis=1).T, *np.abs(each).sum(axis=1).T]
            parts.append([top, exponent[dominant], *sums])
        tops, exponents, *sums = np.moveaxis(np.array(parts), 1, 0)
        top = tops.max(axis=0)
        sums = (np.array(sums) * np.exp(tops - top)).sum(axis=1)
        sums *= ((self.low <= locations) & (locations <= self.high)).all(axis=1)
        total = self.weights.sum() if own is None else np.array([np.delete(self.weights, i).sum() for i in own])
        scale = top + self.log_height - (np.log(total) if self.normalize else 0)
        return np.vstack([scale, exponents[tops.argmax(axis=0), np.arange(len(top))], sums])

    def _all_sums(self, locations, stretch, slopes, own):
        step = max(1, 200_000 // self.points.size)
        chunks = [slice(start, start + step) for start in range(0, len(locations), step)]
        with np.errstate(divide="ignore", invalid="ignore"):
            sums = [self._sums(locations[at], stretch, slopes, None if own is None else own[at]) for at in chunks]
        return np.hstack(sums)

    def pdf(self, locations):
        scale, _, value, _ = self._all_sums(as_rows(locations), 1, False, None)
        return value * np.exp(scale)

    def at(self, locations, slopes=False, own=None):
        """What judges values at these locations, each of which leaves out the point that `own` lists."""
        locations = as_rows(locations)
        # At a rim, and for the rounding of an image, the promise allows for moving the location by a rounding.
        folded, blur = max(map(len, self.images)) > 1, 1e-15 * self.kappa
        blur += folded * 1e-15 * np.abs(locations).max() * np.abs(self.unmix).max() / self.factors.min()
        stretches = (1, 1 + blur, 1 - blur) if folded or self.kernel in COMPACT else (1,)
        return Judge(self, [self._all_sums(locations, stretch, slopes, own) for stretch in stretches])


class Judge:
    def __init__(self, mixture, variants):
        (self.scale, exponent), self.sums = variants[0][:2], variants[0][2:]
        self.d, self.kappa = mixture.points.shape[1], mixture.kappa
        self.rounding = 1e-14 * self.kappa * (self.d + exponent)
        self.rim = np.max([np.abs(own[2:] * np.exp(own[0] - self.scale) - self.sums) for own in variants], axis=0)

    @staticmethod
    def _assert_within(values, exact, allowed):
        with np.errstate(invalid="ignore", divide="ignore"):
            same = (values == exact) | (np.isnan(values) & np.isnan(exact)) | (allowed == np.inf)
            excess = np.nan_to_num(np.where(same, 0, np.abs(values - exact) / allowed), nan=np.inf)
        worst = np.unravel_index(excess.argmax(), excess.shape)
        assert excess[worst] <= 1, f"value {worst} is {values[worst]}, not {exact[worst]}: {excess[worst]:.3g} too far"

    def check(self, values, rtol=1e-5, atol=0.0, log=False):
        values, (exact, magnitude) = np.asarray(values).reshape(-1), self.sums[:2]
        allowed = (rtol + self.rounding) * magnitude + self.rim[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            if log:
                self._assert_within(values, np.log(exact) + self.scale, allowed / np.maximum(exact - self.rim[0], 0))
            else:
                unit = np.exp(self.scale)
                self._assert_within(values, exact * unit, allowed * unit + atol + 1e-300 * (values == 0))

    def check_gradient(self, values, rtol=1e-5, atol=0.0, log=False):
        d, values = self.d, np.asarray(values).reshape(-1, self.d).T
        exact, magnitude = self.sums[2 : 2 + d], self.sums[2 + d :]
        # A tilt mixes the axes, and with them their rounding.
        mixed = magnitude.max(axis=0) if self.kappa > 1 else magnitude
        allowed = rtol * magnitude + self.rounding * mixed + self.rim[2 : 2 + d]
        with np.errstate(divide="ignore", invalid="ignore"):
            unit = 1 / self.sums[0] if log else np.exp(self.scale)
            if log:
                allowed += magnitude * self.rim[0] * unit
            self._assert_within(values, exact * unit, allowed * unit + atol + 1e-300)
