// Launches the kernels that have no variants: a plan's, skimming's choice and the merge.
#include "attention/choice.cuh"
#include "attention/merge.cuh"
#include "attention/portable.cuh"
#include "host/registry.h"
#include "schedule/planner.cuh"
#include "schedule/relatives.cuh"

namespace quire {

constexpr int kPlanBytes = sizeof(Planner::Shared);
static_assert(kPlanBytes <= ptx::kPortableSharedBytes);

const void* probe_kernel() { return reinterpret_cast<const void*>(plan); }

void prepare_common_kernels() {
  check(
      cudaFuncSetAttribute(probe_kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize, kPlanBytes),
      "reserve a kernel's shared memory");
  // An SM changes its split of L1 and shared memory only when idle. This lets a small kernel's
  // blocks share one with a large one's.
  for (const auto kernel : {portable::prepare<Choice>, merge<Bf16>, merge<Fp16>}) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributePreferredSharedMemoryCarveout, 100),
          "set a kernel's share of L1");
  }
}

void launch_plan(const Context& context, const PlanParams& params) {
  if (params.table.data) {
    const int compared = least(params.requests, kMaxSharers);
    context.launch(find_relatives, {compared, RelativeSearch::kThreads, sizeof(Exchange)}, params);
  }
  context.launch(plan, {1, Planner::kThreads, kPlanBytes}, params);
}

void launch_choice(const Context& context, const AttentionParams& params, bool prompts) {
  const Layer& layer = params.layer;
  const int64_t decodes = int64_t(params.requests) * units_per_token_tile(layer, layer.decode());
  const int blocks = prompts ? kMaxBlocks : int(least<int64_t>(decodes, layer.decode().blocks));
  context.launch(portable::prepare<Choice>, {blocks, Choice::kThreads, sizeof(Choice::Shared)},
                 params);
}

// A block for each slot that the step can fill. Large ones get more than one.
void launch_merge(const Context& context, const AttentionParams& params) {
  const int decode = most(params.layer.decode().slots, shared_merge_blocks(params.layer.decode()));
  const int prefill = params.launches(kPrefill) ? params.layer.prefill().slots : 0;
  const int blocks = most(decode + prefill, least(4 * prefill, kMaxBlocks));
  context.launch(params.layer.fp16 ? merge<Fp16> : merge<Bf16>, {blocks, Merge<Bf16>::kThreads, 0},
                 params);
}

}  // namespace quire
