// What every kernel uses. The launcher puts the constants of gpukde/backend/constants.py before this as macros.
//
// Kernels take only pointers, 64-bit integers and doubles. They synchronise within a warp and never across one,
// and they tolerate spare blocks. An optional array is a null pointer when it is absent.
#pragma once

// Numba-CUDA calls a kernel as a device function from a Python kernel of its own.
#ifdef LINKED
#define KERNEL extern "C" __device__ void
#else
#define KERNEL extern "C" __global__ void
#endif
#define INLINE __device__ __forceinline__

typedef long long i64;

#define WARP 32
#define ALL_LANES 0xffffffffu
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define LN2 0.6931471805599453

INLINE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE i64 warp_index() { return thread_index() / WARP; }
INLINE int lane_index() { return threadIdx.x % WARP; }

INLINE bool is_finite(double x) { return fabs(x) < INFINITE; }

// Where axis k of a row is, in tiles of `rows` rows.
INLINE i64 tiled(i64 row, i64 rows, i64 k) { return (row / TILE * rows + k) * TILE + row % TILE; }

// The column after the last that counts in row i of a whitening's matrix.
INLINE i64 row_end(i64 i, i64 d, i64 diagonal) { return diagonal || d > FULL_AXES ? i + 1 : d; }

template <class T> INLINE T warp_sum(T x) {
  for (int step = WARP / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

template <class T> INLINE T warp_max(T x) {
  for (int step = WARP / 2; step; step /= 2) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

template <class T> INLINE T warp_min(T x) { return -warp_max(-x); }

// Adds x to total, and returns the exact error of that sum. The intrinsics keep the compiler from fusing.
INLINE double add_exactly(double& total, double x) {
  const double sum = __dadd_rn(total, x), from_x = __dadd_rn(sum, -total);
  const double error = __dadd_rn(__dadd_rn(total, -__dadd_rn(sum, -from_x)), __dadd_rn(x, -from_x));
  total = sum;
  return error;
}

// Appends `value` to a list from the lanes that want to. Every lane of the warp must call it.
INLINE void append(bool wanted, int value, int* list, int* count) {
  const unsigned lanes = __ballot_sync(ALL_LANES, wanted);
  if (!lanes) return;
  int start = 0;
  if (lane_index() == 0) start = atomicAdd(count, __popc(lanes));
  start = __shfl_sync(ALL_LANES, start, 0);
  if (wanted) list[start + __popc(lanes & ((1u << lane_index()) - 1))] = value;
}

#ifdef __CUDA_ARCH__
// One instruction each, whether or not the compiler was told to flush subnormals.
INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Casts that keep subnormals, which CuPy has the compiler flush.
INLINE double to_double(float x) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}

INLINE float to_float(double x) {
  float narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(x));
  return narrow;
}
#endif

INLINE double fast_sqrt(double x) { return sqrt(x); }

// 2^x, held between about 2^-1020 and 2^100.
INLINE double fast_exp2(double x) {
  const double rounder = 6755399441055744.0;  // Adding it leaves the nearest integer in the lowest bits.
  // Clamping the high word takes no float64 instruction. Unsigned, it grows as a negative number falls.
  const int high = min((int)min((unsigned)__double2hiint(x), 0xc08fe000u), 0x40590000);
  x = __hiloint2double(high, __double2loint(x));
  const double rounded = __dadd_rn(x, rounder), f = x - __dadd_rn(rounded, -rounder);
  const double value = EXP2_POLYNOMIAL(f);
  const unsigned exponent = (unsigned)__double2loint(rounded) << 20;
  return __hiloint2double((int)(__double2hiint(value) + exponent), __double2loint(value));
}
