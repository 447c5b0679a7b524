// Decode's scores over the anchored cache: step * (levels . query) + share * (anchor . query), for
// each 64 channels. The factors multiply scores, not keys, so a key costs only its unpacking.
#pragma once

#include "cache/anchored_strip.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

// `query(tile, step)` is a lane's operand of the rotated queries, in the order of `Channels`.
template <int kQueryTiles, bool kShared, int kColumns, class Query>
QUIRE_DEVICE void score_anchored(float* scores, const AnchoredStrip<kColumns>& strip, Query query) {
  // A tile that keeps its queries in shared memory has registers for one block at a time.
#pragma unroll(kShared ? 1 : 8)
  for (int block = 0; block < strip.kBlocks; ++block) {
    // Tall tiles have no registers for addresses that are worked out ahead.
    const int lane = kQueryTiles > 1 ? fresh_lane_id() : lane_id();
    const uint32_t factors[] = {strip.factors[block][lane / 4], strip.factors[block][lane / 4 + 8]};

    // Adds the product with `operand(quarter)`, times the factor that lies at bit `shift`.
    const auto add = [&](int shift, auto operand) {
      float products[4 * kQueryTiles] = {};
      QUIRE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint2 upper = operand(quarter, 0), lower = operand(quarter, 1);
        QUIRE_UNROLL
        for (int tile = 0; tile < kQueryTiles; ++tile) {
          const uint2 b = query(tile, 4 * block + quarter);
          ptx::mma<Fp16>(products + 4 * tile, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        }
      }
      QUIRE_UNROLL
      for (int i = 0; i < 4 * kQueryTiles; ++i) {
        scores[i] = fmaf(ptx::to_float<Fp16>(factors[i / 2 % 2] >> shift), products[i], scores[i]);
      }
    };

    // With the anchor in every row, each lane gets its own queries' products.
    add(16, [&](int quarter, int) {
      return reinterpret_cast<const uint2*>(strip.anchor)[16 * block + 4 * quarter + lane % 4];
    });

    uint32_t first[4], last[4];  // Keys 0-7 and keys 8-15 of one chunk, then of the next.
    ptx::load_matrices<false>(first, &strip.codes[block][lane % 16][lane / 16]);
    ptx::load_matrices<false>(last, &strip.codes[block][lane % 16][2]);
    add(0, [&](int quarter, int half) {
      return Anchored::levels({first[half], first[2 + half], last[half]}, quarter);
    });
  }
}

}  // namespace quire::portable
