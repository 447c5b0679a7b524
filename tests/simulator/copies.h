// cp.async, TMA and mbarriers. A copy poisons its target when it starts, and lands when it likes.
#pragma once

#include <cuda.h>

#include <array>

#include "machine.h"

namespace sim {

void copy_async(void* to, const void* from, int bytes, bool live);
void commit_copies();
void await_copies(unsigned pending);

class alignas(8) Barrier {
 public:
  void init(int arrivals);
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int bytes);
  void arrive_after_copies();
  void receive(int bytes);
  void await(int parity);
  void await_idly(int parity) { await(parity); }
  bool ended(int parity) const { return phase_ % 2 != parity; }

 private:
  int32_t bytes_ : 20, arrivals_ : 12;
  uint16_t pending_, phase_;
};

// Where the 128-byte swizzle puts a byte of shared memory.
inline uint32_t swizzled(uint32_t offset) { return offset ^ (offset >> 7 & 7) << 4; }

// Into block `rank` of the cluster.
void load_box(void* to, const CUtensorMap& map, Barrier& barrier, std::array<int, 4> corner,
              int rank);
void load_bytes(void* to, const void* from, int bytes, Barrier& barrier);

}  // namespace sim
