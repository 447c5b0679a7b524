// FP8 rows as the left operand of wgmma: dequantised in registers, on their way from shared memory.
#pragma once

#include "cache/operands.cuh"
#include "ptx/wgmma.cuh"

namespace quire::hopper::across {

// A strip of a tile, from some chunk of its rows on.
template <class Rows>
struct Window {
  Rows& rows;
  int first_key, first_chunk;

  QUIRE_DEVICE uint4* chunk(unsigned key, unsigned chunk) const {
    return rows.chunk(key, first_chunk + chunk) + 8 * first_key;
  }
};

// 16 * kSteps columns of a window, as they are stored. A consumer loads them a step early, since it
// is the only warp of its scheduler that could cover their latency.
template <class T, class Format, bool kTransposed, int kSteps>
class StoredOperands {
  using Operands = StripOperands<T, Format, 16 * kSteps>;
  static_assert(!Format::kBlockScaled, "the words are all that is kept of the window");

 public:
  template <class Rows>
  QUIRE_DEVICE void load(Window<Rows> window) {
    QUIRE_UNROLL
    for (int i = 0; i < kSteps / Format::kPairs; ++i)
      Operands::template load<kTransposed>(words_[i], window, 2 * i);
  }

  // An operand for each 16 columns, in the order of StripOperands.
  QUIRE_DEVICE void dequantise(uint32_t (&operands)[kSteps][4]) const {
    const auto keep = [&](int step, const uint32_t (&a)[4]) {
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i) operands[step][i] = a[i];
      ptx::pin(operands[step]);
    };
    QUIRE_UNROLL
    for (int i = 0; i < kSteps / Format::kPairs; ++i)
      Operands::template each_of<kTransposed>(words_[i], *this, 2 * i, keep);
  }

 private:
  uint32_t words_[kSteps / Format::kPairs][4];
};

}  // namespace quire::hopper::across
