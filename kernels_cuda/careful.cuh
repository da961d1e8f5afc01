// Careful arithmetic: one target at a time, float64 differences, and a shift that follows the terms.
#pragma once
#include "common.cuh"

struct ExactTiles {
  const double *exact, *low;
};

// The whole warp sums one tile at one target. The result is stored with `shift`, which may drop.
INLINE double careful_tile(ExactTiles sources, i64 tile, ExactTiles targets, i64 target, i64 d, double& shift) {
  const double* points = sources.exact + tile * (d + 2) * TILE + lane_index();
  const i64 own = tiled(target, d, 0);
  double exponents[2] = {points[d * TILE], points[d * TILE + WARP]};
  // Axes are added in blocks, which keeps the rounding of thousands of them small.
  for (i64 start = 0; start < d; start += 64) {
    double squares[2] = {};
    const i64 stop = start + 64 < d ? start + 64 : d;
#pragma unroll 4
    for (i64 k = start; k < stop; k++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        double gap = points[k * TILE + half * WARP] - targets.exact[own + k * TILE];
        if (sources.low)
          gap += sources.low[(tile * d + k) * TILE + lane_index() + half * WARP] - targets.low[own + k * TILE];
        squares[half] += gap * gap;
      }
    }
    exponents[0] -= squares[0], exponents[1] -= squares[1];
  }
  const double top = fmax(exponents[0], exponents[1]);
  if (__any_sync(ALL_LANES, top + shift > HEADROOM)) shift = floor(-warp_max(top));
  return warp_sum(fast_exp2(exponents[0] + shift) * points[(d + 1) * TILE] +
                  fast_exp2(exponents[1] + shift) * points[(d + 1) * TILE + WARP]);
}
