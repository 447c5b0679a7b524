// Reads the requests from the caller's tensors, trusting none of them.
#pragma once

#include "base/report.cuh"
#include "ptx/copy.cuh"
#include "schedule/collective.cuh"
#include "schedule/schedule.cuh"
#include "schedule/visibility.cuh"

namespace quire {

// cu_seqlens: the rows at which `count` requests start, and the end of the last.
class Offsets {
 public:
  // For a whole block. If the caller's are faulty, a mended copy in `spare` takes their place.
  QUIRE_DEVICE Offsets(const int* given, int count, int* spare, FaultRecord* fault, FaultKind kind)
      : at_(given) {
    if (!given) return;
    bool faulty = false;
    for (int i = threadIdx.x; i <= count; i += blockDim.x) {
      faulty |= i ? given[i] < given[i - 1] || given[i] > kMaxLength : given[0] != 0;
    }
    mended_ = __syncthreads_or(faulty);
    if (!mended_) return;
    if (threadIdx.x == 0) mend(given, count, spare, fault, kind);
    at_ = spare;
    __syncthreads();
  }

  QUIRE_DEVICE bool mended() const { return mended_; }

  // These ascend from 0, so every row below the last belongs to exactly one request.
  QUIRE_DEVICE int at(int i) const { return at_[i] < 0 ? ~at_[i] : at_[i]; }
  QUIRE_DEVICE Range rows(int request) const { return {at(request), at(request + 1)}; }
  QUIRE_DEVICE bool sound(int request) const { return at_[request] >= 0 && at_[request + 1] >= 0; }

 private:
  // A bad offset becomes the complement of the last good one. Where offsets descend, one of two is
  // wrong: it is the first if the next two are lower, unless they look like padding or a fault.
  static QUIRE_DEVICE void mend(const int* given, int count, int* mended, FaultRecord* fault,
                                FaultKind kind) {
#pragma unroll 1
    for (int i = 0, reached = 0; i <= count; ++i) {
      const int offset = given[i];
      const bool spike = i + 2 <= count && offset > most(given[i + 1], given[i + 2]) &&
                         given[i + 1] >= most(reached, 1);
      const bool good = offset >= reached && offset <= (i ? kMaxLength : 0) && !spike;
      if (!good) report(fault, kind, most(0, i - 1), i, offset);
      mended[i] = good ? reached = offset : ~reached;
    }
  }

  const int* at_;
  bool mended_ = false;
};

class Batch {
 public:
  // For a whole block.
  QUIRE_DEVICE Batch(const PlanParams& params, int* spare, FaultRecord* fault)
      : params_(params),
        fault_(fault),
        queries_(params.cu_seqlens_q, params.requests, spare, fault, FaultKind::kQueryOffset),
        keys_(params.cu_seqlens_k, params.requests, spare + params.requests + 1, fault,
              FaultKind::kKeyOffset) {}

  // Starts reading the lengths beside the offsets, and not after them.
  static QUIRE_DEVICE void prefetch(const PlanParams& params) {
    if (params.seqused_k && int(threadIdx.x) < params.requests)
      ptx::prefetch_near(params.seqused_k + threadIdx.x);
    if (params.page_limit) ptx::prefetch_near(params.page_limit);
  }

  QUIRE_DEVICE bool mended() const { return queries_.mended() || keys_.mended(); }
  QUIRE_DEVICE int tokens() const { return queries_.at(params_.requests); }
  QUIRE_DEVICE int tokens(int request) const { return queries_.rows(request).size(); }

  QUIRE_DEVICE unsigned page_limit() const {
    return params_.page_limit ? most(0, *params_.page_limit) : INT32_MAX;
  }

  // A request against all its keys. A faulty one has none, so its output is zeros.
  QUIRE_DEVICE Job job(int request) const {
    const int* length = params_.seqused_k ? params_.seqused_k + request : nullptr;
    const Range rows = queries_.rows(request);
    Range keys = length ? Range{0, *length} : keys_.rows(request);
    bool sound = queries_.sound(request) && (length || keys_.sound(request));
    if (keys.end < 0 || keys.end > kMaxLength) {
      report(fault_, FaultKind::kKvLength, request, -1, keys.end), sound = false;
    }
    if (rows.size() > params_.max_seqlen_q) {
      report(fault_, FaultKind::kQueryLength, request, -1, rows.size()), sound = false;
    }
    if (!sound) keys = {0, 0}, length = nullptr;

    const int position = keys.size() - rows.size();
    Job job = {};
    job.rows = {{request, rows.begin, position, 0, 0}, rows.size(), kNone};
    job.keys = {Visibility::live_keys(params_.layer, position, keys.size()), keys.begin,
                page_limit(), false, length};
    job.splits = 1;
    return job;
  }

 private:
  const PlanParams& params_;
  FaultRecord* const fault_;
  const Offsets queries_, keys_;
};

}  // namespace quire
