// Matrix instructions, and the layout that they read.
//
// A word holds two halves or four bytes. Sixteen rows of eight words are one `Fragment` in each lane of a warp, in
// the order in which the instructions want them, so that an operand is one load. A packed array is
// (rows / 16, steps, digits, WARP) fragments. An instruction takes an operand from neighbouring registers: 16 targets,
// but only 8 sources. So the two sides differ in which of a lane's words come together.
#pragma once
#include "common.cuh"

struct __align__(16) Fragment {
  int word[4];
};

INLINE i64 word_index(i64 row, i64 word, i64 steps, i64 digit, i64 digits, bool is_source) {
  const i64 fragment = ((row / 16 * steps + word / 8) * digits + digit) * WARP + row % 8 * 4 + word % 4;
  const i64 later_row = row % 16 / 8, later_word = word % 8 / 4;
  return 4 * fragment + (is_source ? 2 * later_row + later_word : later_row + 2 * later_word);
}

// Cards before sm_75 have none of these, and never compile this file.
#ifdef __CUDA_ARCH__
#define WIDE_PRODUCTS (__CUDA_ARCH__ >= 800)
#if WIDE_PRODUCTS
INLINE void mma_m16n8k16(float* c, const int* a, int b0, int b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE void mma_m16n8k32(int* c, const int* a, int b0, int b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#else
INLINE void mma_m16n8k8(float* c, const int* a, int b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

INLINE void mma_m8n8k16(int* c, const int* a, int b) {
  asm volatile(
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(a[0]), "r"(b));
}
#endif
#endif

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Add the products of 16 targets and 16 sources: halves into floats, or bytes into integers, which is exact.
INLINE void multiply(float (&sums)[8], const Fragment& targets, const Fragment& sources) {
  EACH(half, 2) {
#if WIDE_PRODUCTS
    mma_m16n8k16(sums + 4 * half, targets.word, sources.word[2 * half], sources.word[2 * half + 1]);
#else
    EACH(k, 2) mma_m16n8k8(sums + 4 * half, targets.word + 2 * k, sources.word[2 * half + k]);
#endif
  }
}

INLINE void multiply(int (&sums)[8], const Fragment& targets, const Fragment& sources) {
  EACH(half, 2) {
#if WIDE_PRODUCTS
    mma_m16n8k32(sums + 4 * half, targets.word, sources.word[2 * half], sources.word[2 * half + 1]);
#else
    EACH(k, 2) EACH(h, 2) mma_m8n8k16(sums + 4 * half + 2 * h, targets.word + h + 2 * k, sources.word[2 * half + k]);
#endif
  }
}

// A lane has two targets, `h`, and four sources, `c`, in each 16 x 16 block. This is where their sum is.
INLINE constexpr int sum_of(int h, int c) { return c / 2 * 4 + 2 * h + c % 2; }
INLINE int target_of(int lane, int h) { return 8 * h + lane / 4; }
INLINE int source_of(int lane, int c) { return c / 2 * 8 + lane % 4 * 2 + c % 2; }
