"""Kernels on a sphere, which are those of the plane as functions of the chord.

The ring at a chord r has the area 2 pi r dr, as in the plane, until r is the diameter. So a kernel needs only to be
divided by its mass within that.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.records import Profile
from gpukde.model.kernels import reach_of, scale_of

# So many Gauss-Legendre nodes integrate any kernel, out to where it is this faint, to the last digits.
_NODES, _FAINT = 32, 1e-18


def _heights(profile: Profile, r: NDArray) -> NDArray:
    """As a share of the peak, at so many standard deviations."""
    return registry.cpu(1).profile_at(profile, np.square(r * scale_of(profile, 2).units))


def log_masses(profile: Profile, diameters: Array) -> Array:
    """The log of the kernel's mass on spheres whose diameters are so many standard deviations."""
    xp = namespace(diameters)
    logs, cut = xp.zeros(len(diameters)), xp.flatnonzero(diameters < reach_of(profile, 2, _FAINT))
    if len(cut):
        ends, (nodes, weights) = to_host(diameters[cut]), np.polynomial.legendre.leggauss(_NODES)
        sums = sum(weight * u * _heights(profile, u * ends) for u, weight in zip((nodes + 1) / 2, weights, strict=True))
        logs[cut] = xp.asarray(np.log(math.pi * 2 ** scale_of(profile, 2).log2_height * sums) + 2 * np.log(ends))
    return logs


def _within(profile: Profile, diameters: NDArray, rng: "np.random.Generator") -> NDArray:
    """Chords of kernels that reach round their spheres, in diameters: from even draws, kept as the kernel is high."""
    chords, left = np.empty(len(diameters)), np.arange(len(diameters))
    while len(left):
        chords[left] = np.sqrt(rng.random(len(left)))
        left = left[rng.random(len(left)) > _heights(profile, chords[left] * diameters[left])]
    return chords


def moved(profile: Profile, centres: Array, steps: Array, radius: float, widths: Array, generator: Any) -> Array:
    """Draws around `centres`, from `steps` that were drawn in the plane with those standard deviations."""
    xp = namespace(centres)
    lengths = xp.hypot(steps[:, 0], steps[:, 1])
    chords = lengths / (2 * radius)
    if len(beyond := xp.flatnonzero(chords > 1)):
        rng = np.random.default_rng(int(float(generator.random(1)[0]) * 2**53))
        chords[beyond] = xp.asarray(_within(profile, 2 * radius / to_host(widths[beyond]), rng))
    turn = xp.arctan2(centres[:, 1], centres[:, 0])
    cos, sin, up = xp.cos(turn), xp.sin(turn), centres[:, 2] / radius
    ring = xp.hypot(centres[:, 0], centres[:, 1]) / radius
    across = 2 * radius * chords * xp.sqrt(1 - chords * chords) / xp.maximum(lengths, 1e-300)
    east, north = steps[:, 0] * across, steps[:, 1] * across
    sideways = xp.column_stack([-east * sin - north * up * cos, east * cos - north * up * sin, north * ring])
    return centres * (1 - 2 * chords * chords)[:, None] + sideways
