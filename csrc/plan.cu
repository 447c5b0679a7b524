// The plan kernel: one block turns a step's lengths into a schedule.
#include "common/batch.cuh"
#include "common/warp.cuh"
#include "kernels.h"
#include "ptx/block.cuh"

namespace quire {
namespace {

constexpr int kThreads = kMaxBlocks;

struct Shared {
  int64_t warp_sums[kThreads / 32];
  Cut cuts[kMaxBlocks + 1];
  int first_slots[kMaxBlocks + 1];  // Of each decode unit that is split.
  int lengths[kThreads];
};

// A prefix sum over the block's threads that carries on from one call to the next.
struct Tally {
  int64_t total = 0;

  // Returns the sum of everything before this thread's value.
  QUIRE_DEVICE int64_t add(int64_t value) {
    int64_t* warp_sums = ptx::shared_memory<Shared>().warp_sums;
    int64_t through = value;
    QUIRE_UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const int64_t lower = __shfl_up_sync(~0u, through, step);
      if (lane_id() >= step) through += lower;
    }
    if (lane_id() == 31) warp_sums[threadIdx.x / 32] = through;
    __syncthreads();
    int64_t before = total + through - value;
    QUIRE_UNROLL
    for (unsigned warp = 0; warp < kThreads / 32; ++warp) {
      if (warp < threadIdx.x / 32) before += warp_sums[warp];
      total += warp_sums[warp];
    }
    __syncthreads();
    return before;
  }
};

class Planner {
 public:
  explicit QUIRE_DEVICE Planner(const PlanParams& params)
      : params_(params),
        layer_(params.layer),
        schedule_(params.schedule, params.layer),
        shared_(ptx::shared_memory<Shared>()),
        thread_(threadIdx.x) {}

  QUIRE_DEVICE void run() {
    if (layer_.decode.blocks) cut_runs(list_decode());
    if (layer_.prefill.blocks) split_prefill(list_prefill());
    if (thread_ != 0) return;
    const Offsets offsets{params_.cu_seqlens_q, params_.requests};
    header_.tokens = offsets.sound(offsets.count) ? offsets.at[offsets.count] : kMaxLength;
    header_.signature = layer_.signature;
    header_.requests = params_.requests;
    *schedule_.header = header_;
  }

 private:
  QUIRE_DEVICE bool for_decode(const Request& request) const {
    return request.q_len <= layer_.decode.tokens || layer_.prefill.blocks == 0;
  }

  QUIRE_DEVICE int budget(const Tiling& tiling) const {
    return least(tiling.blocks, tiling.blocks_per_sm * params_.sm_budget);
  }

  // All units of a decode request have as many tiles: it has one token tile, or no keys.
  QUIRE_DEVICE int decode_tiles(const Request& request) const {
    return key_tiles(layer_, layer_.decode, request, 0).size();
  }

  // Lists decode's requests, and returns their cost.
  QUIRE_DEVICE int64_t list_decode() {
    Tally places, cost;
    for (int first = 0; first < params_.requests; first += kThreads) {
      Request request = read_request(params_, first + thread_);
      const bool listed = request.q_len > 0 && for_decode(request);
      const int64_t units = listed ? unit_count(layer_, layer_.decode, request) : 0;
      request.start = cost.add(units * (decode_tiles(request) + kUnitCost));
      const int64_t place = places.add(listed);
      if (listed) schedule_.requests[place] = request;
    }
    header_.decode_requests = int(places.total);
    __syncthreads();
    return cost.total;
  }

  // Deals equal runs of the cost to the blocks, and numbers the slots of units that a cut splits.
  QUIRE_DEVICE void cut_runs(int64_t cost) {
    const int count = header_.decode_requests, blocks = budget(layer_.decode);
    Run run = {};
    run.begin = {count, 0, 0};
    if (thread_ == 0) shared_.cuts[kMaxBlocks] = run.begin;
    if (thread_ < blocks && count > 0) {
      const int64_t target = cost * thread_ / blocks;
      const int place = find_request(schedule_.requests, count, &Request::start, target);
      const Request& request = schedule_.requests[place];
      run.begin = cut_at(place, unit_count(layer_, layer_.decode, request), decode_tiles(request),
                         target - request.start, params_.max_splits);
    }
    shared_.cuts[thread_] = run.begin;
    __syncthreads();
    run.end = shared_.cuts[thread_ + 1];

    // A run may resume a unit that an earlier one opened, and may open one itself.
    const bool empty = run.begin.same_tile(run.end);
    const bool resumes = !empty && run.begin.tile > 0;
    const bool opens = !empty && run.end.tile > 0 && !(resumes && run.begin.same_unit(run.end));
    Tally slots, opened;
    run.first_slot = int(slots.add(resumes + opens));
    const int opening = int(opened.add(opens));
    if (opens) shared_.first_slots[opening] = run.first_slot + resumes;
    if (thread_ == 0) shared_.first_slots[opened.total] = int(slots.total);
    header_.decode_slots = int(slots.total);
    __syncthreads();

    const auto share = [&](const Cut& cut, int split) {
      const int first = shared_.first_slots[split];
      return Share{schedule_.requests[cut.place], cut.unit, first,
                   shared_.first_slots[split + 1] - first};
    };
    if (resumes) schedule_.shares[run.first_slot] = share(run.begin, opening - 1);
    if (opens) schedule_.shares[run.first_slot + resumes] = share(run.end, opening);
    if (!empty) run.request = schedule_.requests[run.begin.place];
    if (thread_ < layer_.decode.blocks) schedule_.runs[thread_] = run;
  }

  // The tiles of a request's first and last units, the fewer first. Those between have no fewer,
  // but for one lost to alignment.
  QUIRE_DEVICE Range prefill_tiles(const Request& request) const {
    const Tiling& tiling = layer_.prefill;
    const int first = key_tiles(layer_, tiling, request, 0).size();
    const int last = key_tiles(layer_, tiling, request, token_tiles(tiling, request) - 1).size();
    return {least(first, last), most(first, last)};
  }

  // Lists prefill's requests, those with the longest units first, and returns about their tiles.
  QUIRE_DEVICE int64_t list_prefill() {
    Request* list = schedule_.requests + header_.decode_requests;
    Tally places, tiles;
    for (int first = 0; first < params_.requests; first += kThreads) {
      const Request request = read_request(params_, first + thread_);
      const bool listed = !for_decode(request);
      const Range span = listed ? prefill_tiles(request) : Range{0, 0};
      const int earlier = int(places.total), mine = int(places.add(listed)) - earlier;
      if (listed) shared_.lengths[mine] = span.end;
      tiles.add(unit_count(layer_, layer_.prefill, request) * ((span.begin + span.end) / 2));
      if (!listed) continue;
      int rank = 0;
      for (int other = 0; other < places.total - earlier; ++other) {
        rank += shared_.lengths[other] >= span.end + (other >= mine);
      }
      list[earlier + rank] = request;
    }
    header_.prefill_requests = int(places.total);
    __syncthreads();
    return tiles.total;
  }

  // Under batch invariance a request is split at every segment or at none.
  QUIRE_DEVICE int prefill_splits(const Request& request, int64_t total, int blocks) const {
    const int tiles = prefill_tiles(request).begin;
    if (!layer_.invariant) return split_count(tiles, total, blocks, params_.max_splits);
    const int segments = segments_of(layer_, request).size();
    return segments <= split_count(tiles, total, kMaxBlocks, params_.max_splits) ? segments : 1;
  }

  // Splits units that are longer than a block's share, and numbers all pieces and slots.
  QUIRE_DEVICE void split_prefill(int64_t tiles) {
    Request* list = schedule_.requests + header_.decode_requests;
    const int count = header_.prefill_requests, blocks = budget(layer_.prefill);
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
}

}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(plan); }

void launch_plan(const Context& context, const PlanParams& params) {
  context.launch(plan, {1, kThreads, sizeof(Shared)}, params);
}

}  // namespace quire
