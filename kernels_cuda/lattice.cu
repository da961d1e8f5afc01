// The lattice method's splines, compiled for D dimensions and a spline's ORDER.
#include "mesh.cuh"

// The weight on its `node`-th node of a position, which lies in the cell `cell`.
INLINE double tap(const double* taps, int node, double position, i64 cell) {
  const double fraction = position - cell - 0.5;
  double weight = taps[node];
#pragma unroll
  for (int power = 1; power < ORDER; power++) weight = fma(weight, fraction, taps[power * ORDER + node]);
  return weight;
}

// ORDER threads share a point, each with one node of the last axis, so that their atomics share cache lines.
// Blocks take turns among the copies of the lattice, so that fewer of them meet on one node.
KERNEL kde_spread(const double* __restrict__ x, const double* __restrict__ w, i64 n, double scale,
                  const double* __restrict__ mesh, i64 guard, const double* __restrict__ taps, i64 copies,
                  double* lattices) {
  const i64 row = thread_index() / ORDER;
  const int own = thread_index() % ORDER;
  if (row >= n) return;
  i64 corner = blockIdx.x % copies, sizes[D];
  double weight = w ? fabs(w[row]) * scale : 1, across[2][ORDER];
#pragma unroll
  for (int axis = 0; axis < D; axis++) {
    sizes[axis] = mesh_size(mesh, D, axis);
    const i64 last = sizes[axis] - ORDER;
    double position = place(x + row * D, mesh, D, axis);
    position = !(position >= guard) ? 0 : position < last + 1 - guard ? position : last;
    const i64 cell = (i64)position;
    corner = corner * sizes[axis] + cell;
    if (axis == D - 1) weight *= tap(taps, own, position, cell);
#pragma unroll
    for (int node = 0; node < (axis < D - 1 ? ORDER : 0); node++)
      across[(axis + 3 - D) % 2][node] = tap(taps, node, position, cell);
  }
#pragma unroll
  for (int i = 0; i < (D > 2 ? ORDER : 1); i++)
#pragma unroll
    for (int j = 0; j < (D > 1 ? ORDER : 1); j++)
      atomicAdd(lattices + corner + own + (i * sizes[D > 2 ? 1 : 0] + j) * sizes[D - 1],
                weight * (D > 2 ? across[0][i] : 1) * (D > 1 ? across[1][j] : 1));
}

KERNEL kde_gather(const double* __restrict__ x, i64 m, const double* __restrict__ mesh, const double* __restrict__ taps,
                  const double* __restrict__ value_lattice, const double* __restrict__ upper_lattice, double* values,
                  double* uppers) {
  const i64 row = thread_index();
  if (row >= m) return;
  i64 corner = 0, sizes[D], cells[D];
  double positions[D], along[ORDER];
#pragma unroll
  for (int axis = 0; axis < D; axis++) {
    sizes[axis] = mesh_size(mesh, D, axis), positions[axis] = place(x + row * D, mesh, D, axis);
    if (!(positions[axis] >= 0 && positions[axis] < sizes[axis] - ORDER + 1)) {
      values[row] = 0, uppers[row] = INFINITE;
      return;
    }
    cells[axis] = (i64)positions[axis], corner = corner * sizes[axis] + cells[axis];
  }
#pragma unroll
  for (int k = 0; k < ORDER; k++) along[k] = tap(taps, k, positions[D - 1], cells[D - 1]);
  constexpr int MIDDLE = D > 2 ? 1 : 0;
  double value = 0, upper = 0;
#pragma unroll 1
  for (int j = 0; j < (D > 1 ? ORDER : 1); j++) {
    const double middle = D > 1 ? tap(taps, j, positions[MIDDLE], cells[MIDDLE]) : 1;
#pragma unroll
    for (int i = 0; i < (D > 2 ? ORDER : 1); i++) {
      const i64 start = corner + (i * sizes[MIDDLE] + j) * sizes[D - 1];
      const double weight = D > 2 ? middle * tap(taps, i, positions[0], cells[0]) : middle;
      double row_value = 0, row_upper = 0;
#pragma unroll
      for (int k = 0; k < ORDER; k++)
        row_value += along[k] * value_lattice[start + k], row_upper += along[k] * upper_lattice[start + k];
      value += weight * row_value, upper += weight * row_upper;
    }
  }
  values[row] = value, uppers[row] = upper;
}
