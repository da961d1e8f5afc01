// The lattice method's splines, compiled for D dimensions and a spline's ORDER.
//
// A warp takes 32 rows. Each lane first works out the taps of one row, into shared memory. Then teams of lanes take
// the rows in turn, with a lane for each node along the last axis, so that a team touches neighbouring memory.
#include "mesh.cuh"

constexpr int TEAM = ORDER <= 4 ? 4 : ORDER <= 8 ? 8 : 16, TEAMS = WARP / TEAM;
// A stencil is LINES runs of ORDER nodes along the last axis.
constexpr int LINES = D == 1 ? 1 : D == 2 ? ORDER : ORDER * ORDER;

struct Stencil {
  i64 corner;  // Its first node, or -1 if it has none.
  double taps[D][ORDER];

  // The weight of a line, and how many nodes after the corner it starts.
  INLINE double across(int line) const {
    return D == 1 ? 1 : D == 2 ? taps[0][line] : taps[0][line / ORDER] * taps[D / 2][line % ORDER];
  }
  static INLINE i64 start(int line, const i64 (&sizes)[D]) {
    return (line / ORDER * sizes[D / 2] + line % ORDER) * sizes[D - 1];
  }
};

INLINE Stencil* warp_stencils() {
  __shared__ Stencil stencils[BLOCK];
  return stencils + threadIdx.x / WARP * WARP;
}

// A position beyond a guard is moved into it. Returns whether none had to be.
INLINE bool locate(const double* x, const double* mesh, const i64 (&sizes)[D], i64 guard, const double* polynomials,
                   double weight, Stencil& stencil) {
  bool inside = true;
  i64 corner = 0;
#pragma unroll
  for (int axis = 0; axis < D; axis++) {
    const i64 last = sizes[axis] - ORDER;
    double position = place(x, mesh, D, axis);
    if (!(position >= guard && position < last + 1 - guard)) inside = false, position = position >= guard ? last : 0;
    const double cell = floor(position), fraction = position - cell - 0.5;
    corner = corner * sizes[axis] + (i64)cell;
#pragma unroll
    for (int node = 0; node < ORDER; node++) {
      double tap = polynomials[node];
#pragma unroll
      for (int power = 1; power < ORDER; power++) tap = fma(tap, fraction, polynomials[power * ORDER + node]);
      stencil.taps[axis][node] = axis == D - 1 ? tap * weight : tap;
    }
  }
  stencil.corner = corner;
  return inside;
}

// Warps take turns among the copies of the lattice, so that fewer of them meet on one node.
KERNEL kde_spread(const double* __restrict__ x, const double* __restrict__ w, i64 n, double scale,
                  const double* __restrict__ mesh, i64 guard, const double* __restrict__ taps, i64 copies,
                  double* lattices) {
  const i64 row = thread_index();
  if (row - lane_index() >= n) return;
  Stencil* stencils = warp_stencils();
  i64 sizes[D], first = (unsigned)warp_index() % (unsigned)copies;
#pragma unroll
  for (int axis = 0; axis < D; axis++) first *= sizes[axis] = mesh_size(mesh, D, axis);
  stencils[lane_index()].corner = -1;
  if (row < n) locate(x + row * D, mesh, sizes, guard, taps, w ? fabs(w[row]) * scale : 1, stencils[lane_index()]);
  __syncwarp();

  const int node = lane_index() % TEAM;
#pragma unroll 1
  for (int turn = lane_index() / TEAM; turn < WARP; turn += TEAMS) {
    const Stencil& stencil = stencils[turn];
    if (stencil.corner < 0 || node >= ORDER) continue;
    double* lattice = lattices + first + stencil.corner + node;
    const double along = stencil.taps[D - 1][node];
#pragma unroll ORDER
    for (int line = 0; line < LINES; line++)
      atomicAdd(lattice + Stencil::start(line, sizes), along * stencil.across(line));
  }
}

KERNEL kde_gather(const double* __restrict__ x, i64 m, const double* __restrict__ mesh, const double* __restrict__ taps,
                  const double* __restrict__ value_lattice, const double* __restrict__ upper_lattice, double* values,
                  double* uppers) {
  const i64 row = thread_index(), first = row - lane_index();
  if (first >= m) return;
  Stencil* stencils = warp_stencils();
  i64 sizes[D];
#pragma unroll
  for (int axis = 0; axis < D; axis++) sizes[axis] = mesh_size(mesh, D, axis);
  if (row >= m || !locate(x + row * D, mesh, sizes, 0, taps, 1, stencils[lane_index()]))
    stencils[lane_index()].corner = -1;
  __syncwarp();

  const int node = lane_index() % TEAM;
#pragma unroll 1
  for (int turn = lane_index() / TEAM; turn < WARP; turn += TEAMS) {
    const Stencil& stencil = stencils[turn];
    double value = 0, upper = 0;
    if (stencil.corner >= 0 && node < ORDER) {
#pragma unroll ORDER
      for (int line = 0; line < LINES; line++) {
        const i64 at = stencil.corner + node + Stencil::start(line, sizes);
        const double weight = stencil.across(line);
        value = fma(weight, value_lattice[at], value), upper = fma(weight, upper_lattice[at], upper);
      }
      value *= stencil.taps[D - 1][node], upper *= stencil.taps[D - 1][node];
    }
#pragma unroll
    for (int step = TEAM / 2; step; step /= 2)
      value += __shfl_xor_sync(ALL_LANES, value, step), upper += __shfl_xor_sync(ALL_LANES, upper, step);
    if (node == 0 && first + turn < m)
      values[first + turn] = value, uppers[first + turn] = stencil.corner < 0 ? INFINITE : upper;
  }
}
