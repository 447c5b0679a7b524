// The warpgroup that takes the block's pieces and brings their tiles. Each warp has one strip of a
// tile. TMA copies it if it is 16 live rows of a page; any other is gathered with cp.async.
#pragma once

#include "split_d/policy.cuh"

namespace quire::hopper {

template <class Config>
class SplitDProducer {
  using Variant = typename Config::Variant;
  using Format = typename Config::Format;
  using Lookup = std::conditional_t<Variant::kSparse, SlotLookup, PageLookup<Variant::kPaged>>;
  static constexpr int kSlabs = Config::Rows::kSlabs, kPartSlabs = Config::kPartSlabs;
  static constexpr int kSideSlabs = Config::kSideParts * kPartSlabs;
  // Racecheck sees FP8 rows being read, and does not follow a lane that speaks for its warp.
  static constexpr bool kEveryLane = Config::kBoxed && kQuantised<Format>;

 public:
  // Those that fill a part. Over a list, each lane arrives again when its copies have landed.
  static constexpr int kArrivals = (kEveryLane ? 128 : 4) + !Config::kBoxed * 128;

  QUIRE_DEVICE SplitDProducer(const MappedParams& params, typename Config::Shared& shared)
      : maps_(params), params_(params.attention), shared_(shared), warp_(warp_id()) {}

  QUIRE_DEVICE void run() {
    each_piece<false>(shared_, shared_.queue, params_, warp_ == 0,
                      [&](const Piece& piece, auto) { load(piece); });
  }

 private:
  struct Row {
    int page, token, head;
  };

  static QUIRE_DEVICE constexpr bool of_values(int slab) {
    return (slab < kSideSlabs) == Config::kLatent;
  }

  QUIRE_DEVICE void load(const Piece& piece) {
    const auto strip = [&](int tile) { return tile * Config::kKeys + warp_ * kStripKeys; };
    const auto key = [&](int tile) { return strip(tile) + fresh_lane_id() % kStripKeys; };
    shared_.queue.await_inputs();
    const int length = live_length(piece);
    Lookup next(params_, piece, key(piece.tiles.begin), 1);
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, at_.advance()) {
      Lookup row = next;
      next = {params_, piece, key(tile + 1), tile + 1 < piece.tiles.end};
      const int page = row.checked(params_, piece, key(tile), length) ? row.id : kNone;
      // By the plan alone, so that a pair agrees. TMA gives zeros for no page.
      if (Config::kBoxed && piece.keys.live.holds(strip(tile), kStripKeys)) [[likely]] {
        load_boxes(piece, __shfl_sync(~0u, page, 0), __shfl_sync(~0u, row.token, 0));
      } else {
        gather(piece, page, row.token);
      }
    }
  }

  QUIRE_DEVICE void load_boxes(const Piece& piece, int page, int token) {
    QUIRE_UNROLL
    for (int part = 0; part < Config::kParts; ++part) {
      const int first = part * kPartSlabs, slabs = least(kPartSlabs, kSlabs - first);
      shared_.parts[part].await_empty(at_);
      ptx::Barrier& full = shared_.parts[part].full[at_.stage];
      if (kEveryLane && lane_id() != 0) full.arrive();
      if (lane_id() != 0) continue;
      full.arrive_expecting(slabs * kStripKeys * 128);
      const auto load = [&](auto copy, int slab) {
        copy(shared_.rows[at_.stage].slabs[slab][warp_ * kStripKeys],
             of_values(first) ? maps_.v : maps_.k, full,
             ptx::Corner{slab % kSideSlabs * 64, piece.kv_head, token, page}, piece.read_once);
      };
      if constexpr (Config::kPaired) {
        const int rank = blockIdx.x % 2;
        if (rank < slabs) load(ptx::load_box_for_pair, first + rank);
      } else {
        QUIRE_UNROLL
        for (int i = 0; i < slabs; ++i) load(ptx::load_box, first + i);
      }
    }
    __syncwarp();
  }

  // Lane i says where row i of the strip is. A row with no page arrives as zeros.
  QUIRE_DEVICE void gather(const Piece& piece, int page, int token) {
    const auto each_ring = [&](auto visit) {
      QUIRE_UNROLL
      for (auto& ring : shared_.parts) visit(ring);
    };
    each_ring([&](auto& ring) { ring.await_empty(at_); });
#pragma unroll 1
    for (int row = fresh_lane_id() / 8; row < kStripKeys; row += 4) {
      const Row from = {__shfl_sync(~0u, page, row), __shfl_sync(~0u, token, row), piece.kv_head};
      copy_side<0>(warp_ * kStripKeys + row, from);
      copy_side<kSideSlabs>(warp_ * kStripKeys + row, from);
    }
    if constexpr (Variant::kSparse) {
      const unsigned absent = __ballot_sync(~0u, page == kNone);
      if (lane_id() == 0) shared_.absent[at_.stage][warp_] = absent;
    }
    if constexpr (Config::kBoxed) {
      ptx::commit_copies(), ptx::await_copies<0>(), ptx::fence_async_proxy();
    } else {
      each_ring([&](auto& ring) { ring.full[at_.stage].arrive_after_copies(); });
    }
    __syncwarp();
    if (kEveryLane || lane_id() == 0) each_ring([&](auto& ring) { ring.full[at_.stage].arrive(); });
    __syncwarp();
  }

  // Eight lanes copy a row of `k` or of `v`, to the slabs from kFirst on.
  template <int kFirst>
  QUIRE_DEVICE void copy_side(int row, Row at) {
    constexpr bool kValues = of_values(kFirst);
    const int own = fresh_lane_id() % 8;
    const bool live = at.page != kNone;
    const char* from =
        (kValues ? params_.cache.v : params_.cache.k).row(at.page, at.token, at.head);
    const int bytes = kValues ? stored_bytes<Format>(params_.layer.head_size_v)
                              : stored_bytes<typename Config::Rotary>(params_.layer.head_size);
    QUIRE_UNROLL
    for (int slab = 0; slab < least(kSideSlabs, kSlabs - kFirst); ++slab) {
      const int byte = 128 * slab + 16 * own;
      ptx::copy_async<16>(shared_.rows[at_.stage].chunk(row, 8 * (kFirst + slab) + own),
                          from + byte, live && byte < bytes);
    }
    if (Config::kScaled && kValues && own < Config::kSideParts)
      ptx::copy_async<4>(&shared_.scales[at_.stage][own][row], from + bytes + 4 * own, live);
  }

  const MappedParams& maps_;
  const AttentionParams& params_;
  typename Config::Shared& shared_;
  const int warp_;
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper
