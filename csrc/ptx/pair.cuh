// A cluster of two blocks, which run at the same time and can reach each other's shared memory.
#pragma once

#include "ptx/tma.cuh"

namespace quire::ptx {

// A barrier of all threads of both blocks.
QUIRE_DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Arrives at the barrier that lies in this place in block `rank`.
QUIRE_DEVICE void arrive_in(int rank, Barrier& barrier) {
  asm volatile(
      "{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
}

// As `load_box`, into both blocks with one read of L2.
QUIRE_DEVICE void load_box_for_pair(void* to, const CUtensorMap& map, Barrier& barrier, Corner at,
                                    bool read_once) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7, %8;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(barrier.address()), "r"(at.column), "r"(at.head), "r"(at.token), "r"(at.page),
      "h"(uint16_t(3)), "l"(l2_policy(read_once))
      : "memory");
}

}  // namespace quire::ptx
