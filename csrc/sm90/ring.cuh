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
  QUIRE_DEVICE void await_full(Cursor at) { full[at.stage].await(at.parity); }

  QUIRE_DEVICE void publish(Cursor& at) { leave(full, at); }
  QUIRE_DEVICE void release(Cursor& at) { leave(empty, at); }

 private:
  static QUIRE_DEVICE void leave(ptx::Barrier* barriers, Cursor& at) {
    __syncwarp();
    if (lane_id() == 0) barriers[at.stage].arrive();
    at.advance();
  }
};

}  // namespace quire::sm90
