// Grows a k-d tree over whitened tiles `z`, several levels at a time. A block is one warp, and splits RUN rows.
#include "common.cuh"

// Rows that judge which axis of a node is the widest.
#define JUDGES 32

INLINE int widest_axis(const double* z, i64 d, const int* rows, int count) {
  double widest = -INFINITE;
  int axis = 0;
  for (int k = lane_index(); k < d; k += WARP) {
    double sum = 0, squares = 0;
#pragma unroll 8
    for (int judge = 0; judge < JUDGES; judge++) {
      const double gap = z[tiled(rows[judge * count / JUDGES], d, k)] - z[tiled(rows[0], d, k)];
      const double bounded = fmin(fmax(gap, -1e150), 1e150);
      sum += bounded, squares += bounded * bounded;
    }
    if (squares - sum * sum / JUDGES > widest) widest = squares - sum * sum / JUDGES, axis = k;
  }
  return __shfl_sync(ALL_LANES, axis, __ffs(__ballot_sync(ALL_LANES, widest == warp_max(widest))) - 1);
}

// Halves `count` rows at the median of their widest axis, and so on down to `leaf` rows. It may keep the tree.
INLINE void split(const double* z, i64 d, int* rows, int count, int leaf, int* axes, double* cuts) {
  __shared__ double keys[RUN];
  const int lane = lane_index();
  __syncwarp();
  for (int size = RUN; size > leaf; size /= 2) {
    if (count <= size / 2) continue;
    for (int start = 0; start < RUN; start += size) {
      const int axis = start < count ? widest_axis(z, d, rows + start, min(count - start, size)) : 0;
      for (int i = start + lane; i < start + size; i += WARP)
        keys[i] = i < count ? z[tiled(rows[i], d, axis)] : INFINITE;
      if (axes && lane == 0) axes[(RUN + start) / size] = axis;
    }
    // A bitonic sort of each node.
    for (int merged = 2; merged <= size; merged *= 2) {
      for (int gap = merged / 2; gap; gap /= 2) {
        __syncwarp();
#pragma unroll 8
        for (int pair = lane; pair < RUN / 2; pair += WARP) {
          const int i = (pair & -gap) + pair, j = gap == merged / 2 ? i ^ (merged - 1) : i + gap;
          const double a = keys[i], b = keys[j];
          if (!(b < a)) continue;
          const int row = rows[i];
          keys[i] = b, keys[j] = a, rows[i] = rows[j], rows[j] = row;
        }
      }
    }
    __syncwarp();
    for (int i = size / 2 + lane * size; cuts && i < RUN; i += WARP * size) cuts[(RUN + i) / size] = keys[i];
    __syncwarp();
  }
}

// Each node gets a tree of `leaves` from a sample of its rows, which are those of `order` between its `bounds`.
// Without those, there is only the root.
KERNEL kde_grow(const double* z, i64 n, i64 d, const int* order, const i64* bounds, i64 nodes, i64 leaves, int* axes,
                double* cuts) {
  __shared__ int rows[RUN];
  const i64 node = warp_index();
  if (node >= nodes) return;
  const i64 first = bounds ? bounds[node] : 0, count = bounds ? bounds[node + 1] - first : n;
  if (!count) return;
  for (int i = lane_index(); i < RUN; i += WARP) {
    // One row from each equal stretch, at a place that follows no period in the data.
    const i64 place = first + ((i64)i * RUN + i * i * 633 % RUN) * count / (RUN * RUN);
    rows[i] = order ? order[place] : (int)place;
  }
  split(z, d, rows, RUN, RUN / (int)leaves, axes + node * leaves, cuts + node * leaves);
}

// Takes each row from its node down to a leaf of that node's tree.
KERNEL kde_descend(const double* z, i64 n, i64 d, const int* axes, const double* cuts, i64 leaves, int* nodes) {
  const i64 row = thread_index();
  if (row >= n) return;
  const i64 tree = nodes[row] * leaves;
  i64 node = 1;
  while (node < leaves) node = 2 * node + (z[tiled(row, d, axes[tree + node])] >= cuts[tree + node]);
  nodes[row] = (int)(tree + node - leaves);
}

// The last levels: each RUN of the `given` order, or of the rows as they come, is split down to tiles.
KERNEL kde_split_runs(const double* z, i64 n, i64 d, const int* given, int* order) {
  __shared__ int rows[RUN];
  const i64 first = warp_index() * RUN;
  if (first >= n) return;
  const int count = (int)min(n - first, (i64)RUN);
  for (int i = lane_index(); i < count; i += WARP) rows[i] = given ? given[first + i] : (int)(first + i);
  split(z, d, rows, count, TILE, 0, 0);
  for (int i = lane_index(); i < count; i += WARP) order[first + i] = rows[i];
}
