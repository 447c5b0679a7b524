// Scores from the high bits of anchored keys. Unpacking them is most of an estimate's work, and
// bytes take half as much as fp16. So they meet queries that are rounded to bytes, which adds a
// thirtieth to the keys' own error. The anchor, which may be large, still meets them in fp16.
#pragma once

#include "decode/anchored_scores.cuh"
#include "decode/queries.cuh"

namespace quire::portable {

template <class T, class Format, int kColumns, int kTiles>
class CoarseScorer {
  using Codes = typename Format::CoarseCodes;
  static constexpr int kBlocks = kColumns / kKeyBlock, kScores = 4 * kTiles;

  // A sum that starts from this float's bits is that float plus the sum, so it needs no conversion.
  static constexpr float kOrigin = 0x1.8p23f;

 public:
  // Leaves what each of the lane's rows is to be multiplied by.
  QUIRE_DEVICE CoarseScorer(const AttentionParams& params, const Piece& piece, int first_row,
                            float* gains)
      : queries_(params, piece, first_row, nullptr) {
    QUIRE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const float scale = round_queries(tile);
      QUIRE_UNROLL
      for (int r = 2 * tile; r < 2 * tile + 2; ++r) {
        units_[r] = Codes::kLevel * queries_.of_row(scale, r);
        gains[r] = queries_.gain(r) * kCodeUnit * ptx::reciprocal(units_[r]);
      }
    }
  }

  // scores += those of a page's strips.
  template <class Page>
  QUIRE_DEVICE void score(float* scores, Page& page) const {
    const int lane = lane_id();
    QUIRE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      float of_anchor[kScores] = {};
      multiply_anchor(of_anchor, queries_, block, page.anchor, lane);
      QUIRE_UNROLL
      for (int i = 0; i < kScores; ++i) of_anchor[i] *= units_[QueriesAcross<kTiles>::row(i)];

      QUIRE_UNROLL
      for (int s = 0; s < int(sizeof(page.strips) / sizeof(page.strips[0])); ++s) {
        auto& strip = page.strips[s];
        const Codes upper = strip.coarse_codes(lane / 4, block, lane % 4),
                    lower = strip.coarse_codes(lane / 4 + 8, block, lane % 4);
        // Or Blackwell's ptxas loads later strips early, into registers that it does not have.
        if constexpr (ptx::kBlackwell && kTiles * kBlocks == 8) __syncwarp();
        float of_levels[kScores];
        QUIRE_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const int (&start)[2] = starts_[tile][block];
          int sums[] = {start[0], start[1], start[0], start[1]};
          multiply(sums, tile, block, upper.words, lower.words);
          QUIRE_UNROLL
          for (int i = 0; i < 4; ++i) of_levels[4 * tile + i] = __uint_as_float(sums[i]) - kOrigin;
        }
        apply_factors(scores + s * kScores, strip, block, lane, of_anchor, of_levels);
      }
    }
  }

 private:
  QUIRE_DEVICE void multiply(int (&sums)[4], int tile, int block, const uint32_t (&upper)[4],
                             const uint32_t (&lower)[4]) const {
    QUIRE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      ptx::mma_bytes(sums, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, bytes_[tile][block][i],
                     bytes_[tile][block][i + 1]);
    }
  }

  // Returns what the lane's row was multiplied by.
  QUIRE_DEVICE float round_queries(int tile) {
    uint32_t magnitudes = kFp16Ones;  // A row of zeros gets a finite scale.
    QUIRE_UNROLL
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint2 pairs = queries_.operand(tile, step);
      magnitudes =
          ptx::larger_magnitude<Fp16>(ptx::larger_magnitude<Fp16>(magnitudes, pairs.x), pairs.y);
    }
    const float scale = 127 * ptx::reciprocal(row_magnitude<Fp16>(magnitudes));

    QUIRE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const Channels query = Channels::of<Fp16>(
          [&](int quarter) { return queries_.operand(tile, 4 * block + quarter); });
      QUIRE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const auto byte = [&](int i) {
          return __float_as_uint(fmaf(query.at[Codes::code_in(word, i)], scale, kOrigin));
        };
        bytes_[tile][block][word] = ptx::permute(ptx::permute(byte(0), byte(1), 0x40),
                                                 ptx::permute(byte(2), byte(3), 0x40), 0x5410);
      }
      constexpr uint32_t kZeros = Codes::kZero * 0x01010101u;
      int zeros[4] = {};
      multiply(zeros, tile, block, {kZeros, kZeros, kZeros, kZeros},
               {kZeros, kZeros, kZeros, kZeros});
      QUIRE_UNROLL
      for (int i = 0; i < 2; ++i) starts_[tile][block][i] = __float_as_uint(kOrigin) - zeros[i];
    }
    return scale;
  }

  const DecodeQueries<T, Format, kColumns, kTiles, false> queries_;
  uint32_t bytes_[kTiles][kBlocks][4];
  int starts_[kTiles][kBlocks][2];  // They turn codes into levels.
  float units_[2 * kTiles];         // Of each row's scores.
};

}  // namespace quire::portable
