// Brings a piece's rows of queries into shared memory, as the keys' rows lie there.
#pragma once

#include "attention/queries.cuh"
#include "cache/rotation.cuh"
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
// suit. They take the products' type too.
template <class Config>
QUIRE_DEVICE void match_queries(typename Config::Shared& shared) {
  using T = typename Config::T;
  constexpr bool kConverts = !std::is_same_v<T, typename Config::Operand>;
  constexpr int kPairs = (Config::kScaled ? Config::kColumns : Config::kDepth) / 16;
  auto& tile = shared.q;
  const int thread = BufferBarrier::thread();
  __syncwarp();
#pragma unroll 1
  for (int row = thread / 8; row < tile.kRows; row += 16) {
    QueryGain gain = {1, 1};
    if constexpr (kConverts) {
      uint32_t magnitudes = 0;
      QUIRE_UNROLL
      for (int slab = 0; slab < tile.kSlabs; ++slab) {
        const uint4 words = tile.slabs[slab][row][thread % 8];
        for (const uint32_t pair : {words.x, words.y, words.z, words.w})
          magnitudes = ptx::larger_magnitude<T>(magnitudes, pair);
      }
      gain = QueryGain::of<T>(
          ptx::larger_magnitude<T>(magnitudes, __shfl_xor_sync(~0u, magnitudes, 4)));
      if (thread % 8 == 0) shared.gains[row] = gain.value;
      __syncwarp();
    }
    const auto join = [&](uint32_t low, uint32_t high, int half) {
      if constexpr (!kConverts) return ptx::permute(low, high, half ? 0x7632 : 0x5410);
      return ptx::pack<Fp16>(ptx::to_float<T>(low >> 16 * half) * gain.inverse,
                             ptx::to_float<T>(high >> 16 * half) * gain.inverse);
    };
#pragma unroll 2
    for (int pair = thread % 8; pair < kPairs; pair += 8) {
      uint4 *first = tile.chunk(row, 2 * pair), *second = tile.chunk(row, 2 * pair + 1);
      const uint4 a = *first, b = *second;
      const auto halves = [&](int half) -> uint4 {
        return {join(a.x, a.y, half), join(a.z, a.w, half), join(b.x, b.y, half),
                join(b.z, b.w, half)};
      };
      *first = halves(0), *second = halves(1);
    }
  }
}

template <class Config>
QUIRE_DEVICE void await_queries(typename Config::Shared& shared) {
  ptx::await_copies<0>();
  if constexpr (kQuantised<typename Config::Format>) match_queries<Config>(shared);
  ptx::fence_async_proxy();
  BufferBarrier::meet_scores();
}

}  // namespace quire::hopper
