// Which scores and output sums a thread holds. Entry i of either array belongs to the thread's
// query `row(i)`, and to key (or value column) `lane_offset() + offset(i)`.
#pragma once

#include "base/math.cuh"
#include "base/warp.cuh"
#include "ptx/arithmetic.cuh"

namespace quire {

// Queries on the MMA's 16-row side, kTiles such tiles to a warp: prefill.
template <int kTiles>
struct QueriesDown {
  static constexpr int kRows = 2 * kTiles;           // Of a thread.
  static constexpr int kLowLane = 1, kHighLane = 2;  // Lanes that differ in these bits share rows.

  static QUIRE_DEVICE constexpr int row(int i) { return i / 2 % kRows; }
  static QUIRE_DEVICE constexpr int offset(int i) { return i / (2 * kRows) * 8 + i % 2; }
  static QUIRE_DEVICE int lane_offset() { return lane_id() % 4 * 2; }
  static QUIRE_DEVICE int warp_row(int row) { return row * 8 + lane_id() / 4; }

  // How many of a row's entries have an offset below this one, which is not negative.
  static QUIRE_DEVICE constexpr int entries_below(int offset) {
    return (offset >> 3) * 2 + least(offset & 7, 2);
  }

  // The first of the four entries for a row tile and the 8 columns from `offset` on.
  static QUIRE_DEVICE constexpr int entry(int tile, int offset) {
    return (offset / 8 * kTiles + tile) * 4;
  }

  // A row tile's weights for 16 keys, as the left operand of the product with V.
  template <class T>
  static QUIRE_DEVICE void pack(uint32_t* operand, const float* weights, int tile, int key) {
    QUIRE_UNROLL
    for (int m = 0; m < 4; ++m) {
      const float* pair = weights + entry(tile, key + m / 2 * 8) + m % 2 * 2;
      operand[m] = ptx::pack<T>(pair[0], pair[1]);
    }
  }
};

// Queries on the MMA's 8-column side, kTiles such tiles to a warp: decode.
template <int kTiles>
struct QueriesAcross {
  static constexpr int kRows = 2 * kTiles;
  static constexpr int kLowLane = 4, kHighLane = 16;

  static QUIRE_DEVICE constexpr int row(int i) { return i / 4 % kTiles * 2 + i % 2; }
  static QUIRE_DEVICE constexpr int offset(int i) { return i / (4 * kTiles) * 16 + i / 2 % 2 * 8; }
  static QUIRE_DEVICE int lane_offset() { return lane_id() / 4; }
  static QUIRE_DEVICE int warp_row(int row) { return row / 2 * 8 + lane_id() % 4 * 2 + row % 2; }
  static QUIRE_DEVICE constexpr int entries_below(int offset) { return (offset + 7) >> 3; }
};

// Combines a value over the lanes that share a query row.
template <class Fragment, class Combine>
QUIRE_DEVICE float across_row(float value, Combine combine) {
  QUIRE_UNROLL
  for (int bit = Fragment::kLowLane; bit <= Fragment::kHighLane; bit *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, bit));
  }
  return value;
}

}  // namespace quire
