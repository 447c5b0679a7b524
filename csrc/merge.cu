// The merge kernel: adds up the slots of split units in a fixed order, and clears padding rows.
// Where there is room it is resident before attention ends, and no block ever waits for another.
#include "common/output.cuh"
#include "kernels.h"
#include "ptx/block.cuh"

namespace quire {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;  // Slots that a thread reads before it uses the first.

QUIRE_DEVICE Partial from_lane(const Partial& mine, int bit) {
  const auto swap = [bit](float value) { return __shfl_xor_sync(~0u, value, bit); };
  const float4& v = mine.values;
  return {{swap(v.x), swap(v.y), swap(v.z), swap(v.w)}, swap(mine.maximum), swap(mine.sum)};
}

// Block `index` of a unit's `blocks` finishes its part of the unit's values.
struct Task {
  Share share;
  bool decode;
  int index, blocks;
};

template <class T>
QUIRE_DEVICE void merge_share(const AttentionParams& params, const Task& task) {
  const Tiling& tiling = task.decode ? params.layer.decode : params.layer.prefill;
  const Share& share = task.share;
  const Piece unit = make_unit(params, tiling, share.request, share.unit);
  const int quads = tiling.columns / 4;
  const Range mine = part_of({0, unit.tokens * tiling.heads * quads}, task.index, task.blocks);
  // The more slots, the fewer values a block has: spare lanes then read slots side by side.
  const int most_lanes = params.layer.invariant ? 1 : least(32, share.slots);
  int lanes = 1;
  while (lanes < most_lanes && 2 * lanes * mine.size() <= kThreads) lanes *= 2;
  const int lane = threadIdx.x % lanes, place = threadIdx.x / lanes, step = kThreads / lanes;
  ptx::await_and_release();

#pragma unroll 1
  for (int first = mine.begin; first < mine.end; first += step) {
    const int quad = first + place, row = tiling.columns.quotient(4 * quad),
              column = 4 * quad - row * tiling.columns;
    const bool live = quad < mine.end && QueryRow(tiling, unit, row).exists &&
                      unit.first_column + column < params.layer.head_size_v;
    Partial total;
    if (live) {
      const float* sums = params.partials + slot_offset(params.layer, share.first_slot) +
                          row * partial_row_floats(tiling.columns);
#pragma unroll 1
      for (int slot = lane; slot < share.slots; slot += kBatch * lanes) {
        Partial batch[kBatch];
        QUIRE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const unsigned at = least(slot + i * lanes, share.slots - 1) * slot_floats(tiling);
          batch[i] = Partial::load(sums + at, tiling.columns, column);
        }
        QUIRE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (slot + i * lanes >= share.slots) batch[i].maximum = -INFINITY;
          total.absorb(batch[i]);
        }
      }
    }
#pragma unroll 1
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
#pragma unroll 1
  for (int token = first_token + blockIdx.x; token < params.tokens; token += gridDim.x) {
    ptx::await_predecessor();
#pragma unroll 1
    for (int i = threadIdx.x; i < layer.heads * chunks; i += kThreads) {
      const int head = i / chunks, chunk = i % chunks;
      reinterpret_cast<uint4*>(params.out.row(0, token, head))[chunk] = {0, 0, 0, 0};
      if (params.lse && chunk == 0) params.lse[int64_t(head) * params.tokens + token] = -INFINITY;
    }
  }
}

// Each of decode's slots brings one block to its unit. Prefill's are larger, and share the rest.
QUIRE_DEVICE Task task_of_block(const Layer& layer, const Schedule& schedule, const Header& header,
                                const Share& own) {
  const int block = int(blockIdx.x) - header.decode_slots;
  if (block < 0) return {own, true, int(blockIdx.x) - own.first_slot, own.slots};
  if (header.prefill_slots == 0) return {};
  const int per_slot = (gridDim.x - header.decode_slots) / header.prefill_slots;
  const int first = first_prefill_slot(layer);
  const Share share = schedule.shares[first + least(block / per_slot, header.prefill_slots - 1)];
  return {share, false, block - (share.first_slot - first) * per_slot, share.slots * per_slot};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8)
    merge(const __grid_constant__ AttentionParams params) {
  ptx::forget_stale_reads();
  const Schedule schedule(params.schedule, params.layer);
  const Header header = *schedule.header;
  const Share own = schedule.shares[blockIdx.x];  // Read beside the header, not after it.
  const bool fits = schedule_fits(params, header);
  const Task task = fits ? task_of_block(params.layer, schedule, header, own) : Task{};
  if (task.index < task.blocks) merge_share<T>(params, task);
  clear_padding(params, fits ? header.tokens : 0);
  if (blockIdx.x == 0) ptx::await_predecessor();
}

}  // namespace

const void* merge_kernel(bool fp16) {
  return reinterpret_cast<const void*>(fp16 ? merge<Fp16> : merge<Bf16>);
}

void launch_merge(const Context& context, const AttentionParams& params) {
  context.launch(params.layer.fp16 ? merge<Fp16> : merge<Bf16>,
                 {slot_count(params.layer), kThreads, 0}, params);
}

}  // namespace quire
