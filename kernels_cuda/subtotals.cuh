// What the GPU pair loop works out for a thread's targets: subtotals and bounds. docs/methods.md derives the bounds,
// and gpukde/backend/cpu/subtotals.py is the twin of this file.
//
// Up to HELD_AXES dimensions, the targets' offsets stay in registers. Above that, the exponents of a whole tile do.
#pragma once
#include "fallback.cuh"

#define EACH_TARGET _Pragma("unroll") for (int t = 0; t < TARGETS; t++)

constexpr int ROWS = FOLDED ? D + 1 : D + 3;  // Of a tile in `local`.
constexpr bool HELD = D <= HELD_AXES;
constexpr int AXES = HELD ? D : 128 / sizeof(REAL);  // Staged at once.
constexpr int FOURS = HELD ? 1 : TILE / 4;           // Groups of four sources that are worked on at once.

struct __align__(16) Four {
  REAL of[4];
};

struct Subtotal {
  REAL sum, error;
  float drift;  // A bound on the error of each exponent or distance.
};

INLINE void stage(Four* shared, const REAL* rows, int count) {
  for (int i = threadIdx.x; i < count * TILE / 4; i += WARP) shared[i] = ((const Four*)rows)[i];
}

// The bounds on a sum of one tile, which weighs 2^weight. `scale` is its largest, and `from_rim` how near to 1 a
// squared distance came.
INLINE Subtotal judge(REAL total, const REAL* info, REAL weight, REAL norm, REAL shift, float scale, REAL from_rim) {
  constexpr Profile profile = {PROFILE};
  const float radius = (float)info[D + RADIUS], spread = (float)info[D + SPREAD], top = (float)(shift + info[D + TOP]);
  const float reach = fast_sqrt((float)norm) + radius, unit = (float)UNIT, roundings = SUBTOTAL_ROUNDINGS * unit;
  float drift = unit * (FOLDED ? D + 6 : D + 10) * reach * reach;
  if (profile.a == 1)
    drift = drift / fmaxf(0.999f * reach - 2 * radius, fast_sqrt(drift) + 1e-30f) * fast_sqrt(scale);
  else
    drift *= scale;
  if (profile.family == DECAY) {
    drift += unit * ((FOLDED ? D + 2 : 3) * spread + 3 * fabsf(top));
    const float growth = fast_exp2(drift);
    return {total, total * (drift * growth * (float)LN2 + roundings) + growth * (float)UNDERFLOW, drift};
  }
  total *= fast_exp2(shift + info[D + TOP]);
  const float whole = fast_exp2(fmaxf((float)(shift + weight) + 0.01f, -125)), least = (float)UNDERFLOW;
  // The error of the base, and then the mean of the power's slope, which Jensen's inequality bounds.
  float each = drift * (profile.a == 3 || profile.family == COSINE ? 1.5f : 1);
  if (profile.b > 1) each *= profile.b * (fast_sqrt((float)total / whole + least) + profile.b * each * (1 + each));
  if (profile.b == 0) each = drift < from_rim ? 0 : 1;
  const float error = (each + least) * whole + least;
  return {total, total * roundings + error, top < 60 ? drift : LARGEST_DRIFT};
}

// `split[t]` points at target t's first high part.
INLINE void fast_tile(const REAL* local, const REAL* info, REAL weight, const REAL* const (&split)[TARGETS],
                      const REAL (&shift)[TARGETS], const REAL (&scale)[TARGETS], Subtotal (&result)[TARGETS]) {
  constexpr Profile profile = {PROFILE};
  __shared__ Four shared[(AXES + ROWS - D) * TILE / 4];
  const Four* constants = shared + AXES * TILE / 4;
  __syncwarp();
  if (HELD)
    stage(shared, local, ROWS);
  else
    stage(shared + AXES * TILE / 4, local + D * TILE, ROWS - D);
  __syncwarp();

  REAL held[TARGETS][HELD ? D : 1], norm[TARGETS] = {}, total[TARGETS] = {}, from_rim[TARGETS];
  EACH_TARGET from_rim[t] = 1;
  const auto offset = [&](int t, int k) {
    const REAL y = (split[t][k * TILE] - info[k]) + split[t][(D + k) * TILE];
    norm[t] += y * y;
    return y;
  };
#pragma unroll
  for (int k = 0; k < (HELD ? D : 0); k++) EACH_TARGET held[t][k] = offset(t, k);
  const REAL top = info[D + TOP];

#pragma unroll(D <= 4 ? 4 : 1)
  for (int first = 0; first < TILE / 4; first += FOURS) {
    Four exponents[TARGETS][FOURS];
#pragma unroll
    for (int s = 0; s < FOURS; s++) EACH_TARGET exponents[t][s] = constants[first + s];
    for (int start = 0; start < D; start += AXES) {
      const int axes = D - start < AXES ? D - start : AXES;
      if (!HELD) {
        __syncwarp();
        stage(shared, local + start * TILE, axes);
        __syncwarp();
      }
#pragma unroll(HELD ? D : 4)
      for (int k = 0; k < axes; k++) {
        REAL y[TARGETS];
        EACH_TARGET y[t] = HELD ? held[t][k] : offset(t, start + k);
#pragma unroll
        for (int s = 0; s < FOURS; s++) {
          const Four x = shared[k * TILE / 4 + first + s];
#pragma unroll
          for (int i = 0; i < 4; i++) EACH_TARGET exponents[t][s].of[i] += x.of[i] * y[t];
        }
      }
    }
#pragma unroll
    for (int s = 0; s < FOURS; s++) {
      const Four weights = constants[(FOLDED ? 0 : TILE / 4) + first + s];
      const Four scales = constants[(FOLDED ? 0 : TILE / 2) + first + s];
      EACH_TARGET {
        const auto term = [&](int i) -> REAL {
          if (FOLDED) return fast_exp2(exponents[t][s].of[i] + ((shift[t] + top) - norm[t]));
          REAL q = norm[t] - exponents[t][s].of[i];
          if (SCALING != UNSCALED) q *= SCALING == BY_SOURCE ? scales.of[i] : scale[t];
          if (profile.family == DECAY) return fast_exp2(((shift[t] + top) + weights.of[i]) - profile.radial(q));
          if (profile.b == 0) from_rim[t] = fmin(from_rim[t], fabs(q - 1));
          return profile.compact(q) * weights.of[i];
        };
        total[t] += (term(0) + term(1)) + (term(2) + term(3));
      }
    }
  }
  EACH_TARGET result[t] = judge(total[t], info, weight, norm[t], shift[t], (float)scale[t], from_rim[t]);
}

// More than all the points in a box can add to a target.
INLINE REAL box_bound(const REAL* box, const REAL* split, REAL shift, REAL scale, const Details& details) {
  constexpr Profile profile = {PROFILE};
  const REAL steepness = (REAL)details.steepness;
  REAL squares = 0;
#pragma unroll 4
  for (int k = 0; k < D; k++) {
    const REAL y = split[k * TILE], gap = fmax(fmax(y - box[D + k], box[k] - y), (REAL)0);
    squares += details.caps && details.caps[k] > 0 ? fmin(gap, (REAL)details.caps[k]) : gap * gap;
  }
  squares = fmin(fmin(squares, (REAL)1e37) * (REAL)(1 - (D + 16) * UNIT) * scale, (REAL)1e37);
  if (profile.family != DECAY && squares >= 1) return 0;
  if (steepness > 0) squares = fmax(squares * (REAL)SLOPE_REACH, squares - SLOPE_BITS);
  if (profile.family == DECAY) shift -= profile.radial(squares);
  const REAL exponent = shift + box[2 * D] + steepness;
  return steepness > 0 ? fast_exp2(exponent + (REAL)0.01) : fast_exp2(fmaxf((float)exponent + 0.01f, -100));
}
