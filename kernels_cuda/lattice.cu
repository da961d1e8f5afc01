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

// A sparse lattice is stored in the pages that its `slots` number. A corner then has so many bits for each axis.
#ifndef PAGED
#define PAGED 0
#endif
constexpr int BITS = 20;

template <class T> struct Stencil {
  i64 corner;  // Its first node, or -1 if it has none.
  double weight;
  T taps[D][ORDER];

  // The weight of a line.
  INLINE T across(int line) const {
    return D == 1 ? 1 : D == 2 ? taps[0][line] : taps[0][line / ORDER] * taps[D / 2][line % ORDER];
  }
  // Where a node of a line is stored. That is negative if its page is not held.
  INLINE i64 index(int line, int node, const i64 (&sizes)[D], const int* slots) const {
    if (!PAGED) return corner + node + (line / ORDER * sizes[D / 2] + line % ORDER) * sizes[D - 1];
    const int steps[3] = {line / ORDER, line % ORDER, node};
    unsigned cell = 0, place = 0, nodes = 1;
#pragma unroll
    for (int axis = 0; axis < D; axis++) {
      const unsigned at = (unsigned)(corner >> BITS * (D - 1 - axis) & (1 << BITS) - 1) + steps[3 - D + axis];
      cell = cell * (((unsigned)sizes[axis] + SIDE - 1) / SIDE) + at / SIDE;
      place = place * SIDE + at % SIDE, nodes *= SIDE;
    }
    return (i64)(slots[cell] - 1) * nodes + place;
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
    corner = corner * (PAGED ? 1 << BITS : sizes[axis]) + (i64)cell;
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

template <class T>
INLINE void add_stencil(const Stencil<TAP>& stencil, int node, const i64 (&sizes)[D], const int* slots, double* lattice) {
  const Weighted<T> along(stencil.taps[D - 1][node], stencil.weight);
#pragma unroll ORDER
  for (int line = 0; line < LINES; line++) {
    const i64 at = stencil.index(line, node, sizes, slots);
    if (!PAGED || at >= 0) atomicAdd(lattice + at, along.times(stencil.across(line)));
  }
}

// Warps take turns among the copies of the lattice, so that fewer of them meet on one node. With `cells`, the rows
// whose cell is not `wanted` are listed instead.
KERNEL kde_spread(const double* __restrict__ x, const double* __restrict__ w, i64 n, double scale,
                  const double* __restrict__ mesh, i64 guard, const int* __restrict__ slots, i64 copies,
                  double* lattices, const double* __restrict__ cells, const unsigned char* __restrict__ wanted,
                  int* held, int* count) {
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
    // The exponent of a lighter weight leaves no room for that of a float.
    if (sizeof(TAP) == 8 || __double2hiint(stencil.weight) >= 128 << 20)
      add_stencil<TAP>(stencil, node, sizes, slots, lattices + first);
    else
      add_stencil<double>(stencil, node, sizes, slots, lattices + first);
  }
}

KERNEL kde_gather(const double* __restrict__ x, i64 m, const double* __restrict__ mesh, const int* __restrict__ slots,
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
    bool is_missing = stencil.corner < 0;
    if (stencil.corner >= 0 && node < ORDER) {
#pragma unroll ORDER
      for (int line = 0; line < LINES; line++) {
        const i64 at = stencil.index(line, node, sizes, slots);
        const double weight = stencil.across(line);
        if (PAGED && at < 0)
          is_missing = true;
        else
          value = fma(weight, value_lattice[at], value), upper = fma(weight, upper_lattice[at], upper);
      }
      const double along = stencil.taps[D - 1][node] * stencil.weight;
      value *= along, upper *= along;
    }
    if (is_missing) upper = INFINITE;
#pragma unroll
    for (int step = TEAM / 2; step; step /= 2)
      value += __shfl_xor_sync(ALL_LANES, value, step), upper += __shfl_xor_sync(ALL_LANES, upper, step);
    if (node == 0 && first + turn < m)
      values[first + turn] = PAGED && upper == INFINITE ? 0 : value, uppers[first + turn] = upper;
  }
}
