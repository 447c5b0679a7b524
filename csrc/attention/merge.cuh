// The merge kernel: adds up the parts of each row in a fixed order, and clears padding rows.
// Where there is room it is resident before attention ends, and no block ever waits for another.
#pragma once

#include "attention/output.cuh"
#include "attention/staleness.cuh"
#include "ptx/block.cuh"

namespace quire {

template <class T>
class Merge {
 public:
  // With eight blocks, registers spill on Blackwell.
  static constexpr int kThreads = 128, kBlocksPerSm = ptx::kBlackwell ? 7 : 8;

  static QUIRE_DEVICE void run(const AttentionParams& params) {
    ptx::forget_stale_reads();
    const Schedule schedule(params);
    const Header& header = *schedule.header;
    // Read beside the header, not after it.
    const Range own = schedule.slots[least<int>(blockIdx.x, params.layer.slots - 1)].slots;
    const bool fits = schedule_fits(params, header);
    if (fits) {
      check_lengths(params, header);
      merge_split_units(params, header, own);
      merge_members(params, header.member_tokens);
    }
    clear_padding(params, fits ? header.tokens : 0);
    if (blockIdx.x == 0) ptx::await_predecessor();
  }

 private:
  static constexpr int kBatch = 4;  // Parts that a thread reads before it uses the first.

  // Parts of a row that lie at equal distances, and the four columns to read of each.
  struct Series {
    int first, stride, count, column;
  };

  // Four columns of the output, and what is added up for them.
  struct Quad {
    bool exists;
    int token, head, column;
    Series own, shared;
  };

  static QUIRE_DEVICE Series in_slots(const Tiling& tiling, Range slots, int row, int column) {
    return {slot_row(tiling, slots.begin, row), slot_floats(tiling), slots.size(), column};
  }

  // Each of decode's slots brings one block to its unit, or if they are large, a few. Prefill's
  // share the rest.
  static QUIRE_DEVICE void merge_split_units(const AttentionParams& params, const Header& header,
                                             Range own) {
    const int common = shared_merge_blocks(params.layer.decode());
    const int each = common ? common / most(1, header.slots[kDecode]) : 1;
    const int spare = int(blockIdx.x) - each * header.slots[kDecode],
              count = header.slots[kPrefill];
    const Phase phase = spare < 0 ? kDecode : kPrefill;
    if (phase == kPrefill && count == 0) return;
    const Tiling& tiling = params.layer.phases[phase];
    const int per_slot =
        phase == kDecode ? each : (gridDim.x - each * header.slots[kDecode]) / count;
    const int block = phase == kDecode ? blockIdx.x : spare;
    if (block >= per_slot * header.slots[phase]) return;
    const SplitUnit& split = Schedule(params).slots[tiling.first_slot + block / per_slot];
    if (split.job.rows.first.parts) return;  // A member's slots are added with its other parts.

    const Range slots = phase == kDecode && !common ? own : split.slots;
    Piece unit;
    make_unit<false, true>(unit, params, tiling, split.job, split.unit);
    const Range quads = {0, unit.rows.tokens * tiling.heads * (tiling.columns / 4)};
    const int index = block - (slots.begin - tiling.first_slot) * per_slot;
    merge_quads(params, part_of(quads, index, slots.size() * per_slot), slots.size(),
                [&](int quad) {
                  const int row = tiling.columns.quotient(4 * quad),
                            column = 4 * quad - row * tiling.columns;
                  const QueryRow query(tiling, unit, row);
                  return Quad{query.exists && unit.first_column + column < params.layer.head_size_v,
                              unit.rows.first.row + query.down,
                              query.head,
                              unit.first_column + column,
                              in_slots(tiling, slots, row, column),
                              {}};
                });
  }

  // The blocks share out the members' tokens. A step with members has prefill, so its inputs are
  // whole before this kernel starts. A member whose table has changed gets no keys.
  static QUIRE_DEVICE void merge_members(const AttentionParams& params, int tokens) {
    if (tokens == 0) return;
    const Layer& layer = params.layer;
    const int width = layer.head_size_v / 4, per_token = most<int>(1, gridDim.x / tokens);
#pragma unroll 1
    for (int task = blockIdx.x; task < tokens * per_token; task += gridDim.x) {
      const MemberToken& member = Schedule(params).members[task / per_token];
      const Token token = member.token;
      const bool sound = names_shared_pages(params, member);
      const Range quads = part_of({0, layer.heads * width}, task % per_token, per_token);
      merge_quads(params, quads, token.parts, [&](int quad) {
        const int head = quad / width, column = 4 * (quad - head * width);
        const int first = pooled_row(layer, token, head, 0), stride = pooled_row_floats(layer);
        Quad result = {token.row < params.tokens, token.row, head, column, {}, {}};
        if (!sound) return result;
        result.own = own_slots(params, member, head, column);
        const int skipped = result.own.count > 0;
        result.shared = {first + skipped * stride, stride, token.parts - skipped, column};
        return result;
      });
    }
  }

  // If a member's own unit was split, its slots stand in for the row's first part.
  static QUIRE_DEVICE Series own_slots(const AttentionParams& params, const MemberToken& member,
                                       int head, int column) {
    const Layer& layer = params.layer;
    const Schedule schedule(params);
    const Job& job = schedule.jobs[member.job];
    const bool decode = member.job < schedule.header->jobs[kDecode];
    const Tiling& tiling = layer.phases[decode ? kDecode : kPrefill];
    const int group = layer.kv_heads.quotient(layer.heads), kv_head = head / group;
    const int across = head - kv_head * group, head_tile = tiling.heads.quotient(across);
    const int part = tiling.columns.quotient(column);
    const int unit = UnitDigits{part, head_tile, kv_head, 0}.number(layer, tiling);
    const Range slots = decode           ? schedule.split_units[job.target + unit]
                        : job.splits > 1 ? prefill_slots(layer, job, unit)
                                         : Range{0, 0};
    const int row = (member.token.row - job.rows.first.row - head_tile) * tiling.heads + across;
    return in_slots(tiling, slots, row, column - part * tiling.columns);
  }

  // The more parts, the fewer quads a block has: spare lanes then read parts side by side.
  template <class Locate>
  static QUIRE_DEVICE void merge_quads(const AttentionParams& params, Range quads, int parts,
                                       Locate locate) {
    const int most_lanes = params.layer.invariant ? 1 : least(32, parts);
    int lanes = 1;
    while (lanes < most_lanes && 2 * lanes * quads.size() <= kThreads) lanes *= 2;
    const int lane = threadIdx.x % lanes, place = threadIdx.x / lanes, step = kThreads / lanes;
#pragma unroll 1
    for (int first = quads.begin; first < quads.end; first += step) {
      const Quad quad = locate(least(first + place, quads.end - 1));
      const bool exists = quad.exists && first + place < quads.end;
      if (first == quads.begin) ptx::await_and_release();
      Partial total = exists ? add_parts(params.sums, quad, lane, lanes) : Partial{};
#pragma unroll 1
      for (int bit = 1; bit < lanes; bit *= 2) total.absorb(from_lane(total, bit));
      const RowTarget row = {exists && lane == 0,  0, quad.token, quad.head, 0,
                             Destination::kOutput, 0};
      RowWriter<T>(params, row, total.maximum, total.sum, 1, quad.column == 0)
          .write(quad.column, total.values);
    }
  }

  static QUIRE_DEVICE Partial add_parts(const float* sums, const Quad& quad, int lane, int lanes) {
    const int parts = quad.own.count + quad.shared.count;
    Partial total;
#pragma unroll 1
    for (int first = lane; first < parts; first += kBatch * lanes) {
      Partial batch[kBatch];
      QUIRE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int part = least(first + i * lanes, parts - 1), later = part - quad.own.count;
        const bool own = quad.shared.count == 0 || later < 0;
        const unsigned row = own ? quad.own.first + part * quad.own.stride
                                 : quad.shared.first + later * quad.shared.stride;
        batch[i] = Partial::load(sums + row, own ? quad.own.column : quad.shared.column);
      }
      QUIRE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes >= parts) batch[i].maximum = -INFINITY;
        total.absorb(batch[i]);
      }
    }
    return total;
  }

  static QUIRE_DEVICE Partial from_lane(const Partial& mine, int bit) {
    const auto swap = [bit](float value) { return __shfl_xor_sync(~0u, value, bit); };
    const float4& v = mine.values;
    return {{swap(v.x), swap(v.y), swap(v.z), swap(v.w)}, swap(mine.maximum), swap(mine.sum)};
  }

  static QUIRE_DEVICE void clear_padding(const AttentionParams& params, int first_token) {
    const Layer& layer = params.layer;
    const int chunks = layer.head_size_v * output_bytes(params) / 8;
#pragma unroll 1
    for (int token = first_token + blockIdx.x; token < params.tokens; token += gridDim.x) {
      ptx::await_predecessor();
#pragma unroll 1
      for (int i = threadIdx.x; i < layer.heads * chunks; i += kThreads) {
        const int head = i / chunks, chunk = i % chunks;
        reinterpret_cast<uint2*>(params.out.row(0, token, head))[chunk] = {0, 0};
        if (params.lse && chunk == 0) params.lse[int64_t(head) * params.tokens + token] = -INFINITY;
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(Merge<T>::kThreads, Merge<T>::kBlocksPerSm)
    merge(const __grid_constant__ AttentionParams params) {
  Merge<T>::run(params);
}

}  // namespace quire
