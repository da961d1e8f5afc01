// Gaussians on the bricks of a grid, as products of one factor for each axis. gpukde/backend/cpu/bricks.py is its twin.
//
// A warp takes a brick, and a lane every 32nd node of it. The brick's nodes on all its axes are numbered in one list,
// and each lane works out the factor of one or two of those. Compiled for D dimensions.
#include "common.cuh"

constexpr int HELD = BRICK / WARP, OWN = D == 2 ? 2 : 1;
// A box may spend this share of what a node has left. Hundreds of them come near to mattering.
constexpr double BOX_SHARE = 1.0 / 64;

#define EACH_NODE _Pragma("unroll") for (int r = 0; r < HELD; r++)
#define EACH_OWN _Pragma("unroll") for (int j = 0; j < OWN; j++)

INLINE double factor_of(double gap, double exponent) { return exp2(fmax(exponent + LATTICE_SHIFT - gap * gap, -1020.0)); }

// Adds the product of the warp's factors to each of a lane's nodes.
INLINE void add_products(const double (&factors)[OWN], double (&totals)[HELD]) {
  if (D == 2) {
    EACH_NODE totals[r] = fma(__shfl_sync(ALL_LANES, factors[0], r), factors[OWN - 1], totals[r]);
    return;
  }
  const double last = __shfl_sync(ALL_LANES, factors[0], 2 * SIDE + lane_index() % SIDE);
  const double near = last * __shfl_sync(ALL_LANES, factors[0], SIDE + lane_index() / SIDE);
  const double far = last * __shfl_sync(ALL_LANES, factors[0], SIDE + (WARP + lane_index()) / SIDE);
#pragma unroll
  for (int i = 0; i < SIDE; i++) {
    const double first = __shfl_sync(ALL_LANES, factors[0], i);
    totals[2 * i] = fma(first, near, totals[2 * i]), totals[2 * i + 1] = fma(first, far, totals[2 * i + 1]);
  }
}

INLINE double gap_to(const double* box, int k, double y) { return fmax(fmax(y - box[D + k], box[k] - y), 0.0); }

// Adds to the `sums` in the bricks `start` to `stop`. `layout` holds the axes' sizes, their columns and a brick's sides.
KERNEL kde_bricks(const double* __restrict__ exact, const double* __restrict__ low, const double* __restrict__ axes,
                  const double* __restrict__ axes_low, const double* __restrict__ boxes, i64 tiles, i64 span,
                  const i64* __restrict__ layout, double tolerance, double floor, i64 start, i64 stop,
                  double* __restrict__ sums) {
  i64 rest = start + warp_index();
  if (rest >= stop) return;
  const i64 *sizes = layout, *columns = layout + D, *sides = layout + 2 * D;
  i64 corner[D];
  double middle[D];
#pragma unroll
  for (int axis = D - 1; axis >= 0; axis--) {
    const i64 across = (sizes[axis] + sides[axis] - 1) / sides[axis];
    corner[axis] = rest % across * sides[axis], rest /= across;
    middle[axis] = axes[tiled(corner[axis] + sides[axis] / 2, D, columns[axis])];
  }
  // Where a node's sum is, or -1 if it has none.
  const auto row_of = [&](int node) {
    i64 row = 0, stride = 1;
#pragma unroll
    for (int axis = D - 1; axis >= 0; axis--) {
      const i64 index = corner[axis] + node % (int)sides[axis];
      if (index >= sizes[axis]) return -1LL;
      row += index * stride, stride *= sizes[axis], node /= (int)sides[axis];
    }
    return sums[row] >= 0 ? row : -1LL;
  };
  double total[HELD] = {}, spent[HELD];
  EACH_NODE spent[r] = row_of(r * WARP + lane_index()) < 0 ? -INFINITE : -floor;

  int column[OWN];
  double y[OWN], y_low[OWN];
  EACH_OWN {
    const int axis = D == 2 ? j : min(lane_index() / SIDE, D - 1);
    const i64 first = axis == 0 ? corner[0] : axis == 1 ? corner[1] : corner[D - 1];
    const i64 place = tiled(first + lane_index() % sides[axis], D, column[j] = (int)columns[axis]);
    y[j] = axes[place], y_low[j] = low ? axes_low[place] : 0;
  }

  // The home is the leaf that is reached by always taking the box that should add more to the brick's middle.
  const auto promise = [&](i64 node) {
    if (node >= span + tiles) return -INFINITE;
    const double* box = boxes + node * (2 * D + 1);
    double exponent = box[2 * D];
#pragma unroll
    for (int axis = 0; axis < D; axis++) {
      const double gap = gap_to(box, (int)columns[axis], middle[axis]);
      exponent -= gap * gap;
    }
    return exponent;
  };
  i64 home = 1;
  while (home < span) home = 2 * home + (promise(2 * home + 1) > promise(2 * home));

  // Step i visits tile i ^ home: the home first, then ever larger aligned blocks around it.
  for (int step = 0, level = 0; step < span;) {
    const int tile = step ^ (int)(home - span), block = 1 << level;
    if ((tile & -block) < tiles) {
      const double* box = boxes + ((span + tile) >> level) * (2 * D + 1);
      double factors[OWN], terms[HELD] = {};
      EACH_OWN factors[j] = factor_of(gap_to(box, column[j], y[j]), column[j] == 0 ? box[2 * D] + 0.01 : 0);
      add_products(factors, terms);
      bool need = false;
      EACH_NODE need |= !(terms[r] <= BOX_SHARE * fma(total[r], tolerance, -spent[r]));
      if (!__any_sync(ALL_LANES, need)) {
        EACH_NODE spent[r] += terms[r];
      } else if (level > 0) {
        level -= 2;
        continue;
      } else {
        EACH_NODE terms[r] = 0;
        for (i64 point = (i64)tile * TILE; point < (i64)(tile + 1) * TILE; point++) {
          const double exponent = exact[tiled(point, D + 2, D)], mantissa = exact[tiled(point, D + 2, D + 1)];
          EACH_OWN {
            double gap = y[j] - exact[tiled(point, D + 2, column[j])];
            if (low) gap += y_low[j] - low[tiled(point, D, column[j])];
            factors[j] = factor_of(gap, column[j] == 0 ? exponent : 0) * (column[j] == 0 ? mantissa : 1);
          }
          add_products(factors, terms);
        }
        EACH_NODE total[r] += terms[r];
      }
    }
    step += block;
    level = (__ffs(step) - 1) & ~1;
  }
  EACH_NODE {
    const i64 row = row_of(r * WARP + lane_index());
    if (row >= 0) sums[row] += total[r];
  }
}
