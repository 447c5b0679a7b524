// Prefill for sm_80 and newer: four warps copy with cp.async and multiply with mma.sync.
// V arrives while K is scored, and the next K while V is summed.
#pragma once

#include "attention/portable.cuh"
#include "cache/rotation.cuh"
#include "cache/tile_copy.cuh"
#include "prefill/estimate.cuh"
#include "prefill/output.cuh"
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
  // Shared memory limits wide rows' tiles, and registers a quantised one's with two open edges.
  static constexpr int kKeys = kDepth > 256         ? 16
                               : kQuantised<Format> ? (kDepth <= 192 && Variant::kCausal ? 64 : 32)
                                                    : (kDepth == 64 ? 128 : 64);
  static constexpr int kTileCycles =
      cost::portable_tile(kRows, kKeys, kDepth + kColumns, kQuantised<Format>);

  using Fragment = QueriesDown<kWarpTiles>;
  using Mma = PrefillMma<kWarpTiles, kDepth>;
  using Key = KeyType<T, Format>;
  using Source = KeySource<kChosenKeys<Variant, Format>>;
  using Estimate = PromptEstimate<Prefill>;
  using KeyCopy =
      TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, kWarps, Operand::kKeys, Source>;
  using ValueCopy =
      TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, kWarps, Operand::kValues, Source>;

  // Whether most tiles are copied as they are, with none of the guards' branches.
  static constexpr bool kLean = Variant::kPaged && !kQuantised<Format>;

  // Scores and sums may take 192 registers. That leaves too few for any other copy, or for
  // Blackwell's ptxas, and a tile is then taken in two steps.
  static constexpr bool kHalved =
      kWarpTiles * (kKeys + kColumns) / 2 > 160 && (!kLean || ptx::kBlackwell);
  static constexpr int kStepKeys = kKeys >> kHalved;
  static constexpr int kScores = kWarpTiles * kStepKeys / 2, kSums = kWarpTiles * kColumns / 2;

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

  static constexpr int kSharedBytes = sizeof(Shared);

  static Boxes boxes(const AttentionParams&) { return {}; }

  static QUIRE_DEVICE void run(const MappedParams& mapped, Shared& shared) {
    const AttentionParams& params = mapped.attention;
    each_piece(PrefillQueue<Variant, false, Source::kMaySkim>(), params, shared.piece,
               [&] { attend_piece(params, shared, shared.piece); });
  }

 private:
  static QUIRE_DEVICE void attend_piece(const AttentionParams& params, Shared& shared,
                                        const Piece& piece) {
    // What follows from warp_id() is kept in uniform registers, of which two steps need too many.
    // On Blackwell under CUDA 12, an opaque index spills a register.
    const int warp = ptx::kBlackwell && !ptx::kCuda13 ? threadIdx.x / 32
                     : kHalved                        ? opaque(threadIdx.x) / 32
                                                      : warp_id();
    const int first_row = warp * 16 * kWarpTiles;
    typename KeyCopy::Pages pages(params, piece, piece.tiles.begin, warp);
    Mma::template fetch_queries<Variant::kMayGroup>(
        shared.q, params, piece, first_row,
        [&](int row) { return QueryRow(params.layer.prefill(), piece, row); });
    shared.k_copy.fetch(params, piece, pages, warp, &shared.k);
    Softmax<Prefill, Fragment> softmax(params, piece, first_row);
    float sums[kSums] = {};

    const bool usual = kLean && live_length(piece) == piece.keys.live.end &&
                       least(params.layer.head_size, params.layer.head_size_v) >= kDepth;
    bool whole = usual & pages.whole(piece, warp);
    const auto fetch = [&](auto& copy, auto& tile) {
      if constexpr (kLean) {
        if (whole) [[likely]]
          return copy.fetch_whole(params, piece, pages, warp, tile);
      }
      copy.fetch(params, piece, pages, warp, &tile);
    };

    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      land(shared.k_copy, shared.k, warp);
      fetch(shared.v_copy, shared.v);
      pages = {params, piece, tile + 1, warp};
      if constexpr (kRotatesQueries<T, Format>) {
        if (tile == piece.tiles.begin) {
          QUIRE_UNROLL
          for (int t = 0; t < kWarpTiles; ++t)
            rotate_rows(shared.q, first_row + 16 * t, softmax.gains + 2 * t);
        }
      }
#pragma unroll 1
      for (int key = 0; key < kKeys; key += kStepKeys) {
        float scores[kScores];
        Mma::template score<Key>(scores, shared.q, first_row, shared.k, key);
        whole = usual & pages.whole(piece, warp);

        key == 0 ? land(shared.v_copy, shared.v, warp) : __syncthreads();
        if (key + kStepKeys == kKeys && tile + 1 < piece.tiles.end) fetch(shared.k_copy, shared.k);
        softmax.admit(scores, Source::template tile<kStepKeys>(piece, tile * kKeys + key));
        softmax.rescale(sums);
        softmax.weigh(scores);
        Mma::template accumulate<T>(sums, scores, shared.v, key);
      }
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
};

}  // namespace quire::portable
