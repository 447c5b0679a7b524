// A thread's place in its block.
#pragma once

#include "ptx/arithmetic.cuh"

namespace quire {

QUIRE_DEVICE int lane_id() { return threadIdx.x % 32; }

// Addresses that follow from this are computed where they are used. The compiler would otherwise
// lift them out of their loop, into registers that are not there to spare.
QUIRE_DEVICE int fresh_lane_id() { return ptx::opaque(threadIdx.x) % 32; }

// The shuffle tells the compiler that the whole warp has one value.
QUIRE_DEVICE int warp_id() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

}  // namespace quire
