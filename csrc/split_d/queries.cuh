// Brings a piece's rows of queries into shared memory, as the keys' rows lie there.
#pragma once

#include "split_d/policy.cuh"

namespace quire::hopper {

// For the whole score consumer. Eight lanes copy a row, and rows that do not exist are zeros.
template <class Config>
QUIRE_DEVICE void start_queries(const AttentionParams& params, const Piece& piece,
                                typename Config::Queries& tile) {
  using Variant = typename Config::Variant;
  const Layer& layer = params.layer;
  const int thread = BufferBarrier::thread(), own = thread % 8;
#pragma unroll 1
  for (int row = thread / 8; row < tile.kRows; row += 16) {
    const QueryRow query(layer.phases[Variant::kPhase], piece, Config::first_row(0) + row);
    const int token =
        query.exists ? token_of<Variant::kMayGroup>(params, piece, query.down).row : params.tokens;
    const auto copy = [&](const View& view, int size, int first_slab, int slabs) {
      const char* from = view.row(0, token, query.head) + 16 * own;
      const int left = token < params.tokens ? size - 8 * own : 0;
      QUIRE_UNROLL
      for (int slab = 0; slab < slabs; ++slab) {
        ptx::copy_async<16>(tile.chunk(row, 8 * (first_slab + slab) + own), from + 128 * slab,
                            64 * slab < left);
      }
    };
    if constexpr (Config::kLatent) {
      copy(params.q_v, layer.head_size_v, 0, 8), copy(params.q, layer.head_size, 8, 1);
    } else {
      copy(params.q, layer.head_size, 0, 8);
    }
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
