// Launches the kernel that makes skimming's choices.
#include "attention/choice.cuh"
#include "attention/portable.cuh"
#include "host/registry.h"

namespace quire {

void prepare_choice() { share_sms(reinterpret_cast<const void*>(portable::prepare<Choice>)); }

void launch_choice(const Context& context, const AttentionParams& params, bool prompts) {
  const Layer& layer = params.layer;
  const int64_t decodes = int64_t(params.requests) * units_per_token_tile(layer, layer.decode());
  const int blocks = prompts ? kMaxBlocks : int(least<int64_t>(decodes, layer.decode().blocks));
  context.launch(portable::prepare<Choice>, {blocks, Choice::kThreads, sizeof(Choice::Shared)},
                 params);
}

}  // namespace quire
