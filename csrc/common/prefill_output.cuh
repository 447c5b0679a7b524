// What a prefill warp does with its sums at the end of a piece.
#pragma once

#include "common/output.cuh"

namespace quire {

// Batch invariance. Each segment of keys is summed on its own, and the sums are blended in order:
// by the merge kernel if the unit is split, and otherwise here, as one block works through the
// chain of its pieces. Both give the same bits, so the plan may still choose by the batch.
//
// Returns true if the sums now wait for a later piece. A thread reads only what it has written.
template <class Variant, class Fragment, int kSums>
QUIRE_DEVICE bool carry(const AttentionParams& params, const Piece& piece, int first_row,
                        Softmax<Variant, Fragment>& softmax, float (&sums)[kSums], float scale) {
  constexpr int kRows = Fragment::kRows;
  float* held = params.partials + carry_offset(params.layer, blockIdx.x, first_row) + lane_id();
  float *maxima = held + 32 * kSums, *totals = maxima + 32 * kRows;
  QUIRE_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] *= scale;
  if (piece.tiles.begin > piece.chain.begin) {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Blend blend(maxima[32 * r], softmax.maximum[r]);
      softmax.maximum[r] = blend.maximum;
      softmax.sum[r] = blend(totals[32 * r], softmax.sum[r]);
      QUIRE_UNROLL
      for (int i = 0; i < kSums; ++i) {
        if (Fragment::row(i) == r) sums[i] = blend(held[32 * i], sums[i]);
      }
    }
  }
  if (piece.tiles.end == piece.chain.end) return false;
  QUIRE_UNROLL
  for (int r = 0; r < kRows; ++r)
    maxima[32 * r] = softmax.maximum[r], totals[32 * r] = softmax.sum[r];
  QUIRE_UNROLL
  for (int i = 0; i < kSums; ++i) held[32 * i] = sums[i];
  return true;
}

// Writes a prefill warp's rows. Neighbouring lanes trade halves, so that each holds four adjacent
// columns and the four lanes of a row fill a 32-byte sector.
template <class T, class Variant, class Fragment, int kSums>
QUIRE_DEVICE void write_rows(const AttentionParams& params, const Piece& piece, int first_row,
                             Softmax<Variant, Fragment>& softmax, float (&sums)[kSums],
                             float gain) {
  constexpr int kStep = 2 * Fragment::kRows;  // Sums between one 8 columns and the next.
  float scale = gain * params.v_descale.at(piece.request, piece.kv_head, 1);
  const int lane = fresh_lane_id();
  const bool odd = lane % 2;
  softmax.finish();
  if (params.layer.invariant) {
    if (carry(params, piece, first_row, softmax, sums, scale)) return;
    scale = 1;
  }
  QUIRE_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) {
    const RowWriter<T, Variant::kSink, Variant::kLse> writer(
        params, params.layer.prefill, piece, first_row + Fragment::warp_row(r), softmax.maximum[r],
        softmax.sum[r], scale, lane_id() % 4 == 0);
    if (piece.slot != kWholeUnit) {
      QUIRE_UNROLL
      for (int i = 2 * r; i < kSums; i += kStep) {
        writer.write_sums(Fragment::offset(i) + lane % 4 * 2, sums[i], sums[i + 1]);
      }
      continue;
    }
    QUIRE_UNROLL
    for (int i = 2 * r; i < kSums; i += 2 * kStep) {
      const uint32_t low = writer.pack(sums[i], sums[i + 1]);
      const uint32_t high = writer.pack(sums[i + kStep], sums[i + kStep + 1]);
      const uint32_t traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
      writer.write_packed(Fragment::offset(i) + odd * 8 + (lane & 2) * 2,
                          odd ? uint2{traded, high} : uint2{low, traded});
    }
  }
}

}  // namespace quire
