// Estimates each strip's weight in some of a skimmed prompt's rows, on every architecture. It is
// prefill's loop without values. See docs/skimming.md.
#pragma once

#include "attention/softmax.cuh"
#include "cache/tile_copy.cuh"
#include "prefill/products.cuh"
#include "schedule/queue.cuh"

namespace quire::portable {

// With mma.sync. While one block dequantises or weighs, another multiplies.
template <int kDepth>
struct EstimatePolicy {
  static constexpr int kWarps = 4, kWarpTiles = kDepth <= 128 ? 2 : 1;
  static constexpr int kKeys = 64, kStages = 1, kBlocksPerSm = kDepth <= 128 ? 3 : 2;

  static QUIRE_DEVICE void publish() {}

  template <int kScores, class Queries, class Keys>
  static QUIRE_DEVICE void score(float (&scores)[kScores], Queries& q, Keys& k) {
    PrefillMma<kWarpTiles, kDepth>::template score<Fp16>(scores, q, warp_id() * 16 * kWarpTiles, k);
  }
};

// `Reader` is the prefill kernel that will follow the choice.
template <class Reader, class Policy = EstimatePolicy<Reader::Variant::kHeadSize>>
struct PromptEstimate {
  using Variant = typename Reader::Variant;
  using T = typename Reader::T;
  using Format = typename Reader::Format;
  static constexpr int kDepth = Variant::kHeadSize, kKeys = Policy::kKeys;
  static constexpr int kChosen = skimmed_strip_keys(kPrefill), kStrips = kKeys / kChosen;
  static constexpr int kWarps = Policy::kWarps, kWarpTiles = Policy::kWarpTiles;
  static constexpr int kThreads = 32 * kWarps, kRows = 16 * kWarpTiles * kWarps;
  static constexpr int kStages = Policy::kStages, kBlocksPerSm = Policy::kBlocksPerSm;

  using Fragment = QueriesDown<kWarpTiles>;
  using Mma = PrefillMma<kWarpTiles, kDepth>;
  using KeyCopy = TileCopy<T, Format, true, kKeys, kDepth, kWarps, Operand::kKeys>;

  struct Shared {
    Tile<kRows, kDepth> q;
    Tile<kKeys, kDepth> k[kStages];
    KeyCopy k_copy;
    Piece piece;
  };

  // Tasks past the causal edge are empty. They are dealt to and fro, so that no block keeps getting
  // the same part of a row.
  static QUIRE_DEVICE void run(const AttentionParams& params, Shared& shared) {
    const EarlyStart start(params);
    const Job* jobs = Schedule(params).jobs + start.header.jobs[kDecode];
    const int tasks = start.fits(params) ? start.header.estimates[kPrefill] : 0;
#pragma unroll 1
    for (int task = blockIdx.x; task < tasks; task += 2 * (gridDim.x - task % gridDim.x) - 1) {
      const Job& job =
          jobs[find_job(jobs, start.header.jobs[kPrefill], &Job::first_estimate, task)];
      estimate(params, shared, job, task - job.first_estimate);
    }
    start.end();
  }

 private:
  static constexpr int kTaskTiles = task_strips(kPrefill) / kStrips;

  // Only a mask and the stores ask for these, so each has one register.
  struct SampledRows {
    int packed[Fragment::kRows];  // Negative if the row does not exist.

    static QUIRE_DEVICE int pack(const QueryRow& row) {
      return row.exists ? row.down << 16 | row.head : -1;
    }

    QUIRE_DEVICE QueryRow at(const Layer&, const Piece&, int r) const {
      const int bits = opaque(packed[r]);
      QueryRow row;
      row.down = bits >> 16, row.head = bits & 0xFFFF, row.exists = bits >= 0;
      return row;
    }
  };

  static QUIRE_DEVICE void estimate(const AttentionParams& params, Shared& shared, const Job& job,
                                    unsigned task) {
    const Tiling& tiling = params.layer.prefill();
    const SkimLayout layout(params.layer, kPrefill, job);
    const int first_tile = task % layout.strip_tasks() * kTaskTiles;
    const int first_row = task / layout.strip_tasks() % layout.row_tasks() * kRows;
    const int across = task / layout.strip_tasks() / layout.row_tasks();
    const int last_row = least(first_row + kRows, layout.rows) - 1;
    const Range tokens = layout.tokens_in(
        {int(tiling.heads.quotient(first_row)), int(tiling.heads.quotient(last_row)) + 1});
    const int seen = ceil_div(job.rows.first.position + tokens.end, kKeys);
    const Range tiles = {first_tile, least(first_tile + kTaskTiles, seen)};
    if (tiles.size() <= 0) return;

    __syncthreads();
    const Piece& piece = shared.piece;
    if (threadIdx.x == 0) {
      make_unit<false>(shared.piece, params, tiling, job, across);
      shared.piece.rows = {later_token(params.layer, job.rows.first, tokens.begin), tokens.size(),
                           kNone};
      shared.piece.tiles = tiles;
    }
    __syncthreads();
    ptx::await_predecessor();

    const auto query_at = [&](int row) {
      const int line = tiling.heads.quotient(first_row + row),
                head = first_row + row - line * tiling.heads;
      QueryRow query;
      query.down = layout.token_in(line, head) - tokens.begin, query.head = piece.first_head + head;
      query.exists = first_row + row <= last_row && head < piece.heads;
      return query;
    };
    const int warp_row = warp_id() * 16 * kWarpTiles;
    Mma::template fetch_queries<false>(shared.q, params, piece, warp_row, query_at);
    SampledRows rows;
    QUIRE_UNROLL
    for (int r = 0; r < Fragment::kRows; ++r)
      rows.packed[r] = rows.pack(query_at(warp_row + Fragment::warp_row(r)));
    float* out = params.sums + layout.estimates(across, first_row + warp_row);
    const bool has_rows = first_row + warp_id() / 4 * 64 <= last_row;
    weigh_strips(params, shared, rows, has_rows, [&](int r, int strip, float estimate) {
      if (rows.packed[r] >= 0) out[Fragment::warp_row(r) * layout.strips + strip] = estimate;
    });
  }

  // Q is on its way. `has_rows` speaks for a warpgroup.
  template <class Store>
  static QUIRE_DEVICE void weigh_strips(const AttentionParams& params, Shared& shared,
                                        const SampledRows& rows, bool has_rows, Store store) {
    const Piece& piece = shared.piece;
    const Range tiles = piece.tiles;
    const int copier = kWarps - 1 - warp_id();  // The last warps are the likeliest to have no rows.
    ptx::commit_copies();
    shared.k_copy.fetch(params, piece, {params, piece, tiles.begin, copier}, copier);
    ptx::commit_copies();
    Softmax<PromptEstimate, Fragment, SampledRows> softmax(params, piece, rows);

    ptx::await_copies<1>();
    __syncwarp();
    if constexpr (kRotatesQueries<T, Format>) {
      QUIRE_UNROLL
      for (int t = 0; t < kWarpTiles; ++t)
        rotate_rows(shared.q, 16 * (warp_id() * kWarpTiles + t), softmax.gains + 2 * t);
    }
    Policy::publish();

    // The four lanes of a row keep four strips' estimates, and store them together.
    float estimates[Fragment::kRows] = {};
#pragma unroll 1
    for (int landing = tiles.begin; landing < tiles.end + kStages - 1; ++landing) {
      const typename KeyCopy::Pages next(params, piece, landing + 1, copier);
      __syncthreads();
      if (landing < tiles.end && copier < KeyCopy::kStrips) {
        ptx::await_copies<0>();
        shared.k_copy.land(shared.k[landing % kStages], copier);
        Policy::publish();
        if (landing + 1 < tiles.end) shared.k_copy.fetch(params, piece, next, copier);
        ptx::commit_copies();
      }
      if (kStages == 1) __syncthreads();
      const int tile = landing - (kStages - 1);
      if (tile < tiles.begin || !has_rows) continue;

      constexpr int kScores = kWarpTiles * kChosen / 2;
      float all[kStrips * kScores];
      Policy::score(all, shared.q, shared.k[tile % kStages]);
      QUIRE_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const int strip = tile * kStrips + s, own = strip / 4 * 4 + lane_id() % 4;
        float scores[kScores];
        QUIRE_UNROLL
        for (int i = 0; i < kScores; ++i) scores[i] = all[s * kScores + i];
        softmax.admit(scores, SpanSource::tile<kChosen>(piece, strip * kChosen));
        QUIRE_UNROLL
        for (float& sum : softmax.sum) sum = 0;
        softmax.weigh(scores);
        softmax.finish();
        QUIRE_UNROLL
        for (int r = 0; r < Fragment::kRows; ++r) {
          if (own >= strip)
            estimates[r] = own > strip ? -INFINITY : softmax.maximum[r] + ptx::log2(softmax.sum[r]);
          if (s == kStrips - 1 && (strip % 4 == 3 || tile + 1 == tiles.end))
            store(r, own, estimates[r]);
        }
      }
    }
  }
};

}  // namespace quire::portable
