"""Numbers that the Numba kernels and the CUDA kernels share. CUDA receives each one as a macro."""

import numpy as np

# Points in a tile. A float32 subtotal of more terms would eat too much of the default tolerance.
TILE = 64

# Whitened coordinates from here on, and NaN, mark a location that no point can reach.
FAR = 1e300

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
# Each band matrix is scaled by 2^LATTICE_SHIFT, so that a Gaussian's farthest tail stays a normal number.
LATTICE_SHIFT = 200

# The planner judges a density from the distance to so many sampled points.
NEIGHBOURS = 5

# Rows of a tile's `info`, counted from the end of its centre.
RADIUS, TOP, SPREAD = range(3)
# Rows of the running state of a set of locations.
SUM, SHIFT, SLACK = range(3)
# What `select` looks for.
BAD, POSITIVE, NEGATIVE = 0, 1, -1


def exp2_polynomial(bits: int, low: float) -> list[float]:
    """Coefficients, highest first, of 2^x on [low, low + 1], good to a few roundings of a `bits`-bit float."""
    degree = 5 if bits == 32 else 10
    series = np.polynomial.Chebyshev.interpolate(np.exp2, degree, domain=[low, low + 1])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]
