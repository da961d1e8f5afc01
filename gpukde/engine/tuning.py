"""Every constant that affects speed or memory alone. None of them changes what is promised."""

# A piece of points has at most so many rows, and numbers; a batch of locations likewise.
PIECE_ROWS, PIECE_NUMBERS = 1 << 24, 1 << 27
BATCH_ROWS, BATCH_NUMBERS = 1 << 22, 1 << 25
# A GPU with fewer bytes than this to spare is out of memory.
LEAST_ROOM = 1 << 16

# Rows in the sample that a k-d tree is built from, and how many of them share a leaf.
COARSE_SAMPLE, FINE_SAMPLE, WHOLE_SAMPLE = 1 << 12, 1 << 16, 1 << 21
SAMPLE_LEAF = 4

# The share of the tolerance that a location may spend before it has summed anything.
SEED_SHARE = 1 / 8

# Float32 needs room in the tolerance, and tiles that are compact or few enough to redo.
FLOAT32_LEAST_RTOL = 4e-6
FLOAT32_LEAST_POINTS = 2048

# Up to these, packing for the fast loop costs more than it saves.
CAREFUL_POINTS, CAREFUL_LOCATIONS, CAREFUL_PAIRS = 256, 48, 1 << 19

# Seconds that a GPU takes to start, and for the launches of any one job; bytes a second to and from it.
GPU_START, GPU_LATENCY, GPU_BANDWIDTH = 2.0, 5e-4, 8e9
