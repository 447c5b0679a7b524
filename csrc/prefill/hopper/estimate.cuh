// A skimmed prompt's estimate with wgmma.
#pragma once

#include "prefill/estimate.cuh"
#include "prefill/hopper/products.cuh"

namespace quire::hopper {

// Four warpgroups share each dequantised tile. Those that dequantise the next one multiply later,
// so their products fall under the others' exponentials.
template <int kDepth>
struct EstimatePolicy {
  static constexpr int kWarps = 16, kWarpTiles = 1;
  static constexpr int kKeys = kDepth <= 128 ? 128 : 64, kStages = 2, kBlocksPerSm = 1;

  // What a thread has written is then there for wgmma.
  static QUIRE_DEVICE void publish() { ptx::fence_async_proxy(); }

  template <int kScores, class QueryTile, class Keys>
  static QUIRE_DEVICE void score(float (&scores)[kScores], QueryTile& q, Keys& k) {
    Queries<Fp16, kDepth, false, QueryTile> queries;
    queries.take(q, warp_id());
    queries.start_scores(scores, k);
    ptx::await_products<0>();
    ptx::pin(scores);
  }
};

}  // namespace quire::hopper
