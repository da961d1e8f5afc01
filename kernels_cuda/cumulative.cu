// Sums kernels' masses in boxes. gpukde/backend/pairs.py describes the arguments, and
// gpukde/backend/cpu/cumulative.py is the twin of this file.
#include "common.cuh"

// The signed mass from a kernel's centre to `u` times its reach, by Clenshaw's sum.
INLINE double mass(const double* series, i64 length, double u) {
  if (!(fabs(u) < 1)) return u < 0 ? -0.5 : 0.5;
  const double twice = 4 * fabs(u) - 2;
  double value = 0, before = 0;
  for (i64 power = length - 1; power > 0; power--) {
    const double next = value * twice + (series[power] - before);
    before = value, value = next;
  }
  value = value * twice / 2 + (series[0] - before);
  return u < 0 ? -value : value;
}

// A warp sums one part of the tiles for one row of `edges`, which has `count` of them. `sums` is (parts, m).
KERNEL kde_cumulate(const double* columns, const double* extents, i64 tiles, i64 d, const double* edges, i64 m,
                    i64 count, const double* layout, const double* series, i64 length, i64 parts, double* sums) {
  const i64 row = warp_index() % m, part = warp_index() / m;
  if (part >= parts) return;
  edges += row * count;
  const double *axes = layout, *signs = layout + count, *scales = layout + 2 * count;
  double total = 0, remainder = 0;
  for (i64 tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++) {
    const double *extent = extents + tile * (2 * d + 1), *points = columns + tile * (d + 2) * TILE;
    for (int point = lane_index(); point < TILE; point += WARP) {
      double term = points[d * TILE + point], factor = 0;
      for (i64 edge = 0; edge < count && term != 0; edge++) {
        const i64 k = (i64)axes[edge];
        double own = edges[edge] > extent[k] ? 0.5 : -0.5;
        if (extent[k] < edges[edge] && edges[edge] < extent[d + k]) {
          const double u = (edges[edge] - points[k * TILE + point]) * scales[edge];
          own = mass(series, length, u * points[(d + 1) * TILE + point]);
        }
        factor += signs[edge] * own;
        if (edge + 1 == count || axes[edge + 1] != k) term *= factor, factor = 0;
      }
      remainder += add_exactly(total, term);
    }
  }
  total = warp_sum(total + remainder);
  if (lane_index() == 0) sums[part * m + row] = total;
}
