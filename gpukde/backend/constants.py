"""Numbers that the Numba kernels and the CUDA kernels share. CUDA receives each one as a macro."""

import math

import numpy as np

# Points in a tile. A float32 subtotal of more terms would eat too much of the default tolerance.
TILE = 64

# Whitened coordinates from here on, and NaN, mark a location that no point can reach.
FAR = 1e300

# Whitened units in one standard deviation of a Gaussian: exp(-t^2 / 2) is 2^-(t UNITS)^2.
UNITS = math.sqrt(math.log2(math.e) / 2)
# In up to so many dimensions, a whitening's matrix need not be triangular.
FULL_AXES = 3

# The families of profiles: 2^-r^a, (1 - r^a)^b and cos^b(pi r / 2).
DECAY, POWER, COSINE = range(3)
# The uniform kernel ends at this squared radius, so that rounding does not let in a point that is on its rim.
RIM = 1 - 6 * 2.0**-53
# A term's slope is within a constant of the term at this share of its squared distance, or at so much less.
SLOPE_REACH, SLOPE_BITS = 0.98, 64
# Slopes may be off by this, beside a sum that is stored near 1. Smaller ones underflow.
LEAST_SLOPE = 2.0**-1008
# Whose squared distances are multiplied by a scale of their own.
UNSCALED, BY_SOURCE, BY_TARGET = range(3)

# A location's sum is stored times 2^shift. The shift drops when a term would pass 2^HEADROOM...
HEADROOM = 30
# ...and a fast subtotal counts only below LARGEST_SUBTOTAL, and if its exponents are off by under LARGEST_DRIFT.
LARGEST_SUBTOTAL = 2.0**40
LARGEST_DRIFT = 40
# Above what a tile of terms can lose, or gain, at the bottom of float32's range.
UNDERFLOW = 2.0**-116
# Roundings in one subtotal: the exponential and the additions.
SUBTOTAL_ROUNDINGS = 32
# The largest share of a location's remaining error budget that one tile or box may spend.
SPEND = 1 / 4

# Outputs in one block of a band matrix.
BAND = 32
# Nodes along each side of a sparse lattice's pages: one cache line.
SIDE = 8
# Nodes in a brick of a grid: 16 by 32, or SIDE on each of three axes.
BRICK = 512
# Each band matrix is scaled by 2^LATTICE_SHIFT, so that a Gaussian's farthest tail stays a normal number.
LATTICE_SHIFT = 200

# Channels come in multiples of this. Their terms are stored times 2^PAIR_SHIFT, and end PAIR_BITS halvings from a peak.
CHANNEL_LANES, PAIR_SHIFT, PAIR_BITS = 8, 90, 1100
# Pairs with channels visit the tiles within so many halvings first, then those within twice as many, and so on.
FIRST_BITS = 24
# On a GPU, with channels: the targets of a warp in the pair loop, a thread's outputs in a band, and a block's warps.
WARP_TARGETS, THREAD_OUTPUTS, BLOCK_WARPS = 8, 8, 4
# Rows of a survey of columns: counts of weights, the least and largest size, their sum, and the sum of their sizes.
POSITIVES, NEGATIVES, BAD_WEIGHTS, LIGHTEST, HEAVIEST, WEIGHT_SUM, WEIGHT_REMAINDER, WEIGHT_SIZES, TALLIES = range(9)

# The planner judges a density from the distance to so many sampled points.
NEIGHBOURS = 5

# Rows of a tile's `info`, counted from the end of its centre.
RADIUS, TOP, SPREAD = range(3)
# Rows of the running state of a set of locations. From MOMENTS on, each moment has a sum and its remainder.
SUM, SHIFT, SLACK, MOMENTS = range(4)
# What `select` looks for.
BAD, POSITIVE, NEGATIVE = 0, 1, -1


def exp2_polynomial(degree: int, low: float, width: float = 1.0) -> list[float]:
    """Coefficients, highest first, of 2^x from `low` on. Over a width of 1, float32 needs degree 5 and float64 10."""
    series = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[low, low + width])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def cosine_polynomials() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Coefficients, highest first, of c / (1 - q) and of -dc/dq, where c is cos(pi sqrt(q) / 2)."""
    series = [(-(math.pi**2) / 4) ** k / math.factorial(2 * k) for k in range(16)]
    powers = range(10, -1, -1)
    return tuple(-math.fsum(series[k + 1 :]) for k in powers), tuple(-(k + 1) * series[k + 1] for k in powers)
