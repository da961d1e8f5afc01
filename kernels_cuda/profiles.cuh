// The kernels' formulas, at a squared whitened distance q. gpukde/backend/cpu/profiles.py is their twin.
#pragma once
#include "common.cuh"

struct Profile {
  int family, a, b;

  // r^a. For DECAY, the kernel is 2 to the minus this.
  template <class T> INLINE T radial(T q) const {
    if (a == 2) return q;
    const T r = fast_sqrt(fmax(q, (T)0));
    return a == 1 ? r : r * q;
  }

  // The squared distance from which the kernel is zero.
  INLINE double rim() const { return family == DECAY ? INFINITE : b ? 1 : RIM; }

  template <class T> INLINE T base(T q) const {
    const T power = fmax(1 - radial(q), (T)0), x = fmin(q, (T)1);
    return family == COSINE ? power * COSINE_POLYNOMIAL(T, x) : power;
  }

  template <class T> INLINE T compact(T q) const {
    if (b == 0) return q < (T)RIM ? 1 : 0;
    const T value = base(q);
    return b == 1 ? value : b == 2 ? value * value : value * value * value;
  }

  // -d(kernel)/dq / ln 2 inside the rim, and for DECAY over the kernel. At a cusp it is zero.
  INLINE double slope(double q) const {
    double inner = 1;
    if (family == COSINE)
      inner = COSINE_SLOPE_POLYNOMIAL(double, q);
    else if (a == 1)
      inner = q > 0 ? 0.5 / sqrt(q) : 0;
    else if (a == 3)
      inner = 1.5 * sqrt(q);
    if (family == DECAY) return inner;
    for (int power = 1; power < b; power++) inner *= base(q);
    return inner * (b / LN2);
  }
};

// The probabilists' polynomial, of order 1 or more.
INLINE double hermite(int order, double t) {
  double before = 1, value = t;
  for (int degree = 1; degree < order; degree++) {
    const double next = value * t - degree * before;
    before = value, value = next;
  }
  return value;
}
