// The online softmax of one warp's query rows, in base 2.
#pragma once

#include "attention/fragments.cuh"
#include "cache/format.cuh"
#include "ptx/arithmetic.cuh"
#include "schedule/piece.cuh"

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

// cap * tanh(score / cap), for a score in base 2. The hardware's tanh has only 11 bits, and
// 1 - 2 / (e^2x + 1) cancels near zero, where a series takes over.
class Softcap {
 public:
  explicit QUIRE_DEVICE Softcap(float cap)
      : cap_(fmaxf(cap, 1e-30f) * kLog2E), inverse_(ptx::reciprocal(cap_)) {}

  QUIRE_DEVICE float operator()(float score) const {
    const float x = score * inverse_, square = x * x;
    const float series = __fmul_rn(score, fmaf(square, fmaf(square, 2.f / 15, -1.f / 3), 1));
    const float whole = fmaf(ptx::reciprocal(ptx::exp2(x * (2 * kLog2E)) + 1), -2 * cap_, cap_);
    return square < 1.f / 64 ? series : whole;
  }

 private:
  float cap_, inverse_;
};

// Of each of a thread's rows.
template <int kRows>
struct Totals {
  float maximum[kRows], sum[kRows];
};

// Until `finish`, each lane has its own share of a sum.
template <class Kernel, class Fragment>
class Softmax : public Totals<Fragment::kRows> {
  using Variant = typename Kernel::Variant;

 public:
  static constexpr int kRows = Fragment::kRows;

  using Totals<kRows>::maximum, Totals<kRows>::sum;

  // `first_row` is the warp's first in the tile.
  QUIRE_DEVICE Softmax(const AttentionParams& params, const Piece& piece, int first_row)
      : params_(&params), piece_(&piece), first_row_(first_row) {
    scale_ = scale_of(piece.rows.first.request);
    // Scaling inside the exponential takes one positive scale. It is also given up for a whole warp
    // at a huge score, which batch invariance must not notice.
    const bool shaped = params.softcap > 0 || params.alibi_slopes.data || !(scale_ > 0) ||
                        scales_differ() || params.layer.invariant;
    plain_ = shaped ? Range{0, kAllShaped} : unmasked();
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) maximum[r] = kNoMaximum, sum[r] = 0;
  }

  // Shapes and masks the scores of the keys from `first_key` on, and brings the maxima up to them.
  template <int kScores>
  QUIRE_DEVICE void admit(float (&scores)[kScores], int first_key) {
    admit(scores, first_key, [](int) { return false; });
  }

  // The same, where `absent(offset)` says that the lane's key at this offset is no key at all.
  template <int kScores, class Absent>
  QUIRE_DEVICE void admit(float (&scores)[kScores], int first_key, Absent absent) {
    constexpr int kKeys = Fragment::offset(kScores);
    tile_scale_ = scale_;
    if (!plain_.holds(first_key, kKeys)) [[unlikely]] {
      const int lane_key = first_key + Fragment::lane_offset();
      if (plain_.end == kAllShaped) shape(scores, lane_key), tile_scale_ = 1;
      if (!unmasked().holds(first_key, kKeys)) hide(scores, lane_key);
    }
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
      scores[i] = ptx::exp2(fmaf(scores[i], tile_scale_, -maximum[Fragment::row(i)]));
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
  static constexpr int kAllShaped = -8 * kMaxLength;  // An end of `plain_` that no mask gives.

  QUIRE_DEVICE Visibility visibility() const {
    return Visibility::under<Variant>(params_->layer, piece_->keys.live);
  }

  QUIRE_DEVICE Range unmasked() const {
    if (params_->key_ranges) return {0, 0};
    return visibility().to_all(piece_->rows.positions(0, piece_->rows.tokens));
  }

  QUIRE_DEVICE float scale_of(int request) const {
    const int head = piece_->kv_head;
    return params_->softmax_scale * params_->q_descale.at(request, head, 1) *
           params_->k_descale.at(request, head, 1) *
           (kScoreGain<typename Kernel::T, typename Kernel::Format, Variant::kPhase> * kLog2E);
  }

  QUIRE_DEVICE bool scales_differ() const {
    return Variant::kMayGroup && piece_->rows.grouped() &&
           (params_->q_descale.request_stride || params_->k_descale.request_stride);
  }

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
      top[r] = __fmul_rn(top[r], tile_scale_);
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
    if (!__any_sync(~0u, huge)) [[likely]]
      return;
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], tile_scale_);
    tile_scale_ = 1;
    plain_ = {0, kAllShaped};
  }

  QUIRE_DEVICE QueryRow query(int r) const {
    return {params_->layer.phases[Variant::kPhase], *piece_, first_row_ + Fragment::warp_row(r)};
  }

  QUIRE_DEVICE Token token(const QueryRow& row) const {
    return token_of<Variant::kMayGroup>(*params_, *piece_, row.exists ? row.down : 0);
  }

  QUIRE_DEVICE const int4* own_ranges(const QueryRow& row) const {
    if (!params_->key_ranges) [[likely]]
      return nullptr;
    return params_->key_ranges + least(token(row).row, params_->tokens - 1);
  }

  // Scale, then softcap, then ALiBi.
  template <int kScores>
  QUIRE_DEVICE void shape(float (&scores)[kScores], int lane_key) const {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float scale = scales_differ() ? scale_of(token(query(r)).request) : scale_;
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        if (Fragment::row(i) == r) scores[i] = __fmul_rn(scores[i], scale);
      }
    }
    if (params_->softcap > 0) {
      const Softcap softcap(params_->softcap);
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) scores[i] = softcap(scores[i]);
    }
    if (!params_->alibi_slopes.data) return;
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const QueryRow row = query(r);
      const Token own = token(row);
      const float slope = row.exists ? params_->alibi_slopes.at(own.request, row.head, 0) : 0;
      const float ahead = own.position - lane_key;
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        if (Fragment::row(i) != r) continue;
        float distance = fabsf(ahead - Fragment::offset(i));
        if (params_->alibi_sqrt) distance = ptx::square_root(distance);
        // Fused by hand: the compiler fuses some rows and not others, against batch invariance.
        scores[i] = fmaf(-slope * kLog2E, distance, scores[i]);
      }
    }
  }

  // A bit for each of a row's entries, from which one instruction sets seven predicates.
  template <int kScores>
  QUIRE_DEVICE void hide(float (&scores)[kScores], int lane_key) const {
    constexpr int kKeys = Fragment::offset(kScores);
    static_assert(Fragment::entries_below(kKeys) <= 32);
    const auto below = [lane_key](int key) {
      const int entries = Fragment::entries_below(most(0, least(key - lane_key, kKeys)));
      return uint32_t((uint64_t(1) << entries) - 1);
    };
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const QueryRow row = query(r);
      const uint32_t seen = opaque(
          visibility().seen(piece_->rows.positions(row.down, 1).begin, own_ranges(row),
                            [&](Range keys) { return below(keys.end) & ~below(keys.begin); }));
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const uint32_t bit = 1u << Fragment::entries_below(Fragment::offset(i));
        if (Fragment::row(i) == r && !(seen & bit)) scores[i] = -INFINITY;
      }
    }
  }

  const AttentionParams* params_;
  const Piece* piece_;
  int first_row_;
  float scale_, tile_scale_ = 1;
  Range plain_;  // Keys whose scores are neither shaped nor hidden.
  bool raised_;  // Whether the last `admit` raised a maximum anywhere in the warp.
  float shrink_[kRows];
};

}  // namespace quire
