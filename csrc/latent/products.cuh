// One warp's part of the two products, as in decode: keys, then value columns, fill the MMA's
// 16-row side, and the queries its 8-column side. So no head is padding beyond a multiple of eight.
#pragma once

#include "attention/queries.cuh"
#include "cache/operands.cuh"
#include "latent/policy.cuh"

namespace quire::portable {

template <class Variant, class T, class Format>
class LatentMma {
  using Policy = LatentPolicy<Variant, Format>;
  using Rows = LatentStrip<Format>;
  using Slice = StripOperands<T, Format, kSliceColumns>;
  using Rotary = StripOperands<T, typename Rows::Rotary, kRotaryColumns>;
  static constexpr int kTiles = Policy::kQueryTiles;

 public:
  static constexpr int kScores = 4 * kTiles * Policy::kStrips, kSums = kSliceColumns / 4 * kTiles;

  // The rotary columns are too few to slice, so warp i scores them for the i-th eight rows.
  QUIRE_DEVICE LatentMma(const AttentionParams& params, const Piece& piece, int first_row,
                         int slice)
      : slice_(slice) {
    QUIRE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      load<Slice>(queries_[tile], params, piece, first_row + 8 * tile, params.q_v,
                  {slice * kSliceColumns, params.layer.head_size_v});
    }
    load<Rotary>(rotary_, params, piece, first_row + 8 * slice, params.q,
                 {0, slice < kTiles ? params.layer.head_size : 0});
  }

  // Leaves what the warp's columns add to the scores.
  QUIRE_DEVICE void score(typename Policy::Addends& addends, typename Policy::Stage& stage) const {
    QUIRE_UNROLL
    for (int s = 0; s < Policy::kStrips; ++s) {
      float own[4 * kTiles] = {};
      Slice::template each<false>(stage[s].slices[slice_], [&](int step, const uint32_t (&a)[4]) {
        QUIRE_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<T>(own + 4 * tile, a, queries_[tile][2 * step], queries_[tile][2 * step + 1]);
        }
      });
      if (slice_ < kTiles) {
        float x[4] = {};
        Rotary::template each<false>(stage[s].rotary, [&](int step, const uint32_t (&a)[4]) {
          ptx::mma<T>(x, a, rotary_[2 * step], rotary_[2 * step + 1]);
        });
        addends[kSlices][s][slice_][lane_id()] = {x[0], x[1], x[2], x[3]};
      }
      scale(own, stage[s]);
      QUIRE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const float* x = own + 4 * tile;
        addends[slice_][s][tile][lane_id()] = {x[0], x[1], x[2], x[3]};
      }
    }
  }

  // Every warp of a warpgroup adds in the same order, and so has the same softmax.
  static QUIRE_DEVICE void add_up(float (&scores)[kScores],
                                  const typename Policy::Addends& addends) {
    QUIRE_UNROLL
    for (int i = 0; i < kScores / 4; ++i) {
      float4 x = addends[0][i / kTiles][i % kTiles][lane_id()];
      QUIRE_UNROLL
      for (int from = 1; from <= kSlices; ++from) {
        const float4 y = addends[from][i / kTiles][i % kTiles][lane_id()];
        x = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
      }
      scores[4 * i] = x.x, scores[4 * i + 1] = x.y, scores[4 * i + 2] = x.z,
                 scores[4 * i + 3] = x.w;
    }
  }

  QUIRE_DEVICE void accumulate(float (&sums)[kSums], float (&weights)[kScores],
                               typename Policy::Stage& stage) const {
    QUIRE_UNROLL
    for (int s = 0; s < Policy::kStrips; ++s) {
      scale(weights + 4 * kTiles * s, stage[s]);
      Slice::template accumulate<kTiles>(sums, weights + 4 * kTiles * s, stage[s].slices[slice_]);
    }
  }

  // The column of sums[i], within the slice.
  static QUIRE_DEVICE int column(int i) { return Slice::template column<kTiles>(i); }

 private:
  template <class Operands>
  static QUIRE_DEVICE void load(uint32_t* to, const AttentionParams& params, const Piece& piece,
                                int first_row, const View& queries, Range columns) {
    const QueryRow row(params.layer.phases[Variant::kPhase], piece, first_row + lane_id() / 4);
    const int token = query_token<Variant::kMayGroup>(params, piece, row);
    Operands::load_query(to, queries.row(0, token, row.head) + 2 * columns.begin, [&](int column) {
      return token < params.tokens && column < columns.size();
    });
  }

  // A key has one scale for a whole slice, so it multiplies a strip's scores or weights.
  QUIRE_DEVICE void scale(float* entries, const Rows& rows) const {
    if constexpr (Rows::kScaled) {
      QUIRE_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i)
        entries[i] *= rows.scales[lane_id() / 4 + i / 2 % 2 * 8][slice_];
    }
  }

  const int slice_;
  uint32_t queries_[kTiles][kSliceColumns / 8], rotary_[kRotaryColumns / 8];
};

}  // namespace quire::portable
