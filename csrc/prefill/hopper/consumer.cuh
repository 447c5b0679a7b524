// A consumer warpgroup: 64 query rows against the tiles that the producer delivers.
#pragma once

#include "cache/rotation.cuh"
#include "prefill/hopper/policy.cuh"
#include "prefill/hopper/products.cuh"
#include "prefill/output.cuh"

namespace quire::hopper {

// Consumers start their products in turn, so that one's softmax falls under another's products.
template <int kConsumers>
class Turns {
 public:
  explicit QUIRE_DEVICE Turns(int consumer) : mine_(consumer) {
    if (mine_ == kConsumers - 1) pass();
  }

  QUIRE_DEVICE void take() const { ptx::named_sync(kFirstId + mine_, kPairThreads); }
  QUIRE_DEVICE void pass() const {
    ptx::named_arrive(kFirstId + (mine_ + 1 == kConsumers ? 0 : mine_ + 1), kPairThreads);
  }

  // Waits for this consumer's other warps.
  QUIRE_DEVICE void meet() const { ptx::named_sync(kFirstId + kConsumers + mine_, 128); }

  // Leaves no barrier half arrived at.
  static QUIRE_DEVICE void finish(int consumer) {
    if (consumer == 0) ptx::named_sync(kFirstId, kPairThreads);
  }

 private:
  static constexpr int kFirstId = 1;  // 0 is __syncthreads.
  static constexpr int kPairThreads = 256;

  int mine_;
};

template <class Config>
class Consumer {
  using T = typename Config::T;
  using Format = typename Config::Format;
  using Fragment = QueriesDown<1>;
  using RowSoftmax = Softmax<Config, Fragment>;
  static constexpr int kKeys = Config::kKeys;
  // About as many of a thread's scores as it can weigh while the second product runs.
  static constexpr int kEarly = kKeys / 4;

 public:
  QUIRE_DEVICE Consumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params),
        shared_(shared),
        warp_(warp_id() - 4 * Config::kProducers),
        turns_(warp_ / 4) {}

  // Each step scores a tile while it sums the one before, and weighs the scores before it awaits
  // that sum. Steps run on across the ends of pieces, so the products start up once a launch. The
  // first step's sums and the last one's scores are of no tile, and are dropped.
  QUIRE_DEVICE void run() {
    float scores[kKeys / 2], sums[Config::kColumns / 2] = {};
    uint32_t weights[kKeys / 4] = {};
    const Piece *piece = &next_piece(), *last = nullptr;
    RowSoftmax softmax = enter_piece(*piece), ended = softmax;
    Range tiles = piece->tiles;
    bool entered = true, summing = false, keys_in = false, values_in = false;

#pragma unroll 1
    for (;;) {
      const bool scoring = tiles.size() > 0;
      if (!keys_in && scoring) [[unlikely]]
        shared_.k_ring.await_full(at_);
      turns_.take();
      queries_.start_scores(scores, shared_.k[at_.stage]);
      if (!values_in) [[unlikely]]
        shared_.v_ring.await_full(at_);
      ptx::pin(sums), ptx::pin(weights);
      start_sums<typename Config::Weight>(sums, weights, shared_.v[at_.stage], summing);
      turns_.pass();
      const auto keys = Config::Source::template tile<kKeys>(*piece, tiles.begin * kKeys);

      ptx::await_products<1>();
      ptx::pin(scores);
      // The branch also keeps ptxas from lifting the wait for the sums above these exponentials.
      if (scoring) [[likely]] {
        if (!Config::kHoldsQueries && tiles.size() == 1) shared_.q_ring.release(q_at_);
        shared_.k_ring.leave(at_);
        softmax.admit(scores, keys);
        softmax.weigh(scores, {0, kEarly});
        ptx::pin(scores);
      }
      ptx::await_products<0>();
      ptx::pin(sums);
      ptx::pin(weights);
      shared_.v_ring.release(at_);
      // A look at a barrier takes some 60 cycles, which the remaining exponentials hide.
      keys_in = shared_.k_ring.is_full(at_), values_in = shared_.v_ring.is_full(at_);
      softmax.weigh(scores, {kEarly, kKeys / 2});
      pack(weights, scores);
      ptx::pin(softmax.sum);

      summing = !entered;  // A piece's first sums replace the last one's.
      if (entered) [[unlikely]] {
        if (last) leave_piece(*last, ended, sums);
        if (!scoring) break;

        if (!has_rows(*piece)) sit_out(tiles), keys_in = values_in = false;
      } else {
        softmax.rescale(sums);
      }
      entered = ++tiles.begin == tiles.end;
      if (entered) [[unlikely]] {
        last = piece, ended = softmax;
        piece = &next_piece();
        softmax = enter_piece(*piece);
        tiles = piece->tiles;
      }
    }
    turns_.finish(opaque(threadIdx.x) / 128 - Config::kProducers);
  }

 private:
  QUIRE_DEVICE const Piece& next_piece() {
    shared_.piece_ring.await_full(piece_at_);
    const Piece& piece = shared_.pieces[piece_at_.stage];
    piece_at_.advance();
    return piece;
  }

  QUIRE_DEVICE RowSoftmax enter_piece(const Piece& piece) {
    RowSoftmax softmax(params_, piece, 16 * warp_);
    if (piece.exists()) {
      shared_.q_ring.await_full(q_at_);
      if constexpr (kRotatesQueries<T, Format>) rotate_queries(softmax.gains);
      queries_.take(shared_.q[q_at_.stage], warp_);
      if (Config::kHoldsQueries) shared_.q_ring.release(q_at_);
    }
    return softmax;
  }

  QUIRE_DEVICE void rotate_queries(float* gains) {
    rotate_rows(shared_.q[q_at_.stage], 16 * warp_, gains);
    ptx::fence_async_proxy();
    if (!Config::kHoldsQueries) turns_.meet();  // wgmma reads all four warps' rows.
  }

  QUIRE_DEVICE bool has_rows(const Piece& piece) const {
    return warp_ / 4 * 64 < piece.rows.tokens * params_.layer.prefill().heads;
  }

  // Lets all but the first of these tiles pass. A piece of few rows then streams its keys as fast
  // as one consumer can take them.
  QUIRE_DEVICE void sit_out(Range& tiles) {
#pragma unroll 1
    for (; tiles.size() > 1; ++tiles.begin) {
      turns_.take(), turns_.pass();
      if (!Config::kHoldsQueries && tiles.size() == 2) shared_.q_ring.release(q_at_);
      shared_.k_ring.await_full(at_), shared_.k_ring.leave(at_);
      shared_.v_ring.await_full(at_), shared_.v_ring.release(at_);
    }
  }

  template <class Sums>
  QUIRE_DEVICE void leave_piece(const Piece& piece, RowSoftmax& softmax, Sums& sums) {
    write_rows<Config, Fragment>(params_, piece, {16 * warp_, 0}, softmax.finish(), sums);
    shared_.piece_ring.leave({int(&piece - shared_.pieces)});
  }

  static QUIRE_DEVICE void pack(uint32_t* weights, const float* scores) {
    QUIRE_UNROLL
    for (int key = 0; key < kKeys; key += 16)
      Fragment::pack<typename Config::Weight>(weights + key / 4, scores, 0, key);
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  const int warp_;  // Among the consumers' warps.
  const Turns<Config::kConsumers> turns_;
  Queries<typename Config::Key, Config::kDepth, Config::kHoldsQueries, typename Config::QueryTile>
      queries_;
  typename Config::PieceRing::Cursor piece_at_;
  typename Config::QueryRing::Cursor q_at_;
  typename Config::KvRing::Cursor at_;  // For both rings: V runs a stage behind K.
};

}  // namespace quire::hopper
