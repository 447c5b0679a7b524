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

// An operand for each 16 columns of the window, in the order of StripOperands.
template <class T, class Format, bool kTransposed, int kSteps, class Rows>
QUIRE_DEVICE void dequantise(uint32_t (&operands)[kSteps][4], Window<Rows> window) {
  StripOperands<T, Format, 16 * kSteps>::template each<kTransposed>(
      window, [&](int step, const uint32_t (&a)[4]) {
        QUIRE_UNROLL
        for (int i = 0; i < 4; ++i) operands[step][i] = a[i];
        ptx::pin(operands[step]);
      });
}

}  // namespace quire::hopper::across
