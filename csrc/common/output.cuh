// From sums to results: a whole unit's rows are normalised into `out`, a part's go to its slot.
#pragma once

#include "common/softmax.cuh"

namespace quire {

// Four value columns of one row, summed over some of its keys.
struct Partial {
  float4 values = {0, 0, 0, 0};
  float maximum = kNoMaximum, sum = 0;

  static QUIRE_DEVICE Partial load(const float* row, int columns, int column) {
    const float2 totals = *reinterpret_cast<const float2*>(row + columns);
    return {*reinterpret_cast<const float4*>(row + column), totals.x, totals.y};
  }

  QUIRE_DEVICE void absorb(const Partial& other) {
    const float raised = fmaxf(maximum, other.maximum);
    const float a = ptx::exp2(maximum - raised), b = ptx::exp2(other.maximum - raised);
    values = {a * values.x + b * other.values.x, a * values.y + b * other.values.y,
              a * values.z + b * other.values.z, a * values.w + b * other.values.w};
    sum = a * sum + b * other.sum;
    maximum = raised;
  }
};

// Writes one query row. A sink joins only here, where the row is whole, so it counts once.
template <class T, bool kSink = true, bool kLse = true>
class RowWriter {
 public:
  // `leads` is true for one of the threads that write the row. Values are multiplied by `scale`.
  QUIRE_DEVICE RowWriter(const AttentionParams& params, const Tiling& tiling, const Piece& piece,
                         int row, float maximum, float sum, float scale, bool leads)
      : partial_(piece.slot != kWholeUnit), factor_(scale) {
    const QueryRow query(tiling, piece, row);
    if (!query.exists) return;
    columns_ = params.layer.head_size_v - piece.first_column;
    if (partial_) {
      float* sums = params.partials + slot_offset(params.layer, piece.slot) +
                    row * partial_row_floats(tiling.columns);
      if (leads) *reinterpret_cast<float2*>(sums + tiling.columns) = {maximum, sum};
      target_ = sums;
      return;
    }
    if (kSink && params.sinks) {
      const float sink = read_sink(params, query.head) * kLog2E, raised = fmaxf(maximum, sink);
      const float shrink = ptx::exp2(maximum - raised);
      sum = sum * shrink + ptx::exp2(sink - raised);
      maximum = raised;
      factor_ *= shrink;
    }
    factor_ *= sum == 0 ? 0 : ptx::reciprocal(sum);
    if (kLse && params.lse && leads && piece.first_column == 0) {
      params.lse[int64_t(query.head) * params.tokens + query.token] =
          (maximum + ptx::log2(sum)) * kLn2;
    }
    target_ = params.out.row(0, query.token, query.head) + 2 * piece.first_column;
  }

  QUIRE_DEVICE void write(int column, float4 v) const {
    if (column >= columns_) return;
    v = {v.x * factor_, v.y * factor_, v.z * factor_, v.w * factor_};
    if (partial_) {
      static_cast<float4*>(target_)[column / 4u] = v;
    } else {
      static_cast<uint2*>(target_)[column / 4u] = {ptx::pack<T>(v.x, v.y), ptx::pack<T>(v.z, v.w)};
    }
  }

 private:
  static QUIRE_DEVICE float read_sink(const AttentionParams& params, int head) {
    return params.float_sinks ? static_cast<const float*>(params.sinks)[head]
                              : ptx::to_float<T>(static_cast<const uint16_t*>(params.sinks)[head]);
  }

  bool partial_;
  float factor_;
  int columns_ = 0;
  void* target_ = nullptr;
};

// Writes a prefill warp's rows. Neighbouring lanes trade halves, so that each holds four adjacent
// columns and the four lanes of a row fill a 32-byte sector.
template <class T, class Variant, class Fragment, int kSums>
QUIRE_DEVICE void write_rows(const AttentionParams& params, const Piece& piece, int first_row,
                             Softmax<Variant, Fragment>& softmax, const float (&sums)[kSums],
                             float gain) {
  constexpr int kStep = 2 * Fragment::kRows;  // Sums between one 8 columns and the next.
  const float scale = gain * params.v_descale.at(piece.request, piece.kv_head, 1);
  const bool odd = lane_id() % 2;
  softmax.finish();
  QUIRE_UNROLL
  for (int r = 0; r < Fragment::kRows; ++r) {
    const RowWriter<T, Variant::kSink, Variant::kLse> writer(
        params, params.layer.prefill, piece, first_row + Fragment::warp_row(r), softmax.maximum[r],
        softmax.sum[r], scale, lane_id() % 4 == 0);
    QUIRE_UNROLL
    for (int i = 2 * r; i < kSums; i += 2 * kStep) {
      const float x = __shfl_xor_sync(~0u, odd ? sums[i] : sums[i + kStep], 1);
      const float y = __shfl_xor_sync(~0u, odd ? sums[i + 1] : sums[i + kStep + 1], 1);
      writer.write(Fragment::offset(i) + odd * 8 + (lane_id() & 2) * 2,
                   odd ? float4{x, y, sums[i + kStep], sums[i + kStep + 1]}
                       : float4{sums[i], sums[i + 1], x, y});
    }
  }
}

}  // namespace quire
