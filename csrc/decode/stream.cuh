// Decode's loads: each warp streams its share of the block's keys through a ring of its own, and
// runs ahead across the ends of units and requests. Warps never wait for each other's copies.
#pragma once

#include "decode/policy.cuh"
#include "ptx/tma.cuh"

namespace quire::portable {

template <class Variant, class Format>
class DecodeStream {
  using Policy = DecodePolicy<Variant, Format>;
  using Pair = typename Policy::Pair;
  using Source = typename Policy::Source;
  static constexpr int kPageKeys = Policy::kPageStrips * kStripKeys;
  static constexpr int kPages = Policy::kWarpKeys / kPageKeys;  // Of a stage.

 public:
  QUIRE_DEVICE DecodeStream(const MappedParams& params, typename Policy::Stage* stages,
                            typename Policy::WarpState& state, int warp)
      : maps_(params),
        params_(params.attention),
        stages_(stages),
        state_(state),
        warp_key_(warp * Policy::kWarpKeys) {
    if (boxed() && lane_id() == 0) {
      ptx::prefetch_map(maps_.k), ptx::prefetch_map(maps_.v);
      for (ptx::Barrier& barrier : state_.landed) barrier.init(kPages);
      ptx::fence_async_proxy();
    }
    enter_piece();
  }

  // Asks L2 for the first tile, while the kernel before may still be writing it or the table.
  QUIRE_DEVICE void prefetch() const {
#pragma unroll 1
    for (int key = 0; key < Policy::kWarpKeys; key += kStripKeys) {
      const PageLookup<true> page(params_, piece(0), first_key(tile_) + key, kStripKeys);
      if (!page.in_cache(piece(0))) continue;
      if (!boxed()) {
        prefetch_strips<Format>(params_, page.id, page.token, piece(0).kv_head);
      } else if (lane_id() == 0) {
        each_box(page.id, page.token, piece(0).kv_head, [&](auto& map, ptx::Corner at, int, int) {
          ptx::prefetch_box(map, at, piece(0).read_once);
        });
      }
    }
  }

  QUIRE_DEVICE void start() {
    look_up();
#pragma unroll 1
    for (int i = 1; i < Policy::kStages; ++i) fetch();
  }

  // The block's pieces in order, and after them one that does not exist.
  QUIRE_DEVICE const Piece& piece(unsigned number) const {
    return state_.pieces[number % Policy::kPieces];
  }

  // The warp's share of a tile.
  QUIRE_DEVICE auto keys(const Piece& piece, int tile) const {
    return Source::template tile<Policy::kWarpKeys>(piece, first_key(tile));
  }

  // Waits for the next tile, and returns its stage. That stays the caller's until the next call.
  QUIRE_DEVICE int advance() {
    __syncwarp();
    fetch();
    ptx::await_copies<Policy::kStages - 1>();
    if (boxed()) {
      if (stage_ == 0) parity_ ^= 1;
      state_.landed[stage_].await(parity_);
    }
    __syncwarp();
    return stage_;
  }

  // Comes between a thread's own writes to a stage and the next `advance`.
  QUIRE_DEVICE void order_writes() const {
    if (boxed()) ptx::fence_async_proxy();
  }

 private:
  QUIRE_DEVICE int first_key(int tile) const { return tile * Policy::kKeys + warp_key_; }

  QUIRE_DEVICE int page_key(int index) const {
    return Source::kMaySkim ? keys_[index] : first_key(tile_) + index * kPageKeys;
  }

  QUIRE_DEVICE bool boxed() const { return ptx::kHasTma && Policy::kBoxed && maps_.boxes.keys; }

  QUIRE_DEVICE void fetch() {
    const Piece& current = piece(number_);
    if (current.exists()) {
      QUIRE_UNROLL
      for (int page = 0; page < kPages; ++page) fetch_page(current, page);
      if (++tile_ == current.tiles.end) enter_piece();
      look_up();
    }
    ptx::commit_copies();
    stage_ = stage_ + 1 == Policy::kStages ? 0 : stage_ + 1;
  }

  // TMA takes the strips that are wholly live, and leaves the load-store unit to ldmatrix.
  QUIRE_DEVICE void fetch_page(const Piece& current, int index) {
    constexpr int kStrips = Policy::kPageStrips;
    const int lane =
        Policy::kCrowded || (kAnchored<Format> && kPages > 1) ? fresh_lane_id() : lane_id();
    const PageLookup<true>& page = pages_[index];
    const StripSources<Format> sources(params_, current, page, page_key(index), length_);
    Pair* pairs = stages_[stage_].pairs + index * kStrips;
    ptx::Barrier& landed = state_.landed[stage_];

    if (boxed() && sources.whole(kPageKeys, Policy::kColumns)) [[likely]] {
      if (lane != 0) return;
      landed.arrive_expecting(kStrips * sizeof(Pair));
      QUIRE_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        each_box(page.id, page.token + s * kStripKeys, current.kv_head,
                 [&](auto& map, ptx::Corner at, int side, int slab) {
                   ptx::load_box(pairs[s].side(side).chunk(0, 8 * slab), map, landed, at,
                                 current.read_once);
                 });
      }
      return;
    }
    if (boxed() && lane == 0) landed.arrive();
    sources.template read<kPageKeys, Policy::kColumns>([&](const auto& k, const auto& v) {
      QUIRE_UNROLL
      for (int s = 0; s < kStrips; ++s)
        pairs[s].fetch(k.from(s * kStripKeys), v.from(s * kStripKeys), lane);
      if constexpr (kAnchored<Format>) fetch_anchor(pairs->keys.anchor, k, lane, kPageKeys);
    });
  }

  // Calls `use(map, corner, side, slab)` for each box of a pair of strips.
  template <class Use>
  QUIRE_DEVICE void each_box(int page, int token, int head, Use use) const {
    QUIRE_UNROLL
    for (int side = 0; side < (Pair::kJoined ? 1 : 2); ++side) {
      QUIRE_UNROLL
      for (int slab = 0; slab < Pair::Side::kChunks / 8; ++slab) {
        use(side ? maps_.v : maps_.k, {64 * slab, head, token, page}, side, slab);
      }
    }
  }

  QUIRE_DEVICE void enter_piece() {
    ++number_;
    __syncwarp();
    if (lane_id() == 0)
      take_piece<Source::kMaySkim>(state_.pieces[number_ % Policy::kPieces], params_, state_.run);
    __syncwarp();
    tile_ = piece(number_).tiles.begin;
    read_entries(tile_);
  }

  // A step ahead of the copies, so that they never wait for the block table.
  QUIRE_DEVICE void look_up() {
    length_ = live_length(piece(number_));
    QUIRE_UNROLL
    for (int page = 0; page < kPages; ++page) {
      const int at = first_key(tile_) + page * kPageKeys;
      keys_[page] = Source::strip(piece(number_), at, entries_[page]).first;
      pages_[page] = {params_, piece(number_), page_key(page), kPageKeys};
    }
    read_entries(tile_ + 1);
  }

  // And a step ahead of that, so that the table never waits for a list.
  QUIRE_DEVICE void read_entries(int tile) {
    QUIRE_UNROLL
    for (int page = 0; page < kPages; ++page)
      entries_[page] = Source::entry(piece(number_), first_key(tile) + page * kPageKeys);
  }

  const MappedParams& maps_;
  const AttentionParams& params_;
  typename Policy::Stage* const stages_;
  typename Policy::WarpState& state_;
  const int warp_key_;
  unsigned number_ = ~0u;
  int tile_ = 0, stage_ = 0, parity_ = 1, length_ = 0;
  PageLookup<true> pages_[kPages];
  int keys_[kPages];  // The first in each of those, if the source may be a list.
  Chosen entries_[kPages];
};

}  // namespace quire::portable
