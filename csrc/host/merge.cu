// Launches the merge kernel.
#include "attention/merge.cuh"
#include "host/registry.h"

namespace quire {

void prepare_merge() {
  for (const auto kernel : {merge<Bf16>, merge<Fp16>})
    share_sms(reinterpret_cast<const void*>(kernel));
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
