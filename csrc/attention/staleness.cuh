// Whether the caller's tensors still say what they did when the step was planned. Loaders never
// read past a live length in any case; see cache/pages.cuh.
#pragma once

#include "schedule/piece.cuh"

namespace quire {

QUIRE_DEVICE bool length_holds(const Job& job) {
  return !job.keys.length || *job.keys.length == job.keys.live.end;
}

// For a whole grid. It reports any request whose offsets or length have changed.
QUIRE_DEVICE void check_lengths(const AttentionParams& params, const Header& header) {
  if (!header.cu_seqlens_q) return;
  const int jobs = header.jobs[kDecode] + header.jobs[kPrefill];
  const auto same = [](const int* offsets, int first, int count) {
    return offsets[0] == first && offsets[1] == first + count;
  };
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < jobs; i += gridDim.x * blockDim.x) {
    const Job& job = Schedule(params).jobs[i];
    if (job.rows.grouped()) continue;
    const int request = job.rows.first.request;
    const int* keys = header.cu_seqlens_k;
    if (length_holds(job) &&
        same(header.cu_seqlens_q + request, job.rows.first.row, job.rows.tokens) &&
        (!keys || same(keys + request, job.keys.origin, job.keys.live.end)))
      continue;
    report(params.fault, FaultKind::kPlan, request, -1, 0);
  }
}

// For a whole block. Whether a member's own row of the table names every page that its groups read.
QUIRE_DEVICE bool names_shared_pages(const AttentionParams& params, const MemberToken& member) {
  const Schedule schedule(params);
  const Job& own = schedule.jobs[member.job];
  if (!request_fits(params, own)) return false;
  const int* row = params.table.row(member.token.request);
  bool changed = !length_holds(own);
#pragma unroll 1
  for (int place = member.group; place != kNone; place = schedule.jobs[place].outer) {
    const Span& keys = schedule.jobs[place].keys;
    const int* pages = schedule.pages + keys.origin;
    const Divisor& size = params.layer.block_size;
    const int end = size.quotient(keys.live.end);
#pragma unroll 4
    for (int i = size.quotient(keys.live.begin) + threadIdx.x; i < end; i += blockDim.x) {
      changed |= row[i] != pages[i];
    }
  }
  if (changed) report(params.fault, FaultKind::kPlan, member.token.request, -1, 0);
  return !__syncthreads_or(changed);
}

}  // namespace quire
