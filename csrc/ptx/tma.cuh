// Hopper's copy engine.
#pragma once

#include <cuda.h>

#include "ptx/barrier.cuh"

namespace quire::ptx {

QUIRE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies the box at the given corner, and counts all its bytes on `barrier`. What lies outside
// the tensor is not read, and arrives as zeros.
QUIRE_DEVICE void load_box(void* to, const CUtensorMap& map, Barrier& barrier, int column, int head,
                           int token, int page) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(column), "r"(head), "r"(token), "r"(page)
      : "memory");
}

}  // namespace quire::ptx
