// Whole sums in the float64 fallback, and the seeds that the pair loop starts from.
#include "fallback.cuh"
#include "totals.cuh"

// A warp sums one part of the tiles at one of the targets `start` to `stop`.
KERNEL kde_fallback(const double* exact, const double* low, const double* targets, const double* targets_low,
                   i64 family, i64 a, i64 b, const double* source_scales, const double* target_scales, const int* own,
                   const double* caps, const int* hermites, i64 moments, i64 factors, double steepness, i64 tiles,
                   i64 m, i64 d, double highest_shift, i64 start, i64 stop, i64 parts, double* state) {
  const i64 part = warp_index() / (stop - start), target = start + warp_index() % (stop - start);
  if (part >= parts) return;
  const ExactTiles both = {exact, low, targets, targets_low, d};
  const Details details = {
      {(int)family, (int)a, (int)b}, source_scales, target_scales, own, caps, hermites, moments, factors, steepness};
  state += (MOMENTS + 2 * moments) * part * m + target;
  Total total = {0, 0, highest_shift};
  for (i64 tile = tiles * part / parts; tile < tiles * (part + 1) / parts; tile++) {
    double shift = total.shift;
    const double value = fallback_tile(both, tile, target, shift, details, moments ? state + MOMENTS * m : 0, m).value;
    total.add(value, shift);
  }
  if (lane_index() == 0) state[SUM * m] = total.sum + total.remainder, state[SHIFT * m] = total.shift;
}

// Roughly log2 of what a box adds at the target whose first coordinate is at `z`.
INLINE REAL promise(const REAL* box, const double* z, i64 d) {
  REAL exponent = box[2 * d];
  for (i64 k = 0; k < d; k++) {
    const REAL y = (REAL)z[k * TILE], above = y - box[d + k], below = box[k] - y;
    // The weak pull of the middle decides between boxes that both hold the target.
    const REAL gap = fmax(fmax(above, below), (REAL)0), pull = (above - below) / 64;
    exponent -= gap * gap + pull * pull;
  }
  return exponent;
}

// Whether a target is finite, and all the points together may pass the floor there.
INLINE bool in_reach(const REAL* root, const double* z, i64 d, double log2_floor) {
  double squares = 0;
  for (i64 k = 0; k < d; k++) {
    // A corner beyond float32's range is infinite, so it is pulled back in.
    const double y = z[k * TILE], low = fmin((double)root[k], 1e38), high = fmax((double)root[d + k], -1e38);
    const double gap = fmax(fmax(y - high, low - y), 0.0);
    if (!(fabs(y) < FAR)) return false;
    squares += gap * gap;
  }
  return squares * 0.999 <= root[2 * d] + 1 - log2_floor;
}

// Starts each target from a near tile, its home, which gives a shift and a first slack.
// A negative slack marks a target that is out of reach, and gets no sum.
KERNEL kde_seed(const double* exact, const double* low, const double* targets, const double* targets_low, i64 family,
                i64 a, i64 b, const double* source_scales, const double* target_scales, const int* own,
                const double* caps, const int* hermites, i64 moments, i64 factors, double steepness, const REAL* boxes,
                i64 tiles, i64 span, i64 m, i64 d, double highest_shift, double share, double log2_floor, i64 parts,
                double* state, int* homes) {
  const ExactTiles both = {exact, low, targets, targets_low, d};
  const Details details = {
      {(int)family, (int)a, (int)b}, source_scales, target_scales, own, caps, hermites, moments, factors, steepness};
  const i64 first = warp_index() * WARP, target = thread_index() < m ? thread_index() : m - 1;
  if (first >= m) return;
  const double* z = targets + tiled(target, d, 0);
  i64 node = 1;
  for (i64 width = span / 2; width; width /= 2) {
    node *= 2;
    const REAL* box = boxes + node * (2 * d + 1);
    if ((node + 1) * width < span + tiles && promise(box + 2 * d + 1, z, d) > promise(box, z, d)) node++;
  }
  const int home = (int)(node - span);
  // Only plain Gaussians are judged by the floor here. For the others, the pair loop's first boxes do that.
  const double gaussian_floor = details.is_plain() ? log2_floor : -INFINITE;
  const bool reached = thread_index() < m && in_reach(boxes + 2 * d + 1, z, d, gaussian_floor);
  double value = 0, shift = highest_shift;
  for (unsigned lanes = __ballot_sync(ALL_LANES, reached); lanes; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    double lower = highest_shift;
    const int tile = __shfl_sync(ALL_LANES, home, lane);
    const double sum = fallback_tile(both, tile, first + lane, lower, details, 0, m).least;
    if (lane == lane_index()) value = sum, shift = lower;
  }
  if (thread_index() >= m) return;
  const double slack = reached ? share * value + exp2(log2_floor + shift) + (steepness > 0 ? LEAST_SLOPE : 0) : -1;
  homes[target] = home;
  for (i64 part = 0; part < parts; part++) {
    double* column = state + (MOMENTS + 2 * moments) * part * m + target;
    column[SUM * m] = 0, column[SHIFT * m] = shift, column[SLACK * m] = slack;
  }
}
