// Which scores and output sums a thread holds. Entry i of either array belongs to the thread's
// query `row(i)`, and to key (or value column) `lane_offset() + offset(i)`.
#pragma once

#include "base/math.cuh"
#include "base/warp.cuh"
#include "ptx/arithmetic.cuh"

namespace quire {

// Rows whose entries are all in one warp, with the lanes that differ in these bits.
template <int kLowLane, int kHighLane>
struct WarpRows {
  static QUIRE_DEVICE bool any(bool yes) { return __any_sync(~0u, yes); }

  // Combines a value of each row over the lanes that share the row.
  template <int kRows, class Combine>
  static QUIRE_DEVICE void across_rows(float (&values)[kRows], Combine combine) {
    QUIRE_UNROLL
    for (float& value : values) {
      QUIRE_UNROLL
      for (int bit = kLowLane; bit <= kHighLane; bit *= 2) {
        value = combine(value, __shfl_xor_sync(~0u, value, bit));
      }
    }
  }
};

// Queries on the MMA's 16-row side, kTiles such tiles to a warp: prefill.
template <int kTiles>
struct QueriesDown : WarpRows<1, 2> {
  static constexpr int kRows = 2 * kTiles;  // Of a thread.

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
struct QueriesAcross : WarpRows<4, 16> {
  static constexpr int kRows = 2 * kTiles;

  static QUIRE_DEVICE constexpr int row(int i) { return i / 4 % kTiles * 2 + i % 2; }
  static QUIRE_DEVICE constexpr int offset(int i) { return i / (4 * kTiles) * 16 + i / 2 % 2 * 8; }
  static QUIRE_DEVICE int lane_offset() { return lane_id() / 4; }
  static QUIRE_DEVICE int warp_row(int row) { return row / 2 * 8 + lane_id() % 4 * 2 + row % 2; }
  static QUIRE_DEVICE constexpr int entries_below(int offset) { return (offset + 7) >> 3; }
};

}  // namespace quire
