// From sums to results: whole rows are normalised into `out`, and parts wait for the merge.
#pragma once

#include "attention/softmax.cuh"
#include "formats/fp8.cuh"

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

  static QUIRE_DEVICE Partial load(const float* row, int column) {
    const float2 totals = *reinterpret_cast<const float2*>(row);
    return {*reinterpret_cast<const float4*>(row + kRowHeader + column), totals.x, totals.y};
  }

  QUIRE_DEVICE void absorb(const Partial& other) {
    const Blend blend(maximum, other.maximum);
    values = {blend(values.x, other.values.x), blend(values.y, other.values.y),
              blend(values.z, other.values.z), blend(values.w, other.values.w)};
    sum = blend(sum, other.sum);
    maximum = blend.maximum;
  }
};

// Where one query row's columns from `first_column` on go.
struct RowTarget {
  bool exists;
  int request, token, head, first_column;
  Destination::Kind kind;
  int sums;  // Unless they go to the output.

  // For a piece that goes to the output.
  static QUIRE_DEVICE RowTarget result(const Tiling& tiling, const Piece& piece, int row) {
    const QueryRow query(tiling, piece, row);
    const Token& first = piece.rows.first;
    return {query.exists,
            first.request,
            first.row + query.down,
            query.head,
            piece.first_column,
            Destination::kOutput,
            0};
  }

  // For one that does not.
  template <bool kMayGroup>
  static QUIRE_DEVICE RowTarget part(const AttentionParams& params, const Tiling& tiling,
                                     const Piece& piece, int row) {
    const QueryRow query(tiling, piece, row);
    const Token token = token_of<kMayGroup>(params, piece, query.exists ? query.down : 0);
    const bool slot = piece.to.kind == Destination::kSlot;
    const int sums = slot ? slot_row(tiling, piece.to.index, row)
                          : pooled_row(params.layer, token, query.head, piece.to.index);
    return {query.exists, token.request,      token.row,
            query.head,   piece.first_column, slot ? Destination::kSlot : Destination::kPool,
            sums};
  }

  // For either.
  template <bool kMayGroup>
  static QUIRE_DEVICE RowTarget of(const AttentionParams& params, const Tiling& tiling,
                                   const Piece& piece, int row) {
    return piece.to.kind == Destination::kOutput ? result(tiling, piece, row)
                                                 : part<kMayGroup>(params, tiling, piece, row);
  }
};

// In base 2.
template <class T>
QUIRE_DEVICE float sink_score(const AttentionParams& params, int head) {
  if (!params.sinks) return -INFINITY;
  return __fmul_rn(params.float_sinks
                       ? static_cast<const float*>(params.sinks)[head]
                       : ptx::to_float<T>(static_cast<const uint16_t*>(params.sinks)[head]),
                   kLog2E);
}

// A row that saw no key gives zeros.
QUIRE_DEVICE float inverse_total(float sum) { return sum == 0 ? 0 : ptx::reciprocal(sum); }

QUIRE_DEVICE int output_bytes(const AttentionParams& params) { return params.output_scale ? 1 : 2; }

// Writes one query row. A sink joins only here, where the row is whole, so it counts once.
template <class T, bool kSink = true, bool kLse = true>
class RowWriter {
 public:
  // `leads` is true for one of the threads that write the row. Values are multiplied by `scale`.
  QUIRE_DEVICE RowWriter(const AttentionParams& params, const RowTarget& row, float maximum,
                         float sum, float scale, bool leads)
      : params_(params), factor_(scale), whole_(row.kind == Destination::kOutput) {
    if (!row.exists) return;
    columns_ = params.layer.head_size_v - row.first_column;
    if (!whole_) {
      // A slot holds one part of the columns, and a row of the pool all of them.
      const int column = row.kind == Destination::kPool ? row.first_column : 0;
      float* sums = params.sums + row.sums;
      if (leads && column == 0) *reinterpret_cast<float2*>(sums) = {maximum, sum};
      target_ = reinterpret_cast<char*>(sums + kRowHeader + column);
      return;
    }
    factor_ *= inverse_total(sum);
    float lse = maximum + ptx::log2(sum);
    const float sink = kSink ? sink_score<T>(params, row.head) : -INFINITY;
    if (sink != -INFINITY) {
      const float keys = lse;
      lse = fmaxf(keys, sink) + ptx::log2(1 + ptx::exp2(-fabsf(keys - sink)));
      share_ = exp2f(keys - lse);  // Unlike ptx::exp2, it keeps subnormals.
    }
    if (kLse && params.lse && leads && row.first_column == 0) {
      params.lse[int64_t(row.head) * params.tokens + row.token] = lse * kLn2;
    }
    if (params.output_scale) factor_ *= ptx::reciprocal(*params.output_scale);
    target_ = params.out.row(0, row.token, row.head) + output_bytes(params) * row.first_column;
  }

  QUIRE_DEVICE void write(int column, float4 v) const {
    if (whole_ && params_.output_scale) [[unlikely]]
      return write_fp8(column, v.x, v.y), write_fp8(column + 2, v.z, v.w);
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

  // For a whole unit, if the output is FP8.
  QUIRE_DEVICE void write_fp8(int column, float x, float y) const {
    if (column >= columns_) return;
    *reinterpret_cast<uint16_t*>(target_ + column) =
        E4m3::encode_pair(x * factor_ * share_, y * factor_ * share_);
  }

  // And if it is not. Lanes of one row may trade pairs between the two calls.
  QUIRE_DEVICE uint32_t pack(float x, float y) const {
    return ptx::pack<T>(x * factor_ * share_, y * factor_ * share_);
  }
  QUIRE_DEVICE void write_packed(int column, uint2 pairs) const {
    if (column < columns_) *reinterpret_cast<uint2*>(target_ + 2 * column) = pairs;
  }

 private:
  const AttentionParams& params_;
  float factor_;
  float share_ = 1;  // Of the keys, beside a sink. Its product with `factor_` could underflow.
  bool whole_;
  int columns_ = 0;
  char* target_ = nullptr;
};

}  // namespace quire
