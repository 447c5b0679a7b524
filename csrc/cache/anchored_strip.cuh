// A strip of anchored keys in shared memory, with a copy of its page's anchor.
//
// Such keys are rotated, a block at a time; see rotation.cuh. Each block is a share of the anchor
// plus a step times 6-bit levels. Queries are rotated alike, and meet keys in fp16. The format
// says only where the codes and those two factors lie.
#pragma once

#include "cache/rotation.cuh"
#include "cache/strip.cuh"

namespace quire {

// For the page's next `keys` keys.
template <int kChunks, class Source>
QUIRE_DEVICE void fetch_anchor(uint4 (&anchor)[kChunks], const Source& source, unsigned lane,
                               int keys) {
  QUIRE_UNROLL
  for (int first = 0; first < kChunks; first += 32) {
    const int chunk = first + lane;
    if (chunk >= kChunks) continue;
    ptx::copy_async<16>(&anchor[chunk], source.anchor + 16 * chunk,
                        source.any_live(keys, 8 * chunk));
  }
}

template <class Format, int kColumns>
struct AnchoredStrip {
  static constexpr int kBlocks = kColumns / kKeyBlock;

  typename Format::template KeyStrip<kBlocks> stored;
  uint4 anchor[kColumns / 8];

  template <class Source>
  QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
    stored.fetch(source, lane);
    fetch_anchor(anchor, source, lane, kStripKeys);
  }

  // Converts the strip into 16 rows of an fp16 tile, for queries of type T, with the anchor added
  // in.
  template <class T, class Target>
  QUIRE_DEVICE void expand(Target& tile, int first_row) {
    if constexpr (kUnrotates<T, Format>) {
      expand_unrotated(tile, first_row);
    } else {
      expand_rotated(tile, first_row);
    }
  }

 private:
  // The four of a quarter, as fp16. 0x6400 is 1024, whose last bit is worth 1.
  static QUIRE_DEVICE uint2 levels(const typename Format::Codes& codes, int quarter) {
    const uint2 raised = codes.template of<0x64>(quarter);
    const auto lower = [](uint32_t pair) {
      return ptx::multiply_add_fp16(pair, kFp16Ones, (0xE400u + kZeroCode) * 0x10001u);
    };
    return {lower(raised.x), lower(raised.y)};
  }

  template <class Target>
  QUIRE_DEVICE void expand_rotated(Target& tile, int first_row) {
    const unsigned lane = fresh_lane_id(), row = lane % kStripKeys, half = lane / kStripKeys;
#pragma unroll 1  // A producer has registers for one block.
    for (unsigned block = 0; block < kBlocks; ++block) {
      const uint32_t both = stored.factors(row, block);
      const auto low = stored.codes(row, block, 2 * half),
                 high = stored.codes(row, block, 2 * half + 1);
      const auto key = [&](uint2 levels, uint32_t first, uint32_t second) -> uint2 {
        return {restore(levels.x, first, both), restore(levels.y, second, both)};
      };
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const unsigned chunk = 8 * block + 2 * quarter + half;
        const uint4 base = anchor[chunk];
        const uint2 left = key(levels(low, quarter), base.x, base.y);
        const uint2 right = key(levels(high, quarter), base.z, base.w);
        tile.chunk(row, chunk)[8 * first_row] = {left.x, left.y, right.x, right.y};
      }
    }
  }

  // step * levels + share * anchor, for a pair of channels.
  static QUIRE_DEVICE uint32_t restore(uint32_t levels, uint32_t anchor, uint32_t factors) {
    const uint32_t steps = ptx::multiply<Fp16>(levels, ptx::permute(factors, 0, 0x1010));
    return ptx::multiply_add_fp16(anchor, ptx::permute(factors, 0, 0x3232), steps);
  }

  template <class Target>
  QUIRE_DEVICE void expand_unrotated(Target& tile, int first_row) {
    const unsigned lane = fresh_lane_id(), own = lane % 4;
#pragma unroll 1
    for (unsigned turn = 0; turn < 2 * kBlocks; ++turn) {
      const unsigned row = turn % 2 * 8 + lane / 4, block = turn / 2;
      const auto codes = stored.codes(row, block, own);
      const uint32_t both = stored.factors(row, block);
      Channels key = Channels::of<Fp16>([&](int quarter) { return levels(codes, quarter); });
      const Channels base = Channels::of<Fp16>([&](int quarter) {
        return reinterpret_cast<const uint2*>(anchor)[16 * block + 4 * quarter + own];
      });
      const float step = ptx::to_float<Fp16>(both), share = ptx::to_float<Fp16>(both >> 16);
      QUIRE_UNROLL
      for (int i = 0; i < 16; ++i) key.at[i] = fmaf(base.at[i], share, key.at[i] * step);
      key.rotate(1 / kUnrotatedGain);
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        uint4* chunk = tile.chunk(row, 8 * block + 2 * quarter + own / 2) + 8 * first_row;
        reinterpret_cast<uint2*>(chunk)[own % 2] = key.halves(quarter);
      }
    }
  }
};

template <class Format, int kColumns>
using KeyStrip =
    std::conditional_t<kAnchored<Format>, AnchoredStrip<Format, kColumns>, Strip<Format, kColumns>>;

}  // namespace quire
