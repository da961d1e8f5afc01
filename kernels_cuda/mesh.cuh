// A mesh arrives as rows of d doubles: its anchor, its offset, the d rows of its matrix, and its sizes.
#pragma once
#include "common.cuh"

INLINE i64 mesh_size(const double* mesh, i64 d, i64 axis) { return (i64)mesh[(d + 2) * d + axis]; }

// The position on one axis of the row `x`.
INLINE double place(const double* x, const double* mesh, i64 d, i64 axis) {
  double position = 0;
  for (i64 k = 0; k < d; k++) position = fma(x[k] - mesh[k], mesh[(axis + 2) * d + k], position);
  return position + mesh[d + axis];
}

// The cell of the row `x`, in C order. The outermost cells reach to infinity.
INLINE int cell_of(const double* x, const double* mesh, i64 d) {
  i64 cell = 0;
  for (i64 axis = 0; axis < d; axis++) {
    const i64 size = mesh_size(mesh, d, axis);
    cell = cell * size + (i64)fmin(fmax(place(x, mesh, d, axis), 0.0), size - 1.0);
  }
  return (int)cell;
}
