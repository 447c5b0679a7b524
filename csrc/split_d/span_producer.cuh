// The producer over a span of keys. Each warp has parts of its own, and each lane one TMA box of
// them. A part takes a warp some 400 cycles, so no warp could see to them all.
#pragma once

#include "split_d/policy.cuh"

namespace quire::hopper {

template <class Config>
class SpanProducer {
  using Lookup = PageLookup<Config::Variant::kPaged>;
  static constexpr int kKeys = Config::kKeys, kPartSlabs = Config::kPartSlabs;
  static constexpr int kSideSlabs = Config::kSideParts * kPartSlabs;
  // Racecheck sees FP8 rows being read, and does not follow a lane that speaks for its warp.
  static constexpr int kLanes = kQuantised<typename Config::Format> ? 32 : 1;

 public:
  static constexpr int kArrivals = kLanes * (Config::kArrivesWhole ? Config::kParts : 1);

  QUIRE_DEVICE SpanProducer(const MappedParams& params, typename Config::Shared& shared)
      : maps_(params), params_(params.attention), shared_(shared), warp_(warp_id()) {}

  QUIRE_DEVICE void load(const Piece& piece) {
    const int box = box_keys(params_.layer, Config::kMostBoxKeys), row = fresh_lane_id() * box;
    const int count = row < kKeys ? box : 0, length = live_length(piece);
    Lookup next(params_, piece, piece.tiles.begin * kKeys + row, count);
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, at_.advance()) {
      const int key = tile * kKeys + row;
      const Lookup own = next;
      next = {params_, piece, key + kKeys, tile + 1 < piece.tiles.end ? count : 0};
      // TMA gives zeros for no page.
      const Place from = {own.checked(params_, piece, key, length) ? own.id : kNone,
                          most(own.token, 0), piece.kv_head};
      // By the plan alone, so that a pair agrees.
      if (__any_sync(~0u, own.token >= 0 && !piece.keys.live.holds(key, box))) [[unlikely]] {
        load_and_clean(from, row, piece.keys.live, tile * kKeys);
      } else {
        each_part([&](int part) { load_part(part, from, row, piece.read_once); });
      }
    }
  }

 private:
  // With K and V apart a warp has one or the other, since they are replaced at different times.
  template <class Visit>
  QUIRE_DEVICE void each_part(Visit visit) const {
    QUIRE_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      const int part = Config::kLatent ? warp_ + 4 * turn : 2 * warp_ + turn;
      if (part < Config::kParts) visit(part);
    }
  }

  static QUIRE_DEVICE Range slabs_of(int part) {
    return {part * kPartSlabs, least((part + 1) * kPartSlabs, Config::Rows::kSlabs)};
  }

  static QUIRE_DEVICE int bytes_of(int part) { return slabs_of(part).size() * kKeys * 128; }

  template <class Copy>
  QUIRE_DEVICE void load_slabs(Copy copy, Range slabs, ptx::Barrier& landed, Place from, int row,
                               bool read_once) const {
    const bool values = (slabs.begin < kSideSlabs) == Config::kLatent;
    __syncwarp();
    QUIRE_UNROLL
    for (int i = 0; i < kPartSlabs; ++i) {
      const int slab = slabs.begin + i;
      if (slab >= slabs.end || row >= kKeys) break;
      copy(shared_.rows[at_.stage].slabs[slab][row], values ? maps_.v : maps_.k, landed,
           ptx::Corner{slab % kSideSlabs * 64, from.head, from.token, from.page}, read_once);
    }
    __syncwarp();
  }

  QUIRE_DEVICE void load_part(int part, Place from, int row, bool read_once) const {
    ptx::Barrier& full = Config::full(shared_, part, at_);
    shared_.parts[part].await_empty(at_);
    if (lane_id() < kLanes) full.arrive_expecting(lane_id() == 0 ? bytes_of(part) : 0);
    if constexpr (Config::kPaired) {
      const int slab = slabs_of(part).begin + blockIdx.x % 2;
      load_slabs(ptx::load_box_for_pair, {slab, slab + 1}, full, from, row, read_once);
    } else {
      load_slabs(ptx::load_box, slabs_of(part), full, from, row, read_once);
    }
  }

  // For a tile with a box that is partly live.
  QUIRE_DEVICE void load_and_clean(Place from, int row, Range live, int first_key) {
    ptx::Barrier& landed = shared_.landed[warp_];
    int bytes = 0;
    each_part([&](int part) { bytes += bytes_of(part); });
    if (lane_id() == 0) landed.arrive_expecting(bytes);
    each_part([&](int part) {
      shared_.parts[part].await_empty(at_);
      load_slabs(ptx::load_box, slabs_of(part), landed, from, row, false);
    });
    landed.await(landed_parity_);
    landed_parity_ ^= 1;
    each_part([&](int part) {
      clear_dead_rows(shared_.rows[at_.stage], slabs_of(part), live, first_key);
      if (lane_id() < kLanes) Config::full(shared_, part, at_).arrive();
    });
  }

  const MappedParams& maps_;
  const AttentionParams& params_;
  typename Config::Shared& shared_;
  const int warp_;
  typename Config::PartRing::Cursor at_;
  int landed_parity_ = 0;
};

}  // namespace quire::hopper
