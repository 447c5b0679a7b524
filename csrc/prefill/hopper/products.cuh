// Prefill's two products as wgmma over Tiles. Both return at once; the caller awaits them.
#pragma once

#include "cache/strip.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace quire::hopper {

// A wgmma descriptor counts in 16-byte chunks, and its low word is all that moves within a tile.
template <class Source>
class Descriptor {
 public:
  Descriptor() = default;

  QUIRE_DEVICE Descriptor(const Source& tile, int first_row)
      : low_(ptx::shared_address(tile.slabs[0][first_row]) % kWindow / 16 + (kSlabChunks << 16)) {}

  // 16 columns of every row.
  QUIRE_DEVICE uint64_t columns(int first) const {
    return at(first / 64 * kSlabChunks + first % 64 / 8);
  }

  // 16 rows of every slab.
  QUIRE_DEVICE uint64_t rows(int first) const { return at(first * 8); }

 private:
  // The leading offset is from slab to slab, and the stride from eight rows to the next eight.
  static constexpr uint32_t kSlabChunks = Source::kRows * 8, kEightRows = 64,
                            kSwizzle128 = 1u << 30;

  static constexpr uint32_t kWindow = 1 << 18;  // Above it, an address has the block's rank.

  QUIRE_DEVICE uint64_t at(uint32_t chunks) const {
    return uint64_t(kSwizzle128 | kEightRows) << 32 | (low_ + chunks);
  }

  uint32_t low_;
};

// A consumer's 64 rows of Q. Held in registers, they spare a third of the product's reads of
// shared memory, and leave their tile free for the next piece's.
template <class T, int kDepth, bool kHeld, class Source>
class Queries {
 public:
  QUIRE_DEVICE void take(Source& tile, int warp) {
    if constexpr (kHeld) {
      const int lane = fresh_lane_id();
      QUIRE_UNROLL
      for (int step = 0; step < kDepth / 16; ++step) {
        ptx::load_matrices<false>(held_[step],
                                  tile.chunk(16 * warp + lane % 16, 2 * step + lane / 16));
      }
    } else {
      rows_ = Descriptor(tile, warp / 4 * 64);
    }
  }

  // scores = the rows times K transposed.
  template <int kScores, class Keys>
  QUIRE_DEVICE void start_scores(float (&scores)[kScores], const Keys& k) {
    const Descriptor b(k, 0);
    ptx::begin_products();
    QUIRE_UNROLL
    for (int d = 0; d < kDepth; d += 16) {
      if constexpr (kHeld) {
        ptx::wgmma_held<T, false>(scores, held_[d / 16], b.columns(d), d > 0);
      } else {
        ptx::wgmma_shared<T>(scores, rows_.columns(d), b.columns(d), d > 0);
      }
    }
    ptx::commit_products();
  }

 private:
  uint32_t held_[kDepth / 16][4];
  Descriptor<Source> rows_;
};

// sums (+)= weights times V. Both arrays must be pinned before.
template <class T, int kSums, int kWords, class Values>
QUIRE_DEVICE void start_sums(float (&sums)[kSums], uint32_t (&weights)[kWords], const Values& v,
                             bool add = true) {
  const Descriptor b(v, 0);
  ptx::begin_products();
  QUIRE_UNROLL
  for (int key = 0; key < Values::kRows; key += 16) {
    ptx::wgmma_held<T, true>(sums, weights + key / 4, b.rows(key), add || key > 0);
  }
  ptx::commit_products();
}

}  // namespace quire::hopper
