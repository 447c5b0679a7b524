#include "kernels.h"

#include "common/schedule.cuh"

namespace quire {
namespace {

// How many query heads of a KV head share a tile. More heads read KV fewer times for a short
// query, which is all that decode cares about. Prefill also wants 7 rows of 8 in use.
int heads_per_tile(const Kernel& kernel, int group) {
  int heads = least(group, kernel.rows);
  const auto wasteful = [&] {
    return 8 * (kernel.rows / heads) * group < 7 * ceil_div(group, heads) * kernel.rows;
  };
  while (kernel.prefill && wasteful()) --heads;
  return heads;
}

}  // namespace

std::vector<Kernel>& compiled_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

Tiling make_tiling(const Context& context, const Kernel& kernel, const Layer& layer, int sm_count) {
  const int group = layer.heads / layer.kv_heads, heads = heads_per_tile(kernel, group);
  const int resident = context.prepare(kernel.function, kernel.threads, kernel.shared_bytes);
  const int blocks_per_sm = least(resident, most(1, kMaxBlocks / sm_count));
  return {.rows = kernel.rows,
          .columns = Divisor(kernel.columns),
          .keys = Divisor(kernel.keys),
          .heads = Divisor(heads),
          .tokens = Divisor(kernel.rows / heads),
          .head_tiles = Divisor(ceil_div(group, heads)),
          .parts = Divisor(ceil_div(layer.head_size_v, kernel.columns)),
          .blocks_per_sm = blocks_per_sm,
          .blocks = least(blocks_per_sm * sm_count, kMaxBlocks),
          .tile_cycles = kernel.tile_cycles,
          .widened_bytes = kernel.widened_bytes};
}

void attend(const Context& context, const AttentionParams& params,
            const std::vector<int>& kernels) {
  for (const int index : kernels) {
    const Kernel& kernel = compiled_kernels().at(index);
    const Tiling& tiling = kernel.prefill ? params.layer.prefill : params.layer.decode;
    kernel.launch(context, {tiling.blocks, kernel.threads, kernel.shared_bytes}, params);
  }
  launch_merge(context, params);
}

}  // namespace quire
