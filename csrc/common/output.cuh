// From sums to results: a whole unit's rows are normalised into `out`, a part's go to its slot.
#pragma once

#include "common/softmax.cuh"

namespace quire {

// Adds two sums that were taken under different maxima. Its roundings are spelled out, so that
// every kernel gets the same bits; a sum over no keys changes none.
struct Blend {
  float maximum, a, b;

  QUIRE_DEVICE Blend(float first, float second)
      : maximum(fmaxf(first, second)),
        a(ptx::exp2(first - maximum)),
        b(ptx::exp2(second - maximum)) {}

  QUIRE_DEVICE float operator()(float x, float y) const { return fmaf(a, x, __fmul_rn(b, y)); }
};

// Four value columns of one row, summed over some of its keys.
struct Partial {
  float4 values = {0, 0, 0, 0};
  float maximum = kNoMaximum, sum = 0;

  static QUIRE_DEVICE Partial load(const float* row, int columns, int column) {
    const float2 totals = *reinterpret_cast<const float2*>(row + columns);
    return {*reinterpret_cast<const float4*>(row + column), totals.x, totals.y};
  }

  QUIRE_DEVICE void absorb(const Partial& other) {
    const Blend blend(maximum, other.maximum);
    values = {blend(values.x, other.values.x), blend(values.y, other.values.y),
              blend(values.z, other.values.z), blend(values.w, other.values.w)};
    sum = blend(sum, other.sum);
    maximum = blend.maximum;
  }
};

// Writes one query row. A sink joins only here, where the row is whole, so it counts once.
template <class T, bool kSink = true, bool kLse = true>
class RowWriter {
 public:
  // `leads` is true for one of the threads that write the row. Values are multiplied by `scale`.
  QUIRE_DEVICE RowWriter(const AttentionParams& params, const Tiling& tiling, const Piece& piece,
                         int row, float maximum, float sum, float scale, bool leads)
      : factor_(scale), whole_(piece.slot == kWholeUnit) {
    const QueryRow query(tiling, piece, row);
    if (!query.exists) return;
    columns_ = params.layer.head_size_v - piece.first_column;
    if (!whole_) {
      float* sums = params.partials + slot_offset(params.layer, piece.slot) +
                    row * partial_row_floats(tiling.columns);
      if (leads) *reinterpret_cast<float2*>(sums + tiling.columns) = {maximum, sum};
      target_ = reinterpret_cast<char*>(sums);
      return;
    }
    factor_ *= sum == 0 ? 0 : ptx::reciprocal(sum);
    float lse = maximum + ptx::log2(sum);
    const float sink = kSink ? __fmul_rn(read_sink(params, query.head), kLog2E) : -INFINITY;
    if (sink != -INFINITY) {
      const float keys = lse;
      lse = fmaxf(keys, sink) + ptx::log2(1 + ptx::exp2(-fabsf(keys - sink)));
      share_ = exp2f(keys - lse);  // Unlike ptx::exp2, it keeps subnormals.
    }
    if (kLse && params.lse && leads && piece.first_column == 0) {
      params.lse[int64_t(query.head) * params.tokens + query.token] = lse * kLn2;
    }
    target_ = params.out.row(0, query.token, query.head) + 2 * piece.first_column;
  }

  QUIRE_DEVICE void write(int column, float4 v) const {
    if (whole_) return write_packed(column, {pack(v.x, v.y), pack(v.z, v.w)});
    if (column >= columns_) return;
    *reinterpret_cast<float4*>(target_ + 4 * column) = {v.x * factor_, v.y * factor_, v.z * factor_,
                                                        v.w * factor_};
  }

  // For a part of a unit.
  QUIRE_DEVICE void write_sums(int column, float x, float y) const {
    if (column >= columns_) return;
    *reinterpret_cast<float2*>(target_ + 4 * column) = {x * factor_, y * factor_};
  }

  // For a whole unit. Lanes of one row may trade pairs between the two calls.
  QUIRE_DEVICE uint32_t pack(float x, float y) const {
    return ptx::pack<T>(x * factor_ * share_, y * factor_ * share_);
  }
  QUIRE_DEVICE void write_packed(int column, uint2 pairs) const {
    if (column < columns_) *reinterpret_cast<uint2*>(target_ + 2 * column) = pairs;
  }

 private:
  static QUIRE_DEVICE float read_sink(const AttentionParams& params, int head) {
    if (!params.sinks) return -INFINITY;
    return params.float_sinks ? static_cast<const float*>(params.sinks)[head]
                              : ptx::to_float<T>(static_cast<const uint16_t*>(params.sinks)[head]);
  }

  float factor_;
  float share_ = 1;  // Of the keys, beside a sink. Its product with `factor_` could underflow.
  bool whole_;
  int columns_ = 0;
  char* target_ = nullptr;
};

}  // namespace quire
