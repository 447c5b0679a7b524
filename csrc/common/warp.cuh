// A thread's place in its block.
#pragma once

#include "params.h"

namespace quire {

QUIRE_DEVICE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the whole warp has one value.
QUIRE_DEVICE int warp_id() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

}  // namespace quire
