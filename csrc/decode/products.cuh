// Decode's two products, transposed: keys, then value columns, fill the MMA's 16-row side, and the
// few queries its 8-column side.
#pragma once

#include "cache/operands.cuh"
#include "cache/rotation.cuh"
#include "decode/anchored_scores.cuh"
#include "decode/policy.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

template <class T, class Format, int kColumns, int kQueryTiles, bool kShared>
class DecodeMma {
 public:
  using Pair = StripPair<Format, kColumns>;
  using Operands = StripOperands<T, Format, kColumns>;
  static constexpr int kScores = 4 * kQueryTiles;  // Of one strip.
  static constexpr int kSums = kColumns / 16 * kScores;

  // For each query tile and 16 columns, every lane's operand.
  using SharedQueries = std::conditional_t<kShared, uint2[kQueryTiles][kColumns / 16][32], char>;

  // All warps come here together, after the last piece's final barrier.
  QUIRE_DEVICE DecodeMma(const AttentionParams& params, const Piece& piece, SharedQueries& shared)
      : shared_(shared) {
    if (!kShared || warp_id() == 0) load_queries(params, piece);
    if constexpr (kShared) __syncthreads();
  }

  // scores += K times the queries, for kStrips strips of one page.
  template <int kStrips>
  QUIRE_DEVICE void score(float* scores, Pair* pairs) const {
    if constexpr (kAnchored<Format>) {
      score_anchored<kQueryTiles, kShared, kStrips>(
          scores, pairs, [this](int tile, int step) { return query(tile, step); });
    } else {
      QUIRE_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        Operands::template each<false>(
            Half{pairs[s], false}, [&](int step, const uint32_t (&a)[4]) {
              QUIRE_UNROLL
              for (int tile = 0; tile < kQueryTiles; ++tile) {
                const uint2 b = query(tile, step);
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

  QUIRE_DEVICE void load_queries(const AttentionParams& params, const Piece& piece) {
    QUIRE_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) {
      const QueryRow row(params.layer.decode(), piece, tile * 8 + lane_id() / 4);
      const char* from = params.q.row(0, piece.rows.first.row + row.down, row.head);
      const auto live = [&](int column) { return row.exists && column < params.layer.head_size; };
      if constexpr (kAnchored<Format>) {
        QUIRE_UNROLL
        for (int step = 0; step < kColumns / 16; ++step) {
          uint2 words = {};
          if (live(16 * step))
            words = reinterpret_cast<const uint2*>(from)[4 * step + lane_id() % 4];
          queries_[tile][2 * step] = words.x, queries_[tile][2 * step + 1] = words.y;
        }
        rotate_queries(tile);
      } else {
        Operands::load_query(queries_[tile], from, live);
      }
      if constexpr (kShared) {
        QUIRE_UNROLL
        for (int step = 0; step < kColumns / 16; ++step) {
          shared_[tile][step][lane_id()] = {queries_[tile][2 * step], queries_[tile][2 * step + 1]};
        }
      }
    }
  }

  QUIRE_DEVICE void rotate_queries(int tile) {
    QUIRE_UNROLL
    for (int step = 0; step < kColumns / 16; step += 4) {
      uint32_t* words = queries_[tile] + 2 * step;
      Channels block =
          Channels::of<T>([&](int i) { return uint2{words[2 * i], words[2 * i + 1]}; });
      block.rotate();
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i)
        words[2 * i] = block.halves(i).x, words[2 * i + 1] = block.halves(i).y;
    }
  }

  QUIRE_DEVICE uint2 query(int tile, int step) const {
    if constexpr (kShared) {
      return shared_[tile][step][lane_id()];
    } else {
      return {queries_[tile][2 * step], queries_[tile][2 * step + 1]};
    }
  }

  uint32_t queries_[kQueryTiles][kColumns / 8];
  SharedQueries& shared_;
};

}  // namespace quire::portable
