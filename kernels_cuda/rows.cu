// Kernels that pass once over rows of points or results. Those that reduce leave one record for each warp.
#include "totals.cuh"

// `out` is (chunks, d, 3): the minimum, the maximum, and zero unless a value is not finite.
KERNEL kde_box(const double* x, i64 n, i64 d, i64 chunks, double* out) {
  const i64 warp = warp_index();
  if (warp >= chunks * d) return;
  double low = INFINITE, high = -INFINITE, poison = 0;
#pragma unroll 8
  for (i64 row = warp / d * WARP + lane_index(); row < n; row += chunks * WARP) {
    const double value = x[row * d + warp % d];
    low = fmin(low, value), high = fmax(high, value), poison += value * 0;
  }
  low = warp_min(low), high = warp_max(high), poison = warp_sum(poison);
  if (lane_index() == 0) out[3 * warp] = low, out[3 * warp + 1] = high, out[3 * warp + 2] = poison;
}

KERNEL kde_select(const double* x, const double* w, i64 n, i64 d, i64 which, int* rows, int* count) {
  const i64 row = thread_index();
  bool wanted = false;
  if (row < n) {
    const double weight = w ? w[row] : 1;
    bool good = is_finite(weight);
    for (i64 k = 0; k < d; k++) good &= is_finite(x[row * d + k]);
    wanted = which == BAD ? !good : good && weight * which > 0;
  }
  append(wanted, (int)row, rows, count);
}

// `out` is (chunks, 3): the sum, its remainder, and the sum of squares.
KERNEL kde_weight_sums(const double* w, i64 n, double scale, i64 chunks, double* out) {
  const i64 warp = warp_index();
  if (warp >= chunks) return;
  double total = 0, remainder = 0, squares = 0;
  for (i64 row = thread_index(); row < n; row += chunks * WARP) {
    const double weight = w[row] * scale;
    remainder += add_exactly(total, weight);
    squares += weight * weight;
  }
  for (int step = WARP / 2; step; step /= 2) {
    remainder += __shfl_xor_sync(ALL_LANES, remainder, step);
    remainder += add_exactly(total, __shfl_xor_sync(ALL_LANES, total, step));
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) out[3 * warp] = total, out[3 * warp + 1] = remainder, out[3 * warp + 2] = squares;
}

// `out` is (chunks, d + 1, d + 1), zeroed. A warp sums one block of 4 x 4 in the lower triangle.
// `whitening` holds the centre and then the scale.
KERNEL kde_outer_sums(const double* x, const double* w, i64 n, i64 d, const double* whitening, double weight_scale,
                   i64 chunks, double* out) {
  const i64 blocks = d / 4 + 1, warp = warp_index(), chunk = warp / (blocks * blocks);
  const i64 top = warp / blocks % blocks * 4, left = warp % blocks * 4;
  if (chunk >= chunks || left > top) return;
  double sums[4][4] = {};
  for (i64 row = chunk * WARP + lane_index(); row < n; row += chunks * WARP) {
    const auto u = [&](i64 k) { return k < d ? (x[row * d + k] - whitening[k]) * whitening[d + k] : 1.0; };
    const double weight = w ? w[row] * weight_scale : 1;
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
      for (int j = 0; j < 4; j++) sums[i][j] += weight * u(top + i) * u(left + j);
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const double sum = warp_sum(sums[i][j]);
      if (lane_index() == 0 && top + i <= d && left + j <= top + i)
        out[(chunk * (d + 1) + top + i) * (d + 1) + left + j] = sum;
    }
}

// `state` has `rows` rows a part. Its moments from row `first` on are mixed by `mix`, or else its sum is added.
KERNEL kde_merge(const double* state, i64 parts, i64 rows, i64 m, i64 first, double factor, const double* mix,
                 i64 mixed, const int* order, double* sums, double* shifts) {
  const i64 target = thread_index();
  if (target >= m) return;
  const i64 row = order ? order[target] : target;
  Total total = {sums[row], 0, shifts[row]};
  for (i64 part = 0; part < parts; part++) {
    const double* column = state + rows * part * m + target;
    double value = mixed ? 0 : factor * column[SUM * m];
    for (i64 k = 0; k < mixed; k++) value += mix[k] * (column[(first + 2 * k) * m] + column[(first + 2 * k + 1) * m]);
    total.add(value, column[SHIFT * m]);
  }
  sums[row] = total.sum + total.remainder, shifts[row] = total.shift;
}

KERNEL kde_finish(double* sums, const double* shifts, i64 m, const double* x, i64 d, double log2_scale, double least,
                  i64 take_log) {
  const i64 row = thread_index();
  if (row >= m) return;
  double value = sums[row];
  for (i64 k = 0; x && k < d; k++) {
    const double coordinate = x[row * d + k];
    if (coordinate != coordinate) value = coordinate;
    if (fabs(coordinate) == INFINITE && value == value) value = 0;
  }
  if (take_log) {
    value = log(value) + (log2_scale - shifts[row]) * LN2;
  } else if (value != 0) {
    // Applied twice, because the whole factor may overflow where the density does not.
    const double root = exp2((log2_scale - shifts[row]) / 2);
    value = value * root * root;
    if (fabs(value) < least) value = 0;
  }
  sums[row] = value;
}
