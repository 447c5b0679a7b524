// The first kernel of a plan that shares prefixes. A block takes one request, and finds the earlier
// one whose row of the block table begins with the most of the same pages.
#pragma once

#include "ptx/block.cuh"
#include "schedule/collective.cuh"
#include "schedule/cost.cuh"

namespace quire {

class RelativeSearch {
 public:
  static constexpr int kThreads = 256;

  explicit QUIRE_DEVICE RelativeSearch(const PlanParams& params)
      : params_(params), exchange_(ptx::shared_memory<Exchange>()), me_(blockIdx.x) {}

  // Each step tries the first request not yet tried that has the next page too. A request that
  // shares nothing is done after one look at the first column.
  QUIRE_DEVICE Relative find() const {
    const int mine = shareable(me_);
    Relative best = {kNone, 0};
#pragma unroll 1
    for (int step = 0, tried = kNone; step < kMaxSteps; ++step) {
      tried = next_with_page(tried, best.columns, mine);
      if (tried == me_) break;
      const int columns = agreement(tried, least(mine, shareable(tried)));
      if (columns > best.columns) best = {tried, columns};
      if (columns == mine) break;
    }
    return best;
  }

 private:
  // A step goes one fork deeper into the tree of prefixes. Forks past these stay unshared.
  static constexpr int kMaxSteps = 16;

  // The columns whose keys all come before a request's first query. Every query sees those, and
  // none of them is stale or still to be filled.
  QUIRE_DEVICE int shareable(int request) const {
    const Layer& layer = params_.layer;
    const int* offsets = params_.cu_seqlens_q + request;
    const int64_t tokens = int64_t(offsets[1]) - offsets[0];
    const int keys = params_.seqused_k[request];
    const bool joins = tokens > 0 && tokens <= params_.max_seqlen_q &&
                       tokens <= cost::most_member_tokens(layer) && keys >= tokens &&
                       keys <= kMaxLength &&
                       ceil_div(keys, layer.block_size) <= params_.table.width;
    return joins ? layer.block_size.quotient(keys - int(tokens)) : 0;
  }

  // The first request after `tried` that can share my page in this column, or else me.
  QUIRE_DEVICE int next_with_page(int tried, int column, int mine) const {
    const int page = params_.table.row(me_)[column];
    int first = me_;
    for (int other = tried + 1 + threadIdx.x; other < me_; other += kThreads) {
      const bool same = params_.table.row(other)[column] == page;
      if (least(mine, shareable(other)) > column && same) first = least(first, other);
    }
    return exchange_.least(first);
  }

  // Every column is compared: rows can differ and then agree again, since a cache may hold the same
  // tokens twice.
  QUIRE_DEVICE int agreement(int other, int columns) const {
    const int *ours = params_.table.row(me_), *theirs = params_.table.row(other);
    int first = columns;
#pragma unroll 8
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      if (ours[column] != theirs[column]) first = least(first, column);
    }
    return exchange_.least(first);
  }

  const PlanParams& params_;
  Exchange& exchange_;
  const int me_;
};

__global__ void __launch_bounds__(RelativeSearch::kThreads)
    find_relatives(const __grid_constant__ PlanParams params) {
  ptx::await_and_release();  // In this order, which the plan kernel relies on.
  const Relative relative = RelativeSearch(params).find();
  if (threadIdx.x == 0) Schedule(params).relatives[blockIdx.x] = relative;
}

}  // namespace quire
