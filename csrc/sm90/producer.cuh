// The producer warpgroup: claims pieces and fills the rings, running ahead into the next piece
// while the consumers finish the last.
#pragma once

#include "common/prefill_queue.cuh"
#include "ptx/tma.cuh"
#include "sm90/policy.cuh"
#include "sm90/tensor_map.h"

namespace quire::sm90 {

template <class Config>
class Producer {
  using Shared = typename Config::Shared;
  using KvRing = Ring<Config::Policy::kStages>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr bool kPaged = Config::Variant::kPaged;

 public:
  QUIRE_DEVICE Producer(const Params& params, Shared& shared)
      : maps_(params), params_(params.attention), shared_(shared), warp_(warp_id()) {}

  QUIRE_DEVICE void run() {
    if constexpr (Config::kStaged) {
      each_piece(warp_ == 0, [&](const Piece& piece) { convert_tiles(piece); });
    } else if (warp_ == 0) {
      each_piece(true, [&](const Piece& piece) {
        load_tiles<Operand::kKeys>(piece, maps_.k, shared_.k, shared_.k_ring);
      });
    } else {
      each_piece(false, [&](const Piece& piece) {
        if (warp_ == 1) load_tiles<Operand::kValues>(piece, maps_.v, shared_.v, shared_.v_ring);
        if (warp_ == 2) load_queries(piece);
      });
    }
  }

 private:
  // The warp that `claims` does so only when it has asked for all its keys: a piece claimed early
  // could have gone to a block that is free sooner.
  template <class Load>
  QUIRE_DEVICE void each_piece(bool claims, Load load) {
    bool started = false;
    for (Ring<2>::Cursor at;; shared_.piece_ring.release(at), started = true) {
      Piece& piece = shared_.pieces[at.stage];
      if (claims) {
        shared_.piece_ring.await_empty(at);
        if (lane_id() == 0) {
          piece = PrefillQueue::next(params_, started ? &shared_.pieces[at.stage ^ 1] : nullptr);
          shared_.piece_ring.full[at.stage].arrive();
        }
        __syncwarp();
      }
      shared_.piece_ring.await_full(at);
      if (!piece.exists()) return;
      load(piece);
    }
  }

  // One box of (tokens, heads) is the packed rows of the tile.
  QUIRE_DEVICE void load_queries(const Piece& piece) {
    const Tiling& tiling = params_.layer.prefill;
    shared_.q_ring.await_empty(q_at_);
    if (lane_id() == 0) {
      ptx::Barrier& full = shared_.q_ring.full[0];
      full.arrive_expecting(shared_.q.kSlabs * tiling.tokens * tiling.heads * 128);
      QUIRE_UNROLL
      for (int slab = 0; slab < shared_.q.kSlabs; ++slab) {
        ptx::load_box(shared_.q.slabs[slab], maps_.q, full, 64 * slab, piece.first_head,
                      piece.first_token, 0);
      }
    }
    __syncwarp();
    q_at_.advance();
  }

  // Each lane looks up and loads one box. A box with no live key asks for page -1, and gets zeros.
  template <Operand kOperand, class Target>
  QUIRE_DEVICE void load_tiles(const Piece& piece, const CUtensorMap& map, Target* tiles,
                               KvRing& ring) {
    const int box = Config::Policy::box_keys(params_.layer), row = lane_id() * box;
    const int first_column = kOperand == Operand::kValues ? piece.first_column : 0;
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      const int key = tile * kKeys + row;
      const PageLookup<kPaged> page(params_, piece, key, row < kKeys ? box : 0);
      // Stale keys are masked, but a stale value would survive a weight of zero.
      const bool partly_live =
          page.token >= 0 && (key < piece.live.begin || key + box > piece.live.end);
      const bool dirty = kOperand == Operand::kValues && __any_sync(~0u, partly_live);
      Target& target = tiles[at_.stage];
      ptx::Barrier& landed = dirty ? shared_.v_landed : ring.full[at_.stage];

      ring.await_empty(at_);
      if (lane_id() == 0) landed.arrive_expecting(sizeof(Target));
      __syncwarp();
      if (row < kKeys) {
        const int id = page.checked(params_, piece, key) ? page.id : -1;
        QUIRE_UNROLL
        for (int slab = 0; slab < Target::kSlabs; ++slab) {
          ptx::load_box(target.slabs[slab][row], map, landed, first_column + 64 * slab,
                        piece.kv_head, most(page.token, 0), id);
        }
      }
      __syncwarp();
      if (dirty) {
        clean(target, {piece.live.begin - tile * kKeys, piece.live.end - tile * kKeys});
        ring.publish(at_);
      } else {
        at_.advance();
      }
    }
  }

  template <class Target>
  QUIRE_DEVICE void clean(Target& tile, Range live_rows) {
    shared_.v_landed.await(landed_parity_);
    landed_parity_ ^= 1;
#pragma unroll 1
    for (int row = lane_id() / 8; row < kKeys; row += 4) {
      if (live_rows.overlaps(row, 1)) continue;
      QUIRE_UNROLL
      for (auto& slab : tile.slabs) slab[row][lane_id() % 8] = {0, 0, 0, 0};
    }
    ptx::fence_async_proxy();
  }

  // All four warps convert. The next K strips arrive while V is converted, and the reverse.
  QUIRE_DEVICE void convert_tiles(const Piece& piece) {
    typename Config::KeyCopy::Pages pages(params_, piece, piece.tiles.begin, warp_);
    shared_.k_copy.fetch(params_, piece, pages, warp_);
    ptx::commit_copies();
    shared_.v_copy.fetch(params_, piece, pages, warp_);
    ptx::commit_copies();

    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      pages = {params_, piece, tile + 1, warp_};
      const auto convert = [&](auto& copy, auto* tiles, KvRing& ring, typename KvRing::Cursor at) {
        ptx::await_copies<1>();
        ring.await_empty(at);
        copy.land(tiles[at.stage], warp_);
        ptx::fence_async_proxy();
        ring.publish(at);
        if (tile + 1 < piece.tiles.end) copy.fetch(params_, piece, pages, warp_);
        ptx::commit_copies();
      };
      convert(shared_.k_copy, shared_.k, shared_.k_ring, at_);
      if (warp_ == 0 && tile == piece.tiles.begin) load_queries(piece);
      convert(shared_.v_copy, shared_.v, shared_.v_ring, at_);
      at_.advance();
    }
  }

  const Params& maps_;
  const AttentionParams& params_;
  Shared& shared_;
  const int warp_;
  typename KvRing::Cursor at_;
  Ring<1>::Cursor q_at_;
  int landed_parity_ = 0;
};

}  // namespace quire::sm90
