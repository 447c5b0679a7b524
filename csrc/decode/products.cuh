// Decode's two products, transposed: keys, then value columns, fill the MMA's 16-row side, and the
// few queries its 8-column side.
#pragma once

#include "decode/anchored_scores.cuh"
#include "decode/policy.cuh"
#include "decode/queries.cuh"

namespace quire::portable {

template <class T, class Format, int kColumns, int kQueryTiles>
class DecodeMma {
 public:
  using Pair = StripPair<Format, kColumns>;
  using Operands = StripOperands<T, Format, kColumns>;
  static constexpr int kScores = 4 * kQueryTiles;  // Of one strip.
  static constexpr int kSums = kColumns / 16 * kScores;

  // scores += K times the queries, for kStrips strips of one page.
  template <int kStrips, class Queries>
  static QUIRE_DEVICE void score(float* scores, const Queries& queries, Pair* pairs) {
    if constexpr (kAnchored<Format>) {
      score_anchored<kStrips>(scores, queries, pairs);
    } else {
      QUIRE_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        Operands::template each<false>(
            Half{pairs[s], false}, [&](int step, const uint32_t (&a)[4]) {
              QUIRE_UNROLL
              for (int tile = 0; tile < kQueryTiles; ++tile) {
                const uint2 b = queries.operand(tile, step);
                ptx::mma<T>(scores + s * kScores + 4 * tile, a, b.x, b.y);
              }
            });
      }
    }
  }

  // sums += V, transposed, times weights[0 .. kScores).
  static QUIRE_DEVICE void accumulate(float (&sums)[kSums], const float* weights, Pair& strips) {
    Operands::template accumulate<kQueryTiles>(sums, weights, Half{strips, true});
  }

  // The value column of sums[i].
  static QUIRE_DEVICE int column(int i) { return Operands::template column<kQueryTiles>(i); }

 private:
  // The keys or the values of a pair, as a strip.
  struct Half {
    Pair& strips;
    bool values;

    QUIRE_DEVICE uint4* chunk(unsigned row, unsigned at) { return strips.chunk(values, row, at); }
    QUIRE_DEVICE uint32_t* scales(int row, int at) { return strips.side(values).scales(row, at); }
  };
};

}  // namespace quire::portable
