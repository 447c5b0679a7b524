// From the products of one warp's query rows to scores in base 2: scale, softcap, ALiBi, bias,
// mask.
#pragma once

#include "attention/fragments.cuh"
#include "cache/format.cuh"
#include "ptx/arithmetic.cuh"
#include "schedule/source.cuh"

namespace quire {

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

// A kernel's traits, for the calls that are `plain`. The code of the rarer features is then left
// out of its loop. Even jumped over, it costs Hopper prefill up to 6%.
template <class Kernel>
struct Plain : Kernel {};

template <class Kernel>
constexpr bool kAllFeatures = true;
template <class Kernel>
constexpr bool kAllFeatures<Plain<Kernel>> = false;

// A warp's rows, where they follow each other in their piece's tile.
template <Phase kPhase, class Fragment>
struct TileRows {
  int first;

  QUIRE_DEVICE TileRows(int first) : first(first) {}

  QUIRE_DEVICE QueryRow at(const Layer& layer, const Piece& piece, int r) const {
    return {layer.phases[kPhase], piece, first + Fragment::warp_row(r)};
  }
};

template <class Kernel, class Fragment, class WarpQueries>
class Scores {
  using Variant = typename Kernel::Variant;
  using Format = typename Kernel::Format;
  static constexpr int kRows = Fragment::kRows;
  static constexpr bool kAll = kAllFeatures<Kernel>;
  static constexpr bool kGains = kAnchored<Format> || (Variant::kLatent && kQuantised<Format>);

 public:
  // Queries that become fp16 are normalised, each by a power of two. These undo that.
  float gains[kGains ? kRows : 1];

  // This has no branch: a prefill consumer runs it between two pieces, while the tensor cores wait.
  QUIRE_DEVICE Scores(const AttentionParams& params, const Piece& piece, WarpQueries rows)
      : params_(&params), piece_(&piece), rows_(rows), scale_(scale_of(piece.rows.first.request)) {
    // Scaling inside the exponential takes one positive scale.
    const bool shaped = (kAll & params.shaped) | !(scale_ > kLeastScale) | scales_differ();
    const Range keys = unmasked();
    plain_ = {keys.begin, shaped ? kAllShaped : keys.end};
    QUIRE_UNROLL
    for (float& gain : gains) gain = 1;
  }

 protected:
  // For a tile of kStrips equal strips. Most need nothing here, and are scaled in the exponential.
  template <int kScores, int kStrips>
  QUIRE_DEVICE void prepare(float (&scores)[kScores], const TileKeys<kStrips>& keys) {
    constexpr int kEach = kScores / kStrips, kKeys = Fragment::offset(kEach);
    bool plain = true, biased = false;
    QUIRE_UNROLL
    for (const StripKeys& strip : keys.strips) {
      plain &= plain_.holds(strip.first, kKeys), biased |= strip.bias != 0;
    }
    scaled_ = false;
    if (plain && !biased) [[likely]]
      return;
    const bool shaped = plain_.end == kAllShaped;
    scaled_ = shaped || biased;
    QUIRE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      float* own = scores + s * kEach;
      const auto [first, bias] = keys.strips[s];
      const int lane_key = first + Fragment::lane_offset();
      if (shaped) [[unlikely]]
        shape<kEach>(own, lane_key);
      if (biased) {
        QUIRE_UNROLL
        for (int i = 0; i < kEach; ++i)
          own[i] = fmaf(own[i], shaped ? 1 : row_scale(Fragment::row(i)), bias);
      }
      if (!(shaped ? unmasked() : plain_).holds(first, kKeys)) hide<kEach>(own, lane_key);
    }
  }

  // What a row of the prepared tile is still to be multiplied by.
  QUIRE_DEVICE float tile_scale(int r) const { return scaled_ ? 1 : row_scale(r); }

  // Scales this tile and all later ones ahead of the exponential.
  template <int kScores>
  QUIRE_DEVICE void scale_from_now_on(float (&scores)[kScores]) {
    QUIRE_UNROLL
    for (int i = 0; i < kScores; ++i)
      scores[i] = __fmul_rn(scores[i], tile_scale(Fragment::row(i)));
    scaled_ = true, plain_.end = kAllShaped;
  }

 private:
  static constexpr int kAllShaped = -8 * kMaxLength;  // An end of `plain_` that no mask gives.
  static constexpr float kLeastScale = 0x1p-60f;      // Times any gain, it is still positive.

  QUIRE_DEVICE float gain(int r) const { return kGains ? gains[r] : 1; }
  QUIRE_DEVICE float row_scale(int r) const { return scale_ * gain(r); }

  QUIRE_DEVICE Visibility visibility() const {
    return Visibility::under<Variant>(params_->layer, piece_->keys.live);
  }

  QUIRE_DEVICE Range unmasked() const {
    const Range keys = visibility().to_all(piece_->rows.positions(0, piece_->rows.tokens));
    return {keys.begin, kAll && params_->key_ranges ? 0 : keys.end};
  }

  QUIRE_DEVICE float scale_of(int request) const {
    const int head = piece_->kv_head;
    return params_->softmax_scale * params_->q_descale.at(request, head, 1) *
           params_->k_descale.at(request, head, 1) *
           (kScoreGain<typename Kernel::T, Format, Variant::kPhase> * kLog2E);
  }

  QUIRE_DEVICE bool scales_differ() const {
    return kAll & Variant::kMayGroup & piece_->rows.grouped() & params_->descales_by_request;
  }

  QUIRE_DEVICE QueryRow query(int r) const { return rows_.at(params_->layer, *piece_, r); }

  QUIRE_DEVICE Token token(const QueryRow& row) const {
    return token_of<Variant::kMayGroup>(*params_, *piece_, row.exists ? row.down : 0);
  }

  // Scale, then softcap, then ALiBi.
  template <int kScores>
  QUIRE_DEVICE void shape(float* scores, int lane_key) const {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float scale = gain(r) * (scales_differ() ? scale_of(token(query(r)).request) : scale_);
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        if (Fragment::row(i) == r) scores[i] = __fmul_rn(scores[i], scale);
      }
    }
    if (!kAll) return;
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
  QUIRE_DEVICE void hide(float* scores, int lane_key) const {
    constexpr int kKeys = Fragment::offset(kScores);
    static_assert(Fragment::entries_below(kKeys) <= 32);
    const auto below = [lane_key](int key) {
      const int entries = Fragment::entries_below(most(0, least(key - lane_key, kKeys)));
      return uint32_t((uint64_t(1) << entries) - 1);
    };
    const auto bits = [&](int begin, int end) { return below(end) & ~below(begin); };
    uint32_t seen[kRows];
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Range keys = visibility().to(piece_->rows.positions(query(r).down, 1).begin);
      seen[r] = bits(keys.begin, keys.end);
    }
    // A token with two ranges of its own sees no key outside them. They only hide, so no plan needs
    // them.
    if (kAll && !Variant::kSparse && params_->key_ranges) [[unlikely]] {
      QUIRE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int4 ends = params_->key_ranges[least(token(query(r)).row, params_->tokens - 1)];
        seen[r] &= bits(most(0, ends.x), most(0, ends.y)) | bits(most(0, ends.z), most(0, ends.w));
      }
    }
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const uint32_t own = opaque(seen[r]);
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) {
        const uint32_t bit = 1u << Fragment::entries_below(Fragment::offset(i));
        if (Fragment::row(i) == r && !(own & bit)) scores[i] = -INFINITY;
      }
    }
  }

  const AttentionParams* params_;
  const Piece* piece_;
  WarpQueries rows_;
  float scale_;
  bool scaled_ = true;  // Whether the prepared tile has its scale.
  Range plain_;         // Keys whose scores are neither shaped nor hidden.
};

}  // namespace quire
