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

  // Beside the sums and softmax of 32 long rows, their queries would spill.
  static constexpr bool kSharedQueries = kCrowded && Variant::kQGroup == 32;

  static constexpr int kRingBytes = (kSharedQueries ? 88 : 96) * 1024;
  static constexpr int kWarps = least<int>(4, kRingBytes / (3 * sizeof(Stage)));
  static constexpr int kStages = least<int>(4, kRingBytes / (kWarps * sizeof(Stage)));
  static constexpr int kKeys = kWarps * kWarpKeys;
  static_assert(kStages >= 3);

  // The stream is at most kStages pieces ahead of the arithmetic.
  static constexpr int kPieces = 8;

  struct Ring {
    Stage stages[kStages];
    Piece pieces[kPieces];
    Run run;
  };
};

// Takes the first piece off what is left of a run.
QUIRE_DEVICE Piece take_piece(const AttentionParams& params, Run& rest) {
  const Cut at = rest.begin, end = rest.end;
  if (at.same_tile(end)) return {};
  Piece piece = make_unit(params, params.layer.decode, rest.request, at.unit);
  const bool last = at.same_unit(end);
  if (last) piece.tiles.end = piece.tiles.begin + end.tile;
  piece.tiles.begin += at.tile;
  if (last || at.tile > 0) piece.slot = rest.first_slot++;

  const bool more = at.unit + 1 < unit_count(params.layer, params.layer.decode, rest.request);
  const Cut next = last ? end : more ? Cut{at.place, at.unit + 1, 0} : Cut{at.place + 1, 0, 0};
  if (!more && !next.same_tile(end)) {
    rest.request = Schedule(params.schedule, params.layer).requests[next.place];
  }
  rest.begin = next;
  return piece;
}

template <class Variant, class Format>
class DecodeStream {
  using Policy = DecodePolicy<Variant, Format>;
  static constexpr int kPageKeys = least(Variant::kPageSize, Policy::kWarpKeys);

 public:
  QUIRE_DEVICE DecodeStream(const AttentionParams& params, typename Policy::Ring& ring, int warp)
      : params_(params), ring_(ring), warp_key_(warp * Policy::kWarpKeys) {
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
      const int lane = Policy::kCrowded ? fresh_lane_id() : lane_id();
      QUIRE_UNROLL
      for (int strip = 0; strip < Policy::kStrips; ++strip) {
        const int key = strip * kStripKeys;
        const StripSources<Format> sources(params_, current, pages_[key / kPageKeys],
                                           first_key(tile_) + key, key % kPageKeys);
        strips.k[strip].fetch(sources.k(), lane);
        strips.v[strip].fetch(sources.v(), lane);
      }
      if (++tile_ == current.tiles.end) enter_piece();
      look_up();
    }
    ptx::commit_copies();
    stage_ = stage_ + 1 == Policy::kStages ? 0 : stage_ + 1;
  }

  QUIRE_DEVICE void enter_piece() {
    ++number_;
    if (lane_id() == 0) ring_.pieces[number_ % Policy::kPieces] = take_piece(params_, ring_.run);
    __syncwarp();
    tile_ = piece(number_).tiles.begin;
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
  const int warp_key_;
  unsigned number_ = ~0u;
  int tile_ = 0, stage_ = 0;
  PageLookup<true> pages_[Policy::kWarpKeys / kPageKeys];
};

}  // namespace quire::sm80
