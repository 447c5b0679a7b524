// Decode's loads: each warp streams its share of the block's keys through a ring of its own, and
// runs ahead across the ends of units and requests. Warps never wait for each other's copies.
#pragma once

#include "common/strip.cuh"
#include "sm80/portable.cuh"

namespace quire::sm80 {

template <class Variant, class Format>
struct DecodePolicy {
  static constexpr int kColumns = Variant::kHeadSize;
  using Strips = Strip<Format, kColumns>;

  // A stage is about 8 KiB, if the sums leave registers for a second strip's scores.
  static constexpr bool kCrowded = Variant::kQGroup * kColumns >= 128 * 32;
  static constexpr int kStrips = sizeof(Strips) <= 2560 && !kCrowded ? 2 : 1;
  static constexpr int kWarpKeys = kStrips * kStripKeys;

  // Once read, a stage carries eight rows of the warp's sums to the other warps.
  union Stage {
    struct {
      Strips k[kStrips], v[kStrips];
    } strips;
    float sums[8][partial_row_floats(kColumns)];
  };

  static constexpr int kRingBytes = 96 * 1024;
  static constexpr int kWarps = sizeof(Stage) * 12 <= kRingBytes  ? 4
                                : sizeof(Stage) * 6 <= kRingBytes ? 2
                                                                  : 1;
  static constexpr int kStages = least<int>(4, kRingBytes / (kWarps * sizeof(Stage)));
  static constexpr int kKeys = kWarps * kWarpKeys;
  static_assert(kStages >= 3);

  // The stream is at most kStages pieces ahead of the arithmetic.
  static constexpr int kPieces = 8;

  struct Ring {
    Stage stages[kStages];
    Piece pieces[kPieces];
  };
};

// Steps through the pieces of a decode block's run.
class DecodeWalk {
 public:
  explicit QUIRE_DEVICE DecodeWalk(const AttentionParams& params) : at_(run(params).begin) {}

  QUIRE_DEVICE Piece next(const AttentionParams& params) {
    const Run& mine = run(params);
    if (at_.same_tile(mine.end)) return {};
    const Request& request = at_.place == mine.begin.place
                                 ? mine.request
                                 : Schedule(params.schedule, params.layer).requests[at_.place];
    Piece piece = make_unit(params, params.layer.decode, request, at_.unit);
    const bool last = at_.same_unit(mine.end);
    if (last) piece.tiles.end = piece.tiles.begin + mine.end.tile;
    piece.tiles.begin += at_.tile;
    if (at_.tile > 0) {
      piece.slot = mine.first_slot;
    } else if (last) {
      piece.slot = mine.first_slot + (mine.begin.tile > 0);
    }

    if (last) {
      at_ = mine.end;
    } else if (at_.unit + 1 < unit_count(params.layer, params.layer.decode, request)) {
      at_ = {at_.place, at_.unit + 1, 0};
    } else {
      at_ = {at_.place + 1, 0, 0};
    }
    return piece;
  }

 private:
  static QUIRE_DEVICE const Run& run(const AttentionParams& params) {
    return Schedule(params.schedule, params.layer).runs[blockIdx.x];
  }

  Cut at_;
};

template <class Variant, class Format>
class DecodeStream {
  using Policy = DecodePolicy<Variant, Format>;
  static constexpr int kPageKeys = least(Variant::kPageSize, Policy::kWarpKeys);

 public:
  QUIRE_DEVICE DecodeStream(const AttentionParams& params, typename Policy::Ring& ring, int warp)
      : params_(params), ring_(ring), walk_(params), warp_key_(warp * Policy::kWarpKeys) {
    enter_piece();
    look_up();
#pragma unroll 1
    for (int i = 1; i < Policy::kStages; ++i) fetch();
  }

  // The block's pieces in order, and after them one that does not exist.
  QUIRE_DEVICE const Piece& piece(unsigned number) const {
    return ring_.pieces[number % Policy::kPieces];
  }

  QUIRE_DEVICE int first_key(int tile) const { return tile * Policy::kKeys + warp_key_; }

  // Waits for the next tile, and returns its stage. That stays the caller's until the next call.
  QUIRE_DEVICE int advance() {
    ptx::await_copies<Policy::kStages - 2>();
    __syncwarp();
    fetch();
    return stage_;
  }

 private:
  QUIRE_DEVICE void fetch() {
    const Piece& current = piece(number_);
    if (current.exists()) {
      auto& strips = ring_.stages[stage_].strips;
      QUIRE_UNROLL
      for (int strip = 0; strip < Policy::kStrips; ++strip) {
        const int key = strip * kStripKeys;
        const StripSources<Format> sources(params_, current, pages_[key / kPageKeys],
                                           first_key(tile_) + key, key % kPageKeys);
        strips.k[strip].fetch(sources.k());
        strips.v[strip].fetch(sources.v());
      }
      if (++tile_ == current.tiles.end) enter_piece();
      look_up();
    }
    ptx::commit_copies();
    stage_ = stage_ + 1 == Policy::kStages ? 0 : stage_ + 1;
  }

  QUIRE_DEVICE void enter_piece() {
    const Piece next = walk_.next(params_);
    ++number_;
    if (lane_id() == 0) ring_.pieces[number_ % Policy::kPieces] = next;
    __syncwarp();
    tile_ = next.tiles.begin;
  }

  // A step ahead of the copies, so that they never wait for the block table.
  QUIRE_DEVICE void look_up() {
    QUIRE_UNROLL
    for (int key = 0; key < Policy::kWarpKeys; key += kPageKeys) {
      pages_[key / kPageKeys] = {params_, piece(number_), first_key(tile_) + key, kPageKeys};
    }
  }

  const AttentionParams& params_;
  typename Policy::Ring& ring_;
  DecodeWalk walk_;
  const int warp_key_;
  unsigned number_ = ~0u;
  int tile_ = 0, stage_ = 0;
  PageLookup<true> pages_[Policy::kWarpKeys / kPageKeys];
};

}  // namespace quire::sm80
