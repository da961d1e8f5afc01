// Packs rows into tiles. gpukde/backend/protocol.py describes the layouts. REAL is the pair loop's precision.
#include "common.cuh"

// A thread works out one coordinate of matrix (x - origin), in twice float64's precision.
KERNEL kde_whiten(const double* x, const double* w, const int* order, i64 n, i64 d, const double* origin,
                  const double* matrix, i64 diagonal, i64 weight_exponent, const double* gains, i64 rows,
                  double* exact, double* low) {
  const i64 index = thread_index(), i = index / TILE % d, position = index / TILE / d * TILE + index % TILE;
  if (position / TILE * TILE >= n) return;
  const i64 real_position = position < n ? position : n - 1, row = order ? order[real_position] : real_position;
  double total = 0, remainder = 0;
  for (i64 j = diagonal ? i : 0; j < row_end(i, d, diagonal); j++) {
    double value = x[row * d + j];
    const double error = add_exactly(value, -origin[j]), factor = matrix[diagonal ? i : i * d + j];
    const double product = __dmul_rn(value, factor);
    remainder += add_exactly(total, product) + fma(value, factor, -product) + error * factor;
  }
  remainder = add_exactly(total, remainder);
  if (!is_finite(total)) total = FAR, remainder = 0;
  exact[tiled(position, rows, i)] = total;
  if (low) low[tiled(position, d, i)] = remainder;
  if (i == 0 && rows > d) {
    int exponent = 1;
    double mantissa = w ? frexp(fabs(w[row]), &exponent) : 0.5;
    if (gains) {
      const double gain = gains[real_position];
      int carried;
      mantissa = frexp(mantissa * exp2(gain - floor(gain)), &carried);
      exponent += (int)floor(gain) + carried;
    }
    exact[tiled(position, rows, d)] = (double)(exponent - 1 - weight_exponent);
    exact[tiled(position, rows, d + 1)] = position < n ? 2 * mantissa : 0;
  }
}

// A warp describes one tile relative to its centre. Each lane has two points. `local` has `rows` rows a tile.
KERNEL kde_localise(const double* exact, const double* low, const double* scales, i64 family, i64 tiles, i64 d,
                    i64 rows, double unit, REAL* local, REAL* info, REAL* leaves) {
  const i64 tile = warp_index(), base = tile * (d + 2) * TILE + lane_index();
  if (tile >= tiles) return;
  const bool leads = lane_index() == 0;
  local += tile * rows * TILE + lane_index(), info += tile * (d + 3), leaves += tile * (2 * d + 1);
  double norms[2] = {}, centre_norm = 0;
  for (i64 k = 0; k < d; k++) {
    const double z[2] = {exact[base + k * TILE], exact[base + k * TILE + WARP]};
    const double least = warp_min(fmin(z[0], z[1])), most = warp_max(fmax(z[0], z[1]));
    const double margin = 4 * unit * fmax(fabs(least), fabs(most)), centre = (REAL)(warp_sum(z[0] + z[1]) / TILE);
    if (leads) leaves[k] = (REAL)(least - margin), leaves[d + k] = (REAL)(most + margin), info[k] = (REAL)centre;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const double offset = z[half] - centre + (low ? low[(tile * d + k) * TILE + lane_index() + half * WARP] : 0);
      local[k * TILE + half * WARP] = (REAL)(2 * offset);
      norms[half] += offset * offset;
    }
    centre_norm += centre * centre;
  }
  const double *exponents = exact + base + d * TILE, *mantissas = exponents + TILE;
  const double top = warp_max(fmax(exponents[0], exponents[WARP]));
  const double bottom = warp_min(fmin(exponents[0], exponents[WARP]));
  const double radius = sqrt(warp_max(fmax(norms[0], norms[1]))), weight = warp_sum(mantissas[0] + mantissas[WARP]);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const double exponent = exponents[half * WARP] - top, mantissa = mantissas[half * WARP];
    REAL* own = local + d * TILE + half * WARP;
    own[0] = (REAL)(rows == d + 1 ? exponent - norms[half] + log2(mantissa) : -norms[half]);
    if (rows == d + 1) continue;
    own[TILE] = (REAL)(family == DECAY ? exponent + log2(mantissa) : exponent < -124 ? 0 : exp2(exponent) * mantissa);
    own[2 * TILE] = scales ? (REAL)scales[tile * TILE + lane_index() + half * WARP] : 1;
  }
  if (!leads) return;
  info[d + RADIUS] = (REAL)(radius + 2 * unit * sqrt(centre_norm));
  info[d + TOP] = (REAL)top, info[d + SPREAD] = (REAL)(top - bottom + 1);
  leaves[2 * d] = (REAL)(top + log2(weight));
}

// Fills up to five levels of the heap of boxes, above the one that starts at node `level`. A warp takes one column of
// 32 nodes, and each step joins the neighbours among them.
KERNEL kde_widen(REAL* boxes, i64 nodes, i64 d, i64 level) {
  const i64 width = 2 * d + 1, column = warp_index() % width, index = warp_index() / width * WARP + lane_index();
  if (index - lane_index() >= level) return;
  double value = column < d ? INFINITE : -INFINITE;
  if (index < level && level + index < nodes) value = boxes[(level + index) * width + column];
  for (int step = 1; step < WARP && step < level; step *= 2) {
    const double other = __shfl_xor_sync(ALL_LANES, value, step), most = fmax(value, other), least = fmin(value, other);
    value = column < d ? least : column < 2 * d || least == -INFINITE ? most : most + log2(1 + exp2(least - most));
    if (index < level && index % (2 * step) == 0) boxes[(level + index) / (2 * step) * width + column] = (REAL)value;
  }
}

// Splits targets into a high and a low REAL, so that the pair loop needs no float64. `split` has 2 d rows a tile.
KERNEL kde_split(const double* exact, const double* low, i64 tiles, i64 d, REAL* split) {
  const i64 index = thread_index(), tile = index / TILE / d;
  if (tile >= tiles) return;
  const REAL high = (REAL)exact[index];
  split[index + tile * d * TILE] = high;
  split[index + (tile + 1) * d * TILE] = (REAL)(exact[index] - high + (low ? low[index] : 0));
}
