// Chooses the forks of the prefix tree that are worth a job of their own, and gives their members
// room for their parts. A group reads from the end of the group around it up to its fork, and a
// member from the end of its innermost group on. All of it is for a whole block.
#pragma once

#include "schedule/batch.cuh"
#include "schedule/cost.cuh"
#include "schedule/prefix_tree.cuh"

namespace quire {

class Groups {
 public:
  struct Storage {
    PrefixTree tree;
    int first_page[kMaxSharers];  // By fork, in the schedule's list.
    int own_place[kMaxSharers], group_place[kMaxSharers];
    int16_t first_token[kMaxSharers];  // By request, in the schedule's list.
    bool chosen[kMaxSharers];
  };

  QUIRE_DEVICE Groups(const PlanParams& params, const Batch& batch, Storage& storage,
                      Exchange& exchange)
      : params_(params),
        layer_(params.layer),
        batch_(batch),
        tree_(storage.tree),
        storage_(storage),
        exchange_(exchange) {
    if (!params.table.data || batch.mended()) return;
    const Relative* relatives = Schedule(params).relatives;
    const int compared = least(params.requests, kMaxSharers);
    bool related = false;
    for (int i = threadIdx.x; i < compared; i += blockDim.x) related |= relatives[i].columns > 0;
    if (!__syncthreads_or(related)) return;
    count_ = admitted(compared);
    tree_.build(relatives, count_, [&](int request) { return joining_tokens(request); });
    choose();
  }

  // Groups are named by their forks, which are below this.
  QUIRE_DEVICE int candidates() const { return any_ ? count_ : 0; }
  QUIRE_DEVICE bool is_group(int fork) const { return storage_.chosen[fork]; }

  QUIRE_DEVICE Job group_job(int fork) const {
    const Range columns = columns_of(fork);
    const Range keys = {columns.begin * layer_.block_size, columns.end * layer_.block_size};
    Job job = {};
    job.rows = {{tree_.first_request(fork), 0, keys.end - 1, 0, 0}, tree_.tokens(fork), 0};
    job.keys = {keys, storage_.first_page[fork] - columns.begin, batch_.page_limit(), false,
                nullptr};
    return job;
  }

  // A request against the keys that no group reads for it.
  QUIRE_DEVICE Job own_job(int request) const {
    Job job = batch_.job(request);
    if (request >= count_) return job;
    Range& live = job.keys.live;
    live.begin = tree_.columns(group_of(request)) * layer_.block_size;
    const int common = tree_.columns(tree_.last_fork(request)) * layer_.block_size - live.begin;
    job.keys.reread = 4 * common > live.size();
    return job;
  }

  QUIRE_DEVICE void note_group(int fork, int place) { storage_.group_place[fork] = place; }
  QUIRE_DEVICE void note_own(int request, int place) {
    if (request < count_) storage_.own_place[request] = place;
  }

  struct Taken {
    int tokens, floats;
  };

  // Once the jobs are listed and split: lists the members' tokens and the groups' pages.
  QUIRE_DEVICE Taken settle(Job* jobs, int decode_jobs) {
    if (!any_) return {};
    const Schedule schedule(params_);
    const int pool_end = layer_.first_pooled + layer_.pool_floats;
    Tally taken(exchange_);
    in_rounds(count_, [&](int rank, bool exists) {
      const int request = exists ? tree_.request_at(rank) : 0;
      const int group = exists ? group_of(request) : kNone;
      const int tokens = group == kNone ? 0 : batch_.tokens(request),
                parts = parts_up_to(jobs, group);
      const int floats = tokens * parts * pooled_token_floats(layer_);
      const int64_t before = taken.add(both(floats, tokens));
      if (group == kNone) return;

      const int place = storage_.own_place[request], first = lower(before);
      Job& job = jobs[place];
      job.rows.first.sums = pool_end - int(upper(before)) - floats, job.rows.first.parts = parts;
      storage_.first_token[request] = first;
      for (int down = 0; down < tokens; ++down) {
        schedule.members[first + down] = {later_token(layer_, job.rows.first, down), place,
                                          storage_.group_place[group]};
      }
      if (place < decode_jobs) job.target = first * decode_units();
    });
    for_each(count_, [&](int fork) {
      if (!is_group(fork)) return;
      const int outer = group_from(tree_.outer(fork));
      Job& job = jobs[storage_.group_place[fork]];
      job.rows.listed = storage_.first_token[tree_.first_request(fork)];
      job.outer = outer == kNone ? kNone : storage_.group_place[outer];
      job.target = parts_up_to(jobs, outer);
    });
    for_each(lower(taken.total) * decode_units(), [&](int i) { schedule.split_units[i] = {}; });
    for_each(pages_, [&](int page) {
      const int fork = last_at_most(count_, page, [&](int i) { return storage_.first_page[i]; });
      const int column = columns_of(fork).begin + page - storage_.first_page[fork];
      schedule.pages[page] = params_.table.row(tree_.first_request(fork))[column];
    });
    return {lower(taken.total), int(upper(taken.total))};
  }

 private:
  QUIRE_DEVICE int decode_units() const { return units_per_token_tile(layer_, layer_.decode()); }

  QUIRE_DEVICE int joining_tokens(int request) const {
    const int tokens = batch_.tokens(request);
    return tokens <= cost::most_member_tokens(layer_) ? tokens : 0;
  }

  // The parts of whole tokens that the pool holds, beside those that splitting groups may add.
  QUIRE_DEVICE int pool_room() const {
    const Tiling& wide = layer_.prefill();
    return (layer_.pool_floats - wide.blocks * slot_floats(wide)) / pooled_token_floats(layer_);
  }

  // The first requests of the batch that the lists and the pool could hold in one group. A
  // request's relatives come before it, so the others can be left out.
  QUIRE_DEVICE int admitted(int compared) const {
    const int room =
        least(least(kMaxMemberTokens, kMaxMemberUnits / most(1, decode_units())), pool_room() / 2);
    Tally tokens(exchange_);
    int count = compared;
    in_rounds(compared, [&](int request, bool exists) {
      const int own = exists ? joining_tokens(request) : 0;
      if (tokens.add(own) + own > room) count = least(count, request);
    });
    return exchange_.least(count);
  }

  // This fork or the nearest before it that is a group, or kNone.
  QUIRE_DEVICE int group_from(int fork) const {
    while (fork != kNone && !is_group(fork)) fork = tree_.outer(fork);
    return fork;
  }

  QUIRE_DEVICE int group_of(int request) const { return group_from(tree_.last_fork(request)); }

  QUIRE_DEVICE Range columns_of(int group) const {
    return {tree_.columns(group_from(tree_.outer(group))), tree_.columns(group)};
  }

  // A member's own, and one for each piece of this group and of those around it.
  QUIRE_DEVICE int parts_up_to(const Job* jobs, int group) const {
    int parts = 1;
    for (; group != kNone; group = group_from(tree_.outer(group))) {
      parts += jobs[storage_.group_place[group]].splits;
    }
    return parts;
  }

  // Each fork is judged by the keys since the last, whether or not that one becomes a group.
  QUIRE_DEVICE float gain(int fork) const {
    if (!tree_.is_fork(fork)) return 0;
    const int columns = tree_.columns(fork) - tree_.columns(tree_.outer(fork));
    return cost::sharing_gain(layer_, tree_.requests(fork), tree_.tokens(fork),
                              columns * layer_.block_size);
  }

  // Cycles saved for each token that it puts into the pool.
  QUIRE_DEVICE int usefulness(int fork) const {
    return int(least(gain(fork) / most(1, tree_.tokens(fork)), 1e9f));
  }

  // Takes every fork that gains, and then gives up the least useful until the rest fit.
  QUIRE_DEVICE void choose() {
    for (int bar = 0;;) {
      for_each(count_, [&](int fork) { storage_.chosen[fork] = usefulness(fork) > bar; });
      Tally room(exchange_), gains(exchange_);
      int lowest = INT32_MAX;
      in_rounds(count_, [&](int i, bool exists) {
        const bool group = exists && is_group(i), member = exists && group_of(i) != kNone;
        const int parts = (group ? tree_.tokens(i) : 0) + (member ? batch_.tokens(i) : 0);
        const int64_t before = room.add(both(group ? columns_of(i).size() : 0, parts));
        gains.add(group ? int64_t(gain(i)) : 0);
        if (exists) storage_.first_page[i] = int(upper(before));
        if (group) lowest = least(lowest, usefulness(i));
      });
      if (upper(room.total) <= kMaxSharedPages && lower(room.total) <= most(0, pool_room())) {
        pages_ = int(upper(room.total));
        any_ = gains.total > int64_t(cost::kSharingCycles) * params_.sm_budget;
        break;
      }
      lowest = exchange_.least(lowest);
      bar = lowest + lowest / 16;
    }
    if (!any_) for_each(count_, [&](int fork) { storage_.chosen[fork] = false; });
  }

  const PlanParams& params_;
  const Layer& layer_;
  const Batch& batch_;
  PrefixTree& tree_;
  Storage& storage_;
  Exchange& exchange_;
  int count_ = 0;  // The requests in the tree, which are the batch's first.
  int pages_ = 0;
  bool any_ = false;
};

}  // namespace quire
