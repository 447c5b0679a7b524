// The first bad index that a kernel meets is left in host memory, where Python finds it without
// synchronising.
#pragma once

#include <cstdint>

namespace quire {

// Each kind, and its name in Python.
#define QUIRE_FAULT_KINDS(KIND)      \
  KIND(kBlockId, "block_id")         \
  KIND(kKvLength, "kv_length")       \
  KIND(kQueryOffset, "cu_seqlens_q") \
  KIND(kKeyOffset, "cu_seqlens_k")   \
  KIND(kQueryLength, "query_length") \
  KIND(kSlot, "slot")                \
  KIND(kPlan, "plan")

#define QUIRE_ENUMERATOR(enumerator, name) enumerator,
#define QUIRE_NAME(enumerator, name) name,
enum class FaultKind { QUIRE_FAULT_KINDS(QUIRE_ENUMERATOR) };
inline constexpr const char* kFaultNames[] = {QUIRE_FAULT_KINDS(QUIRE_NAME)};
#undef QUIRE_ENUMERATOR
#undef QUIRE_NAME

struct FaultRecord {
  enum State { kFree, kClaimed, kWritten };

  int state;
  FaultKind kind;
  int request, position;
  int64_t value;
};

}  // namespace quire
