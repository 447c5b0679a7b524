// The producer warpgroup: claims pieces and fills the rings, running ahead into the next piece
// while the consumers finish the last.
#pragma once

#include "prefill/hopper/dequantise.cuh"
#include "prefill/hopper/policy.cuh"
#include "prefill/hopper/query_loader.cuh"
#include "ptx/tma.cuh"

namespace quire::hopper {

template <class Config>
class Producer {
  using Shared = typename Config::Shared;
  using KvRing = typename Config::KvRing;
  using Cursor = typename KvRing::Cursor;
  static constexpr int kKeys = Config::kKeys;
  static constexpr bool kPaged = Config::Variant::kPaged;

 public:
  QUIRE_DEVICE Producer(const MappedParams& params, Shared& shared)
      : maps_(params),
        params_(params.attention),
        shared_(shared),
        warp_(warp_id()),
        queries_(params, shared) {}

  QUIRE_DEVICE void run() {
    // Values are summed a step after their keys are scored, so the first step gets none.
    if (Config::kStaged || warp_ == 1) shared_.v_ring.publish(v_at_);
    if constexpr (Config::kStaged) {
      load_pieces(warp_ == 0, [&](const Piece& piece) { stage_tiles(piece); });
    } else if (warp_ == 3) {
      load_pieces(true, [&](const Piece& piece) { await_claim(piece); });
    } else if (warp_ == 2) {
      load_pieces(false, [&](const Piece& piece) { queries_.load(piece); });
    } else {
      load_pieces(false, [&](const Piece& piece) {
        if (warp_ == 0) load_tiles<Operand::kKeys>(piece, maps_.k, shared_.k, shared_.k_ring);
        if (warp_ == 1) load_tiles<Operand::kValues>(piece, maps_.v, shared_.v, shared_.v_ring);
      });
    }
  }

 private:
  // A claim takes about as long as this many tiles. One made earlier could take a piece from a
  // block that is free sooner. After a piece no longer than this, the next is claimed at once.
  static constexpr int kClaimLead = 2;
  static constexpr int kWarps = 4 * Config::kProducers, kProducersBarrier = 15;

  QUIRE_DEVICE void announce_claim(const Piece& piece, int tile) const {
    if (tile > piece.tiles.begin && tile == piece.tiles.end - kClaimLead && lane_id() == 0)
      shared_.claim_due.arrive();
  }

  QUIRE_DEVICE void await_claim(const Piece& piece) {
    if (piece.tiles.size() > kClaimLead) shared_.claim_due.await_idly(parity_), parity_ ^= 1;
  }

  template <class Load>
  QUIRE_DEVICE void load_pieces(bool claims, Load load) {
    each_piece<true>(shared_, typename Config::Queue(), params_, claims,
                     [&](const Piece& piece, const Piece* last) {
                       if (!last) {
                         if constexpr (!Config::kStaged) {
                           if (warp_ < 2 && piece.read_once)
                             prefetch_tile(piece, warp_ == 0 ? maps_.k : maps_.v);
                         }
                         ptx::await_predecessor();
                       }
                       load(piece);
                     });
  }

  // Asks L2 for the first tile, while the kernel before may still be writing it or the table.
  // Asking for later ones ahead of their loads only slows a full bus.
  QUIRE_DEVICE void prefetch_tile(const Piece& piece, const CUtensorMap& map) {
    const int box = Config::box_keys(params_.layer), row = fresh_lane_id() * box;
    const PageLookup<kPaged> page(params_, piece, piece.tiles.begin * kKeys + row,
                                  row < kKeys ? box : 0);
    if (!page.in_cache(piece)) return;
#pragma unroll 1
    for (int column = 0; column < Config::kDepth; column += 64) {
      ptx::prefetch_box(map, {column, piece.kv_head, page.token, page.id}, true);
    }
  }

  // Each lane looks up and loads one box. A box with no live key asks for page -1, and gets zeros.
  template <Operand kOperand, class Target>
  QUIRE_DEVICE void load_tiles(const Piece& piece, const CUtensorMap& map, Target* tiles,
                               KvRing& ring) {
    const int box = Config::box_keys(params_.layer), row = lane_id() * box;
    Cursor& at = kOperand == Operand::kKeys ? k_at_ : v_at_;
    const int first_column = kOperand == Operand::kValues ? piece.first_column : 0;
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      if (kOperand == Operand::kKeys) announce_claim(piece, tile);
      const int key = tile * kKeys + row;
      const PageLookup<kPaged> page(params_, piece, key, row < kKeys ? box : 0);
      const int length = live_length(piece);
      const bool partly_live =
          page.token >= 0 && (key < piece.keys.live.begin || key + box > piece.keys.live.end);
      const bool dirty = kOperand == Operand::kValues && __any_sync(~0u, partly_live);
      Target& target = tiles[at.stage];
      ptx::Barrier& landed = dirty ? shared_.v_landed : ring.full[at.stage];

      ring.await_empty(at);
      if (lane_id() == 0) landed.arrive_expecting(sizeof(Target));
      __syncwarp();
      if (row < kKeys) {
        const int id = page.checked(params_, piece, key, length) ? page.id : -1;
        QUIRE_UNROLL
        for (int slab = 0; slab < Target::kSlabs; ++slab) {
          ptx::load_box(target.slabs[slab][row], map, landed,
                        {first_column + 64 * slab, piece.kv_head, most(page.token, 0), id},
                        piece.read_once);
        }
      }
      __syncwarp();
      if (dirty) {
        shared_.v_landed.await(parity_), parity_ ^= 1;
        clear_dead_rows(target, {0, Target::kSlabs}, piece.keys.live, tile * kKeys);
        ring.publish(at);
      } else {
        at.advance();
      }
    }
  }

  // The end of a piece's first tiles that are in the pool. A list may name any of its job's tiles,
  // and so needs them all.
  QUIRE_DEVICE int pooled_end(const Piece& piece) const {
    if (!Config::kDequantises || !params_.layer.dequantises) return piece.tiles.begin;
    const Range pooled = Schedule(params_).jobs[piece.place].dequantised;
    if (Config::Source::kMaySkim && piece.chosen)
      return pooled.end * kKeys < piece.keys.live.end ? piece.tiles.begin : piece.tiles.end;
    return pooled.holds(piece.tiles.begin, 1) ? least(pooled.end, piece.tiles.end)
                                              : piece.tiles.begin;
  }

  // Each lane loads one slab of as many keys as a list has in a strip.
  template <Operand kOperand, class Target>
  QUIRE_DEVICE void load_pooled(const Piece& piece, int end, Target* tiles, KvRing& ring,
                                Cursor at) {
    constexpr int kRows = skimmed_strip_keys(kPrefill), kStrips = kKeys / kRows;
    const Job& job = Schedule(params_).jobs[piece.place];
    const int lane = fresh_lane_id(), slab = lane / kStrips, row = lane % kStrips * kRows;
    const int base = job.dequantised.begin;
    const auto* first = &dequantised_tile<Config>(params_, job, piece.kv_head, base);
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < end; ++tile, at.advance()) {
      if (kOperand == Operand::kKeys && end == piece.tiles.end) announce_claim(piece, tile);
      // A strip past the list's end is masked, but its values must be numbers.
      unsigned key = Config::Source::strip(piece, tile * kKeys + row).first;
      if (Config::Source::kMaySkim && key == kMaxLength) key = row;
      const auto& both = first[(key / kKeys - base) * params_.layer.kv_heads];
      const auto& from = kOperand == Operand::kKeys ? both.k : both.v;
      ptx::Barrier& full = ring.full[at.stage];
      ring.await_empty(at);
      if (lane < kWarps) full.arrive_expecting(lane == 0 ? sizeof(Target) : 0);  // For each warp.
      __syncwarp();
      if (slab < Target::kSlabs) {
        ptx::load_bytes(tiles[at.stage].slabs[slab][row], from.slabs[slab][key % kKeys],
                        128 * kRows, full);
      }
      __syncwarp();
    }
  }

  // What is in the pool takes two warps, which leaves others free to claim and to load queries.
  QUIRE_DEVICE void stage_tiles(const Piece& piece) {
    const int end = pooled_end(piece), count = end - piece.tiles.begin;
    if constexpr (Config::kDequantises) {
      if (count > 0 && warp_ == 1) queries_.load(piece);
      if (count > 0 && warp_ == 2)
        load_pooled<Operand::kKeys>(piece, end, shared_.k, shared_.k_ring, k_at_);
      if (count > 0 && warp_ == 3)
        load_pooled<Operand::kValues>(piece, end, shared_.v, shared_.v_ring, v_at_);
      k_at_.advance(count), v_at_.advance(count);
    }
    if (end == piece.tiles.end) return warp_ == 0 ? await_claim(piece) : void();
    // A warp that ran far ahead could not tell one phase of a ring from another.
    if (Config::kDequantises) ptx::named_sync(kProducersBarrier, 32 * kWarps);
    convert_tiles(piece, end);
  }

  // A warp asks for an operand's next strips as soon as it has converted these.
  QUIRE_DEVICE void convert_tiles(const Piece& piece, int first) {
    const auto each_operand = [&](auto visit) {
      visit(shared_.k_copy, shared_.k, shared_.k_ring, k_at_);
      visit(shared_.v_copy, shared_.v, shared_.v_ring, v_at_);
    };
    typename Config::KeyCopy::Pages pages(params_, piece, first, warp_);
    each_operand([&](auto& copy, auto&...) {
      copy.fetch(params_, piece, pages, warp_);
      ptx::commit_copies();
    });
    if (first == piece.tiles.begin && warp_ == 1) queries_.load(piece);

#pragma unroll 1
    for (int tile = first; tile < piece.tiles.end; ++tile) {
      pages = {params_, piece, tile + 1, warp_};
      each_operand([&](auto& copy, auto& tiles, KvRing& ring, Cursor& at) {
        ring.await_empty(at);
        ptx::await_copies<1>();
        copy.land(tiles[at.stage], warp_);
        ptx::fence_async_proxy();
        ring.publish(at);
        if (tile + 1 < piece.tiles.end) copy.fetch(params_, piece, pages, warp_);
        ptx::commit_copies();
      });
    }
  }

  const MappedParams& maps_;
  const AttentionParams& params_;
  Shared& shared_;
  const int warp_;
  Cursor k_at_, v_at_;
  QueryLoader<Config> queries_;
  int parity_ = 0;  // Of `claim_due` in the warp that claims, and of `v_landed` in that for V.
};

}  // namespace quire::hopper
