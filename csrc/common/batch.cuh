// Reads a request's lengths from the caller's tensors, trusting none of them.
#pragma once

#include "common/fault.cuh"
#include "common/split.cuh"

namespace quire {

// cu_seqlens: the rows at which `count` requests start, and the end of the last.
struct Offsets {
  const int* at;
  int count;

  QUIRE_DEVICE bool in_range(int i) const { return at[i] >= 0 && at[i] <= (i ? kMaxLength : 0); }

  // Where offsets descend, one of two is wrong. It is the first if it exceeds the next but one too.
  QUIRE_DEVICE bool too_high(int i) const {
    return i > 0 && i + 2 <= count && at[i] > at[i + 1] && at[i] > at[i + 2];
  }

  QUIRE_DEVICE bool sound(int i) const {
    if (!in_range(i) || too_high(i)) return false;
    return i == 0 || at[i] >= at[i - 1] || !in_range(i - 1) || too_high(i - 1);
  }

  // A request's rows. Both requests that touch a bad offset get none, so they overlap no others.
  QUIRE_DEVICE Range rows(int request, FaultRecord* fault, FaultKind kind) const {
    const int bad = !sound(request) ? request : !sound(request + 1) ? request + 1 : -1;
    if (bad < 0) return {at[request], at[request + 1]};
    report(fault, kind, most(0, bad - 1), bad, at[bad]);
    return {0, 0};
  }
};

// A request with a bad length is served as one without keys, so its output is zeros.
QUIRE_DEVICE Request read_request(const PlanParams& params, int index, FaultRecord* fault) {
  if (index >= params.requests) return {};
  const Range queries =
      Offsets{params.cu_seqlens_q, params.requests}.rows(index, fault, FaultKind::kQueryOffset);
  Range keys = params.seqused_k ? Range{0, params.seqused_k[index]}
                                : Offsets{params.cu_seqlens_k, params.requests}.rows(
                                      index, fault, FaultKind::kKeyOffset);
  if (keys.end < 0 || keys.end > kMaxLength) {
    report(fault, FaultKind::kKvLength, index, -1, keys.end);
    keys = {0, 0};
  }
  if (queries.size() > params.max_seqlen_q) {
    report(fault, FaultKind::kQueryLength, index, -1, queries.size());
    keys = {0, 0};
  }
  return {.index = index,
          .q_start = queries.begin,
          .q_len = queries.size(),
          .k_start = keys.begin,
          .kv_len = keys.size(),
          .splits = 1,
          .first_slot = 0,
          .widened = {},
          .first_widened = 0,
          .start = 0};
}

}  // namespace quire
