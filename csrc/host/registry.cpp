#include "host/registry.h"

#include "schedule/cost.cuh"

namespace quire {
namespace {

// How many query heads of a KV head share a tile. More heads read KV fewer times, which is all that
// matters while a request fits one tile. Longer ones also want 7 rows of 8 in use.
// A skimmed prompt's tile needs enough tokens to sample from.
int heads_per_tile(const Kernel& kernel, int group, bool long_queries, bool skims) {
  const int rows = kernel.tiling.rows;
  int heads = least(group, skims && kernel.phase == kPrefill ? rows / kSampleStride : rows);
  const auto wasteful = [&] {
    return 8 * (rows / heads) * group < 7 * ceil_div(group, heads) * rows;
  };
  while (kernel.phase == kPrefill && long_queries && wasteful()) --heads;
  return heads;
}

int prepare(const Context& context, const Kernel::Preparation& first) {
  return context.prepare(reinterpret_cast<const void*>(first.function), first.threads,
                         first.shared_bytes);
}

void launch(const Context& context, const Kernel::Preparation& first, int blocks,
            const AttentionParams& params) {
  context.launch(first.function, {blocks, first.threads, first.shared_bytes}, params);
}

// A prompt's tokens share a choice only between the places where a prefix may be reused.
Skimming skimming(const Context& context, const Layer& layer, const Kernel& kernel, int sm_count,
                  float threshold) {
  const int room = std::bit_floor(unsigned(layer.phases[kernel.phase].tokens));
  const int tokens = even_factor(layer.reuse_keys, least(room, skimmed_strip_keys(kPrefill)));
  if (kernel.phase == kPrefill && tokens < kSampleStride) return {};
  return {.threshold = threshold,
          .tokens = Divisor(kernel.phase == kPrefill ? tokens : 0),
          .tiles = cost::chosen_tiles(kernel.phase, threshold, kernel.tiling.keys),
          .rows = kernel.estimate.rows,
          .blocks = prepare(context, kernel.estimate) * sm_count};
}

}  // namespace

std::vector<Kernel>& compiled_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

void add_phase(const Context& context, Layer& layer, const Kernel& kernel, int sm_count,
               bool long_queries, float threshold) {
  const bool skims = threshold > 0 && kernel.estimate.function;
  const int group = layer.heads / layer.kv_heads,
            heads = heads_per_tile(kernel, group, long_queries, skims);
  const int resident = context.prepare(kernel.function, kernel.threads, kernel.shared_bytes);
  Tiling& tiling = layer.phases[kernel.phase];
  tiling = kernel.tiling;
  tiling.heads = Divisor(heads);
  tiling.tokens = Divisor(tiling.rows / heads);
  tiling.head_tiles = Divisor(ceil_div(group, heads));
  tiling.parts = Divisor(ceil_div(layer.head_size_v, tiling.columns));
  tiling.blocks_per_sm = least(resident, most(1, kMaxBlocks / sm_count));
  tiling.blocks = kMaxBlocks;  // The bound that `blocks_on` keeps to.
  tiling.blocks = blocks_on(tiling, sm_count);
  if (kernel.dequantise.function) prepare(context, kernel.dequantise);
  if (skims) tiling.skim = skimming(context, layer, kernel, sm_count, threshold);
}

void attend(const Context& context, const AttentionParams& params, const PhaseKernels& kernels) {
  const auto kernel = [&](int phase) -> auto& { return compiled_kernels().at(kernels[phase]); };
  bool estimated[kPhases] = {};
  for (const Phase phase : {kPrefill, kDecode}) {
    if (!cost::could_skim(params.layer, phase, params.table.width)) continue;
    launch(context, kernel(phase).estimate, params.layer.phases[phase].skim.blocks, params);
    estimated[phase] = true;
  }
  if (estimated[kPrefill] || estimated[kDecode])
    launch_choice(context, params, estimated[kPrefill]);
  if (params.layer.dequantises && params.launches(kPrefill)) {
    const Kernel::Preparation& first = kernel(kPrefill).dequantise;
    launch(context, first, first.blocks_per_sm * params.layer.prefill().blocks, params);
  }
  for (int phase = 0; phase < kPhases; ++phase) {
    if (params.launches(Phase(phase))) kernel(phase).launch(context, params);
  }
  launch_merge(context, params);
}

}  // namespace quire
