// The banded matrices that blur a lattice, one axis at a time.
#include "common.cuh"

static_assert(BAND == WARP, "a lane for each output of a block");

// `polynomial` holds its length, and then its coefficients from the highest power down. It is moved on to the next.
INLINE double horner(const double*& polynomial, double x) {
  const int length = (int)*polynomial++;
  double value = 0;
  for (int k = 0; k < length; k++) value = fma(value, x, *polynomial++);
  return value;
}

// A warp fills one of the up to `longest` nodes of a block. The arguments are those of `fill_bands`, its twin on the
// CPU, but `tables` joins the positions, the blocks and the three polynomials.
KERNEL kde_fill_bands(const double* __restrict__ tables, i64 count, i64 longest, i64 size, double step, double reach,
                      double valid, double edge, i64 odd, double blur, double* values, double* uppers) {
  const i64 index = warp_index() / longest, row = warp_index() % longest;
  if (index >= count) return;
  const double *block = tables + count * BAND + 4 * index, *polynomials = tables + count * (BAND + 4);
  const double here = tables[index * BAND + lane_index()], node = block[0] + row, guard = block[3];
  if (node >= block[1]) return;
  const bool guarding = guard > 0 && !(guard <= node && node < size - guard);
  const double gap = guarding ? fmax(node < guard ? here - edge : (size - 1 - edge) - here, 0.0) : fabs(here - node);
  const double t = fmin(gap * step, reach);
  const double gaussian = gap * step <= reach ? exp2(fma(t * t, -0.5 / LN2, (double)LATTICE_SHIFT)) : 0;
  double value = horner(polynomials, t * t) * (!odd ? 1 : here < node ? t : -t);
  double error = horner(polynomials, t * t) + (t + 1) * blur + (t * t + 16) * 0x1p-51;
  if (guarding || t > valid) value = 0, error = 1.01;
  const i64 at = ((i64)block[2] + row) * BAND + lane_index();
  values[at] = value * gaussian, uppers[at] = (fabs(value) + error) * horner(polynomials, t * t) * gaussian;
}

// A warp does one block of the band on COLUMNS columns, with a lane for each output. The lattice comes through shared
// memory, 32 nodes at a time, so that one load serves two columns of every lane.
KERNEL kde_band(const double* __restrict__ lattice, i64 width, const i64* __restrict__ blocks,
                const double* __restrict__ matrix, i64 outputs, double* out) {
  struct __align__(16) Row {
    double of[COLUMNS];
  };
  __shared__ Row staged[BLOCK];
  Row* rows = staged + threadIdx.x / WARP * WARP;
  const i64 count = (outputs + BAND - 1) / BAND, block = warp_index() % count, column = warp_index() / count * COLUMNS;
  if (column >= width) return;
  const i64 first = blocks[3 * block], last = blocks[3 * block + 1];
  matrix += blocks[3 * block + 2] * BAND + lane_index();
  double sums[COLUMNS] = {};
  for (i64 node = first; node < last; node += WARP, matrix += WARP * BAND) {
    double entries[WARP];
#pragma unroll
    for (int k = 0; k < WARP; k++) entries[k] = node + k < last ? matrix[k * BAND] : 0;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < COLUMNS; k++) {
      const int row = (k * WARP + lane_index()) / COLUMNS, c = (k * WARP + lane_index()) % COLUMNS;
      rows[row].of[c] = node + row < last && column + c < width ? lattice[(node + row) * width + column + c] : 0;
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < WARP; k++) {
      const Row row = rows[k];
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) sums[c] = fma(entries[k], row.of[c], sums[c]);
    }
  }
  const i64 output = block * BAND + lane_index();
#pragma unroll
  for (int c = 0; c < COLUMNS; c++)
    if (column + c < width && output < outputs) out[(column + c) * outputs + output] = sums[c];
}

// A thread does one of the `width` columns of a task's page. A task is three numbers, as for `band_pages`.
KERNEL kde_band_pages(const double* __restrict__ pages, i64 width, const int* __restrict__ positions,
                      const int* __restrict__ tasks, i64 count, const i64* __restrict__ blocks,
                      const double* __restrict__ matrix, double* out) {
  struct __align__(16) Line {
    double of[SIDE];
  };
  if (thread_index() >= count * width) return;
  const int* task = tasks + 3 * (thread_index() / width);
  const i64 column = thread_index() % width, output = task[0] * SIDE, *block = blocks + 3 * (output / BAND);
  const i64 first = block[0], last = block[1], entry = (block[2] - first) * BAND + output % BAND;
  Line sums = {};
  for (i64 page = task[1]; page < task[2]; page++) {
#pragma unroll
    for (int row = 0; row < SIDE; row++) {
      const i64 node = positions[page] * SIDE + row;
      if (node < first || node >= last) continue;
      const Line entries = *(const Line*)(matrix + (entry + node * BAND));
      const double weight = pages[(page * SIDE + row) * width + column];
#pragma unroll
      for (int k = 0; k < SIDE; k++) sums.of[k] = fma(entries.of[k], weight, sums.of[k]);
    }
  }
  ((Line*)out)[thread_index()] = sums;
}
