// Turns a skimmed unit's estimates into the list of strips that it reads, for decodes and prompts
// alike. See docs/skimming.md.
//
// A strip's chance is its largest share of a row's weight, over the threshold. Picks fall at even
// steps along the running sum of the chances, from a start that is a hash. Chances are whole
// numbers, so each strip is picked for exactly its share of the starts.
#pragma once

#include "attention/output.cuh"
#include "schedule/collective.cuh"
#include "schedule/queue.cuh"

namespace quire {

class Choice {
 public:
  // With two blocks, registers spill on Blackwell and under CUDA 12.
  static constexpr int kThreads = 512, kBlocksPerSm = ptx::kBlackwell || !ptx::kCuda13 ? 1 : 2;
  static constexpr int kMaxRows = 128;

  struct Shared {
    float2 parts[kMaxRows];  // Of a row's total: a maximum and a sum.
    float totals[kMaxRows];  // As estimates are.
    Exchange exchange;
  };

  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    const EarlyStart start(params);
    const Header& header = start.header;
    const Job* jobs = Schedule(params).jobs;
    const int choices = start.fits(params) ? header.choices : 0;
#pragma unroll 1
    for (int task = blockIdx.x; task < choices; task += gridDim.x) {
      const int place =
          find_job(jobs, header.jobs[kDecode] + header.jobs[kPrefill], &Job::first_choice, task);
      const Phase phase = place < header.jobs[kDecode] ? kDecode : kPrefill;
      const Choice choice(params, shared, phase, jobs[place], task - jobs[place].first_choice);
      ptx::await_predecessor();
      choice.sum_rows();
      choice.pick();
    }
    start.end();
  }

 private:
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kLoads = 8;  // That a thread has in flight.
  static constexpr int kQuads = 2;  // Fours of neighbouring strips that it picks from in a round.

  // No strip's share is taken to be under this part of an even one. That bounds how far a bad
  // estimate can be weighed up, and adds as many picks at any length.
  static constexpr float kLeastShare = 1.f / 8;

  QUIRE_DEVICE Choice(const AttentionParams& params, Shared& shared, Phase phase, const Job& job,
                      int number)
      : params_(params), shared_(shared), phase_(phase) {
    const Tiling& tiling = params.layer.phases[phase];
    const SkimLayout layout(params.layer, phase, job);
    Piece unit;
    make_unit<false, true>(unit, params, tiling, job, number);
    const int token_tile = number / layout.across, position = unit.rows.first.position;
    const Range rows = layout.rows_of(token_tile);
    tokens_ = least(tile_tokens<true>(tiling, job, token_tile).end, job.rows.tokens) -
              (position - job.rows.first.position);
    first_head_ = unit.first_head, heads_ = unit.heads, rows_ = rows.size(),
    stride_ = layout.strips;
    estimates_ = params.sums + layout.estimates(number - token_tile * layout.across, rows.begin);
    list_ = reinterpret_cast<int*>(params.sums) + layout.list(number);

    const int shift = __ffs(skimmed_strip_keys(phase)) - 1;
    keys_ = position + tokens_ - job.keys.live.begin, first_strip_ = layout.first_strip;
    seen_ = {(job.keys.live.begin >> shift) - first_strip_,
             ((position + tokens_ - 1) >> shift) + 1 - first_strip_};
    first_recent_ = (most(0, position - kRecentKeys) >> shift) - first_strip_;
    quads_ = ceil_div(seen_.end, 4);
    start_ = scramble(scramble(scramble(params.seed) + first_head_) + position) % kCertain;
  }

  // Every bit of the result depends on every bit of x.
  static QUIRE_DEVICE unsigned scramble(unsigned x) {
    x = (x ^ x >> 16) * 0x85EBCA6B, x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  // Four strips' estimates. One that the row does not see has -inf.
  QUIRE_DEVICE float4 load(int row, int quad, bool wanted) const {
    float4 x = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (wanted) x = reinterpret_cast<const float4*>(estimates_ + row * stride_)[quad];
    return x;
  }

  // The warps share out the rows, and if those are few, their strips.
  QUIRE_DEVICE void sum_rows() const {
    const int parts = most(1, kWarps / rows_);
#pragma unroll 1
    for (int task = warp_id(); task < rows_ * parts; task += kWarps) {
      const int row = task / parts;
      const Range quads = part_of({0, quads_}, task - row * parts, parts);
      float2 total = {kNoMaximum, 0};
#pragma unroll 1
      for (int first = quads.begin + lane_id(); first < quads.end; first += 32 * kLoads) {
        float4 x[kLoads];
        float2 batch = {kNoMaximum, 0};
        QUIRE_UNROLL
        for (int i = 0; i < kLoads; ++i)
          x[i] = load(row, first + 32 * i, first + 32 * i < quads.end);
        QUIRE_UNROLL
        for (int i = 0; i < kLoads; ++i)
          batch.x = fmaxf(fmaxf(batch.x, fmaxf(x[i].x, x[i].y)), fmaxf(x[i].z, x[i].w));
        const auto weight = [&](float estimate) { return ptx::exp2(estimate - batch.x); };
        QUIRE_UNROLL
        for (int i = 0; i < kLoads; ++i)
          batch.y += weight(x[i].x) + weight(x[i].y) + weight(x[i].z) + weight(x[i].w);
        total = joined(total, batch);
      }
      QUIRE_UNROLL
      for (int bit = 1; bit < 32; bit *= 2)
        total =
            joined(total, {__shfl_xor_sync(~0u, total.x, bit), __shfl_xor_sync(~0u, total.y, bit)});
      if (lane_id() == 0) shared_.parts[task] = total;
    }
    __syncthreads();
    for_each(rows_, [&](int row) {
      const int across = row % params_.layer.phases[phase_].heads,
                head = first_head_ + least(across, heads_ - 1);
      float2 total = {fmaxf(params_.layer.fp16 ? sink_score<Fp16>(params_, head)
                                               : sink_score<Bf16>(params_, head),
                            kNoMaximum),
                      1};
#pragma unroll 1
      for (int part = 0; part < parts; ++part)
        total = joined(total, shared_.parts[row * parts + part]);
      shared_.totals[row] = across < heads_ ? total.x + ptx::log2(total.y) : NAN;
    });
  }

  static QUIRE_DEVICE float2 joined(float2 a, float2 b) {
    const Blend blend(a.x, b.x);
    return {blend.maximum, blend(a.y, b.y)};
  }

  // Of the strips from `first` on. A row whose total is NaN has no say.
  QUIRE_DEVICE void find_chances(int (&chances)[4 * kQuads], int first) const {
    float shares[4 * kQuads];  // As estimates are.
    QUIRE_UNROLL
    for (float& share : shares) share = -INFINITY;
#pragma unroll(kLoads / kQuads)
    for (int row = 0; row < rows_; ++row) {
      QUIRE_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const float4 x = load(row, least(first / 4 + q, quads_ - 1), true);
        const float estimates[] = {x.x, x.y, x.z, x.w};
        QUIRE_UNROLL
        for (int i = 0; i < 4; ++i)
          shares[4 * q + i] = fmaxf(shares[4 * q + i], estimates[i] - shared_.totals[row]);
      }
    }
    const float scale = kCertain * ptx::reciprocal(params_.layer.phases[phase_].skim.threshold);
    const float least_share = kLeastShare * ptx::reciprocal(seen_.size());
    QUIRE_UNROLL
    for (int i = 0; i < 4 * kQuads; ++i) {
      const int strip = first + i;
      const float chance =
          fmaxf(1, fminf(fmaxf(ptx::exp2(shares[i]), least_share) * scale, kCertain));
      const bool always = strip == seen_.begin || strip >= first_recent_;
      chances[i] = !seen_.holds(strip, 1) ? 0 : always ? kCertain : int(ceilf(chance));
    }
  }

  QUIRE_DEVICE void pick() const {
    Tally line(shared_.exchange);
    line.total = start_;
#pragma unroll 1
    for (int round = 0; round < seen_.end; round += 4 * kQuads * kThreads) {
      const int first = round + 4 * kQuads * threadIdx.x;
      int chances[4 * kQuads] = {}, sum = 0;
      if (first < seen_.end) find_chances(chances, first);
      QUIRE_UNROLL
      for (const int chance : chances) sum += chance;
      const uint64_t before = line.add(sum);
      Chosen* entry =
          reinterpret_cast<Chosen*>(list_ + SkimLayout::kListHeader) + before / kCertain;
      int along = before % kCertain;
      QUIRE_UNROLL
      for (int i = 0; i < 4 * kQuads; ++i) {
        along += chances[i];
        if (along >= kCertain)
          *entry++ = Chosen::of(first_strip_ + first + i, chances[i]), along -= kCertain;
      }
    }
    if (threadIdx.x == 0) finish(int(line.total / kCertain));
  }

  QUIRE_DEVICE void finish(int count) const {
    *list_ = count;
    if (!params_.skim_counts) return;
    const int read = keys_ - (seen_.size() - count) * skimmed_strip_keys(phase_);
    atomicAdd(params_.skim_counts + 2 * phase_, int64_t(tokens_) * keys_);
    atomicAdd(params_.skim_counts + 2 * phase_ + 1, int64_t(tokens_) * read);
  }

  const AttentionParams& params_;
  Shared& shared_;
  const Phase phase_;
  const float* estimates_;
  int* list_;
  int tokens_, keys_, first_head_, heads_, rows_, stride_, quads_, start_;
  int first_strip_, first_recent_;  // The second, and `seen_`, count from the first.
  Range seen_;
};

}  // namespace quire
