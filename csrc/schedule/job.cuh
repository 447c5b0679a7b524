// A job is some query rows against one span of keys: a request against its own, or a group of
// requests against a prefix that they share.
#pragma once

#include "base/math.cuh"

namespace quire {

constexpr int kNone = -1;

struct Token {
  int request;
  int row;       // Of q.
  int position;  // Among its request's keys.
  // A member of a group has several parts to each of its heads, which lie in the pool from `sums`
  // on. The first is for its own keys. Other tokens have none.
  int sums, parts;
};

// Consecutive tokens of one request, or of the schedule's list of members' tokens.
struct Rows {
  Token first;  // Of a group, it stands for all: their keys are seen from the span's last position.
  int tokens;
  int listed;  // Where a group's tokens start in that list, or kNone.

  QUIRE_ANYWHERE bool grouped() const { return listed != kNone; }

  // Where the masks take `count` tokens from the `down`th on to be.
  QUIRE_ANYWHERE Range positions(int down, int count) const {
    const int begin = first.position + (grouped() ? 0 : down);
    return {begin, begin + (grouped() ? 1 : count)};
  }
};

struct Span {
  Range live;  // Keys that some query of the job sees.
  // Without pages, the row of key 0 in k. For a group, the place of key 0's page in the schedule's
  // list of pages.
  int origin;
  unsigned page_limit : 31;
  unsigned reread : 1;  // Whether other jobs read much of it too.
  const int* length;    // The caller's count of the keys, which must still be `live.end`; or null.
};

struct alignas(16) Job {
  Rows rows;
  int outer;  // Of a group: the place of the group around it, or kNone.
  Span keys;
  int splits;  // Prefill: the pieces of each unit.
  // For a group, which part of its rows its first piece makes. For a member in decode, its first
  // entry of `Schedule::split_units`.
  int target;
  Range dequantised;      // Prefill: the key tiles that are in the pool,
  int first_dequantised;  // and how many of earlier jobs' are.
  int slots_before;       // Prefill: the slots of earlier jobs.
  int64_t start;          // The work of all jobs before it: decode cost, or prefill pieces.
  // Where its choices and estimates start among the sums, or 0 if it is read whole. Then the tasks
  // of earlier jobs: in its phase's estimate, and in the choice.
  int skimmed, first_estimate, first_choice;
};

// The last of `count` entries whose `key` is at most `value`. The first one's is.
template <class Int, class Key>
QUIRE_DEVICE int last_at_most(int count, Int value, Key key) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (key(middle) <= value ? low : high) = middle;
  }
  return low;
}

template <class Int>
QUIRE_DEVICE int find_job(const Job* jobs, int count, Int Job::* field, Int value) {
  return last_at_most(count, value, [&](int place) { return jobs[place].*field; });
}

}  // namespace quire
