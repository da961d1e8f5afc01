// The GPU pair loop. docs/methods.md derives its error bound, and gpukde/backend/cpu/pairs.py is its twin.
//
// A block is one warp, and each of its threads owns TARGETS targets. A tile goes through shared memory and is
// summed in the dot form about its own centre. A target keeps that subtotal if its error bound fits its budget.
// Otherwise the warp redoes it in careful arithmetic.
//
// Compiled for each term: D dimensions, precision REAL with rounding UNIT, and TARGETS. Up to HELD_AXES
// dimensions, the targets' offsets stay in registers. Above that, the exponents of a whole tile do.
#include "careful.cuh"

#define EACH_TARGET _Pragma("unroll") for (int t = 0; t < TARGETS; t++)

constexpr bool HELD = D <= HELD_AXES;
constexpr int AXES = HELD ? D : 128 / sizeof(REAL);  // Staged at once.
constexpr int FOURS = HELD ? 1 : TILE / 4;           // Groups of four sources that are worked on at once.

struct __align__(16) Four {
  REAL of[4];
};

struct Subtotal {
  REAL sum, error;
  float drift;  // A bound on the error of each exponent.
};

INLINE void stage(Four* shared, const REAL* rows, int count) {
  for (int i = threadIdx.x; i < count * TILE / 4; i += WARP) shared[i] = ((const Four*)rows)[i];
}

// `split[t]` points at target t's first high part.
INLINE void fast_tile(const REAL* local, const REAL* info, const REAL* const (&split)[TARGETS],
                      const REAL (&shift)[TARGETS], Subtotal (&result)[TARGETS]) {
  __shared__ Four shared[(AXES + 1) * TILE / 4];
  const Four* constants = shared + AXES * TILE / 4;
  __syncwarp();
  if (HELD)
    stage(shared, local, D + 1);
  else
    stage(shared + AXES * TILE / 4, local + D * TILE, 1);
  __syncwarp();

  REAL held[TARGETS][HELD ? D : 1], norm[TARGETS] = {}, total[TARGETS] = {};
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
      EACH_TARGET {
        const REAL own = (shift[t] + top) - norm[t];
        const REAL(&e)[4] = exponents[t][s].of;
        total[t] += (fast_exp2(e[0] + own) + fast_exp2(e[1] + own)) + (fast_exp2(e[2] + own) + fast_exp2(e[3] + own));
      }
    }
  }

  const float radius = (float)info[D + RADIUS], spread = (float)info[D + SPREAD];
  EACH_TARGET {
    const float reach = fast_sqrt((float)norm[t]) + radius;
    const float drift = (float)UNIT * ((D + 6) * reach * reach + (D + 2) * spread + 3 * fabsf((float)(shift[t] + top)));
    const float growth = fast_exp2(drift);
    const float relative = drift * growth * (float)LN2 + (float)(SUBTOTAL_ROUNDINGS * UNIT);
    result[t] = {total[t], total[t] * relative + growth * (float)UNDERFLOW, drift};
  }
}

// More than all the points in a box can add to a target.
INLINE REAL box_bound(const REAL* box, const REAL* split, REAL shift) {
  REAL squares = 0;
#pragma unroll 4
  for (int k = 0; k < D; k++) {
    const REAL y = split[k * TILE], gap = fmax(fmax(y - box[D + k], box[k] - y), (REAL)0);
    squares += gap * gap;
  }
  const REAL exponent = shift - fmin(squares, (REAL)1e37) * (REAL)(1 - (D + 16) * UNIT) + box[2 * D];
  return fast_exp2(fmaxf((float)exponent + 0.01f, -100));
}

// A block sums one part of the tiles `first` to `last` at one group of the seeded targets `start` to `stop`.
KERNEL kde_pairs(const double* __restrict__ exact, const double* __restrict__ low, const REAL* __restrict__ local,
                 const REAL* __restrict__ info, const REAL* __restrict__ boxes, i64 span,
                 const double* __restrict__ targets, const double* __restrict__ targets_low,
                 const REAL* __restrict__ splits, const int* __restrict__ homes, i64 m, double tolerance, i64 prune,
                 i64 first, i64 last, i64 start, i64 stop, i64 parts, double* __restrict__ state) {
  constexpr int GROUP = WARP * TARGETS;
  const i64 groups = (stop - start + GROUP - 1) / GROUP, part = blockIdx.x / groups;
  if (part >= parts) return;
  const int group = (int)(start + blockIdx.x % groups * GROUP), end = (int)stop;
  const int begin = (int)(first + (last - first) * part / parts);
  const int finish = (int)(first + (last - first) * (part + 1) / parts);
  const REAL allowed = (REAL)tolerance, spend = (REAL)SPEND;
  state += 3 * part * m;

  const REAL* split[TARGETS];
  REAL total[TARGETS] = {}, carry[TARGETS] = {}, slack[TARGETS], shift[TARGETS];
  unsigned live = 0;  // Bit t is for target t, here and in `need`.
  EACH_TARGET {
    const int own = group + t * WARP + threadIdx.x;
    split[t] = splits + tiled(own < end ? own : end - 1, 2 * D, 0);
    slack[t] = own < end ? (REAL)state[SLACK * m + own] : -1;
    shift[t] = own < end ? (REAL)state[SHIFT * m + own] : 0;
    live |= (slack[t] >= 0) << t;
  }

  // Step i visits tile i ^ home: the home first, then ever larger aligned blocks around it.
  const int home = homes[group];
  for (int step = 0, level = 0; step < span;) {
    const int tile = step ^ home, block = 1 << level;
    unsigned need = live;
    REAL bound[TARGETS] = {};
    const auto try_box = [&]() {
      EACH_TARGET {
        bound[t] = box_bound(boxes + ((span + tile) >> level) * (2 * D + 1), split[t], shift[t]);
        if (bound[t] <= slack[t] * spend) need &= ~(1u << t);
      }
    };
    if ((tile | (block - 1)) < begin || (tile & -block) >= finish)
      need = 0;
    else if (prune)
      try_box();
    if (!__any_sync(ALL_LANES, need)) {
      EACH_TARGET slack[t] -= bound[t];
    } else if (level > 0) {
      level -= 2;
      continue;
    } else {
      Subtotal fast[TARGETS];
      fast_tile(local + (i64)tile * (D + 1) * TILE, info + (i64)tile * (D + 3), split, shift, fast);
      unsigned failed = 0;
      bool doubtful = false;
      EACH_TARGET {
        const bool trusted = fast[t].drift < LARGEST_DRIFT && fast[t].sum < (REAL)LARGEST_SUBTOTAL;
        if ((live >> t & 1) && !(trusted && fast[t].error <= fast[t].sum * allowed + slack[t] * spend))
          failed |= 1u << t, doubtful |= !(fast[t].drift < 1);
      }
      if (__any_sync(ALL_LANES, failed)) {
        if (doubtful && !prune) try_box();
        need &= failed;
        EACH_TARGET {
          if (failed >> t & 1) fast[t].sum = 0, fast[t].error = need >> t & 1 ? 0 : bound[t];
          for (unsigned lanes = __ballot_sync(ALL_LANES, need >> t & 1); lanes; lanes &= lanes - 1) {
            const int lane = __ffs(lanes) - 1, target = group + t * WARP + lane;
            const bool owns = lane == (int)threadIdx.x;
            const double before = __shfl_sync(ALL_LANES, owns ? state[SHIFT * m + target] : 0, lane);
            double lower = before;
            const double sum = careful_tile({exact, low}, tile, {targets, targets_low}, target, D, lower);
            if (owns) fast[t].sum = (REAL)sum;
            if (owns && lower < before) {
              const double factor = lower - before > -1000 ? fast_exp2(lower - before) : 0;
              state[SHIFT * m + target] = lower, state[SUM * m + target] *= factor, shift[t] = (REAL)lower;
              total[t] = (REAL)(total[t] * factor), carry[t] = (REAL)(carry[t] * factor);
              slack[t] = (REAL)(slack[t] * factor);
            }
          }
        }
      }
      EACH_TARGET {
        slack[t] += fast[t].sum * allowed - fast[t].error;
        // Kahan's sum.
        const REAL addend = fast[t].sum + carry[t], sum = total[t] + addend;
        carry[t] = addend - (sum - total[t]), total[t] = sum;
      }
    }
    step += block;
    level = (__ffs(step) - 1) & ~1;
  }

  EACH_TARGET {
    const int own = group + t * WARP + threadIdx.x;
    if (live >> t & 1)
      state[SUM * m + own] += (double)total[t] + carry[t], state[SLACK * m + own] = fmax(slack[t], (REAL)0);
  }
}
