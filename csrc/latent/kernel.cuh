// Latent attention, dense and sparse, for every architecture. See docs/internals/latent.md.
#pragma once

#include "attention/output.cuh"
#include "attention/portable.cuh"
#include "latent/loader.cuh"
#include "latent/products.cuh"
#include "schedule/cost.cuh"
#include "schedule/queue.cuh"

namespace quire::portable {

template <class Variant_, class T_, class Format_>
struct Latent : Portable<Latent<Variant_, T_, Format_>> {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  using Policy = LatentPolicy<Variant, Format>;
  static constexpr int kRows = Variant::kRows, kKeys = Policy::kKeys;
  static constexpr int kColumns = kSlices * kSliceColumns, kThreads = Policy::kThreads;
  static constexpr int kTileCycles =
      cost::latent_tile(kRows, kKeys, LatentStrip<Format>::kRowBytes);

  using Fragment = QueriesAcross<Policy::kQueryTiles>;
  using Mma = LatentMma<Variant, T, Format>;

  struct Shared {
    union {
      typename Policy::Stage stages[Policy::kStages];
      float results[kThreads / 32][8][kSliceColumns];  // Eight rows of each warp's sums.
    };
    typename Policy::Addends addends[Policy::kWarpgroups];
    Queue<Variant> queue;
    Piece piece;
  };

  static constexpr int kSharedBytes = sizeof(Shared), kRegisters = 255;

  static Boxes boxes(const AttentionParams&) { return {}; }

  static QUIRE_DEVICE void run(const MappedParams& mapped, Shared& shared) {
    const AttentionParams& params = mapped.attention;
    each_piece(shared.queue, params, shared.piece,
               [&] { attend_piece(params, shared, shared.piece); });
  }

 private:
  using RowSoftmax = Softmax<Latent, Fragment>;

  static QUIRE_DEVICE void attend_piece(const AttentionParams& params, Shared& shared,
                                        const Piece& piece) {
    const int warp = warp_id(), warpgroup = warp / kSlices,
              first_row = warpgroup * kRows / Policy::kWarpgroups;
    LatentLoader<Variant, Format> loader(params, piece, shared.stages);
    const Mma mma(params, piece, first_row, warp % kSlices);
    RowSoftmax softmax(params, piece, first_row);
    float sums[Mma::kSums] = {};

    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      auto& stage = loader.advance();
      mma.score(shared.addends[warpgroup], stage);
      __syncthreads();
      float scores[Mma::kScores];
      Mma::add_up(scores, shared.addends[warpgroup]);
      softmax.admit(scores, tile * kKeys, [&](int offset) {
        return Variant::kSparse &&
               stage[offset / kStripKeys].absent[offset % kStripKeys + Fragment::lane_offset()];
      });
      softmax.rescale(sums);
      softmax.weigh(scores);
      mma.accumulate(sums, scores, stage);
    }
    softmax.finish();
    __syncthreads();
    write_rows(params, piece, first_row, warp % kSlices, softmax, sums, shared.results[warp]);
  }

  // A lane has single columns of two rows. Through `results`, it gets adjacent columns of one.
  static QUIRE_DEVICE void write_rows(const AttentionParams& params, const Piece& piece,
                                      int first_row, int slice, const RowSoftmax& softmax,
                                      const float (&sums)[Mma::kSums],
                                      float (&results)[8][kSliceColumns]) {
    const Tiling& tiling = params.layer.phases[Variant::kPhase];
    const int lane = fresh_lane_id(), own = lane / 4;
    const auto result = [&](unsigned row, unsigned column) -> float& {
      return results[row][column ^ row / 2 * 8];  // Spread over the banks.
    };
    QUIRE_UNROLL
    for (int tile = 0; tile < Policy::kQueryTiles; ++tile) {
      __syncwarp();
      QUIRE_UNROLL
      for (int i = 0; i < Mma::kSums; ++i) {
        if (Fragment::row(i) / 2 == tile) result(lane % 4 * 2 + i % 2, Mma::column(i)) = sums[i];
      }
      __syncwarp();
      const auto of_own_row = [&](const float (&values)[Fragment::kRows]) {
        const float even = __shfl_sync(~0u, values[2 * tile], own / 2);
        const float odd = __shfl_sync(~0u, values[2 * tile + 1], own / 2);
        return own % 2 ? odd : even;
      };
      const int row = first_row + 8 * tile + own;
      const auto target = RowTarget::of<Variant::kMayGroup>(params, tiling, piece, row);
      const RowWriter<T> writer(
          params, target, of_own_row(softmax.maximum), of_own_row(softmax.sum),
          params.v_descale.at(target.request, piece.kv_head, 1), slice == 0 && lane % 4 == 0);
#pragma unroll 2
      for (int column = lane % 4 * 4; column < kSliceColumns; column += 16) {
        writer.write(slice * kSliceColumns + column,
                     reinterpret_cast<float4&>(result(own, column)));
      }
    }
  }
};

}  // namespace quire::portable
