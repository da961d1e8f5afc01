// The GPU pair loop. docs/methods.md derives its error bound, and gpukde/backend/cpu/pairs.py is its twin.
//
// A block is one warp, and each of its threads owns TARGETS targets. A tile goes through shared memory and is
// summed in the dot form about its own centre. A target keeps that subtotal if its error bound fits its budget.
// Otherwise the warp redoes it in the float64 fallback.
//
// Compiled for each term: D dimensions, precision REAL with rounding UNIT, TARGETS, a PROFILE, its SCALING, and
// whether it is FOLDED, SKIPS a target's own source, and needs the FALLBACK throughout.
#include "fallback.cuh"
#include "subtotals.cuh"

// A block sums one part of the tiles `first` to `last` at one group of the seeded targets `start` to `stop`.
KERNEL kde_pairs(const double* __restrict__ exact, const double* __restrict__ low, const double* __restrict__ targets,
                 const double* __restrict__ targets_low, const double* source_scales, const double* target_scales,
                 const int* skipped, const double* caps, const int* hermites, i64 moments, i64 factors,
                 double steepness, const double* __restrict__ scale_ranges, const REAL* __restrict__ local,
                 const REAL* __restrict__ info, const REAL* __restrict__ boxes, i64 span,
                 const REAL* __restrict__ splits, const int* __restrict__ homes, i64 m, double tolerance, i64 prune,
                 i64 first, i64 last, i64 start, i64 stop, i64 parts, double* __restrict__ state) {
  const ExactTiles both = {exact, low, targets, targets_low, D};
  // What the term rules out is spelled as a constant, so that its code is dropped.
  const Details details = {{PROFILE},
                           SCALING == BY_SOURCE ? source_scales : 0,
                           SCALING == BY_TARGET ? target_scales : 0,
                           SKIPS ? skipped : 0,
                           FALLBACK ? caps : 0,
                           hermites,
                           FALLBACK ? moments : 0,
                           factors,
                           FALLBACK ? steepness : 0};
  constexpr int GROUP = WARP * TARGETS;
  const i64 groups = (stop - start + GROUP - 1) / GROUP, part = blockIdx.x / groups;
  if (part >= parts) return;
  const int group = (int)(start + blockIdx.x % groups * GROUP), end = (int)stop;
  const int begin = (int)(first + (last - first) * part / parts);
  const int finish = (int)(first + (last - first) * (part + 1) / parts);
  const REAL allowed = (REAL)tolerance, spend = (REAL)SPEND;
  state += (MOMENTS + 2 * details.moments) * part * m;

  const REAL* split[TARGETS];
  REAL total[TARGETS] = {}, carry[TARGETS] = {}, slack[TARGETS], shift[TARGETS], scale[TARGETS];
  int own_tile[TARGETS];
  unsigned live = 0;  // Bit t is for target t, here and in `need`.
  EACH_TARGET {
    const int own = group + t * WARP + threadIdx.x;
    split[t] = splits + tiled(own < end ? own : end - 1, 2 * D, 0);
    slack[t] = own < end ? (REAL)state[SLACK * m + own] : -1;
    shift[t] = own < end ? (REAL)state[SHIFT * m + own] : 0;
    scale[t] = SCALING == BY_TARGET && own < end ? (REAL)target_scales[own] : 1;
    own_tile[t] = SKIPS && own < end && skipped[own] >= 0 ? skipped[own] / TILE : -1;
    live |= (slack[t] >= 0) << t;
  }

  // Step i visits tile i ^ home: the home first, then ever larger aligned blocks around it.
  const int home = homes[group];
  for (int step = 0, level = 0; step < span;) {
    const int tile = step ^ home, block = 1 << level;
    unsigned need = live;
    REAL bound[TARGETS] = {};
    const auto try_box = [&]() {
      const i64 node = (span + tile) >> level;
      EACH_TARGET {
        const REAL least_scale = SCALING == BY_SOURCE ? (REAL)scale_ranges[2 * node] : scale[t];
        bound[t] = box_bound(boxes + node * (2 * D + 1), split[t], shift[t], least_scale, details);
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
      Subtotal fast[TARGETS] = {};
      unsigned failed = FALLBACK ? live : 0;
      bool doubtful = !FOLDED;
      REAL earned[TARGETS] = {};
      if (!FALLBACK) {
        if (SCALING == BY_SOURCE) EACH_TARGET scale[t] = (REAL)scale_ranges[2 * (span + tile) + 1];
        const REAL weight = boxes[(span + tile) * (2 * D + 1) + 2 * D];
        fast_tile(local + (i64)tile * ROWS * TILE, info + (i64)tile * (D + 3), weight, split, shift, scale, fast);
        EACH_TARGET {
          const bool trusted = fast[t].drift < LARGEST_DRIFT && fast[t].sum < (REAL)LARGEST_SUBTOTAL;
          const bool fits = trusted && fast[t].error <= fast[t].sum * allowed + slack[t] * spend;
          if ((live >> t & 1) && (!fits || (SKIPS && own_tile[t] == tile)))
            failed |= 1u << t, doubtful |= !(fast[t].drift < 1);
        }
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
            double* column = details.moments ? state + MOMENTS * m + target : 0;
            const FallbackSum sum = fallback_tile(both, tile, target, lower, details, column, m);
            if (owns) fast[t].sum = (REAL)sum.value, earned[t] = (REAL)sum.least;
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
        slack[t] += (FALLBACK ? earned[t] : fast[t].sum) * allowed - fast[t].error;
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
