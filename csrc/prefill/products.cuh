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
  static QUIRE_DEVICE void load_square(uint32_t (&m)[4], Source& tile, int row, int down, int step,
                                       unsigned lane) {
    ptx::load_matrices<kTransposed>(m, tile.chunk(row + lane % 16, lane / 16, down, 2 * step));
  }

  // scores += the warp's rows of Q times K transposed. K's matrices go across, then down, so that
  // each product's two lie in neighbouring registers.
  template <class T, class Queries, class Keys>
  static QUIRE_DEVICE void score(float* scores, Queries& queries, int first_row, Keys& keys,
                                 unsigned lane = lane_id()) {
    const int row = lane / 16 * 8 + lane % 8, half = lane / 8 % 2;
    QUIRE_UNROLL
    for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t q[kTiles][4], k[4];
      QUIRE_UNROLL
      for (int t = 0; t < kTiles; ++t)
        load_square<false>(q[t], queries, first_row, 16 * t, step, lane);
      QUIRE_UNROLL
      for (int key = 0; key < Keys::kRows; key += 16) {
        ptx::load_matrices<false>(k, keys.chunk(row, half, key, 2 * step));
        QUIRE_UNROLL
        for (int t = 0; t < kTiles; ++t) {
          ptx::mma<T>(scores + Fragment::entry(t, key), q[t], k[0], k[1]);
          ptx::mma<T>(scores + Fragment::entry(t, key + 8), q[t], k[2], k[3]);
        }
      }
    }
  }

  // sums += weights times V.
  template <class T, int kSums, class Values>
  static QUIRE_DEVICE void accumulate(float (&sums)[kSums], const float* weights, Values& values,
                                      unsigned lane) {
    QUIRE_UNROLL
    for (int key = 0; key < Values::kRows; key += 16) {
      uint32_t p[kTiles][4], v[4];
      QUIRE_UNROLL
      for (int t = 0; t < kTiles; ++t) Fragment::template pack<T>(p[t], weights, t, key);
      QUIRE_UNROLL
      for (int column = 0; column < 2 * kSums / kTiles; column += 16) {
        load_square<true>(v, values, 0, key, column / 16, lane);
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
