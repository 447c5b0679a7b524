// The producer over a sparse layer's list of keys. Each warp gathers one strip of a tile with
// cp.async.
#pragma once

#include "split_d/policy.cuh"

namespace quire::hopper {

template <class Config>
class ListProducer {
  using Format = typename Config::Format;
  static constexpr int kSideSlabs = Config::kSideParts * Config::kPartSlabs;

 public:
  // Each warp arrives, and each lane again when its copies have landed.
  static constexpr int kArrivals = 4 + 128;

  QUIRE_DEVICE ListProducer(const MappedParams& params, typename Config::Shared& shared)
      : params_(params.attention), shared_(shared), warp_(warp_id()) {}

  QUIRE_DEVICE void load(const Piece& piece) {
    const auto key = [&](int tile) {
      return tile * Config::kKeys + warp_ * kStripKeys + fresh_lane_id() % kStripKeys;
    };
    const int length = live_length(piece);
    SlotLookup next(params_, piece, key(piece.tiles.begin), 1);
#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile, at_.advance()) {
      SlotLookup row = next;
      next = {params_, piece, key(tile + 1), tile + 1 < piece.tiles.end};
      const int page = row.checked(params_, piece, key(tile), length) ? row.id : kNone;
      gather(piece, page, row.token);
    }
  }

 private:
  // Lane i says where row i of the strip is. A row with no page arrives as zeros.
  QUIRE_DEVICE void gather(const Piece& piece, int page, int token) {
    const auto each_ring = [&](auto visit) {
      QUIRE_UNROLL
      for (auto& ring : shared_.parts) visit(ring);
    };
    each_ring([&](auto& ring) { ring.await_empty(at_); });
#pragma unroll 1
    for (int row = fresh_lane_id() / 8; row < kStripKeys; row += 4) {
      const Place from = {__shfl_sync(~0u, page, row), __shfl_sync(~0u, token, row), piece.kv_head};
      copy_side<0>(warp_ * kStripKeys + row, from);
      copy_side<kSideSlabs>(warp_ * kStripKeys + row, from);
    }
    const unsigned absent = __ballot_sync(~0u, page == kNone);
    if (lane_id() == 0) shared_.absent[at_.stage][warp_] = absent;
    each_ring([&](auto& ring) { ring.full[at_.stage].arrive_after_copies(); });
    __syncwarp();
    if (lane_id() == 0) each_ring([&](auto& ring) { ring.full[at_.stage].arrive(); });
    __syncwarp();
  }

  // Eight lanes copy a row of `k` or of `v`, to the slabs from kFirst on.
  template <int kFirst>
  QUIRE_DEVICE void copy_side(int row, Place at) {
    constexpr bool kValues = kFirst == 0;
    const int own = fresh_lane_id() % 8;
    const bool live = at.page != kNone;
    const char* from =
        (kValues ? params_.cache.v : params_.cache.k).row(at.page, at.token, at.head);
    const int bytes = kValues ? stored_bytes<Format>(params_.layer.head_size_v)
                              : stored_bytes<typename Config::Rotary>(params_.layer.head_size);
    QUIRE_UNROLL
    for (int slab = 0; slab < least(kSideSlabs, Config::Rows::kSlabs - kFirst); ++slab) {
      const int byte = 128 * slab + 16 * own;
      ptx::copy_async<16>(shared_.rows[at_.stage].chunk(row, 8 * (kFirst + slab) + own),
                          from + byte, live && byte < bytes);
    }
    if (Config::kScaled && kValues && own < Config::kSideParts)
      ptx::copy_async<4>(&shared_.scales[at_.stage][own][row], from + bytes + 4 * own, live);
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  const int warp_;
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper
