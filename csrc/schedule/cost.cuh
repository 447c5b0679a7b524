// The cost model: every estimate that a plan rests on. Times are an SM's cycles. The figures were
// measured on an H100, and only ever choose between schedules that are all right.
#pragma once

#include <cmath>

#include "schedule/skim.cuh"
#include "schedule/sums.cuh"

namespace quire::cost {

// What one SM reads while the bus has room. Half the SMs fill it at this rate.
constexpr int kBytesPerCycle = 28;

// Block scales take longer to apply than their values take to read: 4.5 values a cycle.
constexpr int decode_tile(int keys, int columns, int stored_bytes, bool block_scaled) {
  return block_scaled ? keys * columns / 9 : keys * 2 * stored_bytes / kBytesPerCycle;
}

// `wgmma` does 2,048 multiplications a cycle. The softmax leaves as much exposed as 80 more columns
// would take, and with a quantised tile to dequantise, 220.
constexpr int hopper_tile(int rows, int keys, int columns, bool quantised) {
  return rows * keys * (columns + (quantised ? 220 : 80)) / 2048;
}

// The portable kernel has half the speed.
constexpr int portable_tile(int rows, int keys, int columns, bool quantised) {
  return 2 * hopper_tile(rows, keys, columns, quantised);
}

// A latent row is read once for both products, which `mma` does at 1,000 multiplications a cycle.
constexpr int latent_tile(int rows, int keys, int row_bytes) {
  return most(keys * row_bytes / kBytesPerCycle, rows * keys * (576 + 512) / 1000);
}

// The split-D kernel's tile of 64 keys waits for its bytes, or for the score consumer to dequantise
// them. With 64 rows it waits for its products.
constexpr int split_d_tile(int rows, int keys, int columns, bool quantised) {
  return rows < 64 ? keys * (quantised ? 36 : 1152 / kBytesPerCycle) : rows * keys * columns / 1400;
}

// Starting and finishing a unit takes about as long as one tile.
constexpr int kUnitTiles = 1;

// A quantised tile's trip through the pool pays if this many units read it. A unit that dequantises
// for itself also starts later, by as much as it loses on two tiles.
constexpr int kDequantisingReaders = 8, kUnpooledUnitTiles = 2;

// What a step has for one phase.
struct Work {
  int64_t units, tiles;
  int64_t distinct_tiles;  // Prefill only: those that come from memory, and not from L2.

  QUIRE_ANYWHERE int64_t cost() const { return tiles + units * kUnitTiles; }
};

// How the phases of a step share the SMs. Decode starts at once on those that prefill leaves. Its
// other blocks are late: they find no SM until prefill or another run has ended.
struct Overlap {
  int prefill_sms;  // 0 if the phases run in turn.
  int late_tenths;  // How much a late block gets, beside another.
};

// Decode fills the memory bus from half the SMs, and prompts hardly need the bus. A small prefill
// should end well before decode does, and a large one with it.
QUIRE_ANYWHERE Overlap overlap_with_prompts(const Layer& layer, Work decode, Work prefill,
                                            int sms) {
  const float reading = float(decode.cost()) * layer.decode().tile_cycles;
  const float multiplying = float(prefill.cost()) * layer.prefill().tile_cycles;
  const float small = least(2 * multiplying / reading, 0.5f);
  const float large = 1.12f * multiplying / (reading + multiplying);
  return {least(int(sms * most(small, large)) + 1, sms - 1), 4};
}

// Groups have few units, all about as long, and they do need the bus. So the plan tries each count
// of SMs for them, and takes the one that ends first.
struct GroupedStep {
  float cycles;
  Overlap overlap;

  QUIRE_ANYWHERE GroupedStep(const Layer& layer, Work decode, Work prefill, int sms, int offered) {
    const Tiling &wide = layer.prefill(), &own = layer.decode();
    const float units = prefill.units << wide.paired, tiles = float(prefill.tiles) / prefill.units;
    const float splits = most(1.f, floorf(least(offered / units, tiles / 2)));
    const float taken = least(float(offered), units * splits), left = sms - taken;
    const float waves = ceilf(units * splits / taken);
    const float multiplying =
        waves * (tiles / splits + kUnitTiles) * (wide.tile_cycles >> wide.paired) * kThrottling;

    const float full_bus = 0.5f * sms, reading = float(decode.cost()) * own.tile_cycles;
    const float wide_bus =
        float(prefill.distinct_tiles) * wide.keys / own.keys * own.tile_cycles / full_bus;
    if (offered == sms) {
      cycles = most(multiplying, wide_bus) + kHandover + reading / full_bus;
      cycles *= 1 + kSlack;
      overlap = {};
      return;
    }
    const float alone = reading * kCrowding / left;
    const float rest = most(0.f, reading - multiplying * left / kCrowding);
    const float helped = multiplying + kHandover + rest / full_bus;
    const float share = rest / sms / (multiplying / kCrowding + rest / sms);
    const float bus = kContention * (wide_bus + reading / full_bus);
    const float own_end = least(alone, helped);
    cycles = most(most(multiplying, own_end), bus) + kSlack / 2 * (multiplying + own_end);
    overlap = {int(taken), alone <= helped ? 0 : most(1, int(10 * share + 0.5f))};
  }

 private:
  static constexpr float kThrottling = 1.15f;  // A wide tile's time under the power limit.
  static constexpr float kCrowding = 1.25f;    // Decode's, on SMs beside prefill.
  static constexpr float kContention = 1.04f;  // The bus's, with both phases on it.
  static constexpr float kHandover = 8000;     // From prefill's last tile to a late block's first.
  static constexpr float kSlack = 0.2f;  // The weight of ending both early, where the bus binds.
};

// Decode: a team of blocks takes one of every so many KV heads, and all teams are cut alike. The
// heads of a token are then read at about the same time, which DRAM and L2 serve best.
QUIRE_ANYWHERE int team_count(const Layer& layer, int blocks) {
  int teams = even_factor(units_per_token_tile(layer, layer.decode()), 8);
  while (teams > 1 && 8 * teams > blocks) teams /= 2;
  return teams;
}

// Decode: if a few blocks fewer divide the units evenly, the cuts of a uniform batch fall between
// units, and a block has fewer pieces.
QUIRE_ANYWHERE int even_blocks(int64_t units, int blocks) {
  if (units == 0 || units > 16 * blocks) return blocks;
  const int count = int(units);
  const int even =
      count <= blocks ? blocks / count * count : ceil_div(count, ceil_div(count, blocks));
  return 10 * even >= 9 * blocks ? even : blocks;
}

// Where run `index` of `runs` starts in the cost, if the last `late` runs are late.
QUIRE_ANYWHERE int64_t run_start(int64_t cost, int index, int runs, int late, int tenths) {
  const auto weight = [&](int n) { return tenths * n + (10 - tenths) * least(n, runs - late); };
  return cost * weight(index) / weight(runs);
}

// Prefill: the pieces of each unit of a job whose shortest unit has `tiles` tiles, in a step of
// `total` tiles. A split job gets no more pieces than its share of the blocks, so those of all
// split jobs number `blocks` at most.
QUIRE_ANYWHERE int split_count(int tiles, int64_t total, int blocks, int max_splits) {
  const int fair = int(int64_t(tiles) * blocks / total);
  return most(1, least(fair, least(tiles / 2, max_splits)));
}

// The tiles that a choice comes to where attention is even. A real model's has fewer.
inline int chosen_tiles(Phase phase, float threshold, int tile_keys) {
  const float keys = kRecentKeys + (1 + 1 / threshold) * skimmed_strip_keys(phase);
  return ceil_div(int(least<float>(keys, kMaxLength)), tile_keys);
}

// No request with fewer keys is worth skimming.
QUIRE_ANYWHERE int least_skimmed_keys(const Tiling& tiling) {
  return tiling.skim.tiles * tiling.keys * 3 / 2;
}

// A decode's time when skimmed, over its time when read whole. The estimate reads a third of the
// bytes, and scattered strips cost half as much again as a span's.
QUIRE_ANYWHERE float skimmed_decode_share(const Tiling& tiling, int keys) {
  return least(1.f, 0.36f + 1.5f * tiling.skim.tiles * tiling.keys / keys);
}

// The cycles that a job saves, which must be marked as skimmed.
QUIRE_ANYWHERE float skimming_gain(const Layer& layer, Phase phase, const Job& job) {
  const Tiling& tiling = layer.phases[phase];
  const SkimLayout layout(layer, phase, job);
  const int keys = job.keys.live.size() - job.rows.tokens / 2;  // Of a token, on average.
  if (keys < least_skimmed_keys(tiling)) return 0;
  const float whole =
      float(unit_count<false>(layer, tiling, job)) * keys / tiling.keys * tiling.tile_cycles;
  if (phase == kDecode) return whole * (1 - skimmed_decode_share(tiling, keys));
  // The estimate does 400 multiplications a cycle or more. A whole prompt has its tiles dequantised
  // ahead.
  const float estimating =
      float(layout.across) * round_up(layout.rows, 128) * keys * layer.head_size / 400;
  return 0.6f * whole - estimating - float(layout.units) * tiling.skim.tiles * tiling.tile_cycles;
}

// A step that skims anything waits for two more kernels.
constexpr int kSkimmingCycles = 26000;

// Whether a request with a table of this width could be skimmed. If not, a step is spared those
// launches.
inline bool could_skim(const Layer& layer, Phase phase, int width) {
  const Tiling& tiling = layer.phases[phase];
  return tiling.skim.threshold > 0 &&
         (layer.always_skims || int64_t(width) * layer.block_size >= least_skimmed_keys(tiling));
}

// A request joins groups only if at least two like it fit a wide tile.
QUIRE_ANYWHERE int most_member_tokens(const Layer& layer) { return layer.prefill().tokens / 2; }

// The cycles that a group saves by reading `keys` keys once. Its rows then leave one part more, and
// perhaps their own, each written and read again.
QUIRE_ANYWHERE float sharing_gain(const Layer& layer, int members, int tokens, int keys) {
  const Tiling &wide = layer.prefill(),
               &own = tokens <= members * layer.decode().tokens ? layer.decode() : wide;
  const auto cycles = [&](const Tiling& tiling, int token_tiles, float tiles) {
    return tiles * token_tiles * units_per_token_tile(layer, tiling) * tiling.tile_cycles;
  };
  const bool skimmed = &own != &wide && own.skim.threshold > 0;
  const float apart = cycles(own, members, float(keys) / own.keys) *
                      (skimmed ? skimmed_decode_share(own, keys) : 1);
  const float together =
      cycles(wide, ceil_div(tokens, wide.tokens), ceil_div(keys, wide.keys) + kUnitTiles);
  const float sums = 4.f * sizeof(float) * tokens * pooled_token_floats(layer) / kBytesPerCycle;
  return apart - together - sums;
}

// A step that shares anything starts prefill, and waits for a merge of every member's rows.
constexpr int kSharingCycles = 20000;

// Whether any batch with a table of this size could gain so much. If not, a step is spared the
// search and the launch of prefill.
inline bool could_share(const Layer& layer, int requests, int width, int sms) {
  const int members = least(requests, kMaxSharers);
  const int keys = int(least<int64_t>(int64_t(width) * layer.block_size, kMaxLength));
  return members > 1 && sharing_gain(layer, members, members, keys) > float(kSharingCycles) * sms;
}

}  // namespace quire::cost
