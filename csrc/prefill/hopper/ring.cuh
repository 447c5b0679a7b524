// A ring of buffers between a writer and its readers. Whole warps use it.
#pragma once

#include "base/warp.cuh"
#include "ptx/barrier.cuh"
#include "schedule/piece.cuh"

namespace quire::hopper {

// Who arrives when a warp has read a buffer. One lane may speak for all, but racecheck does not
// follow that, and reports the others' plain reads when the buffer is written again.
enum class Leaves { kOneLane, kEveryLane };

template <int kStages, Leaves kLeaves = Leaves::kOneLane>
struct Ring {
  // Each warp counts its own way round.
  struct Cursor {
    int stage = 0, parity = 0;

    QUIRE_DEVICE void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }

    QUIRE_DEVICE void advance(unsigned count) {
      parity ^= (stage + count) / kStages % 2, stage = (stage + count) % kStages;
    }
  };

  ptx::Barrier full[kStages], empty[kStages];

  QUIRE_DEVICE void init(int writers, int reading_warps) {
    for (ptx::Barrier& barrier : full) barrier.init(writers);
    for (ptx::Barrier& barrier : empty) barrier.init(reading_warps * (kEveryLane ? 32 : 1));
  }

  // A writer's lanes meet after the wait. One that was still polling when another had refilled the
  // stage could miss the whole phase, and wait for ever.
  QUIRE_DEVICE void await_empty(Cursor at) { empty[at.stage].await(at.parity ^ 1), __syncwarp(); }
  QUIRE_DEVICE bool is_full(Cursor at) { return full[at.stage].ended(at.parity); }
  QUIRE_DEVICE void await_full(Cursor at) { full[at.stage].await(at.parity); }

  // For warps that wait for most of a piece.
  QUIRE_DEVICE void await_empty_idly(Cursor at) {
    empty[at.stage].await_idly(at.parity ^ 1), __syncwarp();
  }
  QUIRE_DEVICE void await_full_idly(Cursor at) { full[at.stage].await_idly(at.parity); }

  QUIRE_DEVICE void publish(Cursor& at) { arrive(full[at.stage]), at.advance(); }
  QUIRE_DEVICE void leave(Cursor at) { arrive(empty[at.stage], kEveryLane); }
  QUIRE_DEVICE void release(Cursor& at) { leave(at), at.advance(); }

 private:
  static constexpr bool kEveryLane = kLeaves == Leaves::kEveryLane;

  static QUIRE_DEVICE void arrive(ptx::Barrier& barrier, bool every_lane = false) {
    __syncwarp();  // Even if every lane arrives, or some variants of head size 64 spill.
    if (every_lane || lane_id() == 0) barrier.arrive();
  }
};

// Calls `use(piece, last)` with each of a block's pieces, in every warp of a block that has roles.
// The one warp that `claims` fills the ring from the queue.
template <bool kIdly, class Shared, class Queue, class Use>
QUIRE_DEVICE void each_piece(Shared& shared, Queue&& queue, const AttentionParams& params,
                             bool claims, Use use) {
  auto& ring = shared.piece_ring;
  const Piece* last = nullptr;
  for (typename decltype(shared.piece_ring)::Cursor at;; ring.release(at)) {
    Piece& piece = shared.pieces[at.stage];
    if (claims) {
      ring.await_empty(at);
      if (lane_id() == 0) queue.next(piece, params, last), ring.full[at.stage].arrive();
      __syncwarp();
    }
    kIdly ? ring.await_full_idly(at) : ring.await_full(at);
    if (!piece.exists()) return;
    use(piece, last);
    last = &piece;
  }
}

}  // namespace quire::hopper
