// Sums a compact kernel strip by strip, with the rim in REAL. gpukde/backend/strips.py defines the records, and
// gpukde/backend/cpu/strip*.py hold their twins. Lengths are in the kernel's radii.
#include "mesh.cuh"

// In blocks, and within the mesh.
INLINE double position_of(const double* x, const double* mesh, i64 d, i64 axis) {
  return fmin(fmax(place(x, mesh, d, axis), 0.0), mesh_size(mesh, d, axis) - 0x1p-20);
}

KERNEL kde_strip_keys(const double* x, i64 n, i64 d, const double* mesh, const int* blocks, i64 fineness, i64 winding,
                      int* keys) {
  const i64 row = thread_index();
  if (row >= n) return;
  const int* block = blocks + 2 * cell_of(x + row * d, mesh, d);
  int key = 0;
  for (int axis = 0; axis < d; axis++) {
    const double position = position_of(x + row * d, mesh, d, axis);
    const int count = block[1] * (axis == d - 1 ? (int)fineness : 1);
    const int index = min((int)((position - floor(position)) * count), count - 1);
    key = key * (count + (axis == d - 1)) + (key & winding ? count - 1 - index : index);
  }
  keys[row] = block[0] + key + 1;
}

KERNEL kde_strip_columns(const double* x, const double* w, i64 n, i64 d, double scale, const double* mesh,
                         const int* order, double* columns) {
  const i64 index = thread_index();
  if (index >= n) return;
  const i64 row = order[index];
  for (i64 axis = 0; axis < d; axis++) columns[axis * (n + WARP) + index] = 2 * position_of(x + row * d, mesh, d, axis);
  columns[d * (n + WARP) + index] = w ? fabs(w[row]) * scale : 1;
}

// A term's row, in a table whose rows are `degree` + 2 long.
struct Term {
  const i64* row;
  int order;

  INLINE Term(const i64* terms, i64 degree, i64 index) : row(terms + (degree + 2) * index), order((int)row[0]) {}

  // One of its factors, from the entries (0, the d `middle` ones, last).
  INLINE double factor(int index, i64 d, const double (&middle)[3], double last) const {
    const i64 entry = row[2 + index];
    return entry > d ? last : entry == 1 ? middle[0] : entry == 2 ? middle[1] : middle[2];
  }

  INLINE double product(i64 d, const double (&middle)[3], double last) const {
    double value = 1;
    for (int index = 0; index < order; index++) value *= factor(index, d, middle, last);
    return value;
  }
};

// Row `order` of Taylor's series at v.
INLINE double taylor_at(const double* taylor, i64 degree, i64 order, double v) {
  double value = 0;
  for (i64 power = degree - order; power >= 0; power--) value = fma(value, v, taylor[order * (degree + 1) + power]);
  return value;
}

// The slope of a term's function of y along a direction, by the product rule.
INLINE double term_slope(Term term, const double* taylor, i64 degree, i64 d, double v, const double (&twice)[3],
                         const double* direction) {
  double along = 0;
#pragma unroll
  for (int axis = 0; axis < 3; axis++) along += axis < d ? twice[axis] * direction[axis] : 0;
  double value = taylor_at(taylor, degree, term.order, v);
  double rise = -along * (term.order + 1) * taylor_at(taylor, degree, term.order + 1, v);
  for (int index = 0; index < term.order; index++) {
    const i64 entry = term.row[2 + index];
    const double own = term.factor(index, d, twice, -1);
    rise = fma(rise, own, value * (entry > d ? 0 : 2 * direction[entry - 1]));
    value *= own;
  }
  return rise;
}

// A thread runs along one strip for one term.
KERNEL kde_strip_moments(const double* columns, i64 length, i64 d, const int* ends, const int* strips, i64 count,
                         const i64* terms, i64 width, i64 degree, double* moments) {
  const i64 strip = thread_index() / width, term = thread_index() % width;
  if (strip >= count) return;
  double total = 0;
  for (i64 cell = strips[strip], index = ends[cell]; cell < strips[strip + 1]; cell++) {
    for (; index < ends[cell]; index++) {
      double x[3] = {}, square = 0;
#pragma unroll
      for (int axis = 0; axis < 3; axis++) {
        if (axis < d) x[axis] = columns[axis * length + index] - ((int)columns[axis * length + index] | 1);
        square = fma(x[axis], x[axis], square);
      }
      total += columns[d * length + index] * Term(terms, degree, term).product(d, x, square);
    }
    moments[cell * width + term] = total;
  }
}

INLINE int clip(double value, int most) { return (int)fmin(fmax(value, 0.0), (double)most); }

// The least and the largest squared gap between a box and some strips or blocks, over the axes that are added.
struct Gaps {
  double near = 0, far = 0;

  INLINE void add(double low, double high, int index, double pitch) {
    const double least = fmax(fmax(index * pitch - high, low - (index + 1) * pitch), 0.0);
    const double most = fmax((index + 1) * pitch - low, high - index * pitch);
    near += least * least, far += most * most;
  }
};

// A lane's sum over the sources near the rim. With a direction, also that of the terms times their gaps along it, and
// of the sizes of those.
struct Rim {
  static constexpr REAL UNIT = sizeof(REAL) == 4 ? 0x1p-24 : 0x1p-53;
  const double* columns;
  i64 length;
  // The kernel is a power times a series of so many `coefficients`. The errors are those of the power alone.
  int d, power, coefficients;
  const REAL* series;
  REAL lightest, blur;
  const double* direction;
  REAL radius, start, twice[3], behind;
  double middle[3], total, error, slope, sizes;
  int seen;

  // Up to a warp of sources. The kernel is made wider by what rounding can do to its base, so that none is lost.
  INLINE void add(int first, int count) {
    struct Source {
      REAL x[3], base, weight, along;
    };
    __shared__ Source staged[BLOCK];
    Source *sources = staged + threadIdx.x / WARP * WARP, own = {};
    if (lane_index() < count) {
      double base = 1, along = 0;
#pragma unroll
      for (int axis = 0; axis < 3; axis++) {
        const double offset = axis < d ? columns[axis * length + first + lane_index()] - middle[axis] : 0;
        own.x[axis] = (REAL)offset, base = fma(-offset, offset, base);
        if (direction && axis < d) along = fma(offset, direction[axis], along);
      }
      own.along = (REAL)along;
      own.base = (REAL)base, own.weight = fmax((REAL)columns[d * length + first + lane_index()], lightest);
    }
    const REAL most = warp_max(fabs(own.base)), weight = warp_sum(own.weight);
    const REAL drift = UNIT * (d + 4) * (most + radius * (radius + 2 * fast_sqrt(1 + most))) + blur;
    sources[lane_index()] = own;
    __syncwarp();
    REAL sum = 0, doubtful = 0, rise = 0, size = 0;
    for (int index = 0; index < count; index++) {
      const Source source = sources[index];
      REAL base = start + (REAL)1.5 * drift + source.base;
#pragma unroll
      for (int axis = 0; axis < 3; axis++) base = fma(twice[axis], source.x[axis], base);
      base = fmax(base, (REAL)0);
      if (power == 0 && base > 0 && base <= 3 * drift) doubtful += source.weight;
      REAL height = power == 0 ? (REAL)(base > 0) : power == 1 ? base : base * base * (power == 2 ? 1 : base);
      if (coefficients > 1) {
        REAL rest = series[0];
        for (int k = 1; k < coefficients; k++) rest = fma(rest, base, series[k]);
        height *= rest;
      }
      sum = fma(height, source.weight, sum);
      if (direction) {
        const REAL term = height * source.weight * (source.along + behind);
        rise += term, size += fabs(term);
      }
    }
    if (power == 0 && coefficients > 1) doubtful += (REAL)2.6 * drift * sum;
    // Above the first power, by the Cauchy-Schwarz inequality. The roots are taken apart so as not to underflow.
    if (power && sum > 0) doubtful = (REAL)2.6 * power * drift * (power == 1 ? weight : fast_sqrt(weight) * fast_sqrt(sum));
    total += sum, error += doubtful, seen += count;
    if (direction) slope += rise, sizes += size;
    __syncwarp();
  }
};

// A warp takes 32 targets, and those of one block at a time. For each block around them, its lanes first take a strip
// each, and sort its sources into those that all the targets reach, and two ranges that some may.
KERNEL kde_sum_strips(const int* __restrict__ blocks, i64 fineness, const int* __restrict__ ends,
                      const double* __restrict__ columns, i64 length, const double* __restrict__ moments,
                      i64 has_outliers, const double* __restrict__ targets, const int* __restrict__ order, i64 m, i64 d,
                      const double* __restrict__ mesh, const i64* __restrict__ terms, i64 width, i64 degree,
                      const double* __restrict__ taylor, i64 power, const REAL* __restrict__ series, i64 coefficients,
                      double steepness, double lightest, double blur, const double* __restrict__ direction,
                      double tolerance, double* values, double* uppers) {
  const i64 target = thread_index();
  double y[3] = {};
  int home = 0;
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    if (axis < d && target < m) y[axis] = targets[axis * (m + WARP) + target];
    if (axis < d) home = home * (int)mesh_size(mesh, d, axis) + ((int)y[axis] >> 1);
  }
  const double margin = 1e-9 + 2 * blur, reach = 1 + margin;
  for (unsigned waiting = __ballot_sync(ALL_LANES, target < m); waiting;) {
    const bool active = __shfl_sync(ALL_LANES, home, __ffs(waiting) - 1) == home && target < m;
    waiting &= ~__ballot_sync(ALL_LANES, active);
    // A slope's terms are those of the next lower power, times a gap of at most 1.
    const int lower = (int)power - (direction != nullptr);
    Rim rim = {columns, length, (int)d, lower, (int)coefficients, series, (REAL)lightest, (REAL)blur, direction};
    double low[3], high[3], radius = 0, square = 0, inner = 0, inner_error = 0, behind = 0;
    bool beyond = false;
#pragma unroll
    for (int axis = 0; axis < 3; axis++) {
      low[axis] = warp_min(active ? y[axis] : INFINITE), high[axis] = warp_max(active ? y[axis] : -INFINITE);
      rim.middle[axis] = (low[axis] + high[axis]) / 2;
      const double offset = active ? y[axis] - rim.middle[axis] : 0, half = high[axis] - rim.middle[axis];
      rim.twice[axis] = (REAL)(2 * offset), square += offset * offset, radius += half * half;
      if (direction && axis < d) behind -= offset * direction[axis];
      beyond |= axis < d && !(low[axis] >= 2 && low[axis] < 2 * mesh_size(mesh, d, axis) - 2);
    }
    rim.start = (REAL)-square, rim.radius = (REAL)sqrt(radius), rim.behind = (REAL)behind;
    bool fails = beyond && has_outliers;
    for (int neighbour = 0; neighbour < (beyond ? 0 : d == 2 ? 9 : 27); neighbour++) {
      // From here on, the box is measured from the block's corner, and the targets from its middle.
      double lows[3] = {}, highs[3] = {}, twice[3] = {}, square = 0;
      Gaps gaps;
      int block = 0;
      bool outermost = false;
#pragma unroll
      for (int axis = 0, digits = neighbour; axis < 3; axis++, digits /= 3) {
        if (axis >= d) continue;
        const int index = ((int)low[axis] >> 1) + digits % 3 - 1, size = (int)mesh_size(mesh, d, axis);
        block = block * size + index, outermost |= index == 0 || index == size - 1;
        lows[axis] = low[axis] - 2 * index, highs[axis] = high[axis] - 2 * index;
        twice[axis] = 2 * (y[axis] - (2 * index + 1)), square += twice[axis] * twice[axis] / 4;
        gaps.add(lows[axis], highs[axis], 0, 2);
      }
      const int k = blocks[2 * block + 1], cells = (int)fineness * k, strips = d == 2 ? k : k * k;
      if (gaps.near >= reach || !k) continue;
      fails |= outermost;
      const double left = d == 2 ? lows[1] : lows[2], right = d == 2 ? highs[1] : highs[2], scale = cells / 2.0;
      const double span = sqrt(square) + sqrt((double)d);
      // A slope's terms are larger by up to the degree.
      const double largest = taylor_at(taylor, degree, 0, 1 + span * span) * (direction ? degree / 2.0 + 1 : 1);
      for (int strip = lane_index(); strip - lane_index() < strips; strip += WARP) {
        Gaps across;
        across.add(lows[0], highs[0], d == 2 ? strip : strip / k, 2.0 / k);
        if (d == 3) across.add(lows[1], highs[1], strip % k, 2.0 / k);
        i64 base = 0, before = 0, last = 0;
        int begin = 0, end = 0;
        if (strip < strips && across.near < reach) {
          const double outer = sqrt(reach - across.near), chord = sqrt(fmax(1 - margin - across.far, 0.0));
          base = blocks[2 * block] + strip * (cells + 1);
          begin = ends[base + clip((left - outer) * scale, cells)];
          end = ends[base + clip((right + outer) * scale + 1, cells)];
          before = base + clip((right - chord) * scale + 1, cells), last = base + clip((left + chord) * scale, cells);
        }
        const bool has_inner = ends[before] < ends[last];
        if (__any_sync(ALL_LANES, has_inner)) {
          double part = 0;
          for (i64 term = 0; term < width; term++) {
            const double moment = warp_sum(has_inner ? moments[last * width + term] - moments[before * width + term] : 0);
            const Term each(terms, degree, term);
            const double v = 1 - square;
            const double factor = direction ? term_slope(each, taylor, degree, d, v, twice, direction) / (2 * power)
                                            : taylor_at(taylor, degree, each.order, v) * each.product(d, twice, -1);
            part += moment * each.row[1] * factor;
            if (term == 0) inner_error += power * blur * moment;
          }
          const double roundings = 2.0 * (ends[last] - ends[base]) + (strips / WARP + 27) * width + 40;
          const double error = 0x1p-53 * warp_sum(has_inner ? (moments[last * width] + 1e-280) * roundings : 0);
          inner += part, inner_error += error * largest, rim.sizes += fabs(part);
        }
        for (int side = 0; side < 2; side++) {
          const int from = side ? (has_inner ? ends[last] : end) : begin, to = !side && has_inner ? ends[before] : end;
          for (unsigned listed = __ballot_sync(ALL_LANES, from < to); listed; listed &= listed - 1) {
            const int stop = __shfl_sync(ALL_LANES, to, __ffs(listed) - 1);
            for (int first = __shfl_sync(ALL_LANES, from, __ffs(listed) - 1); first < stop; first += WARP)
              rim.add(first, min(WARP, stop - first));
          }
        }
      }
    }
    if (active) {
      const double value = (direction ? rim.slope : rim.total) + inner;
      const double rounding = Rim::UNIT * (WARP + 6) + 0x1p-53 * rim.seen;
      const double error = rim.error + inner_error + rim.total * rounding + (rim.total > 0) * rim.seen * lightest;
      // A gap is a difference of two rounded offsets from the group's middle.
      const double gap_error = Rim::UNIT * (d + 3) * (1 + 2 * sqrt(radius)) + blur;
      const double excess = 1.2 * steepness * (error + rim.total * gap_error) - tolerance * rim.sizes;
      values[order[target]] += value;
      uppers[order[target]] += fails ? INFINITE : direction ? excess : value + steepness * error;
    }
  }
}
