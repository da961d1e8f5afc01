// A lattice with channels. Lanes run over the channels, so every access is coalesced, and a warp works out the taps
// of its point or location once.
#include "channels.cuh"
#include "mesh.cuh"

#define MOST_ORDER 12
#define OUTPUTS THREAD_OUTPUTS

// The nodes around one position, as if the mesh had three axes. Those that it lacks come first, and have one tap.
struct Stencil {
  const double (*taps)[MOST_ORDER];
  i64 corner, strides[2];
  int planes, lines, order;
  bool inside;

  // Every lane of the warp must call this.
  INLINE Stencil(const double* x, i64 d, const double* mesh, i64 guard, const double* polynomials, int order,
                 double (*shared)[MOST_ORDER])
      : taps(shared), corner(0), planes(d > 2 ? order : 1), lines(d > 1 ? order : 1), order(order), inside(true) {
    const int lane = lane_index();
    if (lane < 3 - d) shared[lane][0] = 1;
    for (i64 axis = 0; axis < d; axis++) {
      const i64 size = mesh_size(mesh, d, axis), last = size - order;
      double position = place(x, mesh, d, axis);
      inside &= position >= guard && position < last + 1 - guard;
      position = !(position >= guard) ? 0 : position < last + 1 - guard ? position : last;
      const i64 cell = (i64)position;
      corner = corner * size + cell;
      if (lane >= order) continue;
      double tap = polynomials[lane];
      for (int power = 1; power < order; power++) tap = fma(tap, position - cell - 0.5, polynomials[power * order + lane]);
      shared[axis + 3 - d][lane] = tap;
    }
    strides[1] = mesh_size(mesh, d, d - 1), strides[0] = d > 2 ? strides[1] * mesh_size(mesh, d, 1) : 0;
    __syncwarp();
  }

  template <class Visit> INLINE void each(Visit visit) const {
    for (int i = 0; i < planes; i++)
      for (int j = 0; j < lines; j++) {
        const double weight = taps[0][i] * taps[1][j];
        const i64 first = corner + i * strides[0] + j * strides[1];
#pragma unroll 4
        for (int k = 0; k < order; k++) visit(first + k, weight * taps[2][k]);
      }
  }
};

// A warp takes one point. Neighbouring warps take points of different tiles, so that fewer atomics meet.
KERNEL kde_spread_channels(const double* __restrict__ x, i64 n, i64 d, const double* __restrict__ mesh, i64 guard,
                           const double* __restrict__ polynomials, i64 order, const i64* __restrict__ masks,
                           const int* __restrict__ offsets, const double* __restrict__ values, i64 width,
                           double* lattice) {
  __shared__ double taps[BLOCK_WARPS][3][MOST_ORDER];
  const i64 turn = warp_index() % n, channel = warp_index() / n * WARP + lane_index(), whole = n / TILE;
  const i64 row = turn < whole * TILE ? turn % whole * TILE + turn / whole : turn, index = row / TILE * width + channel;
  const Mask mask = channel < width ? masks[index] : 0, bit = (Mask)1 << row % TILE;
  if (!__any_sync(ALL_LANES, (mask & bit) != 0)) return;
  const Stencil stencil(x + row * d, d, mesh, guard, polynomials, order, taps[threadIdx.x / WARP]);
  if (!(mask & bit)) return;
  const double weight = values[offsets[index] + count_bits(mask & (bit - 1))];
  stencil.each([&](i64 node, double tap) { atomicAdd(lattice + node * width + channel, weight * tap); });
}

KERNEL kde_band_channels(const double* __restrict__ lattice, i64 outer, i64 size, i64 inner,
                         const i64* __restrict__ blocks, const double* __restrict__ matrix, i64 outputs, double* out) {
  const i64 count = (outputs + OUTPUTS - 1) / OUTPUTS, column = thread_index() % inner;
  const i64 output = thread_index() / inner % count * OUTPUTS, slab = thread_index() / inner / count;
  if (slab >= outer) return;
  const i64 block = output / BAND, first = blocks[3 * block], last = blocks[3 * block + 1];
  matrix += blocks[3 * block + 2] * BAND + output % BAND;
  double sums[OUTPUTS] = {};
#pragma unroll 2
  for (i64 node = first; node < last; node++) {
    const double value = lattice[(slab * size + node) * inner + column];
#pragma unroll
    for (int k = 0; k < OUTPUTS; k++) sums[k] += matrix[(node - first) * BAND + k] * value;
  }
#pragma unroll
  for (int k = 0; k < OUTPUTS; k++)
    if (output + k < outputs) out[(slab * outputs + output + k) * inner + column] = sums[k];
}

INLINE void keep(double value, double upper, double tolerance, double share, double floor, double& sum) {
  const double before = share > 0 ? sum : 0;
  value = fmax(value, 0.0);
  sum = fabs(upper - value) - tolerance * value <= floor + share * before ? before + value : FAILED;
}

KERNEL kde_read_channels(i64 m, const double* value, const double* upper, i64 width, double tolerance, double share,
                         const double* floors, const int* rows, double* sums) {
  const i64 index = thread_index(), node = index / width, channel = index % width;
  if (node >= m) return;
  keep(value[index], upper[index], tolerance, share, floors[channel], sums[(rows ? rows[node] : node) * width + channel]);
}

// A warp takes one location.
KERNEL kde_gather_channels(const double* __restrict__ x, i64 m, i64 d, const double* __restrict__ mesh,
                           const double* __restrict__ polynomials, i64 order, const double* __restrict__ value,
                           const double* __restrict__ upper, i64 width, double tolerance, double share,
                           const double* __restrict__ floors, const int* __restrict__ rows, double* sums) {
  __shared__ double taps[BLOCK_WARPS][3][MOST_ORDER];
  const i64 target = warp_index() % m, channel = warp_index() / m * WARP + lane_index();
  const Stencil stencil(x + target * d, d, mesh, 0, polynomials, order, taps[threadIdx.x / WARP]);
  if (channel >= width) return;
  double total = 0, bound = stencil.inside ? 0 : FAILED;
  stencil.each([&](i64 node, double tap) {
    total += tap * value[node * width + channel], bound += tap * upper[node * width + channel];
  });
  keep(total, bound, tolerance, share, floors[channel], sums[(rows ? rows[target] : target) * width + channel]);
}
