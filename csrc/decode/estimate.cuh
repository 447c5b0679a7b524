// Estimates each strip's weight in a skimmed decode's rows, from the keys' high bits. See
// docs/skimming.md.
#pragma once

#include "attention/softmax.cuh"
#include "decode/coarse_scores.cuh"
#include "ptx/tma.cuh"
#include "schedule/queue.cuh"

namespace quire::portable {

// `Reader` is the decode kernel that will follow the choice.
template <class Reader>
struct DecodeEstimate {
  using Variant = typename Reader::Variant;
  using T = typename Reader::T;
  using Format = typename Reader::Format;
  static constexpr int kColumns = Variant::kHeadSize;
  static constexpr int kStrips = task_strips(kDecode), kKeys = kStrips * kStripKeys;
  static constexpr int kPageKeys = Variant::kPageSize, kPages = kKeys / kPageKeys;

  // What registers hold. More rows read the keys again.
  static constexpr int kRows = least(Variant::kQGroup, kColumns > 128 && kPages > 1 ? 8 : 16);

  struct Page {
    typename Format::template CoarseStrip<kColumns / kKeyBlock> strips[kPageKeys / kStripKeys];
    uint4 anchor[kColumns / 8];
  };
  using Stage = Page[kPages];

  // Two blocks keep about 120 KiB in flight.
  static constexpr int kStages = sizeof(Stage) <= 2560 ? 5 : 3;
  static constexpr int kWarps =  // Several pages to a stage need more registers.
      least<int>(kPages > 1 ? 6 : 8, 96 * 1024 / (kStages * sizeof(Stage)));
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerSm =
      kRows == 8 || kColumns == 64 && kRows == 16 || kWarps <= 4 ? 2 : 1;

  struct Shared {
    Stage stages[kWarps][kStages];
    Piece pieces[kWarps];
    ptx::Barrier landed[kWarps][kStages];  // For bulk copies.
  };

  // The tasks of all units lie end to end, and each warp takes an equal run of them on its own.
  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    const EarlyStart start(params);
    const Job* jobs = Schedule(params).jobs;
    const int warp = warp_id(), warps = gridDim.x * kWarps, own = blockIdx.x * kWarps + warp;
    const int tasks = start.fits(params) ? start.header.estimates[kDecode] : 0;
    const auto first_task = [&](int of) { return tasks / warps * of + tasks % warps * of / warps; };
    Stream stream(params, shared, warp);
#pragma unroll 1
    for (int task = first_task(own), end = first_task(own + 1); task < end;) {
      const Job& job = jobs[find_job(jobs, start.header.jobs[kDecode], &Job::first_estimate, task)];
      const SkimLayout layout(params.layer, kDecode, job);
      const int pass = (task - job.first_estimate) / layout.strip_tasks(),
                first = (task - job.first_estimate) % layout.strip_tasks();
      const int passes = kRows < Variant::kQGroup ? layout.row_tasks() : 1, unit = pass / passes,
                first_row = pass % passes * kRows;
      const int count = least(end - task, layout.strip_tasks() - first),
                first_tile = layout.first_strip / kStrips + first;
      Piece& piece = shared.pieces[warp];
      __syncwarp();
      if (lane_id() == 0) {
        make_unit<false>(piece, params, params.layer.decode(), job, unit);
        piece.tiles = {first_tile, first_tile + count};
      }
      __syncwarp();
      ptx::await_predecessor();
      estimate(params, piece, stream, params.sums + layout.estimates(unit, 0) - layout.first_strip,
               {first_row, layout.rows}, layout.strips);
      task += count;
    }
    start.end();
  }

 private:
  using Fragment = QueriesAcross<kRows / 8>;

  static constexpr int kScores = kRows / 2;  // Of one strip.

  // Fills a warp's ring, and reads the block table a step ahead of that.
  class Stream {
   public:
    QUIRE_DEVICE Stream(const AttentionParams& params, Shared& shared, int warp)
        : params_(params),
          piece_(shared.pieces[warp]),
          stages_(shared.stages[warp]),
          landed_(shared.landed[warp]) {
      if (!bulk() || lane_id() != 0) return;
      for (ptx::Barrier& barrier : shared.landed[warp]) barrier.init(kPages);
      ptx::fence_async_proxy();
    }

    // On the warp's new piece.
    QUIRE_DEVICE void start() {
      tile_ = piece_.tiles.begin;
      look_up();
#pragma unroll 1
      for (int i = 1; i < kStages; ++i) fetch();
    }

    QUIRE_DEVICE Stage& advance() {
      __syncwarp();
      fetch();
      const int stage = read_;
      ptx::await_copies<kStages - 1>();
      if (bulk()) landed_[stage].await(parity_);
      __syncwarp();
      if (++read_ == kStages) read_ = 0, parity_ ^= 1;
      return stages_[stage];
    }

   private:
    QUIRE_DEVICE bool bulk() const { return ptx::kHasTma && params_.layer.tma; }

    QUIRE_DEVICE void fetch() {
      if (tile_ < piece_.tiles.end) {
        QUIRE_UNROLL
        for (int i = 0; i < kPages; ++i) fetch_page(i);
        filled_ = filled_ + 1 == kStages ? 0 : filled_ + 1;
        ++tile_, look_up();
      }
      ptx::commit_copies();
    }

    // Bulk copies leave L2 first. The estimates, and the code of the kernels after, then stay
    // there.
    QUIRE_DEVICE void fetch_page(int index) {
      Page& page = stages_[filled_][index];
      ptx::Barrier& landed = landed_[filled_];
      const StripSources<Format> sources(params_, piece_, pages_[index],
                                         tile_ * kKeys + index * kPageKeys, length_);
      sources.template read<kPageKeys, kColumns>([&](const auto& k, const auto&) {
        if (k.kIsWhole && bulk()) [[likely]] {
          if (lane_id() != 0) return;
          landed.arrive_expecting(sizeof(Page));
          ptx::load_bytes(page.anchor, k.anchor, sizeof(page.anchor), landed, true);
          ptx::load_bytes(page.strips, k.data, sizeof(page.strips), landed, true);
          return;
        }
        if (bulk() && lane_id() == 0) landed.arrive();
        QUIRE_UNROLL
        for (int s = 0; s < kPageKeys / kStripKeys; ++s)
          page.strips[s].fetch(k.from(s * kStripKeys), lane_id());
        fetch_anchor(page.anchor, k, lane_id(), kPageKeys);
      });
    }

    QUIRE_DEVICE void look_up() {
      length_ = live_length(piece_);
      QUIRE_UNROLL
      for (int i = 0; i < kPages; ++i)
        pages_[i] = {params_, piece_, tile_ * kKeys + i * kPageKeys, kPageKeys};
    }

    const AttentionParams& params_;
    const Piece& piece_;
    Stage* const stages_;
    ptx::Barrier* const landed_;
    int tile_, length_, filled_ = 0, read_ = 0, parity_ = 0;
    PageLookup<true> pages_[kPages];
  };

  static QUIRE_DEVICE void estimate(const AttentionParams& params, const Piece& piece,
                                    Stream& stream, float* out, Range rows, int stride) {
    stream.start();
    Softmax<DecodeEstimate, Fragment> softmax(params, piece, rows.begin);
    const CoarseScorer<T, Format, kColumns, kRows / 8> scorer(params, piece, rows.begin,
                                                              softmax.gains);

#pragma unroll 1
    for (int tile = piece.tiles.begin; tile < piece.tiles.end; ++tile) {
      Stage& pages = stream.advance();
      float scores[kStrips * kScores] = {};
      QUIRE_UNROLL
      for (int i = 0; i < kPages; ++i)
        scorer.score(scores + i * kStrips / kPages * kScores, pages[i]);
      softmax.admit(scores, SpanSource::tile<kKeys>(piece, tile * kKeys));
      softmax.weigh(scores);

      const int lane = lane_id(), odd = lane / 4 % 2;
      QUIRE_UNROLL
      for (int r = 0; r < Fragment::kRows; r += 2) {
        const float weight = strip_weight(scores + 2 * r);
        const int row = rows.begin + Fragment::warp_row(r) + odd;
        if (row < rows.end)
          out[row * stride + tile * kStrips + lane / 8] =
              (odd ? softmax.maximum[r + 1] : softmax.maximum[r]) + ptx::log2(weight);
      }
    }
  }

  // Eight lanes share two rows of four strips. They add those up so that each is left with one:
  // strip lane / 8, in the row that bit 2 of the lane names.
  static QUIRE_DEVICE float strip_weight(const float* weights) {
    float sums[2 * kStrips];
    QUIRE_UNROLL
    for (int i = 0; i < 2 * kStrips; ++i)
      sums[i] = weights[i / 2 * kScores + i % 2] + weights[i / 2 * kScores + i % 2 + 2];
    QUIRE_UNROLL
    for (int half = kStrips; half > 0; half /= 2) {
      const bool upper = lane_id() & 4 * half;
      QUIRE_UNROLL
      for (int i = 0; i < half; ++i) {
        sums[i] = (upper ? sums[half + i] : sums[i]) +
                  __shfl_xor_sync(~0u, upper ? sums[i] : sums[half + i], 4 * half);
      }
    }
    return sums[0];
  }
};

}  // namespace quire::portable
