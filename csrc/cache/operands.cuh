// A strip as the left operand of `mma`: keys, or value columns, fill its 16-row side.
//
// ldmatrix reads a strip as stored, whatever its format, and the words are converted in registers.
// That shuffles the head dimension. A dot product does not mind, once the queries are shuffled
// alike, and `column` undoes it for the output.
#pragma once

#include "cache/strip.cuh"
#include "ptx/mma.cuh"

namespace quire {

template <class T, class Format, int kColumns>
class StripOperands {
  static constexpr int kPairs = Format::kPairs, kChunks = Strip<Format, kColumns>::kChunks;

 public:
  // A lane's kColumns / 8 words of one query, shuffled. Columns that are not `live` are zeros.
  template <class Live>
  static QUIRE_DEVICE void load_query(uint32_t* to, const char* from, Live live) {
    QUIRE_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Words words = {};
      if (live(chunk * 8 * kPairs))
        words = reinterpret_cast<const Words*>(from)[chunk * 4 + lane_id() % 4];
      QUIRE_UNROLL
      for (int j = 0; j < kPairs; ++j) {
        to[chunk * kPairs + j] = kPairs == 1
                                     ? words.at[0]
                                     : ptx::permute(words.at[j / 2], words.at[(j + kPairs) / 2],
                                                    j % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  // Keys 0-7 and keys 8-15 of an even chunk, then of the next.
  template <bool kTransposed, class Source>
  static QUIRE_DEVICE void load(uint32_t (&words)[4], Source& strip, int chunk) {
    ptx::load_matrices<kTransposed>(words, strip.chunk(lane_id() % 16, chunk + lane_id() / 16));
  }

  // Calls `use(step, a)` with the 16-bit operand for each 16 of those columns of K, or transposed,
  // of V.
  template <bool kTransposed, class Source, class Use>
  static QUIRE_DEVICE void each_of(const uint32_t (&words)[4], Source& strip, int chunk, Use use) {
    uint32_t pairs[2][2 * kPairs];
    QUIRE_UNROLL
    for (int m = 0; m < 4; ++m) {
      convert<kTransposed>(pairs[m % 2] + m / 2 * kPairs, words[m], strip, m % 2 * 8,
                           chunk + m / 2);
    }
    QUIRE_UNROLL
    for (int j = 0; j < kPairs; ++j) {
      const uint32_t *low = pairs[0] + 2 * j, *high = pairs[1] + 2 * j;
      use(chunk / 2 * kPairs + j,
          {low[0], kTransposed ? low[1] : high[0], kTransposed ? high[0] : low[1], high[1]});
    }
  }

  // The same for the whole strip.
  template <bool kTransposed, class Source, class Use>
  static QUIRE_DEVICE void each(Source&& strip, Use use) {
    QUIRE_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t words[4];
      load<kTransposed>(words, strip, chunk);
      each_of<kTransposed>(words, strip, chunk, use);
    }
  }

  // sums += V, transposed, times the weights of kQueryTiles tiles of eight queries.
  template <int kQueryTiles, class Source>
  static QUIRE_DEVICE void accumulate(float* sums, const float* weights, Source&& strip) {
    uint32_t b[2 * kQueryTiles];
    QUIRE_UNROLL
    for (int i = 0; i < 2 * kQueryTiles; ++i) {
      b[i] = ptx::transpose(ptx::pack<T>(weights[2 * i], weights[2 * i + 1]));
    }
    each<true>(strip, [&](int step, const uint32_t (&a)[4]) {
      QUIRE_UNROLL
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        ptx::mma<T>(sums + 4 * (step * kQueryTiles + tile), a, b[2 * tile], b[2 * tile + 1]);
      }
    });
  }

  // The value column of sums[i].
  template <int kQueryTiles>
  static QUIRE_DEVICE int column(int i) {
    const int pair = i / (4 * kQueryTiles) * 2 + i / 2 % 2;
    return (pair / kPairs * 8 + lane_id() / 4) * kPairs + pair % kPairs;
  }

 private:
  struct alignas(4 * kPairs) Words {
    uint32_t at[kPairs];
  };

  // A lane's word is of one key, or if transposed, half each of two.
  template <bool kTransposed, class Source>
  static QUIRE_DEVICE void convert(uint32_t* pairs, uint32_t word, Source& strip, int first_key,
                                   int chunk) {
    QUIRE_UNROLL
    for (int j = 0; j < kPairs; ++j) pairs[j] = Format::template spread<T>(word, j);
    if constexpr (Format::kBlockScaled) {
      const int key = first_key + (kTransposed ? lane_id() % 4 * 2 : lane_id() / 4);
      const int group = kTransposed ? lane_id() / 16 : lane_id() / 2 % 2;
      const uint32_t* words = strip.scales(key, chunk);
      const uint32_t scales =
          Format::template scales<T>(words[0], words[kTransposed], chunk % 2 * 2 + group);
      QUIRE_UNROLL
      for (int j = 0; j < kPairs; ++j) pairs[j] = ptx::multiply<T>(pairs[j], scales);
    }
  }
};

}  // namespace quire
