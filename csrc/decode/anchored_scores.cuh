// Decode's scores over anchored keys: step * (levels . query) + share * (anchor . query), for each
// 64 channels. The factors multiply scores, not keys, so a key costs only its unpacking.
#pragma once

#include "cache/anchored_strip.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

// products += a block of 16 rows times the queries. `row(quarter, half)` is the lane's part of one
// of its two.
template <class Queries, class Row>
QUIRE_DEVICE void multiply_block(float* products, const Queries& queries, int block, Row row) {
  QUIRE_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    // Or ptxas loads a tall tile's queries all at once, into registers that it does not have.
    if constexpr (Queries::kTiles == 4) __syncwarp();
    const uint2 upper = row(quarter, 0), lower = row(quarter, 1);
    QUIRE_UNROLL
    for (int tile = 0; tile < Queries::kTiles; ++tile) {
      const uint2 b = queries.operand(tile, 4 * block + quarter);
      ptx::mma<Fp16>(products + 4 * tile, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    }
  }
}

// With the anchor in eight rows and ones in the others, a lane's first two products are its own
// queries' with the anchor, and the other two are those queries' sums.
template <class Queries>
QUIRE_DEVICE void multiply_anchor(float* products, const Queries& queries, int block,
                                  const uint4* anchor, int lane) {
  multiply_block(products, queries, block, [&](int quarter, int half) {
    return half ? uint2{kFp16Ones, kFp16Ones}
                : reinterpret_cast<const uint2*>(anchor)[16 * block + 4 * quarter + lane % 4];
  });
}

// Adds a block's part to a strip's scores.
template <int kScores, class Keys>
QUIRE_DEVICE void apply_factors(float* scores, Keys& strip, int block, int lane,
                                const float* of_anchor, const float (&of_levels)[kScores]) {
  const uint32_t factors[] = {strip.factors(lane / 4, block), strip.factors(lane / 4 + 8, block)};
  QUIRE_UNROLL
  for (int i = 0; i < kScores; ++i) {
    const uint32_t both = factors[i / 2 % 2];
    scores[i] = fmaf(ptx::to_float<Fp16>(both >> 16), of_anchor[i & ~2], scores[i]);
    scores[i] = fmaf(ptx::to_float<Fp16>(both), of_levels[i], scores[i]);
  }
}

// For kStrips strips of one page, of which the first has the anchor. Scores are in units of
// kCodeUnit.
template <int kStrips, class Queries, class Pair>
QUIRE_DEVICE void score_anchored(float* scores, const Queries& queries, Pair* pairs) {
  constexpr int kScores = 4 * Queries::kTiles;
  // A tile that keeps its queries in shared memory has registers for one block at a time.
#pragma unroll(Queries::kShared ? 1 : 8)
  for (int block = 0; block < pairs->keys.kBlocks; ++block) {
    // Tall tiles have no registers for addresses that are worked out ahead.
    const int lane = Queries::kTiles > 1 ? fresh_lane_id() : lane_id();
    float common[kScores] = {};
    multiply_anchor(common, queries, block, pairs->keys.anchor, lane);
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) common[i] *= i & 2 ? -kZeroCode * kCodeUnit : kCodeUnit;

    QUIRE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      auto& strip = pairs[s].keys.stored;
      decltype(strip.codes(0, 0, 0)) rows[2];
      strip.load(rows, block, lane);
      float of_levels[kScores];  // Starting from the sums turns codes into levels.
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) of_levels[i] = common[i | 2];
      multiply_block(of_levels, queries, block,
                     [&](int quarter, int half) { return rows[half].template of<0>(quarter); });
      apply_factors(scores + s * kScores, strip, block, lane, common, of_levels);
    }
  }
  QUIRE_UNROLL
  for (int i = 0; i < kStrips * kScores; ++i) scores[i] *= queries.gain(Queries::Fragment::row(i));
}

}  // namespace quire::portable
