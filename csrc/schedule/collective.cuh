// What all threads of a planning block work out together.
#pragma once

#include <cstdint>

#include "base/math.cuh"
#include "base/warp.cuh"

namespace quire {

// Shared memory in which a block's warps trade one number each.
struct Exchange {
  int64_t warps[32];

  // Brings lane 31's value. Lane l gets that of warp l, or `absent` if there is none.
  QUIRE_DEVICE int64_t trade(int64_t value, int64_t absent) {
    if (lane_id() == 31) warps[threadIdx.x / 32] = value;
    __syncthreads();
    const int64_t traded = lane_id() < int(blockDim.x / 32) ? warps[lane_id()] : absent;
    __syncthreads();
    return traded;
  }

  QUIRE_DEVICE int least(int value) {
    return __reduce_min_sync(~0u, int(trade(__reduce_min_sync(~0u, value), value)));
  }
};

// The sum over a warp's lanes, up to and including this one.
QUIRE_DEVICE int64_t running_sum(int64_t value) {
  QUIRE_UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const int64_t lower = __shfl_up_sync(~0u, value, step);
    if (lane_id() >= step) value += lower;
  }
  return value;
}

// A prefix sum over the block's threads that carries on from one call to the next.
class Tally {
 public:
  int64_t total = 0;

  explicit QUIRE_DEVICE Tally(Exchange& exchange) : exchange_(exchange) {}

  // Returns the sum of everything before this thread's value.
  QUIRE_DEVICE int64_t add(int64_t value) {
    const int64_t through = running_sum(value), warp = exchange_.trade(through, 0);
    const int64_t warps = running_sum(warp);
    const int64_t before = total + __shfl_sync(~0u, warps - warp, threadIdx.x / 32);
    total += __shfl_sync(~0u, warps, 31);
    return before + through - value;
  }

 private:
  Exchange& exchange_;
};

// One tally can sum two numbers, if the lower's sum fits an int.
QUIRE_DEVICE int64_t both(int64_t upper, int lower) { return upper << 32 | lower; }
QUIRE_DEVICE int64_t upper(int64_t sums) { return sums >> 32; }
QUIRE_DEVICE int lower(int64_t sums) { return int(sums); }

// Neighbouring threads copy neighbouring words, which one thread for each record would not.
template <class Record>
QUIRE_DEVICE void copy_by_block(Record* to, const Record* from, int count) {
  static_assert(alignof(Record) == 16);
  for (int i = threadIdx.x; i < count * int(sizeof(Record) / 16); i += blockDim.x) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
}

// Visits each index below `count` on some thread, and waits for all.
template <class Visit>
QUIRE_DEVICE void for_each(int count, Visit visit) {
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += blockDim.x) visit(index);
  __syncthreads();
}

// As `for_each`, but every thread takes part in every round, so that `visit` may tally. Its second
// argument says whether the index is below `count`.
template <class Visit>
QUIRE_DEVICE void in_rounds(int count, Visit visit) {
#pragma unroll 1
  for (int index = threadIdx.x; index - int(threadIdx.x) < count; index += blockDim.x) {
    visit(index, index < count);
  }
  __syncthreads();
}

}  // namespace quire
