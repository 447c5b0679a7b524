// Prefill's two products as mma.sync, for a warp with kTiles tiles of 16 query rows.
#pragma once

#include "attention/fragments.cuh"
#include "attention/queries.cuh"
#include "cache/strip.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

template <int kTiles, int kDepth>
struct PrefillMma {
  using Fragment = QueriesDown<kTiles>;

  // Starts copying the warp's rows of Q. `query_at(row)` says which a row of the tile is.
  template <bool kMayGroup, class Target, class QueryAt>
  static QUIRE_DEVICE void fetch_queries(Target& tile, const AttentionParams& params,
                                         const Piece& piece, int first_row, QueryAt query_at) {
#pragma unroll 1
    for (int row = first_row + fresh_lane_id() / 8; row < first_row + 16 * kTiles; row += 4) {
      const QueryRow query = query_at(row);
      gather_query(tile, row, {0, tile.kSlabs}, params, params.q,
                   query_token<kMayGroup>(params, piece, query), query.head,
                   params.layer.head_size);
    }
  }

  // The 16x16 square of a tile at (row, 16 * step), as four matrices: down, then across.
  template <bool kTransposed, class Source>
  static QUIRE_DEVICE void load_square(uint32_t (&m)[4], Source& tile, int row, int step) {
    ptx::load_matrices<kTransposed>(
        m, tile.chunk(lane_id() % 16, 2 * step + lane_id() / 16) + 8 * row);
  }

  // scores = the warp's rows of Q times K transposed, from a key on. K's matrices go across, then
  // down, so that each product's two lie in neighbouring registers.
  template <class T, int kScores, class Queries, class Keys>
  static QUIRE_DEVICE void score(float (&scores)[kScores], Queries& queries, int first_row,
                                 Keys& keys, int first_key = 0) {
    QUIRE_UNROLL
    for (float& score : scores) score = 0;
    const int row = lane_id() / 16 * 8 + lane_id() % 8, half = lane_id() / 8 % 2;
    QUIRE_UNROLL
    for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t q[kTiles][4], k[4];
      QUIRE_UNROLL
      for (int t = 0; t < kTiles; ++t) load_square<false>(q[t], queries, first_row + 16 * t, step);
      QUIRE_UNROLL
      for (int key = 0; key < Fragment::offset(kScores); key += 16) {
        ptx::load_matrices<false>(k, keys.chunk(row, 2 * step + half) + 8 * (first_key + key));
        QUIRE_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          ptx::mma<T>(scores + Fragment::entry(t, key), q[t], k[0], k[1]);
          ptx::mma<T>(scores + Fragment::entry(t, key + 8), q[t], k[2], k[3]);
        }
      }
    }
  }

  // sums += weights times V, from a key on.
  template <class T, int kSums, int kScores, class Values>
  static QUIRE_DEVICE void accumulate(float (&sums)[kSums], const float (&weights)[kScores],
                                      Values& values, int first_key) {
    QUIRE_UNROLL
    for (int key = 0; key < Fragment::offset(kScores); key += 16) {
      uint32_t p[kTiles][4], v[4];
      QUIRE_UNROLL
      for (int t = 0; t < kTiles; ++t) Fragment::template pack<T>(p[t], weights, t, key);
      QUIRE_UNROLL
      for (int column = 0; column < 2 * kSums / kTiles; column += 16) {
        load_square<true>(v, values, first_key + key, column / 16);
        QUIRE_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          ptx::mma<T>(sums + Fragment::entry(t, column), p[t], v[0], v[1]);
          ptx::mma<T>(sums + Fragment::entry(t, column + 8), p[t], v[2], v[3]);
        }
      }
    }
  }
};

}  // namespace quire::portable
