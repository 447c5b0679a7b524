// A strip of the anchored cache's keys in shared memory, with a copy of its page's anchor.
#pragma once

#include <bit>

#include "cache/strip.cuh"

namespace quire {

template <int kColumns>
struct AnchoredStrip {
  static constexpr int kBlocks = kColumns / Anchored::kBlock;
  static constexpr int kDown = 8 / std::bit_ceil(unsigned(kBlocks));  // Rows of one copy.

  // Rows are three chunks apart, so a chunk of eight consecutive rows covers all banks.
  uint4 codes[kBlocks][kStripKeys][3];
  uint32_t factors[kBlocks][kStripKeys];  // A step and a share, as fp16.
  uint4 anchor[kColumns / 8];

  // One copy takes whole rows, which follow each other in a page: it asks L2 for whole lines.
  template <class Source>
  QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
    constexpr unsigned kAcross = 3 * kBlocks;
    const unsigned row = lane / kAcross, block = lane % kAcross / 3;
    if (row < kDown) {
      const char* from = source.data + uint64_t(row) * source.stride + lane % kAcross * 16;
#pragma unroll(kDown > 1 ? 8 : 4)  // Sixteen addresses at once would spill.
      for (int down = 0; down < kStripKeys; down += kDown) {
        ptx::copy_async<16>(&codes[block][row + down][lane % 3],
                            from + uint64_t(down) * source.stride,
                            source.live(row + down, Anchored::kBlock * block));
      }
    }
    copy_scales<kBlocks>(source, lane, [this](int row, int word) { return &factors[word][row]; });
    QUIRE_UNROLL
    for (int first = 0; first < kColumns / 8; first += 32) {
      const int chunk = first + lane;
      if (chunk >= kColumns / 8) continue;
      ptx::copy_async<16>(&anchor[chunk], source.anchor + 16 * chunk, source.any_live(8 * chunk));
    }
  }

  // Converts the strip into 16 rows of a tile. They stay rotated, and the anchor is added in: fp16
  // has three bits more than the bf16 keys that were stored.
  template <class T, class Target>
  QUIRE_DEVICE void expand(Target& tile, int first_row) {
    static_assert(std::is_same_v<T, Fp16>);
    const unsigned lane = fresh_lane_id(), row = lane % kStripKeys, half = lane / kStripKeys;
#pragma unroll 1  // A producer has registers for one block.
    for (unsigned block = 0; block < kBlocks; ++block) {
      const uint32_t both = factors[block][row];
      const uint32_t step = ptx::permute(both, 0, 0x1010), share = ptx::permute(both, 0, 0x3232);
      uint32_t low[3], high[3];
      QUIRE_UNROLL
      for (int i = 0; i < 3; ++i) {
        const uint2 words = reinterpret_cast<const uint2*>(&codes[block][row][i])[half];
        low[i] = words.x, high[i] = words.y;
      }
      const auto key = [&](uint2 levels, uint32_t first, uint32_t second) -> uint2 {
        return {ptx::multiply_add_fp16(first, share, ptx::multiply<Fp16>(levels.x, step)),
                ptx::multiply_add_fp16(second, share, ptx::multiply<Fp16>(levels.y, step))};
      };
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const unsigned chunk = 8 * block + 2 * quarter + half;
        const uint4 base = anchor[chunk];
        const uint2 left = key(Anchored::levels(low, quarter), base.x, base.y);
        const uint2 right = key(Anchored::levels(high, quarter), base.z, base.w);
        tile.chunk(row, chunk)[8 * first_row] = {left.x, left.y, right.x, right.y};
      }
    }
  }
};

template <class Format, int kColumns>
using KeyStrip =
    std::conditional_t<kAnchored<Format>, AnchoredStrip<kColumns>, Strip<Format, kColumns>>;

}  // namespace quire
