// Decode's scores over the anchored cache: step * (levels . query) + share * (anchor . query), for
// each 64 channels. The factors multiply scores, not keys, so a key costs only its unpacking.
#pragma once

#include "cache/anchored_strip.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

// For kStrips strips of one page, of which the first has the anchor. `query(tile, step)` is a
// lane's operand of the rotated queries, in the order of `Channels`.
template <int kQueryTiles, bool kShared, int kStrips, class Pair, class Query>
QUIRE_DEVICE void score_anchored(float* scores, Pair* pairs, Query query) {
  constexpr int kScores = 4 * kQueryTiles;
  // A tile that keeps its queries in shared memory has registers for one block at a time.
#pragma unroll(kShared ? 1 : 8)
  for (int block = 0; block < pairs->keys.kBlocks; ++block) {
    // Tall tiles have no registers for addresses that are worked out ahead.
    const int lane = kQueryTiles > 1 ? fresh_lane_id() : lane_id();

    const auto multiply = [&](float* products, auto operand) {
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint2 upper = operand(quarter, 0), lower = operand(quarter, 1);
        QUIRE_UNROLL
        for (int tile = 0; tile < kQueryTiles; ++tile) {
          const uint2 b = query(tile, 4 * block + quarter);
          ptx::mma<Fp16>(products + 4 * tile, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        }
      }
    };

    // With the anchor in every row, each lane gets its own queries' products.
    float of_anchor[kScores] = {};
    multiply(of_anchor, [&](int quarter, int) {
      return reinterpret_cast<const uint2*>(
          pairs->keys.anchor)[16 * block + 4 * quarter + lane % 4];
    });

    QUIRE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      auto& strip = pairs[s].keys.stored;
      const uint32_t factors[] = {strip.factors(lane / 4, block),
                                  strip.factors(lane / 4 + 8, block)};
      const auto add = [&](const float* products, int factor_shift) {
        QUIRE_UNROLL
        for (int i = 0; i < kScores; ++i) {
          float& score = scores[s * kScores + i];
          score = fmaf(ptx::to_float<Fp16>(factors[i / 2 % 2] >> factor_shift), products[i], score);
        }
      };
      add(of_anchor, 16);

      decltype(strip.codes(0, 0, 0)) rows[2];
      strip.load(rows, block, lane);
      float of_levels[kScores] = {};
      multiply(of_levels, [&](int quarter, int half) { return rows[half].levels(quarter); });
      add(of_levels, 0);
    }
  }
}

}  // namespace quire::portable
