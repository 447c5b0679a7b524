#include "host/registry.h"

#include "schedule/schedule.cuh"
#include "schedule/units.cuh"

namespace quire {
namespace {

// How many query heads of a KV head share a tile. More heads read KV fewer times, which is all that
// matters while a request fits one tile. Longer ones also want 7 rows of 8 in use.
int heads_per_tile(const Kernel& kernel, int group, bool long_queries) {
  int heads = least(group, kernel.rows);
  const auto wasteful = [&] {
    return 8 * (kernel.rows / heads) * group < 7 * ceil_div(group, heads) * kernel.rows;
  };
  while (kernel.phase == kPrefill && long_queries && wasteful()) --heads;
  return heads;
}

}  // namespace

std::vector<Kernel>& compiled_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

void add_phase(const Context& context, Layer& layer, const Kernel& kernel, int sm_count,
               bool long_queries) {
  const int group = layer.heads / layer.kv_heads,
            heads = heads_per_tile(kernel, group, long_queries);
  const int resident = context.prepare(kernel.function, kernel.threads, kernel.shared_bytes);
  const int blocks_per_sm = least(resident, most(1, kMaxBlocks / sm_count));
  Tiling& tiling = layer.phases[kernel.phase];
  tiling = {.rows = kernel.rows,
            .columns = Divisor(kernel.columns),
            .keys = Divisor(kernel.keys),
            .heads = Divisor(heads),
            .tokens = Divisor(kernel.rows / heads),
            .head_tiles = Divisor(ceil_div(group, heads)),
            .parts = Divisor(ceil_div(layer.head_size_v, kernel.columns)),
            .blocks_per_sm = blocks_per_sm,
            .blocks = kMaxBlocks,
            .tile_cycles = kernel.tile_cycles,
            .confined = kernel.confined,
            .paired = kernel.paired,
            .dequantised_bytes = kernel.dequantised_bytes};
  tiling.blocks = blocks_on(tiling, sm_count);
}

void attend(const Context& context, const AttentionParams& params, const PhaseKernels& kernels) {
  for (int phase = 0; phase < kPhases; ++phase) {
    if (params.launches(Phase(phase)))
      compiled_kernels().at(kernels[phase]).launch(context, params);
  }
  launch_merge(context, params);
}

}  // namespace quire
