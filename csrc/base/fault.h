// The first bad index that a kernel meets is left in host memory, where Python finds it without
// synchronising.
#pragma once

#include <cstdint>

namespace quire {

enum class FaultKind { kBlockId, kKvLength, kQueryOffset, kKeyOffset, kQueryLength, kSlot, kPlan };

// Their names in Python, in the same order.
inline constexpr const char* kFaultNames[] = {
    "block_id", "kv_length", "cu_seqlens_q", "cu_seqlens_k", "query_length", "slot", "plan"};
static_assert(sizeof(kFaultNames) / sizeof(*kFaultNames) == int(FaultKind::kPlan) + 1);

struct FaultRecord {
  enum State { kFree, kClaimed, kWritten };

  int state;
  FaultKind kind;
  int request, position;
  int64_t value;
};

}  // namespace quire
