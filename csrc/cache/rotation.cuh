// The anchored cache's rotation, of keys as they are written and of queries as they are read.
#pragma once

#include "base/warp.cuh"
#include "cache/format.cuh"
#include "ptx/mma.cuh"

namespace quire {

QUIRE_DEVICE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high, low = sum;
}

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
      if (!(i & bit)) butterfly(at[i], at[i | bit]);
    }
  }

  QUIRE_DEVICE void mix_lanes(int bit) {
    const float sign = fresh_lane_id() & bit ? -1 : 1;
    QUIRE_UNROLL
    for (float& x : at) x = fmaf(sign, x, __shfl_xor_sync(~0u, x, bit));
  }
};

// From the `larger_magnitude` of each of the four lanes that hold a row.
template <class T>
QUIRE_DEVICE float row_magnitude(uint32_t magnitudes) {
  float top = fmaxf(ptx::to_float<T>(magnitudes), ptx::to_float<T>(magnitudes >> 16));
  top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
  return fmaxf(top, __shfl_xor_sync(~0u, top, 2));
}

// Queries meet keys in fp16, which lacks bfloat16's range. So each row is divided by the power of
// two that puts its largest channel just under 2^15, and its scores are multiplied by it again.
struct QueryGain {
  float value, inverse;

  template <class T>
  static QUIRE_DEVICE QueryGain of(uint32_t magnitudes) {
    const float top = row_magnitude<T>(magnitudes);
    const uint32_t exponent = most(__float_as_uint(top) >> 23, 127u - 46) - 14;
    return {__uint_as_float(exponent << 23), __uint_as_float((254 - exponent) << 23)};
  }
};

// Rotates 16 rows of a tile of bfloat16 queries in place, to fp16, and leaves the gains of the
// lane's two. Prefill's products wait for this, so tensor cores mix each 16 channels.
template <class Target>
QUIRE_DEVICE void rotate_rows(Target& tile, int first_row, float* gains) {
  const int lane = fresh_lane_id();
  const auto load = [&](uint32_t (&square)[4], int step) {
    ptx::load_matrices<false>(square, tile.chunk(first_row + lane % 16, 2 * step + lane / 16));
  };
  uint32_t square[4], magnitudes[2] = {};
#pragma unroll 4
  for (int step = 0; step < 4 * Target::kSlabs; ++step) {
    load(square, step);
    QUIRE_UNROLL
    for (int m = 0; m < 4; ++m)
      magnitudes[m % 2] = ptx::larger_magnitude<Bf16>(magnitudes[m % 2], square[m]);
  }
  const QueryGain gain[] = {QueryGain::of<Bf16>(magnitudes[0]), QueryGain::of<Bf16>(magnitudes[1])};
  gains[0] = gain[0].value, gains[1] = gain[1].value;

  // The lane's part of the 8x8 Hadamard matrix, over 64. The larger one is made of it, with signs.
  const auto entry = [&](int row) { return (__popc(row & lane / 4) % 2 ? -1.f : 1.f) / kKeyBlock; };
  const uint32_t plus = ptx::pack<Bf16>(entry(lane % 4 * 2), entry(lane % 4 * 2 + 1));
#pragma unroll 1
  for (int slab = 0; slab < Target::kSlabs; ++slab) {
    uint32_t squares[4][4];
    QUIRE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) load(squares[quarter], 4 * slab + quarter);
    __syncwarp();
    QUIRE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float mixed[4][4] = {};
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter)
        ptx::mma<Bf16>(mixed[quarter], squares[quarter], plus, half ? plus ^ 0x80008000 : plus);
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i) {
        butterfly(mixed[0][i], mixed[1][i]), butterfly(mixed[2][i], mixed[3][i]);
        butterfly(mixed[0][i], mixed[2][i]), butterfly(mixed[1][i], mixed[3][i]);
      }
      QUIRE_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int quarter = n / 2, r = n % 2;
        const float* pair = mixed[quarter] + 2 * r;
        uint4* chunk = tile.chunk(lane / 4, 2 * quarter + half) +
                       8 * (slab * Target::kRows + first_row + 8 * r);
        reinterpret_cast<uint32_t*>(chunk)[lane % 4] =
            ptx::pack<Fp16>(pair[0] * gain[r].inverse, pair[1] * gain[r].inverse);
      }
    }
  }
  __syncwarp();
}

}  // namespace quire
