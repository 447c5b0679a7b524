// The schedule that the plan kernel writes once a step and every layer follows.
//
// A unit is one tile of a job's rows against all the keys that they see. A piece is some of a
// unit's key tiles. A piece that is not all there is to its rows leaves float32 sums, and the merge
// kernel adds up the parts of each row, whichever kernel made them.
#pragma once

#include "base/params.h"
#include "schedule/job.cuh"

namespace quire {

// The plan kernel spends one thread on each block of the kernels that it plans for.
constexpr int kMaxBlocks = 512;

// Bounds on what one step may share: the requests that are compared, and the entries of each list.
constexpr int kMaxSharers = 1024, kMaxMemberTokens = 4096, kMaxMemberUnits = 16384;
constexpr int kMaxSharedPages = 1 << 17;

// A point in the decode work: a tile of a unit of the job at `place` in the list.
struct Cut {
  int place, unit, tile;

  QUIRE_ANYWHERE bool same_unit(const Cut& other) const {
    return place == other.place && unit == other.unit;
  }
  QUIRE_ANYWHERE bool same_tile(const Cut& other) const {
    return same_unit(other) && tile == other.tile;
  }
};

// The work of one decode block. Only its first and last pieces can be parts of a unit.
struct Run {
  Job job;  // The one at `begin`, which saves a dependent load before the first key.
  Cut begin, end;
  int first_slot;
  int teams;  // A power of two. It is the step from one of its units to the next; see `team_count`.
};

// What the merge kernel needs to know about a slot. The slots of a unit are consecutive.
struct SplitUnit {
  Job job;
  int unit;
  Range slots;
};

struct alignas(16) MemberToken {
  Token token;
  int job, group;  // The places of its own job, and of the innermost group that it is in.
};

// The earlier request whose row of the table agrees with one's own the longest, and for how long.
struct Relative {
  int request, columns;
};

// It has one place in a workspace whatever the layer, so that any launch can tell a foreign plan.
struct alignas(16) Header {
  int signature, requests;
  unsigned needed;  // A bit for each phase that has work.
  int tokens;       // Rows of q from here on are padding.
  int jobs[kPhases], slots[kPhases];
  int prefill_blocks, dequantised_tiles, member_tokens;
  int estimates[kPhases], choices;  // Skimming's tasks.
  unsigned prefill_pieces;
  unsigned claimed;  // Prefill's queue; wraps to 0 with the last claim of each launch.
  const int *cu_seqlens_q, *cu_seqlens_k;  // Null if they were faulty to begin with.
};

// No offset depends on the batch, so a captured launch can follow any later plan.
struct Schedule {
  Header* header;
  Run* runs;
  SplitUnit* slots;
  MemberToken* members;  // Each group's are consecutive.
  Range* split_units;    // The slots of each decode unit of a member, if it is split.
  Relative* relatives;
  int* pages;  // The groups', as they were at planning.
  Job* jobs;   // Decode's in batch order, then prefill's.

  QUIRE_ANYWHERE Schedule(const Layer& layer, char* header_memory, char* lists)
      : header(reinterpret_cast<Header*>(header_memory)),
        runs(reinterpret_cast<Run*>(lists)),
        slots(reinterpret_cast<SplitUnit*>(lists + layer.lists.slots)),
        members(reinterpret_cast<MemberToken*>(lists + layer.lists.members)),
        split_units(reinterpret_cast<Range*>(lists + layer.lists.split_units)),
        relatives(reinterpret_cast<Relative*>(lists + layer.lists.relatives)),
        pages(reinterpret_cast<int*>(lists + layer.lists.pages)),
        jobs(reinterpret_cast<Job*>(lists + layer.lists.jobs)) {}

  explicit QUIRE_ANYWHERE Schedule(const StepParams& params)
      : Schedule(params.layer, params.header, params.lists) {}

  // There are fewer groups than requests in them.
  static QUIRE_ANYWHERE int most_jobs(const Layer& layer, int requests) {
    return requests + layer.shares * least(requests, kMaxSharers);
  }

  // The plan kernel's own room to mend faulty offsets in: those of queries, then of keys.
  QUIRE_ANYWHERE int* spare_offsets(const Layer& layer, int requests) const {
    return reinterpret_cast<int*>(jobs + most_jobs(layer, requests));
  }

  // Once the layer's slots are counted.
  static void lay_out(Layer& layer) {
    auto& at = layer.lists;
    at.slots = sizeof(Run) * layer.decode().blocks;
    at.members = at.slots + sizeof(SplitUnit) * layer.slots;
    at.split_units = at.members + layer.shares * sizeof(MemberToken) * kMaxMemberTokens;
    at.relatives = at.split_units + layer.shares * sizeof(Range) * kMaxMemberUnits;
    at.pages = at.relatives + layer.shares * sizeof(Relative) * kMaxSharers;
    at.jobs = at.pages + layer.shares * sizeof(int) * kMaxSharedPages;
  }

  static int64_t list_bytes(const Layer& layer, int requests) {
    return layer.lists.jobs + sizeof(Job) * most_jobs(layer, requests) +
           2 * sizeof(int) * (requests + 1);
  }
};

}  // namespace quire
