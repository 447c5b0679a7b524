// Paged decode, for every architecture. See docs/decode.md.
#pragma once

#include "common/output.cuh"
#include "sm80/decode_mma.cuh"
#include "sm80/decode_stream.cuh"

namespace quire::sm80 {

template <class Variant_, class T_, class Format_>
struct Decode : Portable<Decode<Variant_, T_, Format_>> {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  using Policy = DecodePolicy<Variant, Format>;
  static constexpr int kRows = Variant::kQGroup, kKeys = Policy::kKeys, kColumns = Policy::kColumns;
  static constexpr int kThreads = 32 * Policy::kWarps;
  static constexpr float kGain = Format::template kGain<T>;

  using Fragment = QueriesAcross<kRows / 8>;
  using Mma = DecodeMma<T, Format, kColumns, kRows / 8, Policy::kSharedQueries>;

  struct Shared {
    typename Policy::Ring rings[Policy::kWarps];
    typename Mma::SharedQueries queries;
  };

  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    // The header and the run come in one trip to memory, the block table in a second.
    const Schedule schedule(params.schedule, params.layer);
    const Header header = *schedule.header;
    const int warp = warp_id();
    if (lane_id() == 0) shared.rings[warp].run = schedule.runs[blockIdx.x];
    __syncwarp();
    if (!schedule_fits(params, header)) return;
    DecodeStream<Variant, Format> stream(params, shared.rings[warp], warp);

    for (unsigned number = 0; stream.piece(number).exists(); ++number) {
      const Piece& piece = stream.piece(number);
      const Mma mma(params, piece, shared.queries);
      Softmax<Variant, Fragment> softmax(params, piece, 0, kGain);
      float sums[Mma::kSums] = {};

      int stage = 0;
      for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
        stage = stream.advance();
        auto& [k, v] = shared.rings[warp].stages[stage].strips;
        float scores[Policy::kStrips * Mma::kScores] = {};
        QUIRE_UNROLL
        for (int s = 0; s < Policy::kStrips; ++s) mma.score(scores + s * Mma::kScores, k[s]);
        softmax.weigh(scores, stream.first_key(tile));
        if (softmax.raised()) softmax.rescale(sums);
        QUIRE_UNROLL
        for (int s = 0; s < Policy::kStrips; ++s)
          mma.accumulate(sums, scores + s * Mma::kScores, v[s]);
      }
      softmax.finish();
      merge_warps(params, piece, shared, warp, stage, softmax, sums);
    }
  }

 private:
  // Each warp has summed other keys. They add up eight rows at a time, through the stage that
  // they have just read, while the other stages fill.
  static QUIRE_DEVICE void merge_warps(const AttentionParams& params, const Piece& piece,
                                       Shared& shared, int warp, int stage,
                                       const Softmax<Variant, Fragment>& softmax,
                                       const float (&sums)[Mma::kSums]) {
    constexpr int kRowThreads = kThreads / 8;
    const float scale = kGain * params.v_descale.at(piece.request, piece.kv_head, 1);
    QUIRE_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += 8) {
      if (first_row > 0 && first_row >= piece.tokens * params.layer.decode.heads) break;
      __syncwarp();
      QUIRE_UNROLL
      for (int r = first_row / 4; r < first_row / 4 + 2; ++r) {
        float* row = shared.rings[warp].stages[stage].sums[Fragment::warp_row(r) - first_row];
        if (lane_id() < 4) row[kColumns] = softmax.maximum[r], row[kColumns + 1] = softmax.sum[r];
        QUIRE_UNROLL
        for (int i = 0; i < Mma::kSums; ++i) {
          if (Fragment::row(i) == r) row[Mma::column(i)] = sums[i];
        }
      }
      __syncthreads();

      const int row = threadIdx.x / kRowThreads, first_column = threadIdx.x % kRowThreads * 4;
      const auto total = [&](int column) {
        Partial all;
        QUIRE_UNROLL
        for (auto& ring : shared.rings) {
          all.absorb(Partial::load(ring.stages[stage].sums[row], kColumns, column));
        }
        return all;
      };
      const Partial first = total(first_column);
      const RowWriter<T, Variant::kSink> writer(params, params.layer.decode, piece, first_row + row,
                                                first.maximum, first.sum, scale, first_column == 0);
      writer.write(first_column, first.values);
#pragma unroll 1
      for (int column = first_column + 4 * kRowThreads; column < kColumns;
           column += 4 * kRowThreads) {
        writer.write(column, total(column).values);
      }
      __syncthreads();
    }
  }
};

}  // namespace quire::sm80
