// cp.async: copies from global to shared memory that a thread starts now and awaits later.
#pragma once

#include "ptx/block.cuh"

namespace quire::ptx {

// Unless `live`, writes zeros and does not read `from`. It takes no L2 policy: with one, ptxas 13.0
// emits illegal instructions for sm_90.
template <int kBytes>
QUIRE_DEVICE void copy_async(void* to, const void* from, bool live) {
  const uint32_t address = shared_address(to), size = live ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(size), "n"(kBytes)
                 : "memory");
  }
}

// Asks L2 for a line. A hint: it changes no result, and cannot fault.
QUIRE_DEVICE void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// The same of L1.
QUIRE_DEVICE void prefetch_near(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

QUIRE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's kPending newest groups.
template <int kPending>
QUIRE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace quire::ptx
