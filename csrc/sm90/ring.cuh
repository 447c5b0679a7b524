// A ring of buffers between a writer and its readers. Whole warps use it, and one lane arrives.
#pragma once

#include "common/warp.cuh"
#include "ptx/barrier.cuh"

namespace quire::sm90 {

template <int kStages>
struct Ring {
  // Each warp counts its own way round.
  struct Cursor {
    int stage = 0, parity = 0;

    QUIRE_DEVICE void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  ptx::Barrier full[kStages], empty[kStages];

  QUIRE_DEVICE void init(int writing_warps, int reading_warps) {
    for (ptx::Barrier& barrier : full) barrier.init(writing_warps);
    for (ptx::Barrier& barrier : empty) barrier.init(reading_warps);
  }

  QUIRE_DEVICE void await_empty(Cursor at) { empty[at.stage].await(at.parity ^ 1); }
  QUIRE_DEVICE bool is_full(Cursor at) { return full[at.stage].ended(at.parity); }
  QUIRE_DEVICE void await_full(Cursor at) { full[at.stage].await(at.parity); }

  // For warps that wait for most of a piece.
  QUIRE_DEVICE void await_empty_idly(Cursor at) { empty[at.stage].await_idly(at.parity ^ 1); }
  QUIRE_DEVICE void await_full_idly(Cursor at) { full[at.stage].await_idly(at.parity); }

  QUIRE_DEVICE void publish(Cursor& at) { arrive(full[at.stage]), at.advance(); }
  QUIRE_DEVICE void leave(Cursor at) { arrive(empty[at.stage]); }
  QUIRE_DEVICE void release(Cursor& at) { leave(at), at.advance(); }

 private:
  static QUIRE_DEVICE void arrive(ptx::Barrier& barrier) {
    __syncwarp();
    if (lane_id() == 0) barrier.arrive();
  }
};

}  // namespace quire::sm90
