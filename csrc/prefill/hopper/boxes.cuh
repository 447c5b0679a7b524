// Keys as TMA brings them: in boxes of whole rows, live or not.
#pragma once

#include "base/layer.h"
#include "base/warp.cuh"
#include "ptx/barrier.cuh"

namespace quire::hopper {

// The largest power of two that divides a page, up to a limit.
QUIRE_ANYWHERE int box_keys(const Layer& layer, int limit) {
  return layer.block_size ? even_factor(layer.block_size, limit) : limit;
}

// For a whole warp. Stale keys are masked, but a stale value would survive a weight of zero.
template <class Target>
QUIRE_DEVICE void clear_dead_rows(Target& tile, Range slabs, Range live, int first_key) {
  const int lane = fresh_lane_id();
  const unsigned past = first_key + lane / 8 - live.begin, size = live.size();
#pragma unroll 1
  for (int slab = slabs.begin; slab < slabs.end; ++slab) {
#pragma unroll 8
    for (int four = 0; four < Target::kRows; four += 4) {
      if (past + four >= size) tile.slabs[slab][four + lane / 8][lane % 8] = {0, 0, 0, 0};
    }
  }
  ptx::fence_async_proxy();
  __syncwarp();
}

}  // namespace quire::hopper
