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

  // Converts the strip into 16 rows of an fp16 tile, for queries of type T. They stay rotated, and
  // the anchor is added in.
  template <class T, class Target>
  QUIRE_DEVICE void expand(Target& tile, int first_row) {
    const unsigned lane = fresh_lane_id(), row = lane % kStripKeys, half = lane / kStripKeys;
#pragma unroll 1  // A producer has registers for one block.
    for (unsigned block = 0; block < kBlocks; ++block) {
      const uint32_t both = factors[block][row];
      uint32_t low[3], high[3];
      QUIRE_UNROLL
      for (int i = 0; i < 3; ++i) {
        const uint2 words = reinterpret_cast<const uint2*>(&codes[block][row][i])[half];
        low[i] = words.x, high[i] = words.y;
      }
      const auto key = [&](uint2 levels, uint32_t first, uint32_t second) -> uint2 {
        return {restore<T>(levels.x, first, both), restore<T>(levels.y, second, both)};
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

 private:
  // step * levels + share * anchor, for a pair of channels. Paired arithmetic rounds twice, which
  // only a bf16 model, with three bits fewer, does not notice.
  template <class T>
  static QUIRE_DEVICE uint32_t restore(uint32_t levels, uint32_t anchor, uint32_t factors) {
    if constexpr (std::is_same_v<T, Bf16>) {
      const uint32_t steps = ptx::multiply<Fp16>(levels, ptx::permute(factors, 0, 0x1010));
      return ptx::multiply_add_fp16(anchor, ptx::permute(factors, 0, 0x3232), steps);
    } else {
      const auto at = [](uint32_t pair, int half) { return ptx::to_float<T>(pair >> 16 * half); };
      const auto channel = [&](int half) {
        return fmaf(at(anchor, half), at(factors, 1), at(levels, half) * at(factors, 0));
      };
      return ptx::pack<Fp16>(channel(0), channel(1));
    }
  }
};

template <class Format, int kColumns>
using KeyStrip =
    std::conditional_t<kAnchored<Format>, AnchoredStrip<kColumns>, Strip<Format, kColumns>>;

}  // namespace quire
