// The online softmax of one warp's query rows, in base 2.
#pragma once

#include "attention/scores.cuh"

namespace quire {

// The maximum of a row that has seen no key. It is finite, so that differences are never NaN.
constexpr float kNoMaximum = -3e38f;

// A row's `maximum` need only keep its weights in range. When it is raised, it is set so that the
// largest weight is 2^10, which leaves fp16 room for small ones. It is raised again only when a
// weight would pass 2^14, so most tiles have no sums to rescale.
constexpr float kTopWeight = 10, kWeightLimit = 14;

// From here on, the rounding of a maximum alone could take a weight out of range. Scores are then
// scaled and rounded before the exponential, so that the largest equals the maximum exactly.
constexpr float kHugeScore = 1 << 22;

// Of each of a thread's rows.
template <int kRows>
struct Totals {
  float maximum[kRows], sum[kRows];
};

// Until `finish`, each lane has its own share of a sum.
template <class Kernel, class Fragment,
          class WarpQueries = TileRows<Kernel::Variant::kPhase, Fragment>>
class Softmax : public Totals<Fragment::kRows>, public Scores<Kernel, Fragment, WarpQueries> {
 public:
  static constexpr int kRows = Fragment::kRows;

  using Totals<kRows>::maximum, Totals<kRows>::sum;

  QUIRE_DEVICE Softmax(const AttentionParams& params, const Piece& piece, WarpQueries rows)
      : Scores<Kernel, Fragment, WarpQueries>(params, piece, rows) {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) maximum[r] = kNoMaximum, sum[r] = 0;
  }

  // Shapes and masks the scores of a tile's keys, and brings the maxima up to them.
  template <int kScores, int kStrips>
  QUIRE_DEVICE void admit(float (&scores)[kScores], const TileKeys<kStrips>& keys) {
    this->prepare(scores, keys);
    raise_maxima(scores);
  }

  // The same for the keys from `first_key` on, where `absent(offset)` says that the lane's key at
  // this offset is no key at all.
  template <int kScores, class Absent>
  QUIRE_DEVICE void admit(float (&scores)[kScores], int first_key, Absent absent) {
    this->prepare(scores, TileKeys<1>{{{first_key, 0}}});
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (absent(Fragment::offset(i))) scores[i] = -INFINITY;
    }
    raise_maxima(scores);
  }

  // Turns admitted scores, or those of the entries in a range, into weights.
  template <int kScores>
  QUIRE_DEVICE void weigh(float (&scores)[kScores], Range entries = {0, kScores}) {
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (!entries.holds(i, 1)) continue;
      scores[i] = ptx::exp2(
          fmaf(scores[i], this->tile_scale(Fragment::row(i)), -maximum[Fragment::row(i)]));
      sum[Fragment::row(i)] += scores[i];
    }
  }

  // Brings the sums of earlier tiles to the maxima of the last `admit`.
  template <int kSums>
  QUIRE_DEVICE void rescale(float (&sums)[kSums]) const {
    if (!raised_) [[likely]]
      return;
    QUIRE_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] *= shrink_[Fragment::row(i)];
  }

  // What `rescale` multiplies a row by.
  QUIRE_DEVICE float shrink(int r) const { return raised_ ? shrink_[r] : 1; }

  QUIRE_DEVICE Totals<kRows>& finish() {
    Fragment::across_rows(sum, [](float a, float b) { return a + b; });
    return *this;
  }

 private:
  // Each row decides alone, so its bits do not depend on the rows that share its warp.
  template <int kScores>
  QUIRE_DEVICE void raise_maxima(float (&scores)[kScores]) {
    float chains[2 * kRows], top[kRows];  // Two to a row, which covers the latency of a step.
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) {
      float& chain = chains[i % (2 * kRows)];
      chain = i < 2 * kRows ? scores[i] : fmaxf(chain, scores[i]);
    }
    QUIRE_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      float& row = top[Fragment::row(i)];
      row = Fragment::offset(i) == 0 ? chains[i] : fmaxf(row, chains[i]);
    }
    bool any = false;
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      top[r] = __fmul_rn(top[r], this->tile_scale(r));
      any |= top[r] - maximum[r] > kWeightLimit;
    }
    raised_ = Fragment::any(any);
    if (!raised_) [[likely]]
      return;
    Fragment::across_rows(top, [](float a, float b) { return fmaxf(a, b); });
    bool huge = false;
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float tile = top[r];
      const bool rises = tile - maximum[r] > kWeightLimit, exact = fabsf(tile) >= kHugeScore;
      const float raised = !rises ? maximum[r] : exact ? tile : tile - kTopWeight;
      huge |= rises && exact;
      shrink_[r] = ptx::exp2(maximum[r] - raised);
      maximum[r] = raised;
      sum[r] *= shrink_[r];
    }
    if (__any_sync(~0u, huge)) [[unlikely]]
      this->scale_from_now_on(scores);
  }

  bool raised_;  // Whether the last `admit` raised a maximum anywhere in the warp.
  float shrink_[kRows];
};

}  // namespace quire
