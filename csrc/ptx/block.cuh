// A block's shared memory, and its place among the kernels of a stream.
#pragma once

#include "params.h"

namespace quire::ptx {

template <class Storage>
QUIRE_DEVICE Storage& shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

QUIRE_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Kernels may start before their predecessor ends. Every thread calls this before it touches
// global memory or exits. Only then may the successor start, so waits chain down the stream.
QUIRE_DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace quire::ptx
