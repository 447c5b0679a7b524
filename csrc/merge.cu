// The merge kernel: adds up the slots of split units in a fixed order, and clears padding rows.
// As a dependent launch it is resident before attention ends, and no block ever waits for another.
#include "common/output.cuh"
#include "kernels.h"
#include "ptx/block.cuh"

namespace quire {
namespace {

constexpr int kThreads = 128;

QUIRE_DEVICE Partial from_lane(const Partial& mine, int bit) {
  const auto swap = [bit](float value) { return __shfl_xor_sync(~0u, value, bit); };
  const float4& v = mine.values;
  return {{swap(v.x), swap(v.y), swap(v.z), swap(v.w)}, swap(mine.maximum), swap(mine.sum)};
}

// A unit with n slots has n blocks, each of which finishes an nth of its values.
template <class T>
QUIRE_DEVICE void merge_share(const AttentionParams& params, const Tiling& tiling,
                              const Share& share) {
  const Piece unit = make_unit(params, tiling, share.request, share.unit);
  const int quads = tiling.columns / 4;
  const Range mine = part_of({0, unit.tokens * tiling.heads * quads},
                             int(blockIdx.x) - share.first_slot, share.slots);
  // The more slots, the fewer values a block has: spare lanes then read slots side by side.
  const int most_lanes = params.layer.invariant ? 1 : least(32, share.slots);
  int lanes = 1;
  while (lanes < most_lanes && 2 * lanes * mine.size() <= kThreads) lanes *= 2;
  const int lane = threadIdx.x % lanes;

  for (int first = mine.begin; first < mine.end; first += kThreads / lanes) {
    const int quad = first + threadIdx.x / lanes, row = quad / quads, column = quad % quads * 4;
    const bool live = quad < mine.end && QueryRow(tiling, unit, row).exists &&
                      unit.first_column + column < params.layer.head_size_v;
    Partial total;
    if (live) {
      const float* sums = params.partials + slot_offset(params.layer, share.first_slot) +
                          row * partial_row_floats(tiling.columns);
#pragma unroll 4
      for (int slot = lane; slot < share.slots; slot += lanes) {
        total.absorb(Partial::load(sums + slot * slot_floats(tiling), tiling.columns, column));
      }
    }
    for (int bit = 1; bit < lanes; bit *= 2) total.absorb(from_lane(total, bit));
    if (live && lane == 0) {
      RowWriter<T>(params, tiling, unit, row, total.maximum, total.sum, 1, column == 0)
          .write(column, total.values);
    }
  }
}

QUIRE_DEVICE void clear_padding(const AttentionParams& params, int first_token) {
  const Layer& layer = params.layer;
  const int chunks = layer.head_size_v / 8;
  for (int token = first_token + blockIdx.x; token < params.tokens; token += gridDim.x) {
    for (int i = threadIdx.x; i < layer.heads * chunks; i += kThreads) {
      const int head = i / chunks, chunk = i % chunks;
      reinterpret_cast<uint4*>(params.out.row(0, token, head))[chunk] = {0, 0, 0, 0};
      if (params.lse && chunk == 0) params.lse[int64_t(head) * params.tokens + token] = -INFINITY;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ AttentionParams params) {
  ptx::await_predecessor();
  const Schedule schedule(params.schedule, params.layer);
  const Header header = *schedule.header;
  const Share share = schedule.shares[blockIdx.x];
  if (!schedule_fits(params, header)) return clear_padding(params, 0);

  const int slot = blockIdx.x, prefill_slot = slot - first_prefill_slot(params.layer);
  if (prefill_slot < 0 ? slot < header.decode_slots : prefill_slot < header.prefill_slots) {
    merge_share<T>(params, prefill_slot < 0 ? params.layer.decode : params.layer.prefill, share);
  }
  clear_padding(params, header.tokens);
}

}  // namespace

void launch_merge(const Context& context, const AttentionParams& params) {
  context.launch(params.layer.fp16 ? merge<Fp16> : merge<Bf16>,
                 {slot_count(params.layer), kThreads, 0}, params);
}

}  // namespace quire
