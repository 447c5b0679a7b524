// A layer's shape, and how its kernels cut it up.
#pragma once

#include "base/divisor.cuh"

namespace quire {

// Of a request's keys, and of a call's queries. Sums of a few lengths and reaches fit an int.
constexpr int kMaxLength = 1 << 24;

// The attention kernels of a step, in the order of their launches. The merge follows them.
enum Phase { kPrefill, kDecode, kPhases };

// The keys that skimming reads or leaves together.
QUIRE_ANYWHERE constexpr int skimmed_strip_keys(Phase phase) { return phase == kDecode ? 16 : 64; }

// How one phase skims; see schedule/skim.cuh. All zero if it does not.
struct Skimming {
  float threshold;   // A strip with this share of a row's weight is certain to be read.
  Divisor tokens;    // Prefill: those that share a choice. A power of two.
  int tiles;         // About the most that a choice comes to.
  int rows, blocks;  // Of the kernel that estimates.
};

// How one phase's kernel cuts up a layer. All zero if the layer has no such kernel.
struct Tiling {
  int rows;  // Of a tile: query rows, value columns and keys.
  Divisor columns, keys;
  Divisor heads, tokens;      // Row r is token r / heads, and query head r % heads of a KV head.
  Divisor head_tiles, parts;  // Tiles across one KV head's query heads, and across value columns.
  int blocks_per_sm, blocks;
  int tile_cycles;        // About what a tile costs an SM.
  bool confined;          // Whether fewer blocks leave whole SMs free.
  bool paired;            // Whether each block is two, on two SMs, that share out its rows.
  int dequantised_bytes;  // Of a K and a V tile in the pool; 0 if the kernel dequantises none
                          // ahead.
  int first_slot, slots, first_sum;  // See schedule/sums.cuh.
  Skimming skim;
};

// What the plan and the attention kernels must agree on.
struct Layer {
  int heads, head_size, head_size_v;
  Divisor kv_heads;
  Divisor block_size;  // Keys to an entry of the table; 0 if not paged.
  int left, right;     // How far a query sees; kMaxLength for no limit.
  bool fp16;
  bool tma;                  // Whether decode may use it.
  bool invariant;            // See prefill/output.cuh.
  bool shares, dequantises;  // What the pool is for; see schedule/sums.cuh.
  bool skims, always_skims;  // The second, whatever the cost model says.
  Divisor
      reuse_keys;  // A prefix that ends at any multiple of this may be given to another request.
  Tiling phases[kPhases];
  int slots, first_carried, first_pooled, pool_floats, skim_floats;
  struct {
    int slots, members, split_units, relatives, pages, jobs;
  } lists;  // Where each starts, in bytes; see schedule/schedule.cuh.
  int signature;

  QUIRE_ANYWHERE const Tiling& prefill() const { return phases[kPrefill]; }
  QUIRE_ANYWHERE const Tiling& decode() const { return phases[kDecode]; }
};

}  // namespace quire
