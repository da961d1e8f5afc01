// A counting sort of rows by their leaf in a k-d tree. The host turns the counts into starts.
#include "common.cuh"

// Each leaf has `copies` counters, so that warps seldom wait for one another.
KERNEL kde_count_leaves(const double* x, i64 n, i64 d, const double* origin, const double* matrix, i64 diagonal,
                        const int* axes, const double* cuts, i64 leaves, i64 copies, int* counts, int* keys,
                        int* ranks) {
  const i64 row = thread_index();
  if (row >= n) return;
  i64 node = 1;
  while (node < leaves) {
    const i64 i = axes[node];
    double z = 0;
    for (i64 j = diagonal ? i : 0; j < row_end(i, d, diagonal); j++)
      z += matrix[diagonal ? i : i * d + j] * (x[row * d + j] - origin[j]);
    node = 2 * node + (z >= cuts[node]);
  }
  const i64 key = (node - leaves) * copies + warp_index() % copies;
  keys[row] = (int)key;
  ranks[row] = atomicAdd(counts + key, 1);
}

KERNEL kde_place(const int* keys, const int* ranks, i64 n, const int* starts, int* order) {
  const i64 row = thread_index();
  if (row < n) order[starts[keys[row]] + ranks[row]] = (int)row;
}
