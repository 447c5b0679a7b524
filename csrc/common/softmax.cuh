// The online softmax of one warp's query rows, in base 2.
#pragma once

#include "common/fragments.cuh"
#include "common/mask.cuh"
#include "ptx/arithmetic.cuh"

namespace quire {

// The maximum of a row that has seen no key. It is finite, so that differences are never NaN.
constexpr float kNoMaximum = -1e30f;

template <class Variant, class Fragment>
class Softmax {
 public:
  static constexpr int kRows = Fragment::kRows;

  float maximum[kRows];
  float sum[kRows];  // Each lane's own share, until `finish`.

  // `first_row` is the warp's first in the tile. `gain` undoes the cache format's power of two.
  QUIRE_DEVICE Softmax(const AttentionParams& params, const Piece& piece, int first_row, float gain)
      : params_(params), piece_(piece), first_row_(first_row) {
    scale_ = params.softmax_scale * params.q_descale.at(piece.request, piece.kv_head, 1) *
             params.k_descale.at(piece.request, piece.kv_head, 1) * (gain * kLog2E);
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) maximum[r] = kNoMaximum, sum[r] = 0;
  }

  // Turns the scores of the keys from `first_key` on into weights.
  template <int kScores>
  QUIRE_DEVICE void weigh(float (&scores)[kScores], int first_key) {
    constexpr int kKeys = Fragment::offset(kScores);
    const int lane_key = first_key + Fragment::lane_offset();
    float scale = scale_;
    // Plain scores are scaled inside the exponential, which takes a positive scale.
    if (params_.softcap > 0 || params_.alibi_slopes.data || !(scale > 0)) {
      shape(scores, lane_key);
      scale = 1;
    }
    if (Mask<Variant>{params_.layer, piece_}.cuts(first_key, kKeys)) mask(scores, lane_key);

    float top[kRows];
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) top[r] = -INFINITY;
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) {
      top[Fragment::row(i)] = fmaxf(top[Fragment::row(i)], scores[i]);
    }
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float tile = across_row<Fragment>(top[r], [](float a, float b) { return fmaxf(a, b); });
      const float raised = fmaxf(maximum[r], tile * scale);
      shrink_[r] = ptx::exp2(maximum[r] - raised);
      maximum[r] = raised;
      sum[r] *= shrink_[r];
    }
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], scale, -maximum[Fragment::row(i)]));
      sum[Fragment::row(i)] += scores[i];
    }
  }

  // Whether the last `weigh` raised a maximum anywhere in the warp.
  QUIRE_DEVICE bool raised() const {
    bool any = false;
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) any |= shrink_[r] != 1;
    return __any_sync(~0u, any);
  }

  // Brings the sums of earlier tiles to the maxima of the last `weigh`.
  template <int kSums>
  QUIRE_DEVICE void rescale(float (&sums)[kSums]) const {
    QUIRE_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] *= shrink_[Fragment::row(i)];
  }

  QUIRE_DEVICE void finish() {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sum[r] = across_row<Fragment>(sum[r], [](float a, float b) { return a + b; });
    }
  }

 private:
  QUIRE_DEVICE QueryRow query(int r) const {
    const Tiling& tiling = Variant::kPrefill ? params_.layer.prefill : params_.layer.decode;
    return {tiling, piece_, first_row_ + Fragment::warp_row(r)};
  }

  QUIRE_DEVICE int position(const QueryRow& row) const {
    return piece_.position + row.token - piece_.first_token;
  }

  // Scale, then softcap, then ALiBi.
  template <int kScores>
  QUIRE_DEVICE void shape(float (&scores)[kScores], int lane_key) const {
    const float scale =
        params_.softcap > 0 ? 2 * scale_ * ptx::reciprocal(params_.softcap) : scale_;
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) scores[i] *= scale;
    if (params_.softcap > 0) {
      // tanh(x) = 1 - 2 / (e^2x + 1). The hardware's tanh has only 11 bits.
      const float cap = params_.softcap * kLog2E;
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        scores[i] = fmaf(ptx::reciprocal(ptx::exp2(scores[i]) + 1), -2 * cap, cap);
      }
    }
    if (!params_.alibi_slopes.data) return;
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const QueryRow row = query(r);
      const float slope = row.exists ? params_.alibi_slopes.at(piece_.request, row.head, 0) : 0;
      const float ahead = position(row) - lane_key;
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        if (Fragment::row(i) == r) scores[i] -= slope * kLog2E * fabsf(ahead - Fragment::offset(i));
      }
    }
  }

  template <int kScores>
  QUIRE_DEVICE void mask(float (&scores)[kScores], int lane_key) const {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Range keys = Mask<Variant>{params_.layer, piece_}.visible(position(query(r)));
      const int begin = keys.begin - lane_key, end = keys.end - lane_key;
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const int key = Fragment::offset(i);
        const bool hidden = key >= end || (Variant::kLocal && key < begin);
        if (Fragment::row(i) == r && hidden) scores[i] = -INFINITY;
      }
    }
  }

  const AttentionParams& params_;
  const Piece& piece_;
  int first_row_;
  float scale_;
  float shrink_[kRows];
};

}  // namespace quire
