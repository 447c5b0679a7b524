// The arithmetic of tiles and splits, which the plan kernel and the attention kernels share.
#pragma once

#include "common/schedule.cuh"

namespace quire {

// Units are numbered with value parts fastest, then head tiles, KV heads and token tiles.
QUIRE_ANYWHERE int units_per_token_tile(const Layer& layer, const Tiling& tiling) {
  return layer.kv_heads * tiling.head_tiles * tiling.parts;
}

QUIRE_ANYWHERE int token_tiles(const Tiling& tiling, const Request& request) {
  return ceil_div(request.q_len, tiling.tokens);
}

QUIRE_ANYWHERE int64_t unit_count(const Layer& layer, const Tiling& tiling,
                                  const Request& request) {
  return int64_t(token_tiles(tiling, request)) * units_per_token_tile(layer, tiling);
}

// The key tiles that a token tile sees. Rows that see no key get one tile, wholly masked, so that
// every unit takes the same path to its output.
QUIRE_ANYWHERE Range key_tiles(const Layer& layer, const Tiling& tiling, const Request& request,
                               int token_tile) {
  const int position = request.kv_len - request.q_len + token_tile * tiling.tokens;
  const int first = tiling.keys.quotient(most(0, position - layer.left));
  const int end = least(request.kv_len, position + tiling.tokens + layer.right);
  return {first, most(first + 1, ceil_div(most(0, end), tiling.keys))};
}

// Those that any unit of a request sees.
QUIRE_ANYWHERE Range request_tiles(const Layer& layer, const Tiling& tiling,
                                   const Request& request) {
  return {key_tiles(layer, tiling, request, 0).begin,
          key_tiles(layer, tiling, request, token_tiles(tiling, request) - 1).end};
}

// Decode: starting and finishing a unit costs about as much as one tile.
constexpr int kUnitCost = 1;

// What a step has for one kernel.
struct Work {
  int64_t units, tiles;

  QUIRE_ANYWHERE int64_t cost() const { return tiles + units * kUnitCost; }
};

// Decode fills the memory bus from half the SMs, and prefill hardly needs the bus. So in a mixed
// step prefill takes only this many, and decode runs beside it. 0 if they run in turn.
QUIRE_ANYWHERE int prefill_sms(const Layer& layer, Work decode, Work prefill, int sms) {
  const float reading = float(decode.cost()) * layer.decode.tile_cycles;
  const float multiplying = float(prefill.cost()) * layer.prefill.tile_cycles;
  if (reading == 0 || multiplying == 0 || sms == 1) return 0;
  // A small prefill should end well before decode does, and a large one with it.
  const float small = least(2 * multiplying / reading, 0.5f);
  const float large = 1.12f * multiplying / (reading + multiplying);
  return least(int(sms * most(small, large)) + 1, sms - 1);
}

// Decode: a team of blocks takes one of every so many KV heads, and all teams are cut alike. The
// heads of a token are then read at about the same time, which DRAM and L2 serve best.
QUIRE_ANYWHERE int team_count(const Layer& layer, int blocks) {
  int teams = even_factor(units_per_token_tile(layer, layer.decode), 8);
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

// Where run `index` of `runs` starts in the cost. The last `late` runs find no SM until prefill or
// another run has ended, and get two fifths as much.
QUIRE_ANYWHERE int64_t run_start(int64_t cost, int index, int runs, int late) {
  const auto weight = [&](int count) { return 2 * count + 3 * least(count, runs - late); };
  return cost * weight(index) / weight(runs);
}

// The cut nearest to `cost` into a request whose units have `tiles` tiles each. Cuts fall on
// multiples of a step, which is what bounds the pieces of a unit.
QUIRE_ANYWHERE Cut cut_at(int place, int64_t units, int tiles, int64_t cost, int max_splits) {
  const int step = tiles <= 2 ? tiles : ceil_div(tiles, max_splits);
  const int unit = int(cost / (tiles + kUnitCost));
  const int exact = most(0, int(cost % (tiles + kUnitCost)) - kUnitCost);
  const int tile = (exact + step / 2) / step * step;
  if (tile < tiles) return {place, unit, tile};
  return unit + 1 < units ? Cut{place, unit + 1, 0} : Cut{place + 1, 0, 0};
}

// Prefill: the pieces of each unit of a request whose shortest unit has `tiles` tiles, in a step
// of `total` tiles. A split request gets no more pieces than its share of the blocks, so the
// slots of all requests number `blocks` at most.
QUIRE_ANYWHERE int split_count(int tiles, int64_t total, int blocks, int max_splits) {
  const int fair = int(int64_t(tiles) * blocks / total);
  return most(1, least(fair, least(tiles / 2, max_splits)));
}

// Prefill: a quantised tile's trip through scratch memory pays if this many units read it.
constexpr int kWideningReaders = 12;

// Batch invariance cuts keys only between segments, whose places depend on nothing else.
constexpr int kSegmentKeys = 4096;

QUIRE_ANYWHERE int segment_tiles(const Tiling& tiling) {
  return tiling.keys.quotient(kSegmentKeys);
}

// The segments that any unit of a request sees.
QUIRE_ANYWHERE Range segments_of(const Layer& layer, const Request& request) {
  const Range tiles = request_tiles(layer, layer.prefill, request);
  const int size = segment_tiles(layer.prefill);
  return {tiles.begin / size, ceil_div(tiles.end, size)};
}

// A unit's tiles in one segment. If it has none there, it gets one, which is wholly masked.
QUIRE_ANYWHERE Range in_segment(const Tiling& tiling, Range tiles, int segment) {
  const int size = segment_tiles(tiling), first = segment * size;
  if (!tiles.overlaps(first, size)) return {first, first + 1};
  return {most(first, tiles.begin), least(first + size, tiles.end)};
}

// Part `index` of `count` near-equal parts.
QUIRE_ANYWHERE Range part_of(Range range, int index, int count) {
  return {range.begin + range.size() * index / count,
          range.begin + range.size() * (index + 1) / count};
}

}  // namespace quire
