// Paged decode, for every architecture. See docs/internals/decode.md.
#pragma once

#include "attention/output.cuh"
#include "attention/portable.cuh"
#include "decode/estimate.cuh"
#include "decode/products.cuh"
#include "decode/stream.cuh"
#include "schedule/cost.cuh"
#include "schedule/queue.cuh"

namespace quire::portable {

template <class Variant_, class T_, class Format_>
struct Decode : Portable<Decode<Variant_, T_, Format_>> {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  using Policy = DecodePolicy<Variant, Format>;
  static constexpr int kRows = Variant::kQGroup, kKeys = Policy::kKeys, kColumns = Policy::kColumns;
  static constexpr int kThreads = 32 * Policy::kWarps;
  static constexpr float kGain = Format::template kGain<T>;

  static constexpr int kTileCycles =
      cost::decode_tile(kKeys, kColumns, stored_bytes<Format>(kColumns), Format::kBlockScaled);

  using Source = typename Policy::Source;
  using Estimate = DecodeEstimate<Decode>;
  using Fragment = QueriesAcross<kRows / 8>;
  using Mma = DecodeMma<T, Format, kColumns, kRows / 8>;
  using Queries = DecodeQueries<T, Format, kColumns, kRows / 8, Policy::kSharedQueries>;

  struct Shared {
    typename Policy::Stage stages[Policy::kWarps][Policy::kStages];
    typename Policy::WarpState warps[Policy::kWarps];
    typename Queries::Shared queries;
  };

  // Launches overlap, and blocks settle wherever there is room. With a third of an H100 SM's shared
  // memory each, every SM gets two. A third block would at times find only gaps, and run late.
  static constexpr int kSharedBytes = most<int>(sizeof(Shared), 76 * 1024);
  // Blackwell's code needs a few more registers, which two blocks of six warps can have. Allowed
  // all 255, its ptxas lifts values into a few too many.
  static constexpr int kRegisters = !Policy::kLean                      ? 255 - ptx::kBlackwell
                                    : ptx::kBlackwell && kThreads < 256 ? 144
                                                                        : 128;

  static Boxes boxes(const AttentionParams& params) {
    const Layer& layer = params.layer;
    const int columns = layer.head_size / Format::kPairs;
    const int v_columns = layer.head_size_v / Format::kPairs;
    const bool joined = Policy::Pair::kJoined;
    if (!layer.tma || !Policy::kBoxed) return {};
    if (joined && !params.cache.v.continues(params.cache.k, 2 * columns)) return {};
    return {0, 0, columns + joined * v_columns, v_columns, kStripKeys};
  }

  // Each warp follows the block's run on its own.
  static QUIRE_DEVICE void run(const MappedParams& mapped, Shared& shared) {
    const AttentionParams& params = mapped.attention;
    const DecodeStart start(params);
    // Without TMA, a lone warp spills unless the addresses of its stages are constants.
    const int warp = Policy::kWarps == 1 && !ptx::kHasTma ? 0 : warp_id();
    copy_by_lanes(shared.warps[warp].run, start.run(params));
    __syncwarp();
    // A piece that follows a choice cannot be made before that is.
    const bool chosen = Source::kMaySkim && start.header.choices > 0;
    if (chosen && !start.beside_prefill()) ptx::await_predecessor();
    if (start.fits(params)) attend_run(mapped, shared, warp, chosen || start.beside_prefill());
    start.end();
  }

 private:
  using RowSoftmax = Softmax<Decode, Fragment>;

  static QUIRE_DEVICE void attend_run(const MappedParams& mapped, Shared& shared, int warp,
                                      bool inputs_whole) {
    const AttentionParams& params = mapped.attention;
    DecodeStream<Variant, Format> stream(mapped, shared.stages[warp], shared.warps[warp], warp);
    if (!stream.piece(0).exists()) return;
    if (!inputs_whole) {
      stream.prefetch();
      ptx::await_predecessor();
    }
    stream.start();

    for (unsigned number = 0; stream.piece(number).exists(); ++number) {
      const Piece& piece = stream.piece(number);
      const Queries queries(params, piece, 0, &shared.queries);
      RowSoftmax softmax(params, piece, 0);

      float sums[Mma::kSums] = {};

      int stage = 0;
      for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
        stage = stream.advance();

        auto& pairs = shared.stages[warp][stage].pairs;
        float scores[Policy::kStrips * Mma::kScores] = {};
        QUIRE_UNROLL
        for (int s = 0; s < Policy::kStrips; s += Policy::kPageStrips)
          Mma::template score<Policy::kPageStrips>(scores + s * Mma::kScores, queries, pairs + s);
        softmax.admit(scores, stream.keys(piece, tile));
        softmax.rescale(sums);
        softmax.weigh(scores);
        QUIRE_UNROLL
        for (int s = 0; s < Policy::kStrips; ++s)
          Mma::accumulate(sums, scores + s * Mma::kScores, pairs[s]);
      }
      softmax.finish();
      merge_warps(params, piece, shared, warp, stage, softmax, sums);
      stream.order_writes();
    }
  }

  // Each warp has summed other keys. They add up eight rows at a time, through the stage that
  // they have just read, while the other stages fill.
  static QUIRE_DEVICE void merge_warps(const AttentionParams& params, const Piece& piece,
                                       Shared& shared, int warp, int stage,
                                       const RowSoftmax& softmax, const float (&sums)[Mma::kSums]) {
    constexpr int kRowThreads = kThreads / 8;
    const auto sum_at = [&](int warp, unsigned row, unsigned column) -> float& {
      return shared.stages[warp][stage].sums[row][column ^ row / 2 * 8];  // Spread over the banks.
    };
    const float scale = kGain * params.v_descale.at(piece.rows.first.request, piece.kv_head, 1);
    QUIRE_UNROLL
    for (int first_row = 0; first_row < kRows; first_row += 8) {
      if (first_row > 0 && first_row >= piece.rows.tokens * params.layer.decode().heads) break;
      __syncwarp();
      QUIRE_UNROLL
      for (int r = first_row / 4; r < first_row / 4 + 2; ++r) {
        const int row = Fragment::warp_row(r) - first_row;
        if (lane_id() < 4) shared.warps[warp].totals[row] = {softmax.maximum[r], softmax.sum[r]};
        QUIRE_UNROLL
        for (int i = 0; i < Mma::kSums; ++i) {
          if (Fragment::row(i) == r) sum_at(warp, row, Mma::column(i)) = sums[i];
        }
      }
      __syncthreads();

      const int row = threadIdx.x / kRowThreads, first_column = threadIdx.x % kRowThreads * 4;
      const auto total = [&](int column) {
        Partial all;
        QUIRE_UNROLL
        for (int from = 0; from < Policy::kWarps; ++from) {
          const float2 totals = shared.warps[from].totals[row];
          all.absorb({reinterpret_cast<float4&>(sum_at(from, row, column)), totals.x, totals.y});
        }
        return all;
      };
      if (first_column < kColumns) {
        const Partial first = total(first_column);
        const auto target =
            RowTarget::of<false>(params, params.layer.decode(), piece, first_row + row);
        const RowWriter<T, Variant::kSink> writer(params, target, first.maximum, first.sum, scale,
                                                  first_column == 0);
        writer.write(first_column, first.values);
#pragma unroll 1
        for (int column = first_column + 4 * kRowThreads; column < kColumns;
             column += 4 * kRowThreads) {
          writer.write(column, total(column).values);
        }
      }
      __syncthreads();
    }
  }
};

}  // namespace quire::portable
