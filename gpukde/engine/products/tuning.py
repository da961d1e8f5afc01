"""The product method's constants that affect speed or memory alone."""

from typing import NamedTuple


class ProductRates(NamedTuple):
    """Nanoseconds, as in `gpukde.engine.tuning.Rates`."""

    axis: dict[str, float]  # one axis of one pair, in each format
    filter_axes: float  # how many axes the rest of a pair's work is worth, in a filter...
    sum_axes: float  # ...and in a sum
    refine: float  # one axis of a pair that has passed a filter...
    refine_axes: float  # ...and how many the rest of that pair is worth
    feature_axes: float  # the same for each of its moments or columns
    pack: float  # one number into a format
    float64_share: float  # how much of refining and packing slows down on a card that is slow at float64
    look: float  # the planner's look at the samples, for each axis
    group: float  # fewer targets take as long as so many


# Fitted on one AVX-512 core.
CPU_PRODUCTS = ProductRates(
    axis={"int8": 0.002, "int16": 0.004, "float32": 0.009, "float64": 0.018},
    filter_axes=50,
    sum_axes=9,
    refine=0.055,
    refine_axes=200,
    feature_axes=3,
    pack=1.0,
    float64_share=0,
    look=3000,
    group=64,
)
# Estimated from the bytes that a warp loads and the H100's published rates; not measured.
GPU_PRODUCTS = ProductRates(
    axis={"float16": 0.0015, "int24": 0.004},
    filter_axes=24,
    sum_axes=16,
    refine=0.2,
    refine_axes=128,
    feature_axes=3,
    pack=2.5,
    float64_share=0.1,
    look=3000,
    group=64,
)
# The method is for so many dimensions. In more, a sum of bytes could overflow.
PRODUCT_DIMENSIONS = 16, 1 << 15
# Its fixed cost in latencies, and the points and locations that it is planned from.
PRODUCT_LATENCIES, PRODUCT_PROBE = 20, (256, 24)
# A product is taken without a look at the tiles if it is at most so many times as long as jobs that get that look.
UNPROBED_PRODUCT = 4
# Narrow points are read in pieces of so many numbers. If there are several, a filter first sees one row in so many.
PIECE_NUMBERS, PRODUCT_SAMPLE = 1 << 24, 64
# A slope, and a full column's sum, lie about so many bits under the most that the plain sum allows them.
SLOPE_DEPTH, CHANNEL_DEPTH = 4, 6
# Where the bound of a back end's finest product does not fit, that of float32 tiles seldom does, and they take so
# many times as long.
REDONE_COST = 2
# About so many pairs pass a filter at each location before its sum has settled.
FIRST_PAIRS = 40
# If more than so many pass in all, the locations are put in order first.
ORDERED_PAIRS = 50
# Points are split into parts until each core has so many targets, or a part so few points.
PART_TARGETS, PART_POINTS = 128, 4096
