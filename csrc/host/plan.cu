// Launches the kernels of a plan.
#include "host/registry.h"
#include "schedule/planner.cuh"
#include "schedule/relatives.cuh"

namespace quire {

constexpr int kPlanBytes = sizeof(Planner::Shared);
static_assert(kPlanBytes <= ptx::kPortableSharedBytes);

const void* probe_kernel() { return reinterpret_cast<const void*>(plan); }

void prepare_plan() {
  check(
      cudaFuncSetAttribute(probe_kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize, kPlanBytes),
      "reserve a kernel's shared memory");
}

void launch_plan(const Context& context, const PlanParams& params) {
  if (params.table.data) {
    const int compared = least(params.requests, kMaxSharers);
    context.launch(find_relatives, {compared, RelativeSearch::kThreads, sizeof(Exchange)}, params);
  }
  context.launch(plan, {1, Planner::kThreads, kPlanBytes}, params);
}

}  // namespace quire
