// The float64 fallback: one target at a time, float64 differences, and a shift that follows the terms.
//
// The whole warp sums one tile at one target, and each lane has two of its points.
#pragma once
#include "profiles.cuh"

#define EACH_HALF _Pragma("unroll") for (int half = 0; half < 2; half++)

struct ExactTiles {
  const double *exact, *low, *targets, *targets_low;
  i64 d;

  // A row of a tile, from this lane's first point on.
  INLINE const double* row(i64 tile, i64 k) const { return exact + (tile * (d + 2) + k) * TILE + lane_index(); }

  INLINE double gap(i64 tile, i64 target, i64 k, int half) const {
    const i64 own = tiled(target, d, k);
    const double high = row(tile, k)[half * WARP] - targets[own];
    return low ? high + (low[(tile * d + k) * TILE + lane_index() + half * WARP] - targets_low[own]) : high;
  }

  INLINE void measure(i64 tile, i64 target, const double* caps, double (&total)[2]) const {
    total[0] = total[1] = 0;
    // Axes are added in blocks, which keeps the rounding of thousands of them small.
    for (i64 start = 0; start < d; start += 64) {
      double squares[2] = {};
      const i64 stop = start + 64 < d ? start + 64 : d;
#pragma unroll 4
      for (i64 k = start; k < stop; k++) {
        EACH_HALF {
          const double difference = gap(tile, target, k, half);
          squares[half] += caps && caps[k] > 0 ? fmin(fabs(difference), caps[k]) : difference * difference;
        }
      }
      EACH_HALF total[half] += squares[half];
    }
  }
};

// As in gpukde/backend/protocol.py. `hermites` has `moments` rows of `factors` pairs.
struct Details {
  Profile profile;
  const double *source_scales, *target_scales;
  const int* own;
  const double* caps;
  const int* hermites;
  i64 moments, factors;
  double steepness;

  INLINE bool is_plain() const {
    const bool gaussian = profile.family == DECAY && profile.a == 2;
    return gaussian && !source_scales && !target_scales && !own && !caps && !moments;
  }
};

// A tile's sum, and the least size among the sums that are held to the tolerance.
struct FallbackSum {
  double value, least;
};

INLINE FallbackSum detailed_tile(const ExactTiles& tiles, i64 tile, i64 target, double& shift, const Details& details,
                                double* moments, i64 m) {
  const Profile profile = details.profile;
  double squares[2], scales[2], exponents[2], weights[2], value = 0;
  tiles.measure(tile, target, details.caps, squares);
  EACH_HALF {
    const i64 source = tile * TILE + lane_index() + half * WARP;
    scales[half] = details.source_scales   ? details.source_scales[source]
                   : details.target_scales ? details.target_scales[target]
                                           : 1;
    squares[half] *= scales[half], weights[half] = tiles.row(tile, tiles.d + 1)[half * WARP];
    const bool live = weights[half] > 0 && squares[half] < profile.rim();
    const double decay = profile.family == DECAY ? profile.radial(squares[half]) : 0;
    exponents[half] = tiles.row(tile, tiles.d)[half * WARP] - decay;
    if (!live || (details.own && details.own[target] == source)) exponents[half] = -INFINITE;
  }
  const double top = floor(warp_max(fmax(exponents[0], exponents[1])));
  if (top == -INFINITE) return {0, 0};
  EACH_HALF {
    weights[half] = exponents[half] - top < -1015 ? 0 : fast_exp2(exponents[half] - top) * weights[half];
    if (weights[half] > 0) value += weights[half] * (profile.family == DECAY ? 1 : profile.compact(squares[half]));
  }
  value = warp_sum(value);
  if (value == 0) return {0, 0};

  // One lane does all the work on a target's moments, so none of it needs a barrier.
  const bool keeps = moments && lane_index() == 0;
  double factor = exp2(fmin(top + shift, 400.0));
  if (value * factor > (double)(1LL << HEADROOM)) {
    const double lower = -top - floor(log2(value));
    for (i64 row = 0; keeps && row < 2 * details.moments; row++) moments[row * m] *= exp2(lower - shift);
    shift = lower, factor = exp2(top + lower);
  }
  double least = value * factor;
  EACH_HALF if (details.moments && weights[half] > 0) weights[half] *= profile.slope(squares[half]) * scales[half];
  for (i64 moment = 0; moment < details.moments; moment++) {
    double terms[2] = {weights[0], weights[1]};
    for (i64 k = 0; k < details.factors; k++) {
      const int* pair = details.hermites + 2 * (moment * details.factors + k);
      EACH_HALF {
        if (!pair[1] || weights[half] == 0) continue;
        const double gap = tiles.gap(tile, target, pair[0], half), cap = details.caps ? details.caps[pair[0]] : 0;
        terms[half] *= cap > 0 ? fmin(fabs(gap), cap) : hermite(pair[1], gap * (1 / UNITS));
      }
    }
    const double subtotal = warp_sum(terms[0] + terms[1]) * factor;
    if (details.steepness > 0) least = fmin(least, fabs(subtotal));
    if (keeps) moments[(2 * moment + 1) * m] += add_exactly(moments[2 * moment * m], subtotal);
  }
  return {value * factor, least};
}

// The result is stored with `shift`, which may drop. The tile's moments are added to `moments`, if that is given:
// the target's column of the state from row MOMENTS on, with rows of length m.
INLINE FallbackSum fallback_tile(const ExactTiles& tiles, i64 tile, i64 target, double& shift, const Details& details,
                               double* moments, i64 m) {
  if (!details.is_plain()) return detailed_tile(tiles, tile, target, shift, details, moments, m);
  double exponents[2], value = 0;
  tiles.measure(tile, target, 0, exponents);
  EACH_HALF exponents[half] = tiles.row(tile, tiles.d)[half * WARP] - exponents[half];
  const double top = fmax(exponents[0], exponents[1]);
  if (__any_sync(ALL_LANES, top + shift > HEADROOM)) shift = floor(-warp_max(top));
  EACH_HALF value += fast_exp2(exponents[half] + shift) * tiles.row(tile, tiles.d + 1)[half * WARP];
  value = warp_sum(value);
  return {value, value};
}
