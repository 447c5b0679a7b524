// A value consumer of a tile of few rows. Value columns take the long side of the product, 64 at a
// time.
#pragma once

#include "attention/output.cuh"
#include "prefill/hopper/products.cuh"
#include "split_d/across/dequantised.cuh"
#include "split_d/policy.cuh"

namespace quire::hopper::across {

template <class Config>
class ValueConsumer {
  using T = typename Config::Operand;
  using Format = typename Config::Format;
  using Fragment = QueriesAcross<Config::kRows / 8>;
  static constexpr int kColumns = Config::kColumns / 2, kSlabs = kColumns / 64;
  static constexpr int kSlabSums = Config::kRows / 2;
  using Sums = float[kSlabs][kSlabSums];

 public:
  QUIRE_DEVICE ValueConsumer(const AttentionParams& params, typename Config::Shared& shared)
      : params_(params),
        shared_(shared),
        barrier_(shared.buffer_barriers),
        half_(warp_id() / 4 - 2) {}

  QUIRE_DEVICE void attend(const Piece& piece) {
    Sums sums = {};
#pragma unroll 1
    for (int left = piece.tiles.size(); left > 0; --left, at_.advance()) {
      barrier_.await_given();
      rescale(sums);
      if constexpr (kQuantised<Format>) {
        accumulate_fp8(sums);
      } else {
        accumulate(sums);
      }
      barrier_.free();
    }
    barrier_.await_given();
    QUIRE_UNROLL
    for (int first = 0; first < Config::kRows; first += 16) write_rows(piece, sums, first);
    barrier_.free();
  }

 private:
  QUIRE_DEVICE void rescale(Sums& sums) const {
    QUIRE_UNROLL
    for (int i = 0; i < kSlabSums; ++i) {
      const float shrink = shared_.buffer.shrink[Fragment::warp_row(Fragment::row(i))];
      QUIRE_UNROLL
      for (auto& slab : sums) slab[i] *= shrink;
    }
  }

  QUIRE_DEVICE void accumulate(Sums& sums) {
    const int first = half_ * kColumns / kPartColumns;
    const auto* slabs =
        reinterpret_cast<const Tile<Config::kKeys, 64>*>(&shared_.rows[at_.stage]) + 2 * first;
    QUIRE_UNROLL
    for (auto& slab : sums) ptx::pin(slab);
    QUIRE_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Descriptor weights(shared_.buffer.weights[0], 0);
      ptx::begin_products();
      QUIRE_UNROLL
      for (int step = 0; step < Config::kKeys / 8; ++step) {
        const int slab = 2 * part + step % 2, key = step / 2 * 16;
        ptx::wgmma_shared<T, true>(sums[slab], Descriptor(slabs[slab], 0).rows(key),
                                   weights.columns(key), true);
      }
      ptx::commit_products();
    }
    ptx::await_products<1>(), Config::leave(shared_.parts[first], at_);
    ptx::await_products<0>(), Config::leave(shared_.parts[first + 1], at_);
    QUIRE_UNROLL
    for (auto& slab : sums) ptx::pin(slab);
  }

  // A warp has 32 columns of a part. Each strip of them is dequantised while the last is
  // multiplied.
  QUIRE_DEVICE void accumulate_fp8(Sums& sums) {
    constexpr int kStrips = Config::kKeys / kStripKeys;
    const int first = half_ * kColumns / kPartColumns;
    uint32_t operands[2][2][4];
    StoredOperands<T, Format, true, 2> stored;
    const auto load = [&](int step) {
      stored.load(Window{shared_.rows[at_.stage], step % kStrips * kStripKeys,
                         8 * (first + step / kStrips) + BufferBarrier::thread() / 32 * 2});
    };
    load(0);
    QUIRE_UNROLL
    for (auto& slab : sums) ptx::pin(slab);
    QUIRE_UNROLL
    for (int step = 0; step < 2 * kStrips; ++step) {
      const int part = step / kStrips, key = step % kStrips * kStripKeys;
      const Descriptor weights(shared_.buffer.weights[Config::kScaled * (first + part)], 0);
      auto& values = operands[step % 2];
      if (step >= 2) ptx::await_products<1>();
      stored.dequantise(values);
      if (step + 1 < 2 * kStrips) load(step + 1);
      if (step % kStrips == kStrips - 1) Config::leave(shared_.parts[first + part], at_);
      ptx::begin_products();
      QUIRE_UNROLL
      for (int i = 0; i < 2; ++i)
        ptx::wgmma_held<T, false>(sums[2 * part + i], values[i], weights.columns(key), true);
      ptx::commit_products();
    }
    ptx::await_products<0>();
    QUIRE_UNROLL
    for (auto& slab : sums) ptx::pin(slab);
  }

  // Of sums[slab][i], among the value consumer's.
  static QUIRE_DEVICE int column_of(int slab, int i) {
    const int warp = BufferBarrier::thread() / 32;
    if constexpr (kQuantised<Format>) {
      return slab / 2 * kPartColumns + 32 * warp +
             StripOperands<T, Format, 32>::template column<1>(slab % 2 * 4 + i % 4);
    }
    return 64 * slab + 16 * warp + Fragment::lane_offset() + Fragment::offset(i);
  }

  // 16 rows. A lane has single columns of several. Through the buffer, it gets adjacent ones of
  // one.
  QUIRE_DEVICE void write_rows(const Piece& piece, const Sums& sums, int first_row) const {
    const int thread = BufferBarrier::thread();
    const auto result = [&](unsigned row, unsigned column) -> float& {
      return shared_.buffer
          .results[row][half_ * kColumns + (column ^ row / 2 % 4 * 8)];  // Spread over the banks.
    };
    if (first_row > 0) BufferBarrier::meet_values(half_);
    QUIRE_UNROLL
    for (int n = 0; n < kSlabs * 8; ++n) {
      const int slab = n / 8, i = n % 8;
      result(Fragment::warp_row(Fragment::row(i)), column_of(slab, i)) =
          sums[slab][first_row / 2 + i];
    }
    BufferBarrier::meet_values(half_);

    const int row = first_row + thread / 8;
    const RowTarget target = RowTarget::of<Config::Variant::kMayGroup>(
        params_, params_.layer.phases[Config::Variant::kPhase], piece, row);
    const auto& totals = shared_.buffer.totals;
    const RowWriter<typename Config::T> writer(
        params_, target, totals.maximum[row], totals.sum[row],
        params_.v_descale.at(target.request, piece.kv_head, 1), half_ == 0 && thread % 8 == 0);
#pragma unroll 2
    for (int column = thread % 8 * 4; column < kColumns; column += 32) {
      writer.write(half_ * kColumns + column,
                   reinterpret_cast<float4&>(result(thread / 8, column)));
    }
  }

  const AttentionParams& params_;
  typename Config::Shared& shared_;
  BufferBarrier barrier_;
  const int half_;
  typename Config::PartRing::Cursor at_;
};

}  // namespace quire::hopper::across
