// The pair loop with channels. gpukde/backend/cpu/channel_pairs.py is its twin, and docs/methods.md explains it.
//
// A warp takes GROUP targets. Its lanes first share out a tile's points, for their kernel values, and then the
// channels, each of which multiplies those by the weights that it has there. Distances are in halvings, or bits.
#include "fallback.cuh"
#include "channels.cuh"

#define GROUP WARP_TARGETS
#define EACH_TARGET _Pragma("unroll") for (int t = 0; t < GROUP; t++)
#define EACH_CHANNEL for (i64 channel = lane_index(); channel < width; channel += WARP)

// The fewest halvings from a box to a live target of the warp. A compact kernel has none inside its rim.
INLINE double box_bits(const ExactTiles& tiles, const double* box, double scale, Profile profile, i64 target, bool live) {
  double squares = 0;
  for (i64 k = lane_index() / GROUP; k < tiles.d; k += WARP / GROUP) {
    const double z = tiles.targets[tiled(target, tiles.d, k)], gap = fmax(fmax(box[k] - z, z - box[tiles.d + k]), 0.0);
    squares += gap * gap;
  }
  for (int step = GROUP; step < WARP; step *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
  squares *= scale * (1 - 1e-9);
  squares = live && squares < INFINITE ? squares : INFINITE;
  for (int step = 1; step < GROUP; step *= 2) squares = fmin(squares, __shfl_xor_sync(ALL_LANES, squares, step));
  return profile.family == DECAY ? profile.radial(squares) : squares < 1 ? 0 : INFINITE;
}

INLINE void fill_terms(const ExactTiles& tiles, Profile profile, const double* scales, double shift, i64 tile, i64 group,
                       double (*terms)[TILE]) {
  EACH_HALF {
    const int point = lane_index() + half * WARP;
    double squares[GROUP] = {};
    for (i64 k = 0; k < tiles.d; k++) {
      EACH_TARGET {
        const double gap = tiles.gap(tile, group + t, k, half);
        squares[t] += gap * gap;
      }
    }
    const double scale = scales ? scales[tile * TILE + point] : 1, exponent = tiles.row(tile, tiles.d)[half * WARP] + shift;
    const double mantissa = tiles.row(tile, tiles.d + 1)[half * WARP];
    if (profile.family == DECAY) {
      EACH_TARGET terms[t][point] = fast_exp2(exponent - profile.radial(fmin(squares[t] * scale, FAR))) * mantissa;
    } else {
      const double height = ldexp(mantissa, (int)exponent);
      EACH_TARGET terms[t][point] = profile.compact(fmin(squares[t] * scale, 1.0)) * height;
    }
  }
}

// `scratch` is (groups, GROUP + 1, width) of zeros: each target's totals, and each channel's reach. A lane touches only
// its own channels there.
KERNEL kde_pair_channels(const double* exact, const double* low, const double* targets, const double* targets_low,
                         i64 d, i64 count, i64 family, i64 a, i64 b, const double* scales, const double* ranges,
                         double shift, const double* boxes, i64 nodes, const i64* __restrict__ masks,
                         const int* __restrict__ offsets, const double* __restrict__ values, const double* weights,
                         i64 width, double tolerance, double share, const double* floors, i64 start, i64 stop,
                         double* scratch, const int* rows, double* sums) {
  __shared__ double all_terms[BLOCK_WARPS][GROUP][TILE];
  const i64 group = start + warp_index() * GROUP, own = group + lane_index() % GROUP, span = nodes - count;
  if (group >= stop) return;
  const ExactTiles tiles = {exact, low, targets, targets_low, d};
  const Profile profile = {(int)family, (int)a, (int)b};
  double(*terms)[TILE] = all_terms[threadIdx.x / WARP];
  double *totals = scratch + warp_index() * (GROUP + 1) * width, *reaches = totals + GROUP * width;
  bool is_live = own < stop;
  for (i64 k = 0; k < d; k++) is_live &= fabs(targets[tiled(own, d, k)]) < FAR;
  const unsigned live = __ballot_sync(ALL_LANES, is_live);
  const auto sum = [&](int t, i64 channel) { return sums + (rows ? rows[group + t] : group + t) * width + channel; };
  const auto allowed = [&](int t, i64 channel) {
    return tolerance * totals[t * width + channel] + floors[channel] + (share > 0 ? share * *sum(t, channel) : 0);
  };

  for (double near = 0, far = boxes && family == DECAY ? FIRST_BITS : PAIR_BITS;;) {
    // Beyond its reach, all of a channel's weight fits what every target allows.
    double farthest = 0;
    EACH_CHANNEL {
      double least = INFINITE;
      for (int t = 0; t < GROUP; t++)
        if (live >> t & 1) least = fmin(least, allowed(t, channel));
      const double reach = weights[channel] > 0 ? PAIR_SHIFT + log2(weights[channel]) - log2(fmax(least, 0.0)) : 0;
      reaches[channel] = fmin(reach, (double)PAIR_BITS), farthest = fmax(farthest, reaches[channel]);
    }
    farthest = warp_max(farthest);
    if (near >= farthest) break;
    far = fmin(far, farthest);
    for (i64 node = boxes ? 1 : 0;;) {
      const i64 tile = boxes ? node - span : node;
      double bits = boxes ? INFINITE : 0;
      if (boxes && node < nodes)
        bits = box_bits(tiles, boxes + node * (2 * d + 1), ranges ? ranges[2 * node] : 1, profile, own, is_live);
      if (tile < 0 && bits < far) {
        node *= 2;
        continue;
      }
      bool wanted = false;
      if (near <= bits && bits < far) EACH_CHANNEL wanted |= bits < reaches[channel] && masks[tile * width + channel];
      if (__any_sync(ALL_LANES, wanted)) {
        fill_terms(tiles, profile, scales, shift, tile, group, terms);
        __syncwarp();
        EACH_CHANNEL {
          Mask mask = bits < reaches[channel] ? masks[tile * width + channel] : 0;
          if (!mask) continue;
          double subtotals[GROUP] = {};
          for (const double* value = values + offsets[tile * width + channel]; mask; mask &= mask - 1, value++) {
            const int point = lowest_bit(mask);
            EACH_TARGET subtotals[t] += *value * terms[t][point];
          }
          EACH_TARGET totals[t * width + channel] += subtotals[t];
        }
        __syncwarp();
      }
      // On to the next box on the right, which may be higher in the heap.
      node = boxes ? (node + 1) >> lowest_bit(node + 1) : node + 1;
      if (node == (boxes ? 1 : count)) break;
    }
    near = far, far += fmax((double)FIRST_BITS, far / 2);
  }

  EACH_CHANNEL for (int t = 0; t < GROUP && group + t < stop; t++) {
    const bool passed = (live >> t & 1) && allowed(t, channel) >= 0;
    *sum(t, channel) = passed ? totals[t * width + channel] + (share > 0 ? *sum(t, channel) : 0) : FAILED;
  }
}
