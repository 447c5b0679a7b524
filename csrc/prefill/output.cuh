// What a prefill warp does with its sums at the end of a piece.
#pragma once

#include "attention/output.cuh"

namespace quire {

// Where a warp's sums start in its block's tile.
struct Corner {
  int row, column;
};

// Batch invariance. Each segment of keys is summed on its own, and the sums are blended in order:
// by the merge kernel if the unit is split, and otherwise here, as one block works through the
// chain of its pieces. Both give the same bits, so the plan may still choose by the batch.
//
// Returns true if the sums now wait for a later piece. A thread reads only what it has written.
template <class Kernel, class Fragment, int kSums>
QUIRE_DEVICE bool carry(const AttentionParams& params, const Piece& piece, Corner corner,
                        Totals<Fragment::kRows>& totals, float (&sums)[kSums], float scale) {
  constexpr int kRows = Fragment::kRows;
  float* held =
      params.sums +
      carried_sums(params.layer, blockIdx.x >> Kernel::kPaired, corner.row, corner.column) +
      fresh_lane_id();
  float *maxima = held + 32 * kSums, *held_sums = maxima + 32 * kRows;
  QUIRE_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] *= scale;
  if (piece.tiles.begin > piece.chain.begin) {
    QUIRE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Blend blend(maxima[32 * r], totals.maximum[r]);
      totals.maximum[r] = blend.maximum;
      totals.sum[r] = blend(held_sums[32 * r], totals.sum[r]);
      QUIRE_UNROLL
      for (int i = 0; i < kSums; ++i) {
        if (Fragment::row(i) == r) sums[i] = blend(held[32 * i], sums[i]);
      }
    }
  }
  if (piece.tiles.end == piece.chain.end) return false;
  QUIRE_UNROLL
  for (int r = 0; r < kRows; ++r)
    maxima[32 * r] = totals.maximum[r], held_sums[32 * r] = totals.sum[r];
  QUIRE_UNROLL
  for (int i = 0; i < kSums; ++i) held[32 * i] = sums[i];
  return true;
}

template <class Kernel>
QUIRE_DEVICE float value_scale(const AttentionParams& params, const Piece& piece, int request) {
  return Kernel::kGain * params.v_descale.at(request, piece.kv_head, 1);
}

// Leaves a warp's rows for the merge. Under batch invariance they are scaled already.
template <class Kernel, class Fragment, int kSums>
QUIRE_DEVICE void write_parts(const AttentionParams& params, const Piece& piece, Corner corner,
                              const Totals<Fragment::kRows>& totals, const float (&sums)[kSums]) {
  const int lane = fresh_lane_id();
  QUIRE_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) {
    const auto target = RowTarget::part<Kernel::Variant::kMayGroup>(
        params, params.layer.phases[Kernel::Variant::kPhase], piece,
        corner.row + Fragment::warp_row(r));
    const float scale = kAllFeatures<Kernel> && params.layer.invariant
                            ? 1
                            : value_scale<Kernel>(params, piece, target.request);
    const RowWriter<typename Kernel::T> writer(params, target, totals.maximum[r], totals.sum[r],
                                               scale, lane % 4 == 0 && corner.column == 0);
    QUIRE_UNROLL
    for (int i = 2 * r; i < kSums; i += 2 * Fragment::kRows) {
      writer.write_sums(corner.column + Fragment::offset(i) + lane % 4 * 2, sums[i], sums[i + 1]);
    }
  }
}

// Writes row r of a thread in 16 bits. Neighbouring lanes trade halves, so that each holds four
// adjacent columns and the four lanes of a row fill a 32-byte sector. The lane's start at
// `sector_column`.
template <class Fragment, int kSums, class Pack, class Store>
QUIRE_DEVICE void write_by_sectors(const float (&sums)[kSums], int r, int lane, Pack pack,
                                   Store store) {
  constexpr int kStep = 2 * Fragment::kRows;  // Sums between one 8 columns and the next.
  const bool odd = lane % 2;
  QUIRE_UNROLL
  for (int i = 2 * r; i < kSums; i += 2 * kStep) {
    const uint32_t low = pack(sums[i], sums[i + 1]),
                   high = pack(sums[i + kStep], sums[i + kStep + 1]);
    const uint32_t traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
    store(Fragment::offset(i), odd ? uint2{traded, high} : uint2{low, traded});
  }
}

QUIRE_DEVICE int sector_column(int lane) { return lane % 2 * 8 + (lane & 2) * 2; }

// Most rows end here, in code without a branch. A short prompt's piece has only a tile or two, and
// the tensor cores wait while it ends.
template <class Kernel, class Fragment, int kSums>
QUIRE_DEVICE void write_bare_rows(const AttentionParams& params, const Piece& piece, Corner corner,
                                  const Totals<Fragment::kRows>& totals, const float (&sums)[kSums],
                                  float scale) {
  const int lane = fresh_lane_id();
  QUIRE_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) {
    const auto row = RowTarget::result(params.layer.phases[Kernel::Variant::kPhase], piece,
                                       corner.row + Fragment::warp_row(r));
    const float factor = scale * inverse_total(totals.sum[r]);
    char* target =
        params.out.row(0, row.token, row.head) + 2 * (corner.column + sector_column(lane));
    write_by_sectors<Fragment>(
        sums, r, lane,
        [&](float x, float y) { return ptx::pack<typename Kernel::T>(x * factor, y * factor); },
        [&](int column, uint2 pairs) {
          if (row.exists) *reinterpret_cast<uint2*>(target + 2 * column) = pairs;
        });
  }
}

// Writes a prefill warp's rows.
template <class Kernel, class Fragment, int kSums>
QUIRE_DEVICE void write_rows(const AttentionParams& params, const Piece& piece, Corner corner,
                             Totals<Fragment::kRows>& totals, float (&sums)[kSums]) {
  using Variant = typename Kernel::Variant;
  float scale = value_scale<Kernel>(params, piece, piece.rows.first.request);
  const bool whole = piece.to.kind == Destination::kOutput;
  if (whole & params.bare_output & (params.layer.head_size_v == Kernel::kColumns)) [[likely]]
    return write_bare_rows<Kernel, Fragment>(params, piece, corner, totals, sums, scale);
  if (kAllFeatures<Kernel> && !Variant::kLatent && params.layer.invariant) [[unlikely]] {
    if (carry<Kernel, Fragment>(params, piece, corner, totals, sums, scale)) return;
    scale = 1;
  }
  if (!whole) return write_parts<Kernel, Fragment>(params, piece, corner, totals, sums);
  const int lane = fresh_lane_id();
  QUIRE_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) {
    const RowWriter<typename Kernel::T, Variant::kSink, Variant::kLse> writer(
        params,
        RowTarget::result(params.layer.phases[Variant::kPhase], piece,
                          corner.row + Fragment::warp_row(r)),
        totals.maximum[r], totals.sum[r], scale, lane % 4 == 0 && corner.column == 0);
    if (kAllFeatures<Kernel> && params.output_scale) [[unlikely]] {
      QUIRE_UNROLL
      for (int i = 2 * r; i < kSums; i += 2 * Fragment::kRows)
        writer.write_fp8(corner.column + Fragment::offset(i) + lane % 4 * 2, sums[i], sums[i + 1]);
      continue;
    }
    write_by_sectors<Fragment>(
        sums, r, lane, [&](float x, float y) { return writer.pack(x, y); },
        [&](int column, uint2 pairs) {
          writer.write_packed(corner.column + sector_column(lane) + column, pairs);
        });
  }
}

}  // namespace quire
