// Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "ptx/barrier.cuh"

namespace quire::ptx {

#if __CUDA_ARCH__ == 900
constexpr bool kHasTma = true;
#else
constexpr bool kHasTma = false;
#endif

// PTX 8.6 can say that a copy stays in the block. Otherwise, a later GPU's driver that compiles it
// must allow for a cluster.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define QUIRE_BULK_TARGET "shared::cta"
#else
#define QUIRE_BULK_TARGET "shared::cluster"
#endif

QUIRE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Bytes that are read once should leave L2 first, and not push out the schedule, the queries and
// the kernels' own code.
QUIRE_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// The first element of a box.
struct Corner {
  int column, head, token, page;
};

// Asks L2 for a box.
QUIRE_DEVICE void prefetch_box(const CUtensorMap& map, Corner at, bool read_once = false) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.page), "l"(l2_policy(read_once)));
}

// Copies a box, and counts all its bytes on `barrier`. What lies outside the tensor is not read,
// and arrives as zeros.
QUIRE_DEVICE void load_box(void* to, const CUtensorMap& map, Barrier& barrier, Corner at,
                           bool read_once = false) {
  asm volatile("cp.async.bulk.tensor.4d." QUIRE_BULK_TARGET
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(shared_address(to)),
               "l"(&map), "r"(barrier.address()), "r"(at.column), "r"(at.head), "r"(at.token),
               "r"(at.page), "l"(l2_policy(read_once))
               : "memory");
}

// Copies a run of bytes as they are, and counts them on `barrier`.
QUIRE_DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& barrier,
                             bool read_once = false) {
  asm volatile(
      "cp.async.bulk." QUIRE_BULK_TARGET
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "l"(l2_policy(read_once))
      : "memory");
}

}  // namespace quire::ptx
