// Puts rows in a spatial order: a counting sort by their leaf in a k-d tree, and then the tree's last levels.
#include "common.cuh"

struct Whitening {
  const double *origin, *matrix;
  i64 d, diagonal;

  INLINE double operator()(const double* row, i64 i) const {
    double z = 0;
    for (i64 j = diagonal ? i : 0; j < row_end(i, d, diagonal); j++)
      z += matrix[diagonal ? i : i * d + j] * (row[j] - origin[j]);
    return z;
  }
};

// Each leaf has `copies` counters, so that warps seldom wait for one another.
KERNEL kde_count_leaves(const double* x, i64 n, i64 d, const double* origin, const double* matrix, i64 diagonal,
                        const int* axes, const double* cuts, i64 leaves, i64 copies, int* counts, int* keys,
                        int* ranks) {
  const i64 row = thread_index();
  if (row >= n) return;
  const Whitening whiten = {origin, matrix, d, diagonal};
  i64 node = 1;
  while (node < leaves) node = 2 * node + (whiten(x + row * d, axes[node]) >= cuts[node]);
  const i64 key = (node - leaves) * copies + warp_index() % copies;
  keys[row] = (int)key;
  ranks[row] = atomicAdd(counts + key, 1);
}

// One warp turns the counts into starts. Each lane takes a stretch of them.
KERNEL kde_find_starts(int* counts, i64 size) {
  if (warp_index()) return;
  const i64 first = size * lane_index() / WARP, last = size * (lane_index() + 1) / WARP;
  int total = 0, start = 0;
#pragma unroll 8
  for (i64 key = first; key < last; key++) total += counts[key];
  for (int lane = 0; lane < WARP; lane++) {
    const int theirs = __shfl_sync(ALL_LANES, total, lane);
    start += lane < lane_index() ? theirs : 0;
  }
#pragma unroll 8
  for (i64 key = first; key < last; key++) {
    const int count = counts[key];
    counts[key] = start, start += count;
  }
}

KERNEL kde_place(const int* keys, const int* ranks, i64 n, const int* starts, int* order) {
  const i64 row = thread_index();
  if (row < n) order[starts[keys[row]] + ranks[row]] = (int)row;
}

// A block is one warp. It halves a RUN of the order at the median of its widest axis, and so on down to tiles.
KERNEL kde_split_runs(const double* x, i64 n, i64 d, const double* origin, const double* matrix, i64 diagonal,
                      int* order) {
  __shared__ int rows[RUN];
  // The upper half of an entry ranks a coordinate, and the lower half is its place before the sort.
  __shared__ unsigned entries[RUN];
  const i64 first = warp_index() * RUN;
  if (first >= n) return;
  const int count = (int)min(n - first, (i64)RUN), lane = lane_index();
  const Whitening whiten = {origin, matrix, d, diagonal};
  for (int i = lane; i < count; i += WARP) rows[i] = order[first + i];
  for (int size = RUN; size > TILE; size /= 2) {
    if (count <= size / 2) continue;
    __syncwarp();
    for (int start = 0; start < RUN; start += size) {
      const int filled = min(count - start, size);
      double low = 0, width = -1;
      i64 axis = 0;
      for (i64 k = 0; filled > 0 && k < d; k++) {
        const double z = whiten(x + rows[start + lane * filled / WARP] * d, k), least = warp_min(z);
        const double range = warp_max(z) - least;
        if (range > width) low = least, width = range, axis = k;
      }
      // The sample's range takes the middle of the ranks.
      const double scale = 0x1p14 / width;
      for (int i = start + lane; i < start + size; i += WARP) {
        const double rank = i < count ? (whiten(x + rows[i] * d, axis) - low) * scale + 0x1.8p14 : 0;
        entries[i] = (i < count ? (unsigned)fmin(fmax(rank, 0.0), 65534.0) : 65535u) << 16 | i;
      }
    }
    // A bitonic sort of each part.
    for (int merged = 2; merged <= size; merged *= 2) {
      for (int gap = merged / 2; gap; gap /= 2) {
        __syncwarp();
#pragma unroll 8
        for (int pair = lane; pair < RUN / 2; pair += WARP) {
          const int i = (pair & -gap) + pair, j = gap == merged / 2 ? i ^ (merged - 1) : i + gap;
          const unsigned a = entries[i], b = entries[j];
          if (b < a) entries[i] = b, entries[j] = a;
        }
      }
    }
    __syncwarp();
    for (int i = lane; i < count; i += WARP) entries[i] = rows[entries[i] & 65535];
    __syncwarp();
    for (int i = lane; i < count; i += WARP) rows[i] = (int)entries[i];
  }
  for (int i = lane; i < count; i += WARP) order[first + i] = rows[i];
}
