// What Python hands to the kernels. Shapes and strides are checked by then; index values are not.
#pragma once

#include <cstdint>

#include "common/divisor.cuh"

namespace quire {

// As MAX_LENGTH in vllm_plugin/spec.py. Sums of a few lengths and reaches fit an int.
constexpr int kMaxLength = 1 << 24;

// In the order of FAULT_MESSAGES in vllm_plugin/errors.py.
enum class FaultKind {
  kBlockId,
  kKvLength,
  kQueryOffset,
  kKeyOffset,
  kQueryLength,
  kSlot,
  kPlan,
};

struct FaultRecord {
  enum State { kFree, kClaimed, kWritten };

  int state;
  FaultKind kind;
  int request, position;
  int64_t value;
};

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

// Keys and values that are not paged form a single page.
struct Cache {
  View k, v;
  View k_scales, v_scales;  // NVFP4 only.
  int pages, page_size;
};

// How one kernel cuts up a layer. All zero if the step does not launch that kernel.
struct Tiling {
  int rows;  // Of a tile: query rows, value columns and keys.
  Divisor columns, keys;
  Divisor heads, tokens;      // Row r is token r / heads, and query head r % heads of a KV head.
  Divisor head_tiles, parts;  // Tiles across one KV head's query heads, and across value columns.
  int blocks_per_sm, blocks;
  int tile_cycles;    // About what a tile costs an SM; 0 if the kernel cannot be kept to some SMs.
  int widened_bytes;  // Of a K and a V tile in scratch memory; 0 if the kernel uses none.
};

// What the plan and the attention kernels must agree on.
struct Layer {
  int heads, head_size, head_size_v;
  Divisor kv_heads;
  Divisor block_size;  // 0 if not paged.
  int left, right;     // How far a query sees; kMaxLength for no limit.
  bool fp16;
  bool tma;           // Whether decode may use it.
  bool invariant;     // See common/prefill_output.cuh.
  int scratch_tiles;  // Room for this many widened tiles of each KV head; see sm90/widen.cuh.
  Tiling prefill, decode;
  int signature;
};

struct PlanParams {
  Layer layer;
  char* schedule;
  const int *cu_seqlens_q, *cu_seqlens_k, *seqused_k;
  int requests, max_seqlen_q, max_splits, sm_budget;
  FaultRecord* fault;
};

struct AttentionParams {
  Layer layer;
  char* schedule;
  float* partials;
  int requests, tokens;
  View q, out;
  float* lse;  // (heads, tokens)
  Cache cache;
  const int* block_table;
  int64_t table_stride;
  int table_width;
  float softmax_scale, softcap;
  Factors q_descale, k_descale, v_descale, alibi_slopes;
  const void* sinks;
  bool float_sinks;  // Otherwise they have the queries' type.
  FaultRecord* fault;
};

struct WriteParams {
  View key, value;
  Cache cache;
  const int64_t* slots;
  int tokens, kv_heads, head_size, head_size_v;
  Factors k_scale, v_scale;
  FaultRecord* fault;
};

}  // namespace quire
