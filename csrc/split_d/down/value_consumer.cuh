// A value consumer of a tile of 64 rows. The weights come to its registers, as the left operand.
#pragma once

#include "prefill/hopper/products.cuh"
#include "prefill/output.cuh"
#include "split_d/policy.cuh"

namespace quire::hopper::down {

template <class Config>
class ValueConsumer {
  using T = typename Config::T;
  using Fragment = QueriesDown<1>;
  static constexpr int kKeys = Config::kKeys, kColumns = Config::kColumns / 2;
  using Part = Tile<kKeys, kPartColumns>;

 public:
  QUIRE_DEVICE ValueConsumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared), barrier_(shared.buffer_barriers), warp_(warp_id() - 8) {}

  QUIRE_DEVICE void attend(const Piece& piece) {
    const bool has_rows = Config::has_rows(params_, piece, warp_);
    float sums[kColumns / 2] = {};
#pragma unroll 1
    for (int left = piece.tiles.size(); left > 0; --left, at_.advance()) {
      uint32_t weights[kKeys / 4] = {};
      barrier_.await_given();
      if (has_rows) take_weights(weights), rescale(sums);
      barrier_.free();
      accumulate(sums, weights);
    }
    barrier_.await_given();
    auto totals = shared_.buffer.totals[BufferBarrier::thread()];
    barrier_.free();
    const Corner corner = {Config::first_row(warp_), warp_ / 4 * kColumns};
    if (has_rows) write_rows<Config, Fragment>(params_, piece, corner, totals, sums);
  }

 private:
  QUIRE_DEVICE void rescale(float (&sums)[kColumns / 2]) const {
    const float2 shrink = shared_.buffer.shrink[BufferBarrier::thread() / 4];
    if (!__any_sync(~0u, shrink.x != 1 || shrink.y != 1)) [[likely]]
      return;
    QUIRE_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) sums[i] *= Fragment::row(i) ? shrink.y : shrink.x;
  }

  QUIRE_DEVICE void take_weights(uint32_t (&weights)[kKeys / 4]) const {
    QUIRE_UNROLL
    for (int i = 0; i < kKeys / 4; i += 4) {
      const uint4 four = shared_.buffer.weights[i / 4][BufferBarrier::thread()];
      weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z,
      weights[i + 3] = four.w;
    }
  }

  // Over its two parts of the next tile.
  QUIRE_DEVICE void accumulate(float (&sums)[kColumns / 2], uint32_t (&weights)[kKeys / 4]) {
    const int first = (Config::kFirstValue + warp_ / 4 * kColumns) / kPartColumns;
    const auto* parts = reinterpret_cast<const Part*>(&shared_.rows[at_.stage]) + first;
    auto* rings = shared_.parts + first;
    auto* halves = reinterpret_cast<float (*)[kPartColumns / 2]>(sums);
    ptx::pin(sums), ptx::pin(weights);
    QUIRE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (!Config::kLatent) Config::enter(rings[i], at_);  // Else the score consumer has.
      start_sums<T>(halves[i], weights, parts[i]);
    }
    ptx::await_products<1>(), Config::leave(rings[0], at_);
    ptx::await_products<0>(), Config::leave(rings[1], at_);
    ptx::pin(sums), ptx::pin(weights);
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  BufferBarrier barrier_;
  const int warp_;  // Among both value consumers' warps.
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper::down
