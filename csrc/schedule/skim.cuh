// Where a skimmed job's estimates and choices lie. See docs/skimming.md.
//
// Each unit has a choice of its own: a list of strips. An estimate is the logarithm, in base 2, of
// a strip's weight in one row. The lists come first, then the estimates, row by row.
#pragma once

#include "schedule/units.cuh"

namespace quire {

constexpr int kCertain = 1 << 12;  // Chances are whole numbers, out of this.
constexpr int kRecentKeys = 256;   // These before a unit's first query are always read.

// A prompt estimates with one token in so many, but with every token of the tiles that hold its
// last few: those ask the question.
constexpr int kSampleStride = 8, kTailTokens = 16;

// A task of the estimate has so many strips. Decode's make one stage.
QUIRE_ANYWHERE constexpr int task_strips(Phase phase) { return phase == kDecode ? 4 : 32; }

// An entry of a list.
struct Chosen {
  int bits;

  static QUIRE_ANYWHERE Chosen of(unsigned strip, int chance) {
    return {int(strip * kCertain + chance - 1)};
  }
  QUIRE_ANYWHERE int strip() const { return unsigned(bits) / kCertain; }
  QUIRE_ANYWHERE int chance() const { return unsigned(bits) % kCertain + 1; }
};

class SkimLayout {
 public:
  int first_strip, strips;  // Of a row of estimates; multiples of four.
  int across;               // The units of a token tile. Each has estimates of its own.
  int units;
  int rows;  // Of estimates, for each of `across`. A line of them is one token of every head.

  // The job must be marked as skimmed.
  QUIRE_ANYWHERE SkimLayout(const Layer& layer, Phase phase, const Job& job)
      : tiling_(layer.phases[phase]), phase_(phase), start_(job.skimmed), tokens_(job.rows.tokens) {
    const unsigned quad = 4 * skimmed_strip_keys(phase);
    first_strip = job.keys.live.begin / quad * 4;
    strips = (job.keys.live.end + quad - 1) / quad * 4 - first_strip;
    across = units_per_token_tile(layer, tiling_);
    units = across * token_tiles(tiling_, job);
    if (phase == kPrefill) {
      const Divisor& size = tiling_.skim.tokens;
      lead_ = lead_tokens(tiling_, job);
      sampled_lines_ = size.quotient(most(0, lead_ + tokens_ - kTailTokens)) * size / kSampleStride;
    }
    rows = line_of(lead_ + tokens_) * tiling_.heads;
  }

  QUIRE_ANYWHERE int64_t floats() const {
    return int64_t(units) * (kListHeader + strips) + int64_t(across) * rows * strips;
  }

  // A unit's count of entries is here, among the sums, and they follow after kListHeader.
  static constexpr int kListHeader = 4;
  QUIRE_ANYWHERE int list(int unit) const { return start_ + unit * (kListHeader + strips); }

  QUIRE_ANYWHERE int estimates(int which, int row) const {
    return list(units) + (which * rows + row) * strips;
  }

  // The estimate's tasks are numbered with strips fastest, then tiles of rows.
  QUIRE_ANYWHERE int strip_tasks() const { return ceil_div(strips, task_strips(phase_)); }
  QUIRE_ANYWHERE int row_tasks() const { return ceil_div(rows, tiling_.skim.rows); }
  QUIRE_ANYWHERE int tasks() const { return across * row_tasks() * strip_tasks(); }

  // Those on which a token tile's choice rests.
  QUIRE_ANYWHERE Range rows_of(int token_tile) const {
    if (phase_ == kDecode) return {0, rows};
    const auto first_row = [&](int tile) {
      return line_of(tile * tiling_.skim.tokens) * tiling_.heads;
    };
    return {first_row(token_tile), least(rows, first_row(token_tile + 1))};
  }

  // The job's token that is in this line for the query head at this place in the tile. Each head
  // starts at another one.
  QUIRE_ANYWHERE int token_in(int line, int head) const {
    return token_at(line, head * most(1u, tiling_.heads.quotient(kSampleStride)) % kSampleStride);
  }

  // All that these lines may hold.
  QUIRE_ANYWHERE Range tokens_in(Range lines) const {
    return {token_at(lines.begin, 0), token_at(lines.end - 1, kSampleStride - 1) + 1};
  }

 private:
  // Tokens are counted from the start of the first tile here, as if it were whole.
  QUIRE_ANYWHERE int line_of(int token) const {
    return token <= kSampleStride * sampled_lines_ ? token / kSampleStride
                                                   : token - (kSampleStride - 1) * sampled_lines_;
  }

  QUIRE_ANYWHERE int token_at(int line, int offset) const {
    const int token = line < sampled_lines_ ? kSampleStride * line + offset
                                            : line + (kSampleStride - 1) * sampled_lines_;
    return most(0, least(token - lead_, tokens_ - 1));
  }

  const Tiling& tiling_;
  Phase phase_;
  int start_, tokens_;
  int lead_ = 0, sampled_lines_ = 0;
};

// Skimming has a region of its own after the pool. It holds a prompt of so many tokens and keys,
// and beside that as many decodes as have 2.8 million keys in all, for Llama 3.1 8B.
inline void lay_out_skimming(Layer& layer, int tokens, int keys) {
  Job longest = {};
  longest.skimmed = 1, longest.keys.live = {0, keys};
  int64_t floats = 0;
  for (const Phase phase : {kPrefill, kDecode}) {
    const Tiling& tiling = layer.phases[phase];
    if (tiling.skim.threshold == 0) continue;
    // A chunk that starts within a tile has one more, and its tail may take two.
    longest.rows.tokens = phase == kDecode
                              ? tiling.tokens
                              : least(tokens, keys) + kSampleStride * 2 * tiling.skim.tokens;
    floats += SkimLayout(layer, phase, longest).floats();
    layer.skims = true;
  }
  layer.skim_floats = layer.skims ? int(least<int64_t>((8 << 20) + floats, 1 << 30)) : 0;
}

}  // namespace quire
