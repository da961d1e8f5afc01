// Sums many small groups, each in its own whitening. gpukde/backend/protocol.py describes the arguments, and
// gpukde/backend/cpu/small_groups.py is the twin of this file.
#include "profiles.cuh"

// A thread sums one group at one location. Raw coordinates are subtracted first, so nothing has to be packed.
KERNEL kde_sum_groups(const double* x, const double* weights, i64 d, const i64* spans, i64 groups,
                      const double* matrices, i64 width, const double* locations, i64 shared, i64 m, i64 family, i64 a,
                      i64 b, double* sums, double* shifts) {
  const i64 index = thread_index(), group = index / m;
  if (group >= groups) return;
  const Profile profile = {(int)family, (int)a, (int)b};
  const double *y = locations + (shared ? index % m : index) * d, *matrix = matrices + group * d * width;
  double total = 0, remainder = 0, top = -1e308;
  for (i64 row = spans[2 * group]; row < spans[2 * group + 1]; row++) {
    double q = 0;
    for (i64 i = 0; i < d; i++) {
      double z = 0;
      for (i64 j = width > 1 ? 0 : i; j <= i; j++) z += matrix[width > 1 ? i * d + j : i] * (y[j] - x[row * d + j]);
      q += z * z;
    }
    if (!(q < profile.rim())) continue;
    const double exponent = (weights ? weights[2 * row] : 0) - (family == DECAY ? profile.radial(q) : 0);
    if (floor(exponent) > top) {
      const double factor = fast_exp2(top - floor(exponent));
      total *= factor, remainder *= factor, top = floor(exponent);
    }
    const double shape = family == DECAY ? 1 : profile.compact(q);
    remainder += add_exactly(total, fast_exp2(exponent - top) * shape * (weights ? weights[2 * row + 1] : 1));
  }
  sums[index] = total + remainder, shifts[index] = -top;
}
