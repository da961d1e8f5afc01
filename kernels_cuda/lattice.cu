// The lattice method's splines, compiled for D dimensions and a spline's ORDER.
//
// A warp takes 32 rows. Each lane first works out the taps of one row, into shared memory. Then teams of lanes take
// the rows in turn, with a lane for each node along the last axis, so that a team touches neighbouring memory.
#include "mesh.cuh"

constexpr int TEAM = ORDER <= 4 ? 4 : ORDER <= 8 ? 8 : 16, TEAMS = WARP / TEAM;
// A stencil is LINES runs of ORDER nodes along the last axis.
constexpr int LINES = D == 1 ? 1 : D == 2 ? ORDER : ORDER * ORDER;

// The type of the taps that are spread. Most cards are far faster at float.
#ifndef TAP
#define TAP double
#endif

template <class T> struct Stencil {
  i64 corner;  // Its first node, or -1 if it has none.
  double weight;
  T taps[D][ORDER];

  // The weight of a line, and how many nodes after the corner it starts.
  INLINE T across(int line) const {
    return D == 1 ? 1 : D == 2 ? taps[0][line] : taps[0][line / ORDER] * taps[D / 2][line % ORDER];
  }
  static INLINE i64 start(int line, const i64 (&sizes)[D]) {
    return (line / ORDER * sizes[D / 2] + line % ORDER) * sizes[D - 1];
  }
};

template <class T> INLINE Stencil<T>* warp_stencils() {
  __shared__ Stencil<T> stencils[BLOCK];
  return stencils + threadIdx.x / WARP * WARP;
}

// A position beyond a guard is moved into it. Returns whether none had to be.
//
// The taps come from the recurrence of Cox and de Boor. All its terms are positive, so even the smallest tap is off by
// only 4 (ORDER - 2) + 1 of its own roundings. Their common divisor goes into the weight.
template <class T>
INLINE bool locate(const double* x, const double* mesh, const i64 (&sizes)[D], i64 guard, double weight,
                   Stencil<T>& stencil) {
  bool inside = true;
  i64 corner = 0;
  double divisor = 1;
#pragma unroll
  for (int axis = 0; axis < D; axis++) {
    const i64 last = sizes[axis] - ORDER;
    double position = place(x, mesh, D, axis);
    if (!(position >= guard && position < last + 1 - guard)) inside = false, position = position >= guard ? last : 0;
    const double cell = floor(position);
    const T past = (T)(position - cell), before = (T)(cell + 1 - position);
    corner = corner * sizes[axis] + (i64)cell;
    T taps[ORDER] = {before, past};
#pragma unroll
    for (int degree = 2; degree < ORDER; degree++) {
      divisor *= degree;
#pragma unroll
      for (int node = degree; node > 0; node--)
        taps[node] = fma(past + (degree - node), taps[node - 1], node < degree ? (before + node) * taps[node] : 0);
      taps[0] *= before;
    }
#pragma unroll
    for (int node = 0; node < ORDER; node++) stencil.taps[axis][node] = taps[node];
  }
  stencil.corner = corner, stencil.weight = weight * (1 / divisor);
  return inside;
}

// A tap on the last axis times its point's weight, to be multiplied by those on the other axes.
template <class T> struct Weighted {
  double value;
  INLINE Weighted(double tap, double weight) : value(tap * weight) {}
  INLINE double times(double across) const { return value * across; }
};

// Converting a float costs as much as a product of doubles, so the double is put together from its bits. Taps are at
// most 2^77 together, and one that underflows counts as under 2^-126.
template <> struct Weighted<float> {
  float value;
  int exponent;
  INLINE Weighted(float tap, double weight) {
    const int high = __double2hiint(weight);
    const unsigned mantissa = (high & 0xfffff) << 3 | (unsigned)__double2loint(weight) >> 29;
    value = tap * __int_as_float(0x3f800000 | mantissa), exponent = (high & 0x7ff00000) - (127 << 20);
  }
  INLINE double times(float across) const {
    const unsigned bits = __float_as_int(value * across);
    return __hiloint2double((int)(bits >> 3) + exponent, (int)(bits << 29));
  }
};

template <class T> INLINE void add_stencil(const Stencil<TAP>& stencil, int node, const i64 (&sizes)[D], double* at) {
  const Weighted<T> along(stencil.taps[D - 1][node], stencil.weight);
#pragma unroll ORDER
  for (int line = 0; line < LINES; line++) atomicAdd(at + stencil.start(line, sizes), along.times(stencil.across(line)));
}

// Warps take turns among the copies of the lattice, so that fewer of them meet on one node. With `cells`, the rows
// whose cell is not `wanted` are listed instead.
KERNEL kde_spread(const double* __restrict__ x, const double* __restrict__ w, i64 n, double scale,
                  const double* __restrict__ mesh, i64 guard, i64 copies, double* lattices,
                  const double* __restrict__ cells, const unsigned char* __restrict__ wanted, int* held, int* count) {
  const i64 row = thread_index();
  if (row - lane_index() >= n) return;
  Stencil<TAP>* stencils = warp_stencils<TAP>();
  i64 sizes[D], first = (unsigned)warp_index() % (unsigned)copies;
#pragma unroll
  for (int axis = 0; axis < D; axis++) first *= sizes[axis] = mesh_size(mesh, D, axis);
  const bool is_held = row < n && cells && !wanted[cell_of(x + row * D, cells, D)];
  if (cells) append(is_held, (int)row, held, count);
  stencils[lane_index()].corner = -1;
  if (row < n && !is_held) locate(x + row * D, mesh, sizes, guard, w ? fabs(w[row]) * scale : 1, stencils[lane_index()]);
  __syncwarp();

  const int node = lane_index() % TEAM;
#pragma unroll 1
  for (int turn = lane_index() / TEAM; turn < WARP; turn += TEAMS) {
    const Stencil<TAP>& stencil = stencils[turn];
    if (stencil.corner < 0 || node >= ORDER) continue;
    double* at = lattices + first + stencil.corner + node;
    // The exponent of a lighter weight leaves no room for that of a float.
    if (sizeof(TAP) == 8 || __double2hiint(stencil.weight) >= 128 << 20)
      add_stencil<TAP>(stencil, node, sizes, at);
    else
      add_stencil<double>(stencil, node, sizes, at);
  }
}

KERNEL kde_gather(const double* __restrict__ x, i64 m, const double* __restrict__ mesh,
                  const double* __restrict__ value_lattice, const double* __restrict__ upper_lattice, double* values,
                  double* uppers) {
  const i64 row = thread_index(), first = row - lane_index();
  if (first >= m) return;
  Stencil<double>* stencils = warp_stencils<double>();
  i64 sizes[D];
#pragma unroll
  for (int axis = 0; axis < D; axis++) sizes[axis] = mesh_size(mesh, D, axis);
  if (row >= m || !locate(x + row * D, mesh, sizes, 0, 1, stencils[lane_index()]))
    stencils[lane_index()].corner = -1;
  __syncwarp();

  const int node = lane_index() % TEAM;
#pragma unroll 1
  for (int turn = lane_index() / TEAM; turn < WARP; turn += TEAMS) {
    const Stencil<double>& stencil = stencils[turn];
    double value = 0, upper = 0;
    if (stencil.corner >= 0 && node < ORDER) {
#pragma unroll ORDER
      for (int line = 0; line < LINES; line++) {
        const i64 at = stencil.corner + node + stencil.start(line, sizes);
        const double weight = stencil.across(line);
        value = fma(weight, value_lattice[at], value), upper = fma(weight, upper_lattice[at], upper);
      }
      const double along = stencil.taps[D - 1][node] * stencil.weight;
      value *= along, upper *= along;
    }
#pragma unroll
    for (int step = TEAM / 2; step; step /= 2)
      value += __shfl_xor_sync(ALL_LANES, value, step), upper += __shfl_xor_sync(ALL_LANES, upper, step);
    if (node == 0 && first + turn < m)
      values[first + turn] = value, uppers[first + turn] = stencil.corner < 0 ? INFINITE : upper;
  }
}
