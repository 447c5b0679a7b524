// A block's shared memory, and its place among the kernels of a stream.
#pragma once

#include "base/params.h"

namespace quire::ptx {

// The least that any GPU from sm_80 on gives a block.
constexpr int kPortableSharedBytes = 99 * 1024;

#if __CUDA_ARCH__ >= 1000
constexpr bool kBlackwell = true;
#else
constexpr bool kBlackwell = false;
#endif
constexpr bool kCuda13 = __CUDACC_VER_MAJOR__ >= 13;

template <class Storage>
QUIRE_DEVICE Storage& shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

QUIRE_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// From sm_90 on, a kernel starts once every block of the one before has called this or has ended.
// Only before one of Quire's own kernels may this come ahead of the wait.
QUIRE_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the kernel before to end. Until then a thread may write no global memory, and may
// trust only the schedule. Some thread of every kernel waits, so waits chain down the stream.
QUIRE_DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Another library's kernel may take its release to mean that all kernels before this one have
// ended.
QUIRE_DEVICE void await_and_release() { await_predecessor(), release_successor(); }

// Without waiting, makes visible what is known to have been written: the schedule, since the plan
// kernel releases nobody, and whatever the predecessor awaited before it released this kernel.
QUIRE_DEVICE void forget_stale_reads() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// As a read after `forget_stale_reads`, without the fence.
QUIRE_DEVICE int load_fresh(const int& from) {
  int value;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(&from) : "memory");
  return value;
}

}  // namespace quire::ptx
