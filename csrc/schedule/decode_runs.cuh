// Deals decode's work to its blocks: the key tiles of all units, laid end to end, are cut into
// runs.
#pragma once

#include "schedule/collective.cuh"
#include "schedule/cost.cuh"

namespace quire {

// All units of a decode job have as many tiles: it has one token tile, or no keys.
QUIRE_DEVICE int decode_tiles(const Layer& layer, const Job& job) {
  return key_tiles(layer, layer.decode(), job, 0).size();
}

class RunCutter {
 public:
  struct Storage {
    Cut cuts[kMaxBlocks];
    int first_slots[kMaxBlocks + 1];  // Of each unit that is split.
  };

  QUIRE_DEVICE RunCutter(const PlanParams& params, const Job* jobs, int count)
      : params_(params), layer_(params.layer), jobs_(jobs), count_(count) {}

  // For a whole block. It numbers the slots of the units that a cut splits, and returns how many.
  // Threads go team by team, so that the slots of a unit are consecutive, and blocks run by run.
  QUIRE_DEVICE int cut(cost::Work work, cost::Overlap overlap, Storage& storage,
                       Exchange& exchange) const {
    const Schedule schedule(params_);
    const Tiling& tiling = layer_.decode();
    const int late_sms = overlap.late_tenths ? overlap.prefill_sms : 0;
    const int blocks = blocks_on(tiling, params_.sm_budget - overlap.prefill_sms + late_sms);
    const int teams = cost::team_count(layer_, blocks), shift = __ffs(teams) - 1;
    const int runs =
        late_sms ? blocks >> shift : cost::even_blocks(work.units >> shift, blocks >> shift);
    const int late = least(ceil_div(blocks_on(tiling, late_sms), teams), runs);
    const int thread = threadIdx.x, team = thread / runs, index = thread % runs;
    const Cut end = {count_, team, 0};
    Cut from = end, to = end;
    if (team < teams && work.units > 0) {
      from = cut_for(team, teams,
                     cost::run_start(work.cost() >> shift, index, runs, late, overlap.late_tenths));
    }
    storage.cuts[thread] = from;
    __syncthreads();
    if (team < teams && index + 1 < runs) to = storage.cuts[thread + 1];

    // A run may resume a unit that an earlier one opened, and may open one itself.
    const bool empty = from.same_tile(to);
    const bool resumes = !empty && from.tile > 0;
    const bool opens = !empty && to.tile > 0 && !(resumes && from.same_unit(to));
    Tally tally(exchange);
    const int64_t before = tally.add(both(opens, resumes + opens));
    const int opening = int(upper(before)), first_slot = lower(before);
    if (opens) storage.first_slots[opening] = first_slot + resumes;
    if (thread == 0) storage.first_slots[upper(tally.total)] = lower(tally.total);
    __syncthreads();

    const auto describe = [&](int slot, const Cut& cut, int split) {
      const Job& job = jobs_[cut.place];
      const Range slots = {storage.first_slots[split], storage.first_slots[split + 1]};
      SplitUnit unit = {{}, cut.unit, slots};
      copy_whole(unit.job, job), copy_whole(schedule.slots[slot], unit);
      const bool member = job.rows.first.parts > 0;
      if (member && slot == slots.begin) schedule.split_units[job.target + cut.unit] = slots;
    };
    if (resumes) describe(first_slot, from, opening - 1);
    if (opens) describe(first_slot + resumes, to, opening);
    const int block = team < teams ? index * teams + team : thread;
    if (block < layer_.decode().blocks) {
      Run run = {{}, from, to, first_slot, teams};
      if (!empty) copy_whole(run.job, jobs_[from.place]);
      copy_whole(schedule.runs[block], run);
    }
    return lower(tally.total);
  }

 private:
  // The cut nearest to a point in a team's cost. Cuts fall on multiples of a step, which is what
  // bounds the pieces of a unit.
  QUIRE_DEVICE Cut cut_for(int team, int teams, int64_t target) const {
    const int place = find_job(jobs_, count_, &Job::start, target * teams);
    const Job& job = jobs_[place];
    const int shift = __ffs(teams) - 1, tiles = decode_tiles(layer_, job);
    const int64_t into = target - (job.start >> shift);
    const int step = tiles <= 2 ? tiles : ceil_div(tiles, params_.max_splits);
    const int unit = int(into / (tiles + cost::kUnitTiles));
    const int exact = most(0, int(into % (tiles + cost::kUnitTiles)) - cost::kUnitTiles);
    const int tile = (exact + step / 2) / step * step;
    if (tile < tiles) return {place, unit * teams + team, tile};
    const bool more = unit + 1 < unit_count(layer_, layer_.decode(), job) >> shift;
    return more ? Cut{place, (unit + 1) * teams + team, 0} : Cut{place + 1, team, 0};
  }

  const PlanParams& params_;
  const Layer& layer_;
  const Job* const jobs_;
  const int count_;
};

}  // namespace quire
