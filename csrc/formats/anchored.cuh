// The anchored cache; docs/internals/layouts.md gives its layout. Values are as NVFP4's, but their
// scales are E5M3: fp16's top bits, with its range. Keys are rows of 6-bit codes.
#pragma once

#include "cache/strip.cuh"
#include "formats/nvfp4.cuh"
#include "ptx/mma.cuh"

namespace quire {

struct Anchored : Fp4<Minifloat<5, 3, 0xE2>> {
  static constexpr const char* kName = "anchored";
  static constexpr bool kAnchored = true;
  template <class T>
  static constexpr float kGain = std::is_same_v<T, Bf16> ? 1 << 14 : 1;

  template <class T>
  static QUIRE_DEVICE uint32_t scales(uint32_t low, uint32_t high, int byte) {
    const uint32_t codes = ptx::permute(low, high, 0x4400 + byte * 0x1111) & 0x00FF00FF;
    const uint32_t bits = codes << (T::kMantissa - Scale::kMantissa);
    if constexpr (std::is_same_v<T, Fp16>) return bits;
    return times_power_of_two<T>(times_power_of_two<T>(bits, 112), 112);
  }

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int j) {
    return at_size<T>(Fp4::spread<T>(word, j));
  }

  template <class T>
  static QUIRE_DEVICE uint32_t in_order(uint32_t word, int j) {
    return at_size<T>(Fp4::in_order<T>(word, j));
  }

  // One lane's 16 codes of a block: the same word of its three 16-byte chunks. Chunk i has quarter
  // i in the low six bits of its bytes, and two bits of the last quarter above them.
  struct Codes {
    uint32_t words[3];

    // The four of a quarter, each in 16 bits, under this upper byte.
    template <uint32_t kHighByte>
    QUIRE_DEVICE uint2 of(int quarter) const {
      const uint32_t bytes =
          quarter < 3 ? words[quarter]
                      : ptx::select_bits(0x0F0F0F0F,
                                         ptx::select_bits(0x03030303, words[0] >> 6, words[1] >> 4),
                                         words[2] >> 2);
      return {ptx::permute(bytes & 0x3F3F3F3F, kHighByte, 0x4140),
              ptx::permute(bytes & 0x3F3F3F3F, kHighByte, 0x4342)};
    }
  };

  template <int kBlocks>
  struct KeyStrip {
    static constexpr int kAcross = 3 * kBlocks;  // Chunks of a row.

    uint4 memory[kStripKeys * kAcross];
    uint32_t steps_and_shares[kBlocks][kStripKeys];

    // Rows follow each other as in a page, so that a line of the cache fills a line here. Swizzled
    // within it, a chunk of eight consecutive rows covers all banks.
    QUIRE_DEVICE uint4& chunk(unsigned row, unsigned at) {
      constexpr unsigned kSpan = even_factor(kBlocks, 8);
      return memory[(row * kAcross + at) ^ row / (8 / kSpan) % kSpan];
    }

    template <class Source>
    QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
#pragma unroll 3  // More addresses at once would spill.
      for (unsigned first = 0; first < kStripKeys * kAcross; first += 32) {
        const unsigned row = (first + lane) / kAcross, at = (first + lane) % kAcross;
        if (kAcross % 2 && row >= kStripKeys) continue;
        ptx::copy_async<16>(&chunk(row, at), source.data + uint64_t(row) * source.stride + 16 * at,
                            source.live(row, at / 3 * kKeyBlock));
      }
      copy_scales<kBlocks>(source, lane,
                           [this](int row, int block) { return &steps_and_shares[block][row]; });
    }

    QUIRE_DEVICE uint32_t factors(int row, int block) { return steps_and_shares[block][row]; }

    // What lane `part` of four has of a key's block.
    QUIRE_DEVICE Codes codes(int row, int block, int part) {
      const auto word = [&](int i) {
        return reinterpret_cast<uint32_t*>(&chunk(row, 3 * block + i))[part];
      };
      return {word(0), word(1), word(2)};
    }

    // Those of the lane's two rows of an `mma` operand.
    QUIRE_DEVICE void load(Codes (&rows)[2], int block, int lane) {
      uint32_t first[4], last[4];  // Keys 0-7 and keys 8-15 of one chunk, then of the next.
      ptx::load_matrices<false>(first, &chunk(lane % 16, 3 * block + lane / 16));
      ptx::load_matrices<false>(last, &chunk(lane % 16, 3 * block + 2));
      rows[0] = {first[0], first[2], last[0]}, rows[1] = {first[1], first[3], last[1]};
    }
  };

  // For the four lanes that have encoded a key's block.
  static QUIRE_DEVICE void store_key(const Cache& cache, Place at, int block,
                                     const uint32_t (&codes)[16], uint32_t factors) {
    const auto words = [&](const View& view) {
      return reinterpret_cast<uint32_t*>(view.row(at.page, at.token, at.head));
    };
    QUIRE_UNROLL
    for (int chunk = 0; chunk < 3; ++chunk) {
      uint32_t word = 0;
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i) {
        word |= (codes[4 * chunk + i] | (codes[12 + i] >> 2 * chunk & 3) << 6) << 8 * i;
      }
      words(cache.k)[12 * block + 4 * chunk + lane_id() % 4] = word;
    }
    if (lane_id() % 4 == 0) words(cache.k_scales)[block] = factors;
  }

 private:
  // An fp16 scale has no room for the power of two that converts the values.
  template <class T>
  static QUIRE_DEVICE uint32_t at_size(uint32_t pair) {
    return std::is_same_v<T, Fp16> ? times_power_of_two<T>(pair, T::kBias - Code::kBias) : pair;
  }
};

}  // namespace quire
