"""The engine's constants that affect speed or memory alone. None of them changes what is promised."""

from typing import NamedTuple


class Rates(NamedTuple):
    """Nanoseconds for one CPU core, or for the share of a GPU that `Backend.power` counts as one."""

    latency: float  # the fixed cost of a few operations, which no number of cores shortens
    pair: float  # a float32 pair, for each of d + 10
    float64: float  # how many times as long a float64 pair takes
    fallback: float  # a pair in the float64 fallback, for each of d + 12
    brick: float  # a point at all the nodes of a brick
    pack: float  # one number into a tile
    order: float  # one row down a tree and into its place
    stencil: float  # working out a stencil, for each of order^3, in cache lines
    spread: float  # one cache line of a stencil
    gather: float
    node: float  # making, reading or writing one node
    product: float  # one multiplication in a band
    entry: float  # filling in one entry of two band matrices
    stage: float  # the fixed cost of going on to what a job's first lattice leaves
    tail_point: float  # what a point and a location cost when all locations are in the tails
    tail_location: float


# Fitted on one AVX-512 core. Only their ratios matter.
CPU = Rates(
    latency=5e4,
    pair=0.0075,
    float64=2.8,
    fallback=0.03,
    brick=23,
    pack=3.0,
    order=16,
    stencil=0.006,
    spread=0.55,
    gather=0.9,
    node=1.2,
    product=0.035,
    entry=1.2,
    stage=0,
    tail_point=4,
    tail_location=120,
)
# Estimated from instruction counts and the H100's published rates; not measured.
GPU = Rates(
    latency=1.5e5,
    pair=0.007,
    float64=5.0,
    fallback=0.04,
    brick=50,
    pack=2.5,
    order=40,
    stencil=0.0025,
    spread=5.0,
    gather=4.0,
    node=1.5,
    product=0.04,
    entry=3.0,
    stage=3e6,
    tail_point=40,
    tail_location=300,
)
# On a card that is slow at float64, these shares of a rate slow down with it. They come from instruction counts.
FLOAT64_SHARES = {
    "float64": 1,
    "fallback": 0.5,
    "brick": 0.4,
    "pack": 0.2,
    "stencil": 1,
    "gather": 0.1,
    "product": 0.5,
    "entry": 1,
}
# A row of a k-d tree on the CPU.
TREE = 100.0

# Seconds that a GPU takes to start, and for the launches of any one job; bytes a second to and from it.
GPU_START, GPU_LATENCY, GPU_BANDWIDTH = 2.0, 5e-4, 8e9
# Jobs on host data with fewer pairs stay on the CPU without a look.
GPU_LEAST_PAIRS = 1 << 20
# A GPU with fewer bytes than the first to spare is out of memory. "auto" leaves one that has under the second, unless
# the job fits, because chunks that small make it slower than the CPU.
LEAST_ROOM, USEFUL_ROOM = 1 << 16, 1 << 25
# Shares of the free memory: for one cache during a call, and between calls for all the caches, and for the pool.
CACHE_SHARE, KEPT_SHARE, IDLE_SHARE = 3 / 8, 1 / 8, 1 / 16

# A chunk of points has at most so many rows, and numbers; a batch of locations likewise.
CHUNK_ROWS, CHUNK_NUMBERS = 1 << 24, 1 << 27
BATCH_ROWS, BATCH_NUMBERS = 1 << 22, 1 << 25

# Jobs that are expected to take over so many latencies, more in high dimensions, are planned
# from samples of these sizes.
PROBE_LATENCIES, PROBE_POINTS, PROBE_LOCATIONS = 10, 1024, 64

# Rows in the sample that a k-d tree may be built from, and how many of them share a leaf.
SAMPLE_SIZES, SAMPLE_LEAF = (1 << 21, 1 << 16, 1 << 12), 4
# The share of the tolerance that a location may spend before it has summed anything.
SEED_SHARE = 1 / 8
# Float32 needs room in the tolerance, tiles that are compact, and few of the sampled points in need of float64.
FLOAT32_LEAST_RTOL, FLOAT32_LEAST_POINTS, REDONE_SAMPLE = 4e-6, 2048, 40
# For kernels other than the Gaussian, its bound rarely fits above so many dimensions.
FLOAT32_MOST_DIMENSIONS = 3
# Pruning pays if it leaves under this share of the pairs.
PRUNED_SHARE = 0.9
# Ties are looked for in a sample of this size, if pairs would take so many times the nanoseconds of merging a row.
TIES_SAMPLE, TIES_GAIN, TIES_ROW = 2048, 2, 12
# Nanoseconds for a sweep: sorting a number; a point, for each power; and a location, for each pair of powers.
SWEEP_SORT, SWEEP_POINT, SWEEP_LOCATION = 7.0, 1.8, 0.45

# A gradient of more pairs is worked out an axis at a time, so that lattices can serve it.
LEAST_SLOPE_LATTICE = 2e7
# Nanoseconds for masses in boxes: a pair on one axis; and starting a table, and each of its points, nodes and corners.
MASS_PAIR, MASS_TABLE, MASS_ROW = 0.15, 5e6, 60
# A table of masses has at most so many nodes, and one more for each point.
MASS_NODES = 3e6
# For fewer boxes, sorting the points does not pay.
MASS_LEAST_SORTED = 100
# Wide balloons are summed over at most so many nodes for each point, if that spares so many pairs and more for each.
COARSE_NODES, COARSE_PAIRS, COARSE_ROW = 4, 3e7, 200
# A selector with at least so many points sums over nodes, if there are at most so many for each point.
SELECTOR_POINTS, SELECTOR_NODES = 10_000, 0.25
# Nanoseconds for a class of widths: to start, for a pair, and by dimension for a point.
CLASS_START, CLASS_PAIR, CLASS_ROW = 3e6, 0.1, {1: 40, 2: 60, 3: 150}
# A kernel matters out to so many of its rung's widths. A class may have so many nodes, and COARSE_NODES a point.
CLASS_REACH, CLASS_NODES = 6.5, 1e6
# Nodes resolve densities so many times under the widest kernel's peak.
CLASS_DEPTH = 10

# A job is tiny up to so many pairs, times the entries of its whitening's matrix.
TINY_WORK = 150_000
# Groups are one job if they have up to so many rows, pairs and dimensions. The last sizes their batches.
GROUP_ROWS, GROUP_PAIRS, GROUP_DIMENSIONS, GROUP_BATCH = 20_000, 1 << 23, 16, 1 << 22
# So many other groups of one width are the columns of one request.
GROUP_COLUMNS = 64

# Dask partitions are joined for a lattice until a task has so many rows, or there are only so many tasks.
TASK_ROWS, LEAST_TASKS = 1 << 22, 8

# A lattice may take the lesser of these: so many bytes, and so many more for each point and location.
LATTICE_BYTES = (200e6, 200), (650e6, 16)
# If a lattice over all the points would have over so many nodes, this many smaller windows are tried too.
SMALL_LATTICE, WINDOWS, LARGEST_LATTICE = 3e5, 20, 6e7
# About how many nodes fit a cache.
CACHED_NODES = 3e6
# Points that are spread, and numbers that are sorted, between two looks for Ctrl-C.
SPREAD_ROWS = SORT_ROWS = 1 << 22
# A grid with a longer axis is read like scattered locations. Fewer locations are not searched for a grid.
LONGEST_AXIS, LEAST_MESHGRID = 1 << 14, 1 << 12
# The share of locations beyond a distance from the points falls by e over so many bandwidths.
TAIL_LENGTH = 4.0
# How much farther from the points a grid reaches than a sample of its nodes does.
CORNER = 1.2
# A job stops making lattices after so many, or when one certifies under this share of its locations.
MOST_LATTICES, LEAST_CERTIFIED = 12, 0.03
# A job's `slope_margin` at first, and once its lattices have stalled, as they do among points that are nearly flat.
SLOPE_MARGINS = 30, 3000
# A later lattice must promise to take under this share of the pairs' time, since its gain is less sure.
LATER_GAIN = 0.7
# So must crowded and lone points that are summed apart.
DIVIDED_GAIN = 0.9
# Up to so many points, their cells are kept instead of being found twice.
KEPT_CELLS = 1 << 27
# Point sets of this size are culled between stages, on so many cells an axis, if at most this share of them stays.
LEAST_CULLED, CULLING_CELLS, CULLED_SHARE = 20_000, {1: 192, 2: 96, 3: 52}, 0.8
# The nanoseconds that culling takes the host for each cell, and each cell in line with it.
CULLING_TERM = 0.5


class ChannelRates(NamedTuple):
    """As `Rates`, for many columns of weights."""

    column: float  # the fixed cost of a column that is summed alone
    redo: float  # the same for one that is redone at a few locations...
    redone: float  # ...and each of those
    entry: float  # one weight into a channel
    value: float  # one result out of a channel
    node: float  # making, reading or writing one node of one channel
    tap: float  # one multiplication in a band or a stencil
    term: float  # the kernel's value for a pair, for each of d + 8
    product: float  # that value times a weight
    run: float  # a channel's start on a tile, for one location
    group: float  # how many locations keep a core busy


CPU_CHANNELS = ChannelRates(
    column=1.5e5,
    redo=1e6,
    redone=600,
    entry=1.5,
    value=3,
    node=0.4,
    tap=0.025,
    term=0.035,
    product=0.025,
    run=0.1,
    group=64,
)
GPU_CHANNELS = ChannelRates(
    column=5e5, redo=2e6, redone=600, entry=3, value=5, node=1.5, tap=0.15, term=0.08, product=0.15, run=0.5, group=64
)
CHANNEL_FLOAT64_SHARES = {"tap": 0.25, "term": 0.5, "product": 0.15}
# One array of a block of columns holds at most so many weights, nodes or sums. A sparse weight counts as several.
BLOCK_ENTRIES, SPARSE_COST = 1 << 24, 4
# The most channels that share a lattice, and pairs. A lattice too large for that many is so many times as slow.
LATTICE_WIDTH, PAIR_WIDTH, NARROW_COST = 32, 512, 1.5
# Sharing must promise to take under this share of the time of single columns, since its gain is less sure.
SHARED_GAIN = 0.8
# Sharing a job that is long enough to be planned from samples takes at least so many latencies.
SHARED_LATENCIES = 20
# An estimator keeps up to so many columns apart, if they hold at most so many weights for each point.
KEPT_COLUMNS, KEPT_WEIGHTS = 16, 2
# Threads that survey dense columns on a GPU.
SURVEY_THREADS = 1 << 14
# A shared lattice certifies values at least so many bandwidths from the points. Beyond, pairs visit so many tiles.
SHARED_DISTANCE, TAIL_TILES = 3.5, 60
# Columns share pairs if a location has at most so many images. Those serve sums down to so many halvings under
# all of a column's weight at a peak.
SHARED_IMAGES, PAIR_DEPTH = 64, 48
# A column is summed anew if over this share of its values fail. If over that share of a block is, sharing pauses.
MOST_REDONE, MOST_ALONE = 0.3, 0.75
# With so few blocks, a failed one costs enough to look at some columns first, unless a lattice certifies that far.
FEW_BLOCKS, SHARED_FAR = 8, 39
