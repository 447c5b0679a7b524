// Where float32 sums wait for the merge. Offsets count floats, and there are four regions:
//
//   Slots     A tile of rows for each piece of a split unit, so many for each phase.
//   Carried   Under batch invariance, a tile of rows for each prefill block.
//   The pool  Dealt out by each plan: dequantised tiles from its start, and members' rows from its
//   end.
//   Skimming  Dealt out by each plan too; see skim.cuh.
#pragma once

#include "schedule/schedule.cuh"

namespace quire {

// A row starts with its maximum and its sum, padded so that its values fill whole sectors.
constexpr int kRowHeader = 8;

QUIRE_ANYWHERE int slot_row_floats(const Tiling& tiling) { return kRowHeader + tiling.columns; }
QUIRE_ANYWHERE int slot_floats(const Tiling& tiling) {
  return tiling.rows * slot_row_floats(tiling);
}

QUIRE_ANYWHERE int slot_row(const Tiling& tiling, int slot, int row) {
  return tiling.first_sum + (slot - tiling.first_slot) * slot_floats(tiling) +
         row * slot_row_floats(tiling);
}

// The merge blocks that decode's slots share out. Slots smaller than this have one each.
constexpr int kMergeBlockValues = 8192;

QUIRE_ANYWHERE int shared_merge_blocks(const Tiling& decode) {
  return decode.rows * decode.columns / kMergeBlockValues * decode.slots;
}

// Those of a unit of a split prefill job.
QUIRE_ANYWHERE Range prefill_slots(const Layer& layer, const Job& job, int unit) {
  const int first = layer.prefill().first_slot + job.slots_before + unit * job.splits;
  return {first, first + job.splits};
}

// Those of the warp that starts at this row and column. With up to 256 values of a row it carries
// four lanes' maximum and sum, and if rows are longer, it has 16 of them.
QUIRE_ANYWHERE int carried_sums(const Layer& layer, int block, int row, int column) {
  const auto floats = [](int columns) { return columns + 8 * ceil_div(columns, 256); };
  const Tiling& tiling = layer.prefill();
  return layer.first_carried + (block * tiling.rows + row) * floats(tiling.columns) +
         16 * floats(column);
}

QUIRE_ANYWHERE int pooled_row_floats(const Layer& layer) { return kRowHeader + layer.head_size_v; }

// One part of all heads of a token.
QUIRE_ANYWHERE int pooled_token_floats(const Layer& layer) {
  return layer.heads * pooled_row_floats(layer);
}

QUIRE_ANYWHERE int pooled_row(const Layer& layer, const Token& token, int head, int part) {
  return token.sums + (head * token.parts + part) * pooled_row_floats(layer);
}

// The `down`th token after this one, in the same request.
QUIRE_ANYWHERE Token later_token(const Layer& layer, const Token& token, int down) {
  return {token.request, token.row + down, token.position + down,
          token.sums + down * token.parts * pooled_token_floats(layer), token.parts};
}

// Dequantised tiles start at the pool's first such boundary.
constexpr int kTileAlignment = 1024;
constexpr int kMostDequantisedBytes = 512 << 20;

// The dequantised tiles of each KV head that fit before `taken` floats at the pool's end.
QUIRE_ANYWHERE int dequantised_room(const Layer& layer, int taken) {
  const int bytes = int(sizeof(float)) * (layer.pool_floats - taken) - kTileAlignment;
  return most(0, bytes) / (layer.kv_heads * layer.prefill().dequantised_bytes);
}

// Once the phases' tiles are known. The pool, if it has a use, fills the sums up to `limit` bytes.
// If that has no room for the tiles of `keys` keys, it gains as much.
inline void lay_out_sums(Layer& layer, int limit, int keys) {
  // A decode block has two ends. Prefill's split pieces number no more than its blocks.
  const int prefill_blocks = layer.prefill().blocks;
  layer.phases[kDecode].slots = 2 * layer.decode().blocks;
  layer.phases[kPrefill].slots = layer.invariant ? kMaxBlocks : prefill_blocks;
  layer.slots = layer.first_carried = 0;
  for (const Phase phase : {kDecode, kPrefill}) {
    Tiling& tiling = layer.phases[phase];
    tiling.first_slot = layer.slots, tiling.first_sum = layer.first_carried;
    layer.slots += tiling.slots, layer.first_carried += tiling.slots * slot_floats(tiling);
  }
  layer.first_pooled = carried_sums(layer, layer.invariant ? prefill_blocks : 0, 0, 0);
  const int spare = most(0, limit / int(sizeof(float)) - layer.first_pooled);
  layer.pool_floats = layer.shares || layer.dequantises ? spare / kRowHeader * kRowHeader : 0;
  if (!layer.dequantises || layer.left < kMaxLength) return;
  const int64_t wanted = int64_t(ceil_div(keys, layer.prefill().keys)) * layer.kv_heads *
                         layer.prefill().dequantised_bytes;
  if (wanted > 4 * layer.pool_floats)
    layer.pool_floats += least<int64_t>(wanted, kMostDequantisedBytes) / 4;
}

}  // namespace quire
