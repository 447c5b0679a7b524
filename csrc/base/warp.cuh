// A thread's place in its block.
#pragma once

#include "base/qualifiers.h"

namespace quire {

// The same value, of which the compiler knows nothing.
QUIRE_DEVICE unsigned opaque(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Keeps later loads from being lifted above this, into registers that are not there to spare.
QUIRE_DEVICE void hold_loads() { asm volatile("" ::: "memory"); }

QUIRE_DEVICE int lane_id() { return threadIdx.x % 32; }

// Addresses that follow from this are computed where they are used. The compiler would otherwise
// lift them out of their loop, into registers that are not there to spare.
QUIRE_DEVICE int fresh_lane_id() { return opaque(threadIdx.x) % 32; }

// For one thread that has no registers to spare.
template <class Record>
QUIRE_DEVICE void copy_by_words(Record& to, const Record& from) {
#pragma unroll 1
  for (int i = 0; i < int(sizeof(Record) / 4); ++i) {
    reinterpret_cast<int*>(&to)[i] = reinterpret_cast<const int*>(&from)[i];
  }
}

// For one thread, 16 bytes at a time. The compiler would take the fields one by one.
template <class Record>
QUIRE_DEVICE void copy_whole(Record& to, const Record& from) {
  static_assert(alignof(Record) == 16);
  QUIRE_UNROLL
  for (int i = 0; i < int(sizeof(Record) / 16); ++i) {
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
}

// For a whole warp.
template <class Record>
QUIRE_DEVICE void copy_by_lanes(Record& to, const Record& from) {
  static_assert(alignof(Record) == 16 && sizeof(Record) <= 32 * 16);
  if (lane_id() >= int(sizeof(Record) / 16)) return;
  reinterpret_cast<uint4*>(&to)[lane_id()] = reinterpret_cast<const uint4*>(&from)[lane_id()];
}

// The shuffle tells the compiler that the whole warp has one value.
QUIRE_DEVICE int warp_id() { return __shfl_sync(~0u, int(threadIdx.x / 32), 0); }

}  // namespace quire
