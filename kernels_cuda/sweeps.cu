// Sums one side of a 1-D kernel over sorted points. gpukde/backend/cpu/sweeps.py does the same by running sums.
//
// Here a tree of blocks holds the sums of powers, with 2^FAN_BITS parts to a block, so each target works alone. Only
// whole blocks inside the rim are added, so every term is positive and nothing cancels.
#include "profiles.cuh"

// The points in their order, or for the second side in reverse. The tree has one level after another.
struct Side {
  const double *points, *weights;
  i64 n, mirrored;
  double scale;
  Profile profile;
  i64 powers;
  double* trees;

  INLINE double x(i64 i) const { return points[mirrored ? n - 1 - i : i]; }
  INLINE double weight(i64 i) const { return weights ? weights[mirrored ? n - 1 - i : i] : 1; }
  INLINE double distance(double from, double to) const { return (mirrored ? from - to : to - from) * scale; }

  // The sums of the 2^bits points from `first` on: of their distances from the first, or for DECAY at the last.
  INLINE double* block(i64 first, int bits) const {
    i64 place = first >> bits;
    for (int below = FAN_BITS; below < bits; below += FAN_BITS) place += n >> below;
    return trees + (2 * place + mirrored) * powers;
  }

  // Sums the powers of `depth` plus each point's distance beyond `origin`, by blocks of up to 2^most points.
  INLINE void sum(i64 first, i64 last, int most, double origin, double depth, double* totals) const {
    double moments[SWEEP_POWERS], remainders[SWEEP_POWERS];
    for (int k = 0; k < powers; k++) totals[k] = remainders[k] = 0;
    for (int bits = 0; first < last; first += 1LL << bits) {
      for (bits = 0; bits < most; bits += FAN_BITS) {
        const i64 larger = 1LL << (bits + FAN_BITS);
        if (first & (larger - 1) || first + larger > last) break;
      }
      const double *kept = bits ? block(first, bits) : 0, step = depth + distance(origin, x(first));
      for (int k = 0; k < powers; k++) moments[k] = kept ? kept[k] : k ? 0 : weight(first);
      if (profile.family == DECAY) moments[0] *= exp2(distance(origin, x(first + (1LL << bits) - 1)));
      // Pascal's triangle adds the step to every distance.
      for (int row = 1; row < powers; row++)
        for (int k = (int)powers - 1; k >= row; k--) moments[k] = fma(step, moments[k - 1], moments[k]);
      for (int k = 0; k < powers; k++) remainders[k] += add_exactly(totals[k], moments[k]);
    }
    for (int k = 0; k < powers; k++) totals[k] += remainders[k];
  }
};

// A thread fills one block of 2^bits points, for one side, from the level below.
KERNEL kde_sum_blocks(const double* x, const double* w, i64 n, double scale, i64 family, i64 a, i64 b, i64 powers,
                      double* trees, i64 bits) {
  const i64 first = thread_index() / 2 << bits, last = first + (1LL << bits);
  if (last > n) return;
  const Side side = {x, w, n, thread_index() % 2, scale, {(int)family, (int)a, (int)b}, powers, trees};
  const double origin = side.x(family == DECAY ? last - 1 : first);
  side.sum(first, last, (int)bits - FAN_BITS, origin, 0, side.block(first, (int)bits));
}

// A thread sums one side of one target. gpukde/backend/protocol.py describes the arguments.
KERNEL kde_sweep(const double* x, const double* w, i64 n, double scale, i64 family, i64 a, i64 b, i64 powers,
                 double* trees, const double* series, const double* targets, const i64* left, const i64* right, i64 m,
                 double* state) {
  const i64 target = thread_index() % m, mirrored = thread_index() / m;
  if (mirrored > 1) return;
  const Side side = {x, w, n, mirrored, scale, {(int)family, (int)a, (int)b}, powers, trees};
  const double y = targets[target];
  i64 first = 0, last = mirrored ? n - right[target] : left[target];
  for (i64 inside = last; family != DECAY && first < inside;) {
    const i64 middle = (first + inside) / 2;
    const double distance = side.distance(side.x(middle), y);
    if (distance * distance < side.profile.rim())
      inside = middle;
    else
      first = middle + 1;
  }
  // The exponential is summed at the nearest point, and the distance from there is the target's shift.
  const double origin = family == DECAY && last ? side.x(last - 1) : y, shift = side.distance(origin, y);
  double totals[SWEEP_POWERS], value = 0;
  side.sum(first, shift < FAR ? last : 0, 60, origin, 1, totals);
  for (int k = 0; k < powers; k++) value += series[k] * totals[k];
  state += SLACK * mirrored * m + target;
  state[SUM * m] = value, state[SHIFT * m] = shift < FAR ? shift : 0;
}
