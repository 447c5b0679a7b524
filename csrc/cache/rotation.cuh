// The anchored cache's rotation, of keys as they are written and of queries as they are read.
#pragma once

#include "base/warp.cuh"
#include "cache/format.cuh"

namespace quire {

// 64 channels of one row, held by four neighbouring lanes. Whole warps work on them together.
struct Channels {
  // Channel 16 * quarter + 4 * (lane % 4) + i is at[4 * quarter + i].
  float at[16];

  // `load(quarter)` gives the lane's four 16-bit values of a quarter.
  template <class T, class Load>
  static QUIRE_DEVICE Channels of(Load load) {
    Channels block;
    QUIRE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      const uint2 pairs = load(quarter);
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i) {
        block.at[4 * quarter + i] = ptx::to_float<T>((i < 2 ? pairs.x : pairs.y) >> i % 2 * 16);
      }
    }
    return block;
  }

  QUIRE_DEVICE uint2 halves(int quarter) const {
    const float* x = at + 4 * quarter;
    return {ptx::pack<Fp16>(x[0], x[1]), ptx::pack<Fp16>(x[2], x[3])};
  }

  // Times Sylvester's Hadamard matrix. Over 64, no result is larger than the largest channel, so
  // fp16 holds it. The channel number's bits take their turns from the lowest up.
  QUIRE_DEVICE void rotate(float factor = 1.f / kKeyBlock) {
    mix_entries(1), mix_entries(2), mix_lanes(1), mix_lanes(2), mix_entries(4), mix_entries(8);
    QUIRE_UNROLL
    for (float& x : at) x = __fmul_rn(x, factor);
  }

  // Combines `term(i)` over all channels, by pairs in the same order. Each lane gets the result.
  template <class Term, class Combine>
  static QUIRE_DEVICE float reduce(Term term, Combine combine) {
    float quarters[4];
    QUIRE_UNROLL
    for (int i = 0; i < 16; i += 4) {
      float x = combine(combine(term(i), term(i + 1)), combine(term(i + 2), term(i + 3)));
      x = combine(x, __shfl_xor_sync(~0u, x, 1));
      quarters[i / 4] = combine(x, __shfl_xor_sync(~0u, x, 2));
    }
    return combine(combine(quarters[0], quarters[1]), combine(quarters[2], quarters[3]));
  }

 private:
  QUIRE_DEVICE void mix_entries(int bit) {
    QUIRE_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i & bit) continue;
      const float low = at[i], high = at[i | bit];
      at[i] = low + high, at[i | bit] = low - high;
    }
  }

  QUIRE_DEVICE void mix_lanes(int bit) {
    const float sign = fresh_lane_id() & bit ? -1 : 1;
    QUIRE_UNROLL
    for (float& x : at) x = fmaf(sign, x, __shfl_xor_sync(~0u, x, bit));
  }
};

// Rotates a warp's own rows of a tile of queries in place, from T to fp16.
template <class T, class Target>
QUIRE_DEVICE void rotate_rows(Target& tile, int first_row, int rows) {
  const int lane = fresh_lane_id();
#pragma unroll 1
  for (int i = 0; i < rows / 8 * Target::kSlabs; ++i) {
    const int row = first_row + i / Target::kSlabs * 8 + lane / 4, slab = i % Target::kSlabs;
    const auto place = [&](int quarter) -> uint2& {
      return reinterpret_cast<uint2*>(
          tile.chunk(row, 8 * slab + 2 * quarter + lane / 2 % 2))[lane % 2];
    };
    Channels block = Channels::of<T>(place);
    block.rotate();
    QUIRE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) place(quarter) = block.halves(quarter);
  }
  __syncwarp();
}

}  // namespace quire
