// Prefill for sm_80 and newer: four warps copy with cp.async and multiply with mma.sync.
// V arrives while K is scored, and the next K while V is summed.
#pragma once

#include "attention/portable.cuh"
#include "cache/rotation.cuh"
#include "cache/tile_copy.cuh"
#include "prefill/output.cuh"
#include "ptx/mma.cuh"
#include "schedule/cost.cuh"
#include "schedule/queue.cuh"

namespace quire::portable {

template <class Variant_, class T_, class Format_>
struct Prefill : Portable<Prefill<Variant_, T_, Format_>> {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  static constexpr int kDepth = Variant::kHeadSize, kColumns = least(kDepth, kMaxColumns);
  static constexpr float kGain = Format::template kGain<T>;

  // Two row tiles to a warp halve the reads of K and V, where registers allow.
  static constexpr int kWarpTiles = kDepth <= 128 ? 2 : 1;
  static constexpr int kWarps = 4, kThreads = 32 * kWarps, kRows = 16 * kWarpTiles * kWarps;
  static constexpr int kKeys = kDepth <= 96 ? 64 : kDepth <= 256 ? 32 : 16;
  static constexpr int kTileCycles =
      cost::portable_tile(kRows, kKeys, kDepth + kColumns, kQuantised<Format>);

  using Fragment = QueriesDown<kWarpTiles>;
  using Key = KeyType<T, Format>;
  using KeyCopy = TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, kWarps, Operand::kKeys>;
  using ValueCopy = TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, kWarps, Operand::kValues>;
  static constexpr int kScores = kWarpTiles * kKeys / 2, kSums = kWarpTiles * kColumns / 2;

  struct Shared {
    Tile<kRows, kDepth> q;
    Tile<kKeys, kDepth> k;
    Tile<kKeys, kColumns> v;
    union {  // One copy is in flight at a time.
      KeyCopy k_copy;
      ValueCopy v_copy;
    };
    Piece piece;
  };

  static constexpr int kSharedBytes = sizeof(Shared), kRegisters = 255;

  static Boxes boxes(const AttentionParams&) { return {}; }

  static QUIRE_DEVICE void run(const MappedParams& mapped, Shared& shared) {
    const AttentionParams& params = mapped.attention;
    if (!Queue::enter(params, [] {})) return;
    ptx::await_and_release();  // In this order, which decode relies on.
    for (const Piece* last = nullptr;; last = &shared.piece) {
      if (threadIdx.x == 0) Queue::next(shared.piece, params, last);
      __syncthreads();
      if (!shared.piece.exists()) return;
      attend_piece(params, shared, shared.piece);
      __syncthreads();
    }
  }

 private:
  using Queue = PrefillQueue<Variant>;

  static QUIRE_DEVICE void attend_piece(const AttentionParams& params, Shared& shared,
                                        const Piece& piece) {
    const int warp = warp_id(), first_row = warp * 16 * kWarpTiles;
    typename KeyCopy::Pages pages(params, piece, piece.tiles.begin, warp);
    fetch_queries(params, piece, shared, first_row);
    shared.k_copy.fetch(params, piece, pages, warp, &shared.k);
    Softmax<Prefill, Fragment> softmax(params, piece, first_row);
    float sums[kSums] = {};

    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      land(shared.k_copy, shared.k, warp);
      shared.v_copy.fetch(params, piece, pages, warp, &shared.v);
      pages = {params, piece, tile + 1, warp};
      if constexpr (kRotatesQueries<T, Format>) {
        if (tile == piece.tiles.begin) {
          QUIRE_UNROLL
          for (int t = 0; t < kWarpTiles; ++t)
            rotate_rows(shared.q, first_row + 16 * t, softmax.gains + 2 * t);
        }
      }
      float scores[kScores] = {};
      score(scores, shared, first_row);

      land(shared.v_copy, shared.v, warp);
      if (tile + 1 < piece.tiles.end) shared.k_copy.fetch(params, piece, pages, warp, &shared.k);
      softmax.admit(scores, keys_from(tile * kKeys));
      softmax.rescale(sums);
      softmax.weigh(scores);
      accumulate(sums, scores, shared);
    }
    write_rows<Prefill, Fragment>(params, piece, {first_row, 0}, softmax.finish(), sums);
  }

  // After this the tile is whole, and no warp still reads the other one.
  template <class Copy>
  static QUIRE_DEVICE void land(Copy& copy, typename Copy::Target& tile, int warp) {
    ptx::commit_copies();
    ptx::await_copies<0>();
    copy.land(tile, warp);
    __syncthreads();
  }

  static QUIRE_DEVICE void fetch_queries(const AttentionParams& params, const Piece& piece,
                                         Shared& shared, int first_row) {
#pragma unroll 1
    for (int row = first_row + fresh_lane_id() / 4; row < first_row + 16 * kWarpTiles; row += 8) {
      const QueryRow query(params.layer.prefill(), piece, row);
      const int token = query.exists ? token_of<Variant::kMayGroup>(params, piece, query.down).row
                                     : params.tokens;
      const char* from = params.q.row(0, token, query.head);
      for (int chunk = fresh_lane_id() % 4; chunk < kDepth / 8; chunk += 4) {
        ptx::copy_async<16>(shared.q.chunk(row, chunk), from + 16 * chunk,
                            token < params.tokens && 8 * chunk < params.layer.head_size);
      }
    }
  }

  // The 16x16 square of a tile at (row, 16 * step), as four matrices: down, then across.
  template <bool kTransposed, class Source>
  static QUIRE_DEVICE void load_square(uint32_t (&m)[4], Source& tile, int row, int step) {
    ptx::load_matrices<kTransposed>(
        m, tile.chunk(lane_id() % 16, 2 * step + lane_id() / 16) + 8 * row);
  }

  static QUIRE_DEVICE void score(float (&scores)[kScores], Shared& shared, int first_row) {
    QUIRE_UNROLL
    for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t q[kWarpTiles][4], k[4];
      QUIRE_UNROLL
      for (int t = 0; t < kWarpTiles; ++t)
        load_square<false>(q[t], shared.q, first_row + 16 * t, step);
      QUIRE_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        load_square<false>(k, shared.k, key, step);
        QUIRE_UNROLL
        for (int t = 0; t < kWarpTiles; ++t) {
          ptx::mma<Key>(scores + Fragment::entry(t, key), q[t], k[0], k[2]);
          ptx::mma<Key>(scores + Fragment::entry(t, key + 8), q[t], k[1], k[3]);
        }
      }
    }
  }

  static QUIRE_DEVICE void accumulate(float (&sums)[kSums], const float (&weights)[kScores],
                                      Shared& shared) {
    QUIRE_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t p[kWarpTiles][4], v[4];
      QUIRE_UNROLL
      for (int t = 0; t < kWarpTiles; ++t) Fragment::template pack<T>(p[t], weights, t, key);
      QUIRE_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        load_square<true>(v, shared.v, key, column / 16);
        QUIRE_UNROLL
        for (int t = 0; t < kWarpTiles; ++t) {
          ptx::mma<T>(sums + Fragment::entry(t, column), p[t], v[0], v[1]);
          ptx::mma<T>(sums + Fragment::entry(t, column + 8), p[t], v[2], v[3]);
        }
      }
    }
  }
};

}  // namespace quire::portable
