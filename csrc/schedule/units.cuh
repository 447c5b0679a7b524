// How a job falls into units, and a unit into tiles.
#pragma once

#include "schedule/job.cuh"
#include "schedule/visibility.cuh"

namespace quire {

// Units are numbered with value parts fastest, then head tiles, KV heads and token tiles.
struct UnitDigits {
  int part, head_tile, kv_head, token_tile;

  static QUIRE_ANYWHERE UnitDigits of(const Layer& layer, const Tiling& tiling, unsigned unit) {
    const auto take = [&unit](const Divisor& base) {
      const unsigned whole = unit;
      unit = base.quotient(whole);
      return int(whole - unit * base);
    };
    return {take(tiling.parts), take(tiling.head_tiles), take(layer.kv_heads), int(unit)};
  }

  QUIRE_ANYWHERE int number(const Layer& layer, const Tiling& tiling) const {
    return ((token_tile * layer.kv_heads + kv_head) * tiling.head_tiles + head_tile) *
               tiling.parts +
           part;
  }
};

QUIRE_ANYWHERE int units_per_token_tile(const Layer& layer, const Tiling& tiling) {
  return layer.kv_heads * tiling.head_tiles * tiling.parts;
}

// A skimmed prompt has a token tile for each choice, and they start at multiples of their size. A
// kernel that never skims says so, here and below, and is spared the test.
template <bool kMaySkim>
QUIRE_ANYWHERE bool tiled_by_choice(const Tiling& tiling, const Job& job) {
  return kMaySkim && job.skimmed && tiling.skim.tokens > 0;
}

// The tokens that the first such tile lacks.
QUIRE_ANYWHERE int lead_tokens(const Tiling& tiling, const Job& job) {
  return job.rows.first.position & (tiling.skim.tokens - 1);
}

template <bool kMaySkim = true>
QUIRE_ANYWHERE int token_tiles(const Tiling& tiling, const Job& job) {
  if (!tiled_by_choice<kMaySkim>(tiling, job)) return ceil_div(job.rows.tokens, tiling.tokens);
  return ceil_div(lead_tokens(tiling, job) + job.rows.tokens, tiling.skim.tokens);
}

// Counted from the job's first. The last tile's may run past the job's end.
template <bool kMaySkim>
QUIRE_ANYWHERE Range tile_tokens(const Tiling& tiling, const Job& job, int token_tile) {
  const bool by_choice = tiled_by_choice<kMaySkim>(tiling, job);
  const int size = by_choice ? tiling.skim.tokens : tiling.tokens, first = token_tile * size;
  if (!by_choice) return {first, first + size};
  return {most(0, first - lead_tokens(tiling, job)), first + size - lead_tokens(tiling, job)};
}

template <bool kMaySkim = true>
QUIRE_ANYWHERE int64_t unit_count(const Layer& layer, const Tiling& tiling, const Job& job) {
  return int64_t(token_tiles<kMaySkim>(tiling, job)) * units_per_token_tile(layer, tiling);
}

// The key tiles that a token tile sees. For a skimmed job, they are those that its choice is
// expected to fill: each layer makes its own, after the plan.
template <bool kMaySkim = true>
QUIRE_ANYWHERE Range key_tiles(const Layer& layer, const Tiling& tiling, const Job& job,
                               int token_tile) {
  const Range tokens = tile_tokens<kMaySkim>(tiling, job, token_tile);
  const Range positions = job.rows.positions(tokens.begin, tokens.size());
  const Range tiles =
      Visibility{job.keys.live, layer.left, layer.right}.tiles(positions, tiling.keys);
  return kMaySkim && job.skimmed ? Range{0, least(tiles.size(), tiling.skim.tiles)} : tiles;
}

// Those that hold a key which any unit of a job sees.
QUIRE_ANYWHERE Range job_tiles(const Layer& layer, const Tiling& tiling, const Job& job) {
  return {key_tiles<false>(layer, tiling, job, 0).begin,
          key_tiles<false>(layer, tiling, job, token_tiles<false>(tiling, job) - 1).end};
}

QUIRE_ANYWHERE int blocks_on(const Tiling& tiling, int sms) {
  return least(tiling.blocks, most(least(sms, 1), tiling.blocks_per_sm * sms >> tiling.paired));
}

// Batch invariance cuts keys only between segments, whose places depend on nothing else.
constexpr int kSegmentKeys = 4096;

QUIRE_ANYWHERE int segment_tiles(const Tiling& tiling) {
  return tiling.keys.quotient(kSegmentKeys);
}

// The segments that any unit of a job sees.
QUIRE_ANYWHERE Range segments_of(const Layer& layer, const Job& job) {
  const Range tiles = job_tiles(layer, layer.prefill(), job);
  const int size = segment_tiles(layer.prefill());
  return {tiles.begin / size, ceil_div(tiles.end, size)};
}

// A unit's tiles in one segment. If it has none there, it gets one, which is wholly masked.
QUIRE_ANYWHERE Range in_segment(const Tiling& tiling, Range tiles, int segment) {
  const int size = segment_tiles(tiling), first = segment * size;
  if (!tiles.overlaps(first, size)) return {first, first + 1};
  return {most(first, tiles.begin), least(first + size, tiles.end)};
}

}  // namespace quire
