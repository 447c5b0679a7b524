// The producer warp that brings each piece's rows of Q into shared memory. Every lane arrives at
// the ring, since in a gather every lane writes.
#pragma once

#include "attention/queries.cuh"
#include "prefill/hopper/policy.cuh"
#include "ptx/tma.cuh"

namespace quire::hopper {

template <class Config>
class QueryLoader {
  using Target = typename Config::QueryTile;

 public:
  QUIRE_DEVICE QueryLoader(const MappedParams& params, typename Config::Shared& shared)
      : maps_(params), params_(params.attention), shared_(shared) {}

  QUIRE_DEVICE void load(const Piece& piece) {
    if (Config::Variant::kMayGroup && piece.rows.grouped()) {
      gather(piece, shared_.q[at_.stage]);
    } else {
      load_box(piece, shared_.q[at_.stage]);
    }
  }

 private:
  // One box of (tokens, heads) is the packed rows of the tile.
  QUIRE_DEVICE void load_box(const Piece& piece, Target& tile) {
    const Tiling& tiling = params_.layer.prefill();
    const int slab = fresh_lane_id();
    const ptx::Corner corner = {64 * slab, piece.first_head, piece.rows.first.row, 0};
    if (slab < Target::kSlabs) ptx::prefetch_box(maps_.q, corner);
    shared_.q_ring.await_empty_idly(at_);
    ptx::Barrier& full = shared_.q_ring.full[at_.stage];
    full.arrive_expecting(slab < Target::kSlabs ? tiling.tokens * tiling.heads * 128 : 0);
    __syncwarp();
    if (slab < Target::kSlabs) ptx::load_box(tile.slabs[slab], maps_.q, full, corner);
    __syncwarp();
    at_.advance();
  }

  // A group's tokens lie anywhere in q. Each lane looks one up, so that the rows wait for one load.
  QUIRE_DEVICE void gather(const Piece& piece, Target& tile) {
    const Tiling& tiling = params_.layer.prefill();
    const int lane = fresh_lane_id();
    shared_.q_ring.await_empty_idly(at_);
#pragma unroll 1
    for (int first = 0; first < piece.rows.tokens; first += 32) {
      const int mine =
          token_of<true>(params_, piece, least(first + lane, piece.rows.tokens - 1)).row;
      const int end = least(first + 32, piece.rows.tokens) * tiling.heads;
#pragma unroll 1
      for (int four = first * tiling.heads; four < end; four += 4) {
        const int row = four + lane / 8;
        const QueryRow query(tiling, piece, row);
        const int token = __shfl_sync(~0u, mine, query.down % 32);
        if (row >= end) continue;
        gather_query(tile, row, {0, Target::kSlabs}, params_, params_.q, token, query.head,
                     query.exists ? params_.layer.head_size : 0);
      }
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
    ptx::fence_async_proxy();
    shared_.q_ring.full[at_.stage].arrive();
    __syncwarp();
    at_.advance();
  }

  const MappedParams& maps_;
  const AttentionParams& params_;
  typename Config::Shared& shared_;
  typename Config::QueryRing::Cursor at_;
};

}  // namespace quire::hopper
