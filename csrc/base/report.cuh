// Records a fault, unless an earlier one is still waiting to be taken.
#pragma once

#include "base/fault.h"
#include "base/qualifiers.h"

namespace quire {

QUIRE_DEVICE void report(FaultRecord* record, FaultKind kind, int request, int position,
                         int64_t value) {
  volatile FaultRecord* fields = record;
  if (fields->state != FaultRecord::kFree) return;
  if (atomicCAS(&record->state, FaultRecord::kFree, FaultRecord::kClaimed) != FaultRecord::kFree) {
    return;
  }
  fields->kind = kind;
  fields->request = request;
  fields->position = position;
  fields->value = value;
  __threadfence_system();
  fields->state = FaultRecord::kWritten;
}

}  // namespace quire
