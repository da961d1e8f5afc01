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
