// Turns columns of weights into channels, and channels' sums into columns of results.
// gpukde/backend/channels.py describes the layouts.
#include "channels.cuh"

// A thread takes one column, in every `parts`-th row.
KERNEL kde_survey_columns(const double* __restrict__ x, i64 n, i64 d, const double* __restrict__ w, i64 k,
                          const double* __restrict__ scales, i64 parts, double* tallies) {
  const i64 part = thread_index() / k, column = thread_index() % k;
  if (part >= parts) return;
  tallies += part * TALLIES * k + column;
  double own[TALLIES];
#pragma unroll
  for (int row = 0; row < TALLIES; row++) own[row] = tallies[row * k];
  for (i64 row = part; row < n; row += parts) {
    const double weight = w[row * k + column], size = fabs(weight);
    if (weight == 0) continue;
    bool good = true;
    for (i64 axis = 0; axis < d; axis++) good &= is_finite(x[row * d + axis]);
    if (!good) continue;
    if (!is_finite(weight)) {
      own[BAD_WEIGHTS] += 1;
      continue;
    }
    own[POSITIVES] += weight > 0, own[NEGATIVES] += weight < 0;
    own[LIGHTEST] = fmin(own[LIGHTEST], size), own[HEAVIEST] = fmax(own[HEAVIEST], size);
    own[WEIGHT_REMAINDER] += add_exactly(own[WEIGHT_SUM], __dmul_rn(weight, scales[column]));
    own[WEIGHT_SIZES] += size * scales[column];
  }
#pragma unroll
  for (int row = 0; row < TALLIES; row++) tallies[row * k] = own[row];
}

// A thread takes one channel of one tile, and claims room for its weights from the counter `used`.
KERNEL kde_pack_channels(const double* __restrict__ w, i64 k, const int* __restrict__ rows, i64 n,
                         const int* __restrict__ columns, const double* __restrict__ scales, i64 width, i64* masks,
                         int* offsets, double* values, int* used) {
  const i64 index = thread_index(), first = index / width * TILE, channel = index % width;
  if (first >= n) return;
  const auto weight = [&](int point) { return w[rows[first + point] * k + columns[channel]] * scales[channel]; };
  Mask mask = 0;
  for (int point = 0; point < TILE && first + point < n; point++) {
    const double value = weight(point);
    mask |= (Mask)(value > 0 && value < INFINITE) << point;
  }
  int entry = mask ? atomicAdd(used, count_bits(mask)) : 0;
  masks[index] = (i64)mask, offsets[index] = entry;
  for (; mask; mask &= mask - 1) values[entry++] = weight(lowest_bit(mask));
}

// A warp takes one location. The last of the `counts` is that of the `failures`.
KERNEL kde_finish_channels(const double* sums, i64 m, i64 width, const int* negatives, const double* factors,
                           i64 columns, double least, i64 take_log, const double* x, i64 d,
                           const unsigned char* outside, const int* rows, double* results, int* failures, int* counts) {
  const i64 index = warp_index();
  if (index >= m) return;
  const i64 row = rows ? rows[index] : index;
  // NaN or zero for a location that has that density whatever the sums.
  double fixed = outside && outside[index] ? 0 : 1;
  for (i64 k = 0; k < d; k++) {
    const double coordinate = x[index * d + k];
    if (coordinate != coordinate) fixed = coordinate;
    if (fabs(coordinate) == INFINITE && fixed == fixed) fixed = 0;
  }
  bool failed = false;
  for (i64 column = lane_index(); column < columns; column += WARP) {
    double& result = results[row * columns + column];
    if (rows && result == result) continue;
    double value = sums[index * width + column];
    if (negatives[column] >= 0) value -= sums[index * width + negatives[column]];
    if (fixed != 1) {
      value = fixed;
    } else if (value != value) {
      failed = true;
      atomicAdd(counts + column, 1);
    }
    value = take_log ? log(value) + factors[column] : value * factors[column] * factors[column];
    result = !take_log && fabs(value) < least ? 0 : value;
  }
  if (__any_sync(ALL_LANES, failed) && lane_index() == 0) failures[atomicAdd(counts + columns, 1)] = (int)row;
}
