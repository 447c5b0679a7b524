// The score consumer of a tile of 64 rows. As in prefill, queries take the long side of the
// product, so each warp has 16 rows.
#pragma once

#include "prefill/hopper/products.cuh"
#include "split_d/queries.cuh"

namespace quire::hopper::down {

template <class Config>
class ScoreConsumer {
  using T = typename Config::T;
  using Fragment = QueriesDown<1>;
  using RowSoftmax = Softmax<Config, Fragment>;
  static constexpr int kKeys = Config::kKeys, kParts = ceil_div(Config::kDepth, kPartColumns);

  // A tile's weights are given once the next tile is nearly scored, so that its softmax falls under
  // their products. Latent keys are values too, and could not wait so long to be replaced.
  static constexpr bool kGivesLate = !Config::kLatent;

 public:
  QUIRE_DEVICE ScoreConsumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared), barrier_(shared.buffer_barriers), warp_(warp_id() % 4) {}

  QUIRE_DEVICE void attend(const Piece& piece) {
    start_queries<Config>(params_, piece, shared_.q);
    RowSoftmax softmax(params_, piece, Config::first_row(warp_));
    const bool has_rows = Config::has_rows(params_, piece, warp_);
    await_queries<Config>(shared_);

#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, at_.advance()) {
      float scores[kKeys / 2];
      score(scores, kGivesLate && tile > piece.tiles.begin);
      const uint64_t absent = absent_keys();
      Config::leave(shared_.parts[kParts - 1], at_);
      if (has_rows) {
        softmax.admit(scores, tile * kKeys, [&](int offset) { return absent >> offset & 1; });
        softmax.weigh(scores);
      }
      barrier_.await_free();
      if (has_rows) leave_weights(scores, softmax);
      if (!kGivesLate) barrier_.give();
    }
    if (kGivesLate) barrier_.give();
    softmax.finish();
    barrier_.await_free();
    shared_.buffer.totals[BufferBarrier::thread()] = softmax;
    barrier_.give();
  }

 private:
  QUIRE_DEVICE void score(float (&scores)[kKeys / 2], bool gives) {
    const Descriptor q(shared_.q, 0);
    const Descriptor k(shared_.rows[at_.stage], 0);
    QUIRE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Range columns = Config::columns_of(part);
      Config::enter(shared_.parts[part], at_);
      ptx::begin_products();
      QUIRE_UNROLL
      for (int d = columns.begin; d < columns.end; d += 16)
        ptx::wgmma_shared<T>(scores, q.columns(d), k.columns(d), d > 0);
      ptx::commit_products();
      // Latent parts but the last are values too, which the value consumers release.
      if (!Config::kLatent && part > 0)
        ptx::await_products<1>(), Config::leave(shared_.parts[part - 1], at_);
      if (part == kParts - 1 && gives) barrier_.give();
    }
    ptx::await_products<0>();
    ptx::pin(scores);
  }

  // A bit for each key from the lane's first on that is no key at all.
  QUIRE_DEVICE uint64_t absent_keys() const {
    if constexpr (!Config::Variant::kSparse) return 0;
    const auto& all = reinterpret_cast<const uint64_t&>(shared_.absent[at_.stage]);
    return __shfl_sync(~0u, lane_id() == 0 ? all : 0, 0) >> Fragment::lane_offset();
  }

  QUIRE_DEVICE void leave_weights(const float* weights, const RowSoftmax& softmax) const {
    const int thread = BufferBarrier::thread();
    QUIRE_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t words[4];
      Fragment::pack<T>(words, weights, 0, key);
      shared_.buffer.weights[key / 16][thread] = {words[0], words[1], words[2], words[3]};
    }
    if (thread % 4 == 0) shared_.buffer.shrink[thread / 4] = {softmax.shrink(0), softmax.shrink(1)};
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  BufferBarrier barrier_;
  const int warp_;
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper::down
