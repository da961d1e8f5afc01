// The product method on tensor cores: a filter in float16, and sums from three int8 digits.
// gpukde/backend/products.py defines the records that the arguments come from.
#include "products.cuh"

// Raw rows, in one type or the other.
struct Rows {
  const float* narrow;
  const double* wide;

  INLINE double operator[](i64 index) const { return narrow ? to_double(narrow[index]) : wide[index]; }
};

// Rounds to float16, with zero for a subnormal, and returns its bits.
INLINE int round_to_half(double& value) {
  const int bits = fabs(value) < 0x1p-14 ? 0 : (__float_as_int(to_float(value)) + 0x1000) & ~0x1fff;
  value = to_double(__int_as_float(bits));
  return bits ? (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13 : 0;
}

// A warp for each of the `size` packed rows, of which `count` are real. One digit is a half, and three are bytes.
KERNEL kde_pack_rows(const float* narrow, const double* wide, const int* rows, i64 count, i64 size, i64 d,
                     const double* axes, i64 steps, i64 digits, int* words, float* row_steps, double* measures) {
  const i64 place = warp_index(), lane = lane_index();
  if (place >= size) return;
  const Rows x{narrow, wide};
  const i64 start = place < count ? (rows ? rows[place] : place) * d : 0;
  const auto whitened = [&](i64 k) { return place < count && k < d ? (x[start + k] - axes[d + k]) * axes[k] : 0.0; };
  double square = 0, peak = 0, lost = 0, arithmetic = 0;
  for (i64 k = lane; k < d; k += WARP) {
    const double z = whitened(k);
    square = fma(z, z, square), peak = fmax(peak, fabs(z));
  }
  square = warp_sum(square), peak = warp_max(peak);
  const bool tame = square < WILD;
  const float step = tame ? to_float(fmax(peak / (digits == 1 ? 1024 : 127), 1e-15)) : 1;
  const double unit = to_double(step), inverse = 1 / unit;
  const int each = digits == 1 ? 2 : 4;
  for (i64 word = lane; word < 8 * steps; word += WARP) {
    unsigned packed[3] = {};
    for (int i = 0; i < each; i++) {
      const double z = tame ? whitened(word * each + i) : 0;
      double value = z * inverse;
      if (digits == 1) {
        packed[0] |= (unsigned)round_to_half(value) << 16 * i;
        // An instruction is seen to lose under 20 roundings of its largest sum for every 8 axes. Nothing promises
        // that, so four times as much is allowed.
        arithmetic += (160 * steps + 2) * 0x1p-24 * value * value;
      } else {
        const int whole = (int)rint(value * 65536), low = (signed char)whole, rest = (whole - low) / 256;
        const int middle = (signed char)rest, high = (rest - middle) / 256;
        packed[0] |= (high & 255u) << 8 * i, packed[1] |= (middle & 255u) << 8 * i, packed[2] |= (low & 255u) << 8 * i;
        // The three smallest products of digits are left out, and the others are put together in float32.
        const double second = middle / 256.0, third = low / 65536.0;
        const double all = fabs(1.0 * high) + fabs(second) + fabs(third);
        arithmetic += second * second / 256 + 257 * third * third + 4 * 0x1p-24 * all * all;
        value = whole / 65536.0;
      }
      lost += (z - value * unit) * (z - value * unit);
    }
    EACH(digit, 3) {
      if (digit < digits) words[word_index(place, word, steps, digit, digits, rows != nullptr)] = (int)packed[digit];
    }
  }
  lost = warp_sum(lost), arithmetic = warp_sum(arithmetic) * unit * unit;
  if (lane) return;
  row_steps[place] = step;
  measures[place] = square, measures[size + place] = lost, measures[2 * size + place] = arithmetic;
}

// A warp takes `side` targets and, `side` at a time, every other such tile in a strip of STRIP sources. The four warps
// of a block form a square, so that each load serves two of them. Neighbouring blocks have the same targets.
struct Strip {
  i64 target, first, last;

  INLINE Strip(int side, i64 start, i64 stop) {
    const unsigned strips = (unsigned)((stop - start + STRIP - 1) / STRIP), warp = threadIdx.x / WARP;
    const i64 begin = start + (i64)(blockIdx.x % strips) * STRIP;
    target = (2 * (i64)(blockIdx.x / strips) + warp / 2) * side;
    first = begin + warp % 2 * side, last = min(begin + STRIP, stop);
  }
};

INLINE const Fragment* fragments(const int* words, i64 row, i64 steps, i64 digits) {
  return (const Fragment*)words + row / 16 * steps * digits * WARP + lane_index();
}

// Adds the sources `start` to `stop` to the first part of the state.
KERNEL kde_sum_products(const int* words, const float* row_steps, const float* biases, const float* doubts,
                        const int* rows, i64 n, i64 start, i64 stop, const int* own_words, const float* own_steps,
                        const float* own, i64 m, i64 steps, double* state) {
  const Strip strip(32, start, stop);
  if (strip.target >= m) return;
  const int lane = lane_index(), stride = (int)steps * 3 * WARP;
  double totals[2][2] = {};
  float slacks[2][2] = {};
  for (i64 source = strip.first; source < strip.last; source += 64) {
    const Fragment *y = fragments(own_words, strip.target, steps, 3), *z = fragments(words, source, steps, 3);
    int sums[2][2][3][8] = {};
    for (int step = 0; step < (int)steps; step++, y += 3 * WARP, z += 3 * WARP) {
      Fragment a[2][3], b[2][3];
      EACH(i, 2) EACH(p, 3) a[i][p] = y[i * stride + p * WARP], b[i][p] = z[i * stride + p * WARP];
      EACH(p, 3) EACH(q, 3 - p) EACH(i, 2) EACH(j, 2) multiply(sums[i][j][p + q], a[i][p], b[j][q]);
    }
    EACH(i, 2) EACH(h, 2) {
      const i64 target = strip.target + 16 * i + target_of(lane, h);
      const float doubled = 2 * own_steps[target];
      float subtotal = 0;
      EACH(j, 2) EACH(c, 4) {
        const i64 at = source + 16 * j + source_of(lane, c);
        const int k = sum_of(h, c);
        const float lower = fmaf((float)sums[i][j][2][k], 0x1p-8f, (float)sums[i][j][1][k]);
        const float product = fmaf(lower, 0x1p-8f, (float)sums[i][j][0][k]) * doubled;
        float term = fast_exp2(fmaf(product, row_steps[at], biases[at]));
        if (own && at < n && own[target] == (float)rows[at]) term = 0;
        subtotal += term, slacks[i][h] = fmaf(term, doubts[at], slacks[i][h]);
      }
      totals[i][h] += subtotal;
    }
  }
  EACH(i, 2) EACH(h, 2) {
    const i64 target = strip.target + 16 * i + target_of(lane, h);
    double total = totals[i][h], slack = slacks[i][h];
    EACH(k, 2) total += __shfl_xor_sync(ALL_LANES, total, 1 << k), slack += __shfl_xor_sync(ALL_LANES, slack, 1 << k);
    if (lane % 4 == 0 && target < m)
      atomicAdd(state + SUM * m + target, total), atomicAdd(state + SLACK * m + target, slack);
  }
}

// What a product plus its bias must pass to matter to each of the `size` packed targets, rounded down.
KERNEL kde_find_limits(const double* state, i64 parts, i64 m, i64 size, const double* offsets, float* limits) {
  const i64 target = thread_index();
  if (target >= size) return;
  limits[target] = (float)INFINITE;
  if (target >= m) return;
  double limit = -INFINITE;
  for (i64 part = 0; part < parts; part++) limit = fmax(limit, state[(part * STATE_ROWS + SLACK) * m + target]);
  limit += offsets[target];
  limit -= (fabs(limit) + 1) * 0x1p-22;
  limits[target] = limit < -1e38 ? (float)-INFINITE : to_float(limit);
}

// `marks` has a row of bits for each target: one for each of the sources `start` to `stop`, which is set if it passes.
// Within 64 sources, they come lane by lane.
INLINE i64 marked_source(i64 bit) { return bit / 64 * 64 + bit % 16 / 4 * 16 + source_of(bit % 64 / 16, bit % 4); }

KERNEL kde_mark(const int* words, const float* row_steps, const float* biases, i64 start, i64 stop,
                const int* own_words, const float* own_steps, const float* limits, i64 m, i64 steps, int* marks) {
  const Strip strip(64, start, stop);
  if (strip.target >= m) return;
  const int lane = lane_index(), stride = (int)steps * WARP;
  for (i64 source = strip.first; source < strip.last; source += 128) {
    const Fragment *y = fragments(own_words, strip.target, steps, 1), *z = fragments(words, source, steps, 1);
    float sums[4][4][8] = {};
    for (int step = 0; step < (int)steps; step++, y += WARP, z += WARP) {
      Fragment a[4], b[4];
      EACH(i, 4) a[i] = y[i * stride], b[i] = z[i * stride];
      EACH(i, 4) EACH(j, 4) multiply(sums[i][j], a[i], b[j]);
    }
    float scales[4][4], offsets[4][4];
    EACH(j, 4) EACH(c, 4) {
      const i64 at = source + 16 * j + source_of(lane, c);
      scales[j][c] = row_steps[at], offsets[j][c] = biases[at];
    }
    EACH(i, 4) EACH(h, 2) {
      const i64 target = strip.target + 16 * i + target_of(lane, h);
      const float doubled = 2 * own_steps[target], limit = limits[target];
      unsigned bits = 0;
      EACH(j, 4) EACH(c, 4) {
        if (limit < fmaf(sums[i][j][sum_of(h, c)] * doubled, scales[j][c], offsets[j][c])) bits |= 1u << (4 * j + c);
      }
      bits |= __shfl_xor_sync(ALL_LANES, bits, 1) << 16;
      if (lane % 2 == 0 && target < m)
        marks[(target * (stop - start) + source - start) / 32 + lane % 4 / 2] = (int)bits;
    }
  }
}

// Scaled differences between rows and one target, on `width` axes.
struct Gaps {
  Rows x;
  const double *y, *axes;
  int width;

  INLINE double operator()(i64 row, int k) const { return (x[row * width + k] - y[k]) * axes[k]; }
  INLINE double widest(int k) const {
    return fmax(fabs(axes[width + k] - y[k]), fabs(axes[2 * width + k] - y[k])) * axes[k];
  }
};

// One target's sums, which the lanes of a warp work out together. Each lane has its own axes and features.
struct Refiner {
  Gaps gap, feature;
  double* moments;
  int order;
  double sum, remainder, shift, home;

  // Four sources at once share the loads of the target.
  INLINE void add(const int (&rows)[4], const double (&log2_weights)[4]) {
    double terms[4] = {}, top = -INFINITE;
    const int width = order ? feature.width : 0;
    // Runs of axes keep a distance to the rounding that is promised.
    for (int start = 0; start < gap.width; start += 64 * WARP) {
      double run[4] = {};
      for (int k = start + lane_index(); k < min(start + 64 * WARP, gap.width); k += WARP)
        EACH(i, 4) run[i] = fma(gap(rows[i], k), gap(rows[i], k), run[i]);
      EACH(i, 4) terms[i] += run[i];
    }
    EACH(i, 4) terms[i] = log2_weights[i] - warp_sum(terms[i]), top = fmax(top, terms[i]);
    if (top == -INFINITE) return;
    if (sum == 0 || top + shift > HEADROOM) {
      const double lower = floor(-top), factor = exp2(fmin(lower - shift, 0.0));
      sum *= factor, remainder *= factor, shift = lower;
      EACH(i, 4) if (terms[i] == top) home = rows[i];
      for (int k = lane_index(); k < width; k += WARP) moments[k] *= factor, moments[width + k] *= factor;
    }
    EACH(i, 4) terms[i] = terms[i] + shift > -1015 ? fast_exp2(terms[i] + shift) : 0;
    remainder += add_exactly(sum, terms[0] + terms[1] + terms[2] + terms[3]);
    for (int k = lane_index(); k < width; k += WARP) {
      double first = 0, second = 0;
      EACH(i, 4) if (terms[i] > 0) {
        const double own = feature(rows[i], k), moment = own * terms[i];
        first += moment, second += order == 1 ? fabs(moment) : moment * own;
      }
      moments[k] += first, moments[width + k] += second;
    }
  }

  // The least of the sum and of the moments' sizes, each over the largest feature that it can have.
  INLINE double least_output() const {
    double least = sum;
    for (int k = lane_index(); order == 1 && k < feature.width; k += WARP)
      least = fmin(least, (moments[feature.width + k] + LEAST_SLOPE) / feature.widest(k));
    return warp_min(least);
  }
};

// Sums the marked pairs in float64, with a warp for each part of each target's `width` words.
KERNEL kde_refine(const int* marks, i64 width, i64 start, const float* narrow, const double* wide, const int* rows,
                  const double* log2_weights, const double* y, const float* own, i64 m, i64 d, const double* scales,
                  double bits, i64 order, const float* narrow_values, const double* values, const double* origins,
                  const double* axes, i64 k, i64 parts, double* state, double* moments) {
  const i64 part = warp_index() / m, target = warp_index() % m, last = width * (part + 1) / parts;
  if (part >= parts) return;
  state += part * STATE_ROWS * m + target;
  Refiner sums{{{narrow, wide}, y + target * d, scales, (int)d},
               {{narrow_values, values}, origins + target * k, axes, (int)k},
               order ? moments + warp_index() * 2 * k : nullptr,
               (int)order,
               state[SUM * m],
               state[REMAINDER * m],
               state[SHIFT * m],
               state[HOME * m]};
  const int skipped = own ? (int)own[target] : -1;
  int waiting[4] = {}, count = 0;
  double weights[4] = {-INFINITE, -INFINITE, -INFINITE, -INFINITE};
  for (i64 first = width * part / parts; first < last; first += WARP) {
    const unsigned mine = first + lane_index() < last ? (unsigned)marks[target * width + first + lane_index()] : 0;
    for (unsigned lanes = __ballot_sync(ALL_LANES, mine != 0); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      for (unsigned word = __shfl_sync(ALL_LANES, mine, lane); word; word &= word - 1) {
        const i64 place = start + marked_source(32 * (first + lane) + __ffs(word) - 1);
        if (rows[place] == skipped) continue;
        // They move along, because an index that varies would take them out of the registers.
        EACH(i, 3) waiting[3 - i] = waiting[2 - i], weights[3 - i] = weights[2 - i];
        waiting[0] = rows[place], weights[0] = log2_weights[place];
        if (++count % 4 == 0) sums.add(waiting, weights);
      }
    }
  }
  if (count == 0) return;
  EACH(i, 4) if (i >= count % 4) weights[i] = -INFINITE;
  if (count % 4) sums.add(waiting, weights);
  const double least = sums.least_output();
  if (lane_index() || sums.sum == 0) return;
  state[SUM * m] = sums.sum, state[REMAINDER * m] = sums.remainder;
  state[SHIFT * m] = sums.shift, state[HOME * m] = sums.home;
  state[SLACK * m] = fmax(state[SLACK * m], log2(least) - sums.shift - bits);
}
