// Decode's scores over anchored keys: step * (levels . query) + share * (anchor . query), for each
// 64 channels. The factors multiply scores, not keys, so a key costs only its unpacking.
#pragma once

#include "cache/anchored_strip.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

// For the kStrips strips `strip(s)` of the page with this anchor. Scores are in units of kCodeUnit.
template <int kStrips, int kChunks, class Queries, class StripAt>
QUIRE_DEVICE void score_anchored(float* scores, const Queries& queries,
                                 const uint4 (&anchor)[kChunks], StripAt strip) {
  using Codes = decltype(strip(0).codes(0, 0, 0));
  constexpr int kScores = 4 * Queries::kTiles;
  // A tile that keeps its queries in shared memory has registers for one block at a time.
#pragma unroll(Queries::kShared ? 1 : 8)
  for (int block = 0; block < 8 * kChunks / kKeyBlock; ++block) {
    // Tall tiles have no registers for addresses that are worked out ahead.
    const int lane = Queries::kTiles > 1 ? fresh_lane_id() : lane_id();

    const auto multiply = [&](float* products, auto operand) {
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint2 upper = operand(quarter, 0), lower = operand(quarter, 1);
        QUIRE_UNROLL
        for (int tile = 0; tile < Queries::kTiles; ++tile) {
          const uint2 b = queries.operand(tile, 4 * block + quarter);
          ptx::mma<Fp16>(products + 4 * tile, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        }
      }
    };

    // With the anchor in eight rows and ones in the others, each lane gets its own queries'
    // products with the anchor, and the sums that turn codes into levels.
    float common[kScores] = {};
    multiply(common, [&](int quarter, int half) {
      return half ? uint2{kFp16Ones, kFp16Ones}
                  : reinterpret_cast<const uint2*>(anchor)[16 * block + 4 * quarter + lane % 4];
    });
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) common[i] *= i & 2 ? -Codes::kZero * kCodeUnit : kCodeUnit;

    QUIRE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      Codes rows[2];
      strip(s).load(rows, block, lane);
      float of_levels[kScores];
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) of_levels[i] = common[i | 2];
      multiply(of_levels,
               [&](int quarter, int half) { return rows[half].template of<0>(quarter); });

      const uint32_t factors[] = {strip(s).factors(lane / 4, block),
                                  strip(s).factors(lane / 4 + 8, block)};
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const uint32_t both = factors[i / 2 % 2];
        float& score = scores[s * kScores + i];
        score = fmaf(ptx::to_float<Fp16>(both >> 16), common[i & ~2], score);
        score = fmaf(ptx::to_float<Fp16>(both), of_levels[i], score);
      }
    }
  }
}

}  // namespace quire::portable
