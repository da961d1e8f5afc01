// What the kernels on channels share. A mask has a bit for each point of a tile.
#pragma once
#include "common.cuh"

typedef unsigned long long Mask;

// What stands in for a sum that is not certified.
#define FAILED __longlong_as_double(0x7ff8000000000000LL)

INLINE int count_bits(Mask mask) { return __popc((unsigned)mask) + __popc((unsigned)(mask >> 32)); }

INLINE int lowest_bit(Mask mask) { return (unsigned)mask ? __ffs((int)mask) - 1 : __ffs((int)(mask >> 32)) + 31; }
