// Decode's two products, transposed: keys, then value columns, fill the MMA's 16-row side, and the
// few queries its 8-column side.
//
// ldmatrix reads a strip as stored, whatever its format, and the words are converted in registers.
// That shuffles the head dimension. A dot product does not mind, once the queries are shuffled
// alike, and `column` undoes it for the output.
#pragma once

#include "cache/rotation.cuh"
#include "decode/anchored_scores.cuh"
#include "decode/policy.cuh"
#include "ptx/mma.cuh"

namespace quire::portable {

template <class T, class Format, int kColumns, int kQueryTiles, bool kShared>
class DecodeMma {
 public:
  using Pair = StripPair<Format, kColumns>;
  static constexpr int kPairs = Format::kPairs;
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

  // scores[0 .. kScores) += K times the queries.
  QUIRE_DEVICE void score(float* scores, Pair& strips) const {
    if constexpr (kAnchored<Format>) {
      score_anchored<kQueryTiles, kShared>(
          scores, strips.keys, [this](int tile, int step) { return query(tile, step); });
    } else {
      each_operand<false>(strips, [&](int step, const uint32_t (&a)[4]) {
        QUIRE_UNROLL
        for (int tile = 0; tile < kQueryTiles; ++tile) {
          const uint2 b = query(tile, step);
          ptx::mma<T>(scores + 4 * tile, a, b.x, b.y);
        }
      });
    }
  }

  // sums += V, transposed, times weights[0 .. kScores).
  static QUIRE_DEVICE void accumulate(float (&sums)[kSums], const float* weights, Pair& strips) {
    uint32_t b[2 * kQueryTiles];
    QUIRE_UNROLL
    for (int i = 0; i < 2 * kQueryTiles; ++i) {
      b[i] = ptx::transpose(ptx::pack<T>(weights[2 * i], weights[2 * i + 1]));
    }
    each_operand<true>(strips, [&](int step, const uint32_t (&a)[4]) {
      QUIRE_UNROLL
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        ptx::mma<T>(sums + step * kScores + 4 * tile, a, b[2 * tile], b[2 * tile + 1]);
      }
    });
  }

  // The value column of sums[i].
  static QUIRE_DEVICE int column(int i) {
    const int pair = i / kScores * 2 + i / 2 % 2;
    return (pair / kPairs * 8 + lane_id() / 4) * kPairs + pair % kPairs;
  }

 private:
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
        load_shuffled(queries_[tile], reinterpret_cast<const Words*>(from), live);
      }
      if constexpr (kShared) {
        QUIRE_UNROLL
        for (int step = 0; step < kColumns / 16; ++step) {
          shared_[tile][step][lane_id()] = {queries_[tile][2 * step], queries_[tile][2 * step + 1]};
        }
      }
    }
  }

  struct alignas(4 * kPairs) Words {
    uint32_t at[kPairs];
  };

  template <class Live>
  static QUIRE_DEVICE void load_shuffled(uint32_t* to, const Words* from, Live live) {
    QUIRE_UNROLL
    for (int chunk = 0; chunk < Pair::kChunks; ++chunk) {
      Words words = {};
      if (live(chunk * 8 * kPairs)) words = from[chunk * 4 + lane_id() % 4];
      QUIRE_UNROLL
      for (int j = 0; j < kPairs; ++j) {
        to[chunk * kPairs + j] = kPairs == 1
                                     ? words.at[0]
                                     : ptx::permute(words.at[j / 2], words.at[(j + kPairs) / 2],
                                                    j % 2 ? 0x7632 : 0x5410);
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

  // Calls `use(step, a)` with the 16-bit operand for each 16 columns of K, or transposed, of V.
  template <bool kTransposed, class Use>
  static QUIRE_DEVICE void each_operand(Pair& strips, Use use) {
    QUIRE_UNROLL
    for (int chunk = 0; chunk < Pair::kChunks; chunk += 2) {
      uint32_t words[4];  // Keys 0-7 and keys 8-15 of one chunk, then of the next.
      ptx::load_matrices<kTransposed>(
          words, strips.chunk(kTransposed, lane_id() % 16, chunk + lane_id() / 16));
      uint32_t pairs[2][2 * kPairs];
      QUIRE_UNROLL
      for (int m = 0; m < 4; ++m) {
        convert<kTransposed>(pairs[m % 2] + m / 2 * kPairs, words[m], strips, m % 2 * 8,
                             chunk + m / 2);
      }
      QUIRE_UNROLL
      for (int j = 0; j < kPairs; ++j) {
        const uint32_t *low = pairs[0] + 2 * j, *high = pairs[1] + 2 * j;
        use(chunk / 2 * kPairs + j,
            {low[0], kTransposed ? low[1] : high[0], kTransposed ? high[0] : low[1], high[1]});
      }
    }
  }

  // A lane's word is of one key, or if transposed, half each of two.
  template <bool kTransposed>
  static QUIRE_DEVICE void convert(uint32_t* pairs, uint32_t word, Pair& strips, int first_key,
                                   int chunk) {
    QUIRE_UNROLL
    for (int j = 0; j < kPairs; ++j) pairs[j] = Format::template spread<T>(word, j);
    if constexpr (Format::kBlockScaled) {
      const int key = first_key + (kTransposed ? lane_id() % 4 * 2 : lane_id() / 4);
      const int group = kTransposed ? lane_id() / 16 : lane_id() / 2 % 2;
      const uint32_t* words = strips.side(kTransposed).scales(key, chunk);
      const uint32_t scales =
          Format::template scales<T>(words[0], words[kTransposed], chunk % 2 * 2 + group);
      QUIRE_UNROLL
      for (int j = 0; j < kPairs; ++j) pairs[j] = ptx::multiply<T>(pairs[j], scales);
    }
  }

  uint32_t queries_[kQueryTiles][kColumns / 8];
  SharedQueries& shared_;
};

}  // namespace quire::portable
