// The plan kernel: one block turns a step's lengths into a schedule.
#pragma once

#include "ptx/block.cuh"
#include "schedule/decode_runs.cuh"
#include "schedule/skimmed_jobs.cuh"

namespace quire {

class Planner {
 public:
  static constexpr int kThreads = kMaxBlocks, kNearJobs = 448;

  struct Shared {
    Job jobs[kNearJobs];  // A list that fits is made here, where it is searched faster.
    Exchange exchange;
    Groups::Storage groups;
    union {
      int lengths[kThreads];
      RunCutter::Storage cutter;
    };
    FaultRecord fault;  // Passed on at the end, so that the host cannot see one fault twice.
  };

  QUIRE_DEVICE Planner(const PlanParams& params, const Batch& batch, Shared& shared)
      : params_(params),
        layer_(params.layer),
        batch_(batch),
        schedule_(params),
        shared_(shared),
        groups_(params, batch, shared.groups, shared.exchange),
        skimmed_(params, groups_, shared.exchange),
        jobs_(params.requests + groups_.candidates() <= kNearJobs ? shared.jobs : schedule_.jobs) {}

  QUIRE_DEVICE void run() {
    const cost::Work decode = list_decode();
    const cost::Work prefill = list_prefill();
    skimmed_.settle(jobs_, header_);
    const cost::Overlap overlap = choose_overlap(decode, prefill);
    if (prefill.units) {
      const int sms = overlap.prefill_sms ? overlap.prefill_sms : params_.sm_budget;
      split_prefill(prefill.tiles, blocks_on(layer_.prefill(), sms));
    }
    const Groups::Taken members = groups_.settle(jobs_, header_.jobs[kDecode]);
    header_.member_tokens = members.tokens;
    if (prefill.units) {
      describe_prefill_slots();
      if (layer_.dequantises) choose_dequantised(dequantised_room(layer_, members.floats));
    }
    if (params_.launches(kDecode)) {
      header_.slots[kDecode] = RunCutter(params_, jobs_, header_.jobs[kDecode])
                                   .cut(decode, overlap, shared_.cutter, shared_.exchange);
    }
    if (params_.key_counts) count_keys();
    publish();
  }

 private:
  QUIRE_DEVICE Job own_job(int request) const { return skimmed_.marked(groups_.own_job(request)); }

  QUIRE_DEVICE bool for_decode(const Job& job) const { return phase_of(params_, job) == kDecode; }

  // With groups, each thread tries one count of SMs for them.
  QUIRE_DEVICE cost::Overlap choose_overlap(cost::Work decode, cost::Work prefill) const {
    const int sms = params_.sm_budget;
    if (!decode.units || !prefill.units || !layer_.prefill().confined || sms == 1) return {};
    if (!groups_.candidates()) return cost::overlap_with_prompts(layer_, decode, prefill, sms);
    int offered = least<int>(threadIdx.x + 1, sms);
    const float cycles = cost::GroupedStep(layer_, decode, prefill, sms, offered).cycles;
    // Positive floats are ordered as their bits are, and the lowest of those can name the thread.
    offered = shared_.exchange.least((int(__float_as_uint(cycles)) & -kThreads) | (offered - 1)) %
                  kThreads +
              1;
    return cost::GroupedStep(layer_, decode, prefill, sms, offered).overlap;
  }

  QUIRE_DEVICE Job* prefill_jobs() const { return jobs_ + header_.jobs[kDecode]; }

  // Lists decode's jobs, in batch order.
  QUIRE_DEVICE cost::Work list_decode() {
    if (!params_.launches(kDecode)) return {};
    Tally places(shared_.exchange), cost(shared_.exchange);
    bool passed_over = false;
    in_rounds(params_.requests, [&](int request, bool exists) {
      Job job = exists ? own_job(request) : Job{};
      const bool listed = job.rows.tokens > 0 && for_decode(job);
      const int64_t units = listed ? unit_count(layer_, layer_.decode(), job) : 0;
      job.start = cost.add(units * (decode_tiles(layer_, job) + cost::kUnitTiles));
      const int place = lower(places.add(both(units, listed)));
      if (listed) copy_whole(jobs_[place], job), groups_.note_own(request, place);
      passed_over |= !for_decode(job);
    });
    header_.jobs[kDecode] = lower(places.total);
    all_decode_ = !__syncthreads_or(passed_over);
    const int64_t units = upper(places.total);
    return {units, cost.total - units * cost::kUnitTiles};
  }

  // The tiles of a job's first and last units, the fewer first. Those between have no fewer, but
  // for one lost to alignment.
  QUIRE_DEVICE Range prefill_tiles(const Job& job) const {
    const Tiling& tiling = layer_.prefill();
    const int first = key_tiles(layer_, tiling, job, 0).size();
    const int last = key_tiles(layer_, tiling, job, token_tiles(tiling, job) - 1).size();
    return {least(first, last), most(first, last)};
  }

  // Lists the groups and the requests that decode left, those with the longest units first. Their
  // tiles are an estimate.
  QUIRE_DEVICE cost::Work list_prefill() {
    const int forks = groups_.candidates(), count = forks + (all_decode_ ? 0 : params_.requests);
    if (count == 0) return {};
    Tally places(shared_.exchange), tiles(shared_.exchange), distinct(shared_.exchange);
    in_rounds(count, [&](int index, bool exists) {
      const bool group = index < forks && groups_.is_group(index), own = exists && index >= forks;
      const Job job = group ? groups_.group_job(index) : own ? own_job(index - forks) : Job{};
      const bool listed = group || !for_decode(job);
      const Range span = listed ? prefill_tiles(job) : Range{0, 0};
      const int64_t units = listed ? unit_count(layer_, layer_.prefill(), job) : 0;
      const int earlier = lower(places.total);
      const int mine = lower(places.add(both(units, listed))) - earlier;
      if (listed) shared_.lengths[mine] = span.end;
      tiles.add(units * (span.begin + span.end) / 2);
      if (forks) distinct.add(listed ? int64_t(layer_.kv_heads) * span.end : 0);
      if (!listed) return;
      int place = header_.jobs[kDecode] + earlier;
      for (int other = 0; other < lower(places.total) - earlier; ++other) {
        place += shared_.lengths[other] >= span.end + (other >= mine);
      }
      jobs_[place] = job;
      group ? groups_.note_group(index, place) : groups_.note_own(index - forks, place);
    });
    header_.jobs[kPrefill] = lower(places.total);
    return {upper(places.total), tiles.total, distinct.total};
  }

  // Under batch invariance a job is split at every segment or at none.
  QUIRE_DEVICE int prefill_splits(const Job& job, int64_t total, int blocks) const {
    const int tiles = prefill_tiles(job).begin, most = params_.max_splits;
    if (!layer_.invariant) return cost::split_count(tiles, total, blocks, most);
    const int segments = segments_of(layer_, job).size();
    return segments <= cost::split_count(tiles, total, kMaxBlocks, most) ? segments : 1;
  }

  // Splits units that are longer than a block's share, and numbers all pieces and slots.
  QUIRE_DEVICE void split_prefill(int64_t tiles, int blocks) {
    Tally pieces(shared_.exchange), slots(shared_.exchange);
    in_rounds(header_.jobs[kPrefill], [&](int place, bool exists) {
      Job& job = prefill_jobs()[exists ? place : 0];
      const int splits = exists ? prefill_splits(job, tiles, blocks) : 0;
      const int64_t mine = exists ? unit_count(layer_, layer_.prefill(), job) * splits : 0;
      const int64_t start = pieces.add(mine);
      const int before = int(slots.add(splits > 1 && !job.rows.grouped() ? mine : 0));
      if (!exists) return;
      job.splits = splits, job.start = start, job.slots_before = before;
    });
    header_.prefill_pieces = unsigned(pieces.total);
    header_.prefill_blocks = int(least<int64_t>(blocks, pieces.total));
    header_.slots[kPrefill] = int(slots.total);
  }

  QUIRE_DEVICE void describe_prefill_slots() {
    for_each(header_.slots[kPrefill], [&](int slot) {
      const Job* jobs = prefill_jobs();
      const Job& job = jobs[find_job(jobs, header_.jobs[kPrefill], &Job::slots_before, slot)];
      const int unit = (slot - job.slots_before) / job.splits;
      schedule_.slots[layer_.prefill().first_slot + slot] = {job, unit,
                                                             prefill_slots(layer_, job, unit)};
    });
  }

  // The tiles of a job that are worth dequantising ahead.
  QUIRE_DEVICE Range widely_read(const Job& job) const {
    const Tiling& tiling = layer_.prefill();
    const Range tiles = job_tiles(layer_, tiling, job), span = prefill_tiles(job);
    const int64_t units = int64_t(token_tiles(tiling, job)) * tiling.head_tiles;
    const int64_t reads = units * (span.begin + span.end) / 2 + units * cost::kUnpooledUnitTiles;
    return reads >= cost::kDequantisingReaders * tiles.size() ? tiles : Range{0, 0};
  }

  // Deals out the room until it is full. A job's first tiles have the most readers.
  QUIRE_DEVICE void choose_dequantised(int room) {
    Tally taken(shared_.exchange);
    in_rounds(header_.jobs[kPrefill], [&](int place, bool exists) {
      Job& job = prefill_jobs()[exists ? place : 0];
      const Range tiles = exists ? widely_read(job) : Range{0, 0};
      const int first = int(least<int64_t>(taken.add(tiles.size()), room));
      if (!exists) return;
      job.dequantised = {tiles.begin, least(tiles.end, tiles.begin + room - first)};
      job.first_dequantised = first;
    });
    header_.dequantised_tiles = int(least<int64_t>(taken.total, room));
  }

  // A member also sees all the keys before its own.
  QUIRE_DEVICE void count_keys() {
    int64_t seen = 0, read = 0;
    for_each(header_.jobs[kDecode] + header_.jobs[kPrefill], [&](int place) {
      const Job& job = jobs_[place];
      const Range live = job.keys.live;
      read += live.size();
      if (!job.rows.grouped()) seen += job.rows.first.parts ? live.end : live.size();
    });
    seen = running_sum(seen), read = running_sum(read);
    if (lane_id() < 31 || read == 0) return;
    atomicAdd(params_.key_counts, seen), atomicAdd(params_.key_counts + 1, read);
  }

  QUIRE_DEVICE void publish() {
    const int jobs = header_.jobs[kDecode] + header_.jobs[kPrefill];
    if (jobs_ != schedule_.jobs) copy_by_block(schedule_.jobs, jobs_, jobs);
    if (threadIdx.x != 0) return;
    header_.signature = layer_.signature;
    header_.requests = params_.requests;
    header_.tokens = batch_.tokens();
    QUIRE_UNROLL
    for (int phase = 0; phase < kPhases; ++phase) {
      header_.needed |= unsigned(header_.jobs[phase] > 0) << phase;
    }
    const FaultRecord& fault = shared_.fault;
    if (fault.state == FaultRecord::kFree) {
      header_.cu_seqlens_q = params_.cu_seqlens_q, header_.cu_seqlens_k = params_.cu_seqlens_k;
    } else {
      report(params_.fault, fault.kind, fault.request, fault.position, fault.value);
    }
    *schedule_.header = header_;
  }

  const PlanParams& params_;
  const Layer& layer_;
  const Batch& batch_;
  const Schedule schedule_;
  Shared& shared_;
  Groups groups_;
  const SkimmedJobs skimmed_;
  Job* const jobs_;
  Header header_ = {};
  bool all_decode_ = false;
};

// With a table, `find_relatives` came just before and has waited for the lengths.
__global__ void __launch_bounds__(Planner::kThreads, 1)
    plan(const __grid_constant__ PlanParams params) {
  auto& shared = ptx::shared_memory<Planner::Shared>();
  if (threadIdx.x == 0) shared.fault.state = FaultRecord::kFree;
  params.table.data ? ptx::forget_stale_reads() : ptx::await_predecessor();
  Batch::prefetch(params);
  const Batch batch(params, Schedule(params).spare_offsets(params.layer, params.requests),
                    &shared.fault);
  ptx::await_predecessor();
  Planner(params, batch, shared).run();
  __threadfence();  // Later kernels read the schedule without waiting.
}

}  // namespace quire
