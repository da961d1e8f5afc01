// A sum that is stored times 2^shift, and takes values with other shifts.
#pragma once
#include "common.cuh"

struct Total {
  double sum, remainder, shift;

  INLINE void add(double value, double own) {
    if (sum == 0) {
      shift = own;
    } else if (value != 0 && own != shift) {
      const double lower = fmin(shift, own), factor = exp2(lower - shift);
      sum *= factor, remainder *= factor, shift = lower;
      value *= exp2(lower - own);
    }
    remainder += add_exactly(sum, value);
  }
};
