// What Python hands to the kernels. Shapes and strides are checked by then; index values are not.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "base/fault.h"
#include "base/layer.h"
#include "base/tensors.h"

namespace quire {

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
  const int4* key_ranges;     // For each token, if given; see attention/scores.cuh.
  const float* output_scale;  // If given, `out` is E4M3 and holds the result over it.

  unsigned seed;  // Of skimming's samples.
  // If given, gains for each phase the keys that skimmed units see, and those that they read.
  unsigned long long* skim_counts;

  // What the rest comes to, so that a kernel tests one flag on its usual path.
  bool shaped;  // Whether scores are scaled ahead of the exponential.
  bool descales_by_request;
  bool plain;        // Whether the call has none of the rarer features; see attention/scores.cuh.
  bool bare_output;  // Whether a row's result is only its sums over its total, in 16 bits.

  void summarise() {
    // Otherwise a huge score changes that for a whole warp, which batch invariance must not notice.
    shaped = softcap > 0 || alibi_slopes.data || layer.invariant;
    descales_by_request = q_descale.request_stride || k_descale.request_stride;
    plain = !shaped && !descales_by_request && !key_ranges && !output_scale;
    bare_output = !lse && !sinks && !output_scale && !layer.invariant;
  }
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
