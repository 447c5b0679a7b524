// A consumer warpgroup: 64 query rows against the tiles that the producer delivers.
#pragma once

#include "common/prefill_output.cuh"
#include "sm90/policy.cuh"
#include "sm90/products.cuh"

namespace quire::sm90 {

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

  // Leaves no barrier half arrived at.
  QUIRE_DEVICE void finish() const {
    if (mine_ == 0) take();
  }

 private:
  static constexpr int kFirstId = 1;  // 0 is __syncthreads.
  static constexpr int kPairThreads = 256;

  int mine_;
};

template <class Config>
class Consumer {
  using T = typename Config::T;
  using Fragment = QueriesDown<1>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr float kGain = Config::Format::template kGain<T>;

 public:
  QUIRE_DEVICE Consumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared), warp_(warp_id() - 4), turns_(warp_ / 4) {}

  QUIRE_DEVICE void run() {
    for (Ring<2>::Cursor at;; shared_.piece_ring.release(at)) {
      shared_.piece_ring.await_full(at);
      if (!shared_.pieces[at.stage].exists()) break;
      attend(shared_.pieces[at.stage]);
    }
    turns_.finish();
  }

 private:
  // Tile j is scored while tile j - 1 is summed, and weighed before that sum is awaited.
  QUIRE_DEVICE void attend(const Piece& piece) {
    Softmax<typename Config::Variant, Fragment> softmax(params_, piece, 16 * warp_, kGain);
    float scores[kKeys / 2], sums[Config::kColumns / 2] = {};
    uint32_t weights[kKeys / 4];
    const Range tiles = piece.tiles;

    shared_.q_ring.await_full(q_at_);
    shared_.k_ring.await_full(k_at_);
    begin_scores(scores);
    turns_.pass();
    end_scores<0>(scores);
    softmax.weigh(scores, tiles.begin * kKeys);
    await_keys_after(scores, tiles.size() > 1);
    pack(weights, scores);

#pragma unroll 1
    for (int tile = tiles.begin + 1; tile < tiles.end; ++tile) {
      begin_scores(scores);
      begin_sums(sums, weights);
      turns_.pass();
      end_scores<1>(scores);
      softmax.weigh(scores, tile * kKeys);
      await_keys_after(scores, tile + 1 < tiles.end);
      end_sums(sums, weights);
      softmax.rescale(sums);
      pack(weights, scores);
    }
    shared_.q_ring.release(q_at_);
    begin_sums(sums, weights);
    end_sums(sums, weights);
    write_rows<T>(params_, piece, 16 * warp_, softmax, sums, kGain);
  }

  // This wait ends a basic block. Within one, ptxas would lift the wait for the sums above the
  // softmax, and the two would no longer overlap.
  template <class Scores>
  QUIRE_DEVICE void await_keys_after(Scores& weighed, bool more) {
    ptx::pin(weighed);
    if (more) shared_.k_ring.await_full(k_at_);
  }

  template <class Scores>
  QUIRE_DEVICE void begin_scores(Scores& scores) {
    turns_.take();
    start_scores<T, Config::kDepth>(scores, shared_.q, warp_ / 4 * 64, shared_.k[k_at_.stage]);
  }

  template <int kPending, class Scores>
  QUIRE_DEVICE void end_scores(Scores& scores) {
    ptx::await_products<kPending>();
    ptx::pin(scores);
    shared_.k_ring.release(k_at_);
  }

  template <class Sums, class Weights>
  QUIRE_DEVICE void begin_sums(Sums& sums, Weights& weights) {
    shared_.v_ring.await_full(v_at_);
    start_sums<T>(sums, weights, shared_.v[v_at_.stage]);
  }

  template <class Sums, class Weights>
  QUIRE_DEVICE void end_sums(Sums& sums, Weights& weights) {
    ptx::await_products<0>();
    ptx::pin(sums);
    ptx::pin(weights);
    shared_.v_ring.release(v_at_);
  }

  static QUIRE_DEVICE void pack(uint32_t* weights, const float* scores) {
    QUIRE_UNROLL
    for (int key = 0; key < kKeys; key += 16) Fragment::pack<T>(weights + key / 4, scores, 0, key);
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  const int warp_;  // Among the consumers' warps.
  const Turns<Config::kConsumers> turns_;
  Ring<1>::Cursor q_at_;
  typename Ring<Config::Policy::kStages>::Cursor k_at_, v_at_;
};

}  // namespace quire::sm90
