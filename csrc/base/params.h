// What Python hands to the kernels. Shapes and strides are checked by then; index values are not.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "base/divisor.cuh"
#include "base/fault.h"

namespace quire {

// Of a request's keys, and of a call's queries. Sums of a few lengths and reaches fit an int.
constexpr int kMaxLength = 1 << 24;

// A tensor of (pages, tokens, heads, values), with strides in bytes.
struct View {
  char* data;
  int64_t page_stride, token_stride, head_stride;

  QUIRE_DEVICE char* row(unsigned page, unsigned token, unsigned head) const {
    return data + page * page_stride + token * token_stride + head * head_stride;
  }

  // Whether each row starts `bytes` after the same row of `other`.
  bool continues(const View& other, int bytes) const {
    return data == other.data + bytes && page_stride == other.page_stride &&
           token_stride == other.token_stride && head_stride == other.head_stride;
  }
};

// An optional float32 for each request and head.
struct Factors {
  const float* data;
  int64_t request_stride, head_stride;

  QUIRE_DEVICE float at(int request, int head, float absent) const {
    return data ? data[request * request_stride + head * head_stride] : absent;
  }
};

struct BlockTable {
  const int* data;
  int64_t stride;
  int width;

  QUIRE_DEVICE const int* row(int request) const { return data + request * stride; }
};

// Keys and values that are not paged form a single page.
struct Cache {
  View k, v;
  View k_scales, v_scales;  // Of a block-scaled format.
  View anchors;             // Of the anchored format: one row to a page and head.
  int pages, page_size;
};

// The attention kernels of a step, in the order of their launches. The merge follows them.
enum Phase { kPrefill, kDecode, kPhases };

// How one phase's kernel cuts up a layer. All zero if the layer has no such kernel.
struct Tiling {
  int rows;  // Of a tile: query rows, value columns and keys.
  Divisor columns, keys;
  Divisor heads, tokens;      // Row r is token r / heads, and query head r % heads of a KV head.
  Divisor head_tiles, parts;  // Tiles across one KV head's query heads, and across value columns.
  int blocks_per_sm, blocks;
  int tile_cycles;    // About what a tile costs an SM.
  bool confined;      // Whether fewer blocks leave whole SMs free.
  bool paired;        // Whether each block is two, on two SMs, that share out its rows.
  int widened_bytes;  // Of a K and a V tile in the pool; 0 if the kernel widens none ahead.
  int first_slot, slots, first_sum;  // See schedule/sums.cuh.
};

// What the plan and the attention kernels must agree on.
struct Layer {
  int heads, head_size, head_size_v;
  Divisor kv_heads;
  Divisor block_size;  // Keys to an entry of the table; 0 if not paged.
  int left, right;     // How far a query sees; kMaxLength for no limit.
  bool fp16;
  bool tma;             // Whether decode may use it.
  bool invariant;       // See prefill/output.cuh.
  bool shares, widens;  // What the pool is for; see schedule/sums.cuh.
  Tiling phases[kPhases];
  int slots, first_carried, first_pooled, pool_floats;
  struct {
    int slots, members, split_units, relatives, pages, jobs;
  } lists;  // Where each starts, in bytes; see schedule/schedule.cuh.
  int signature;

  QUIRE_ANYWHERE const Tiling& prefill() const { return phases[kPrefill]; }
  QUIRE_ANYWHERE const Tiling& decode() const { return phases[kDecode]; }
};

// What the kernels of one step have in common. See schedule/schedule.cuh for the memory.
struct StepParams {
  Layer layer;
  char *header, *lists;
  int requests;
  unsigned launched;  // A bit for each phase.
  BlockTable table;   // A plan needs it only to share prefixes.
  FaultRecord* fault;

  QUIRE_ANYWHERE bool launches(Phase phase) const { return launched >> phase & 1; }
};

struct PlanParams : StepParams {
  const int *cu_seqlens_q, *cu_seqlens_k, *seqused_k;
  const int* page_limit;  // If given, only so many pages of the cache may be touched.
  int max_seqlen_q, max_splits, sm_budget;
  // If given, these two gain the keys that requests see, and those that jobs read.
  unsigned long long* key_counts;
};

struct AttentionParams : StepParams {
  float* sums;
  int tokens;
  View q, out;
  View q_v;    // Of a latent layer: what meets the values in a score.
  float* lse;  // (heads, tokens)
  Cache cache;
  float softmax_scale, softcap;
  Factors q_descale, k_descale, v_descale, alibi_slopes;
  const void* sinks;
  bool float_sinks;  // Otherwise they have the queries' type.
  bool alibi_sqrt;
  const int4* key_ranges;     // For each token, if given; see schedule/visibility.cuh.
  const float* output_scale;  // If given, `out` is E4M3 and holds the result over it.
};

// The boxes in which a kernel has TMA copy a call's tensors, or zeros for none.
struct Boxes {
  int heads, tokens;               // Of Q.
  int k_columns, v_columns, keys;  // A column is two bytes, whatever the cache's format.
};

struct MappedParams {
  CUtensorMap q, k, v;
  AttentionParams attention;
  Boxes boxes;
};

struct WriteParams {
  View key, value;
  Cache cache;
  const void* slots;
  bool narrow_slots;  // Whether they are int32, and not int64.
  const int* page_limit;
  int tokens, kv_heads, head_size, head_size_v;
  Factors k_scale, v_scale;
  unsigned long long* saturated;  // If given, gains the values that were too large to store.
  FaultRecord* fault;
};

}  // namespace quire
