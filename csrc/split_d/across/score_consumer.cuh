// The score consumer of a tile of few rows. As in decode, keys take the long side of the product,
// so each warp has 16 keys of every row.
#pragma once

#include "prefill/hopper/products.cuh"
#include "split_d/across/dequantised.cuh"
#include "split_d/queries.cuh"

namespace quire::hopper::across {

// One product sums all four warps' weights, so the warps keep their maxima in step.
template <class Config>
struct GroupFragment : QueriesAcross<Config::kRows / 8> {
  using Warp = QueriesAcross<Config::kRows / 8>;

  static QUIRE_DEVICE bool any(bool yes) { return BufferBarrier::any_score(yes); }

  // The warps must have met since the last call, as they do in `any`.
  template <class Combine>
  static QUIRE_DEVICE void across_rows(float (&values)[Warp::kRows], Combine combine) {
    auto& of = ptx::shared_memory<typename Config::Shared>().buffer.of_warps;
    Warp::across_rows(values, combine);
    QUIRE_UNROLL
    for (int r = 0; r < Warp::kRows; ++r) {
      if (lane_id() < 4) of[threadIdx.x / 32 % 4][Warp::warp_row(r)] = values[r];
    }
    BufferBarrier::meet_scores();
    QUIRE_UNROLL
    for (int r = 0; r < Warp::kRows; ++r) {
      const int row = Warp::warp_row(r);
      values[r] = combine(combine(of[0][row], of[1][row]), combine(of[2][row], of[3][row]));
    }
  }
};

template <class Config>
class ScoreConsumer {
  using T = typename Config::Operand;
  using Format = typename Config::Format;
  using Fragment = GroupFragment<Config>;
  using RowSoftmax = Softmax<Config, Fragment>;
  static constexpr int kScores = Config::kRows / 2, kSets = Config::kWeightSets;

 public:
  QUIRE_DEVICE ScoreConsumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params), shared_(shared), barrier_(shared.buffer_barriers), warp_(warp_id() % 4) {}

  QUIRE_DEVICE void attend(const Piece& piece) {
    start_queries<Config>(params_, piece, shared_.q);
    RowSoftmax softmax(params_, piece, 0);
    await_queries<Config>(shared_);
    if constexpr (!std::is_same_v<T, typename Config::T>) {
      QUIRE_UNROLL
      for (int r = 0; r < Fragment::kRows; ++r)
        softmax.gains[r] = shared_.gains[Fragment::warp_row(r)];
    }

#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, at_.advance()) {
      float scores[kScores];
      if constexpr (kQuantised<Format>) {
        score_fp8(scores);
      } else {
        score(scores);
      }
      const uint32_t absent = absent_keys();
      Config::leave(shared_.parts[Config::kParts - 1],
                    at_);  // The value consumers release the others.
      softmax.admit(scores, tile * Config::kKeys + warp_ * kStripKeys,
                    [&](int offset) { return absent >> offset & 1; });
      softmax.weigh(scores);
      barrier_.await_free();
      leave_weights(scores, softmax);
      barrier_.give();
    }
    BufferBarrier::meet_scores();  // Another warp may still be reading the last maxima.
    softmax.finish();
    barrier_.await_free();
    leave(shared_.buffer.totals.maximum, softmax.maximum);
    leave(shared_.buffer.totals.sum, softmax.sum);
    barrier_.give();
  }

 private:
  QUIRE_DEVICE void score(float (&scores)[kScores]) {
    const Descriptor q(shared_.q, 0);
    const Descriptor k(shared_.rows[at_.stage], 0);
    QUIRE_UNROLL
    for (int part = 0; part < Config::kParts; ++part) {
      const Range columns = Config::columns_of(part);
      Config::enter(shared_.parts[part], at_);
      ptx::begin_products();
      QUIRE_UNROLL
      for (int d = columns.begin; d < columns.end; d += 16)
        ptx::wgmma_shared<T>(scores, k.columns(d), q.columns(d), d > 0);
      ptx::commit_products();
    }
    ptx::await_products<0>();
    ptx::pin(scores);
  }

  // Each 64 columns are dequantised while those before them are multiplied.
  QUIRE_DEVICE void score_fp8(float (&scores)[kScores]) {
    // Beside the scaled parts' scores, there are no registers to load the rotary part early.
    constexpr int kEarlyColumns = Config::kScaled ? Config::kColumns : Config::kDepth;
    const Descriptor q(shared_.q, 0);
    float unscaled[kSets][kScores];
    uint32_t operands[2][4][4];
    StoredOperands<T, Format, false, 4> latent;
    StoredOperands<T, typename Config::Rotary, false, 4> rotary;
    const auto load = [&](int d) {
      const Window window{shared_.rows[at_.stage], warp_ * kStripKeys, d / 16};
      if (Config::kArrivesWhole ? d == 0 : d % kPartColumns == 0)
        Config::enter(shared_.parts[d / kPartColumns], at_);
      d < Config::kColumns ? latent.load(window) : rotary.load(window);
    };
    load(0);
    QUIRE_UNROLL
    for (int d = 0; d < Config::kDepth; d += 64) {
      const int part = d / kPartColumns;
      const bool apart = Config::kScaled && part < kSets;
      auto& keys = operands[d / 64 % 2];
      if (d >= 128) ptx::await_products<1>();
      if (d == kEarlyColumns) load(d);
      d < Config::kColumns ? latent.dequantise(keys) : rotary.dequantise(keys);
      if (d + 64 < kEarlyColumns) load(d + 64);
      ptx::begin_products();
      QUIRE_UNROLL
      for (int step = 0; step < 4; ++step) {
        ptx::wgmma_held<T, false>(apart ? unscaled[part] : scores, keys[step],
                                  q.columns(d + 16 * step),
                                  d + step > Config::kScaled * part * kPartColumns);
      }
      ptx::commit_products();
    }
    ptx::await_products<0>();
    ptx::pin(scores);
    QUIRE_UNROLL
    for (int part = 0; part < Config::kScaled * kSets; ++part) {
      ptx::pin(unscaled[part]);
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i)
        scores[i] = fmaf(unscaled[part][i], scale(part, i), scores[i]);
    }
  }

  // Of the key of entry i.
  QUIRE_DEVICE float scale(int part, int i) const {
    const int key = warp_ * kStripKeys + Fragment::lane_offset() + Fragment::offset(i);
    return Config::kScaled ? shared_.scales[at_.stage][part][key] : 1;
  }

  // A bit for each key from the lane's first on that is no key at all.
  QUIRE_DEVICE uint32_t absent_keys() const {
    if constexpr (!Config::Variant::kSparse) return 0;
    const uint32_t bits = lane_id() == 0 ? shared_.absent[at_.stage][warp_] : 0;
    return __shfl_sync(~0u, bits, 0) >> Fragment::lane_offset();
  }

  QUIRE_DEVICE void leave_weights(const float* weights, const RowSoftmax& softmax) const {
    uint32_t words[kSets][kScores / 2];
    QUIRE_UNROLL
    for (int n = 0; n < kSets * kScores; n += 2) {
      const int set = n / kScores, i = n % kScores;
      words[set][i / 2] =
          ptx::transpose(ptx::pack<T>(weights[i] * scale(set, i), weights[i + 1] * scale(set, i)));
    }
    QUIRE_UNROLL
    for (int n = 0; n < kSets * kScores; n += 2) {
      const int set = n / kScores, i = n % kScores;
      uint4* keys =
          shared_.buffer.weights[set].chunk(i / 4 * 8 + lane_id() / 4, 2 * warp_ + i / 2 % 2);
      reinterpret_cast<uint32_t*>(keys)[lane_id() % 4] = words[set][i / 2];
    }
    float shrink[Fragment::kRows];
    QUIRE_UNROLL
    for (int r = 0; r < Fragment::kRows; ++r) shrink[r] = softmax.shrink(r);
    leave(shared_.buffer.shrink, shrink);
    ptx::fence_async_proxy();
  }

  // The first four threads have every row between them.
  static QUIRE_DEVICE void leave(float* to, const float (&of_rows)[Fragment::kRows]) {
    if (BufferBarrier::thread() >= 4) return;
    QUIRE_UNROLL
    for (int r = 0; r < Fragment::kRows; ++r) to[Fragment::warp_row(r)] = of_rows[r];
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  BufferBarrier barrier_;
  const int warp_;
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper::across
