// Brings a piece's rows of queries into shared memory, as the keys' rows lie there.
#pragma once

#include "attention/queries.cuh"
#include "split_d/policy.cuh"

namespace quire::hopper {

// For the whole score consumer.
template <class Config>
QUIRE_DEVICE void start_queries(const AttentionParams& params, const Piece& piece,
                                typename Config::Queries& tile) {
  using Variant = typename Config::Variant;
  const Layer& layer = params.layer;
#pragma unroll 1
  for (int row = BufferBarrier::thread() / 8; row < tile.kRows; row += 16) {
    const QueryRow query(layer.phases[Variant::kPhase], piece, Config::first_row(0) + row);
    const int token = query_token<Variant::kMayGroup>(params, piece, query);
    if (Config::kLatent)
      gather_query(tile, row, {0, 8}, params, params.q_v, token, query.head, layer.head_size_v);
    gather_query(tile, row, {8 * Config::kLatent, tile.kSlabs}, params, params.q, token, query.head,
                 layer.head_size);
  }
  ptx::commit_copies();
}

// Dequantising puts the even ones of each 16 FP8 columns before the odd ones, so queries follow
// suit.
template <class Config>
QUIRE_DEVICE void shuffle_queries(typename Config::Queries& tile) {
  constexpr int kPairs = (Config::kScaled ? Config::kColumns : Config::kDepth) / 16;
  const int thread = BufferBarrier::thread();
  __syncwarp();
#pragma unroll 1
  for (int row = thread / 8; row < tile.kRows; row += 16) {
#pragma unroll 2
    for (int pair = thread % 8; pair < kPairs; pair += 8) {
      uint4 *first = tile.chunk(row, 2 * pair), *second = tile.chunk(row, 2 * pair + 1);
      const uint4 a = *first, b = *second;
      const auto halves = [&](uint32_t which) -> uint4 {
        return {ptx::permute(a.x, a.y, which), ptx::permute(a.z, a.w, which),
                ptx::permute(b.x, b.y, which), ptx::permute(b.z, b.w, which)};
      };
      *first = halves(0x5410), *second = halves(0x7632);
    }
  }
}

template <class Config>
QUIRE_DEVICE void await_queries(typename Config::Queries& tile) {
  ptx::await_copies<0>();
  if constexpr (kQuantised<typename Config::Format>) shuffle_queries<Config>(tile);
  ptx::fence_async_proxy();
  BufferBarrier::meet_scores();
}

}  // namespace quire::hopper
