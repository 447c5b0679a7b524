// The plan kernel: one block turns a step's lengths into a schedule.
#include "common/batch.cuh"
#include "common/warp.cuh"
#include "kernels.h"
#include "ptx/block.cuh"

namespace quire {
namespace {

constexpr int kThreads = kMaxBlocks;

struct Shared {
  Request decodes[kThreads];  // The start of their list, which is searched faster here.
  int64_t warp_sums[kThreads / 32];
  Cut cuts[kMaxBlocks];
  int first_slots[kMaxBlocks + 1];  // Of each decode unit that is split.
  int lengths[kThreads];
  FaultRecord fault;  // Passed on at the end, so that the host cannot see one fault twice.
};

// The sum over a warp's lanes, up to and including this one.
QUIRE_DEVICE int64_t running_sum(int64_t value) {
  QUIRE_UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const int64_t lower = __shfl_up_sync(~0u, value, step);
    if (lane_id() >= step) value += lower;
  }
  return value;
}

// A prefix sum over the block's threads that carries on from one call to the next.
struct Tally {
  int64_t total = 0;

  // Returns the sum of everything before this thread's value.
  QUIRE_DEVICE int64_t add(int64_t value) {
    int64_t* warp_sums = ptx::shared_memory<Shared>().warp_sums;
    const int64_t through = running_sum(value);
    if (lane_id() == 31) warp_sums[threadIdx.x / 32] = through;
    __syncthreads();
    const int64_t warp = lane_id() < kThreads / 32 ? warp_sums[lane_id()] : 0;
    __syncthreads();
    const int64_t warps = running_sum(warp);
    const int64_t before = total + __shfl_sync(~0u, warps - warp, threadIdx.x / 32);
    total += __shfl_sync(~0u, warps, 31);
    return before + through - value;
  }
};

// One tally can sum two numbers, if the lower's sum fits an int.
QUIRE_DEVICE int64_t both(int64_t upper, int lower) { return upper << 32 | lower; }
QUIRE_DEVICE int64_t upper(int64_t sums) { return sums >> 32; }
QUIRE_DEVICE int lower(int64_t sums) { return int(sums); }

class Planner {
 public:
  explicit QUIRE_DEVICE Planner(const PlanParams& params)
      : params_(params),
        layer_(params.layer),
        schedule_(params.schedule, params.layer),
        shared_(ptx::shared_memory<Shared>()),
        thread_(threadIdx.x) {}

  QUIRE_DEVICE void run() {
    if (thread_ == 0) shared_.fault.state = FaultRecord::kFree;
    __syncthreads();
    const Work decode = layer_.decode.blocks ? list_decode() : Work{};
    const Work prefill = layer_.prefill.blocks ? list_prefill() : Work{};
    const int sms = params_.sm_budget, taken = prefill_sms(layer_, decode, prefill, sms);
    if (layer_.decode.blocks) {
      cut_runs(decode, blocks_on(layer_.decode, sms), blocks_on(layer_.decode, taken));
    }
    if (layer_.scratch_tiles) choose_widened();
    if (layer_.prefill.blocks) {
      split_prefill(prefill.tiles, blocks_on(layer_.prefill, taken ? taken : sms));
    }
    if (thread_ != 0) return;
    const Offsets offsets{params_.cu_seqlens_q, params_.requests};
    header_.tokens = offsets.sound(offsets.count) ? offsets.at[offsets.count] : kMaxLength;
    header_.signature = layer_.signature;
    header_.requests = params_.requests;
    *schedule_.header = header_;
    const FaultRecord& fault = shared_.fault;
    if (fault.state == FaultRecord::kFree) return;
    report(params_.fault, fault.kind, fault.request, fault.position, fault.value);
  }

 private:
  QUIRE_DEVICE bool for_decode(const Request& request) const {
    return request.q_len <= layer_.decode.tokens || layer_.prefill.blocks == 0;
  }

  static QUIRE_DEVICE int blocks_on(const Tiling& tiling, int sms) {
    return least(tiling.blocks, tiling.blocks_per_sm * sms);
  }

  // All units of a decode request have as many tiles: it has one token tile, or no keys.
  QUIRE_DEVICE int decode_tiles(const Request& request) const {
    return key_tiles(layer_, layer_.decode, request, 0).size();
  }

  // Lists decode's requests.
  QUIRE_DEVICE Work list_decode() {
    Tally places, cost;
    for (int first = 0; first < params_.requests; first += kThreads) {
      Request request = read_request(params_, first + thread_, &shared_.fault);
      const bool listed = request.q_len > 0 && for_decode(request);
      const int64_t units = listed ? unit_count(layer_, layer_.decode, request) : 0;
      request.start = cost.add(units * (decode_tiles(request) + kUnitCost));
      const int place = lower(places.add(both(units, listed)));
      if (listed) schedule_.requests[place] = request;
      if (listed && place < kThreads) shared_.decodes[place] = request;
    }
    header_.decode_requests = lower(places.total);
    __syncthreads();
    const int64_t units = upper(places.total);
    return {units, cost.total - units * kUnitCost};
  }

  QUIRE_DEVICE const Request* decodes() const {
    return header_.decode_requests <= kThreads ? shared_.decodes : schedule_.requests;
  }

  // The cut nearest to a point in a team's cost.
  QUIRE_DEVICE Cut cut_for(int team, int teams, int64_t target) const {
    const int place =
        find_request(decodes(), header_.decode_requests, &Request::start, target * teams);
    const Request& request = decodes()[place];
    const int shift = __ffs(teams) - 1;
    Cut cut = cut_at(place, unit_count(layer_, layer_.decode, request) >> shift,
                     decode_tiles(request), target - (request.start >> shift), params_.max_splits);
    cut.unit = cut.unit * teams + team;
    return cut;
  }

  // Deals runs of the cost to the blocks, and numbers the slots of units that a cut splits.
  // Threads go team by team, so that the slots of a unit are consecutive, and blocks run by run.
  QUIRE_DEVICE void cut_runs(Work work, int blocks, int late_blocks) {
    const int teams = team_count(layer_, blocks), shift = __ffs(teams) - 1;
    const int runs =
        late_blocks ? blocks >> shift : even_blocks(work.units >> shift, blocks >> shift);
    const int late = least(ceil_div(late_blocks, teams), runs);
    const int team = thread_ / runs, index = thread_ % runs;
    const Cut end = {header_.decode_requests, team, 0};
    Run run = {.request = {}, .begin = end, .end = end, .first_slot = 0, .teams = teams};
    if (team < teams && work.units > 0) {
      run.begin = cut_for(team, teams, run_start(work.cost() >> shift, index, runs, late));
    }
    shared_.cuts[thread_] = run.begin;
    __syncthreads();
    if (team < teams && index + 1 < runs) run.end = shared_.cuts[thread_ + 1];

    // A run may resume a unit that an earlier one opened, and may open one itself.
    const bool empty = run.begin.same_tile(run.end);
    const bool resumes = !empty && run.begin.tile > 0;
    const bool opens = !empty && run.end.tile > 0 && !(resumes && run.begin.same_unit(run.end));
    Tally tally;
    const int64_t before = tally.add(both(opens, resumes + opens));
    const int opening = int(upper(before));
    run.first_slot = lower(before);
    if (opens) shared_.first_slots[opening] = run.first_slot + resumes;
    header_.decode_slots = lower(tally.total);
    if (thread_ == 0) shared_.first_slots[upper(tally.total)] = header_.decode_slots;
    __syncthreads();

    const auto share = [&](const Cut& cut, int split) {
      const int first = shared_.first_slots[split];
      return Share{decodes()[cut.place], cut.unit, first, shared_.first_slots[split + 1] - first};
    };
    if (resumes) schedule_.shares[run.first_slot] = share(run.begin, opening - 1);
    if (opens) schedule_.shares[run.first_slot + resumes] = share(run.end, opening);
    if (!empty) run.request = decodes()[run.begin.place];
    const int block = team < teams ? index * teams + team : thread_;
    if (block < layer_.decode.blocks) schedule_.runs[block] = run;
  }

  // The tiles of a request's first and last units, the fewer first. Those between have no fewer,
  // but for one lost to alignment.
  QUIRE_DEVICE Range prefill_tiles(const Request& request) const {
    const Tiling& tiling = layer_.prefill;
    const int first = key_tiles(layer_, tiling, request, 0).size();
    const int last = key_tiles(layer_, tiling, request, token_tiles(tiling, request) - 1).size();
    return {least(first, last), most(first, last)};
  }

  // Lists prefill's requests, those with the longest units first. Their tiles are an estimate.
  QUIRE_DEVICE Work list_prefill() {
    Request* list = schedule_.requests + header_.decode_requests;
    Tally places, tiles;
    for (int first = 0; first < params_.requests; first += kThreads) {
      const Request request = read_request(params_, first + thread_, &shared_.fault);
      const bool listed = !for_decode(request);
      const Range span = listed ? prefill_tiles(request) : Range{0, 0};
      const int64_t units = listed ? unit_count(layer_, layer_.prefill, request) : 0;
      const int earlier = lower(places.total),
                mine = lower(places.add(both(units, listed))) - earlier;
      if (listed) shared_.lengths[mine] = span.end;
      tiles.add(units * (span.begin + span.end) / 2);
      if (!listed) continue;
      int rank = 0;
      for (int other = 0; other < lower(places.total) - earlier; ++other) {
        rank += shared_.lengths[other] >= span.end + (other >= mine);
      }
      list[earlier + rank] = request;
    }
    header_.prefill_requests = lower(places.total);
    __syncthreads();
    return {upper(places.total), tiles.total};
  }

  // Under batch invariance a request is split at every segment or at none.
  QUIRE_DEVICE int prefill_splits(const Request& request, int64_t total, int blocks) const {
    const int tiles = prefill_tiles(request).begin;
    if (!layer_.invariant) return split_count(tiles, total, blocks, params_.max_splits);
    const int segments = segments_of(layer_, request).size();
    return segments <= split_count(tiles, total, kMaxBlocks, params_.max_splits) ? segments : 1;
  }

  // The tiles of a request that are worth widening ahead.
  QUIRE_DEVICE Range widely_read(const Request& request) const {
    const Tiling& tiling = layer_.prefill;
    const Range tiles = request_tiles(layer_, tiling, request), span = prefill_tiles(request);
    const int64_t units = int64_t(token_tiles(tiling, request)) * tiling.head_tiles;
    const bool pays = units * (span.begin + span.end) / 2 >= kWideningReaders * tiles.size();
    return pays ? tiles : Range{0, 0};
  }

  // Deals out the scratch until it is full. A request's first tiles have the most readers.
  QUIRE_DEVICE void choose_widened() {
    Request* list = schedule_.requests + header_.decode_requests;
    const int count = header_.prefill_requests, room = layer_.scratch_tiles;
    Tally taken;
    for (int place = thread_; place - thread_ < count; place += kThreads) {
      const Range tiles = place < count ? widely_read(list[place]) : Range{0, 0};
      const int first = int(least<int64_t>(taken.add(tiles.size()), room));
      if (place >= count) continue;
      list[place].widened = {tiles.begin, least(tiles.end, tiles.begin + room - first)};
      list[place].first_widened = first;
    }
    header_.widened_tiles = int(least<int64_t>(taken.total, room));
  }

  // Splits units that are longer than a block's share, and numbers all pieces and slots.
  QUIRE_DEVICE void split_prefill(int64_t tiles, int blocks) {
    Request* list = schedule_.requests + header_.decode_requests;
    const int count = header_.prefill_requests;
    Tally pieces, slots;
    for (int place = thread_; place - thread_ < count; place += kThreads) {
      Request request = {};
      if (place < count) {
        request = list[place];
        request.splits = prefill_splits(request, tiles, blocks);
      }
      const int64_t mine = unit_count(layer_, layer_.prefill, request) * request.splits;
      request.start = pieces.add(mine);
      request.first_slot =
          first_prefill_slot(layer_) + int(slots.add(request.splits > 1 ? mine : 0));
      if (place < count) list[place] = request;
    }
    header_.prefill_pieces = unsigned(pieces.total);
    header_.prefill_blocks = int(least<int64_t>(blocks, pieces.total));
    header_.prefill_slots = int(slots.total);
    __syncthreads();

    if (thread_ >= slots.total) return;
    const int slot = first_prefill_slot(layer_) + thread_;
    const Request& request = list[find_request(list, count, &Request::first_slot, slot)];
    const int unit = (slot - request.first_slot) / request.splits;
    schedule_.shares[slot] = {request, unit, request.first_slot + unit * request.splits,
                              request.splits};
  }

  const PlanParams& params_;
  const Layer& layer_;
  const Schedule schedule_;
  Shared& shared_;
  const int thread_;
  Header header_ = {};
};

__global__ void __launch_bounds__(kThreads, 1) plan(const __grid_constant__ PlanParams params) {
  ptx::await_predecessor();
  Planner(params).run();
  __threadfence();  // Later kernels read the schedule without waiting.
}

}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(plan); }

void launch_plan(const Context& context, const PlanParams& params) {
  context.launch(plan, {1, kThreads, sizeof(Shared)}, params);
}

}  // namespace quire
