// The tree of common prefixes, built in shared memory from each request's nearest relative.
//
// A request follows its parent's row for some columns and then leaves it, at a fork. Siblings that
// leave at the same column have one fork, which is named by the first of them. The requests that
// pass a fork all agree up to it: they are the parent, and the siblings that leave there or later
// with all their descendants. In the tree's order those are consecutive.
//
//   request 0   ======== system ======== + ==== document ==== + -- own
//   request 2                            |                    + -- own      fork 2: requests 0, 2
//   request 1                            + -- own                           fork 1: all three
#pragma once

#include "schedule/collective.cuh"
#include "schedule/schedule.cuh"

namespace quire {

class PrefixTree {
 public:
  // For a whole block. `tokens(request)` is below 256.
  template <class Tokens>
  QUIRE_DEVICE void build(const Relative* relatives, int count, Tokens tokens) {
    for_each(count, [&](int i) {
      // Where rows differ and then agree again, a relative may leave its own parent later than this
      // request leaves the relative. That parent then serves as well.
      auto [parent, columns] = relatives[i];
      while (parent != kNone && relatives[parent].columns >= columns) {
        parent = relatives[parent].request;
      }
      parent_[i] = parent, key_[i] = columns << kIndexBits | (kMaxSharers - 1 - i);
      own_[i] = tokens(i), subtree_[i] = 0;
    });
    for_each(count, [&](int i) {
      for (int at = i; at != kNone; at = parent_[at]) atomicAdd(subtree_ + at, weight(i));
    });
    for_each(count, [&](int i) { meet_family(i, count); });
    for_each(count, [&](int i) {
      if (outer_[i] == kNone && parent_[i] != kNone) outer_[i] = fork_[parent_[i]];
      int rank = 0;
      for (int at = i; at != kNone; at = parent_[at]) rank += ahead_[at];
      order_[rank] = i;
    });
  }

  QUIRE_DEVICE bool is_fork(int i) const { return fork_[i] == i; }
  QUIRE_DEVICE int columns(int fork) const { return fork == kNone ? 0 : key_[fork] >> kIndexBits; }
  QUIRE_DEVICE int requests(int fork) const { return passing_[fork] & kRequestMask; }
  QUIRE_DEVICE int tokens(int fork) const { return passing_[fork] >> kRequestBits; }
  QUIRE_DEVICE int first_request(int fork) const { return parent_[fork]; }

  // The fork before this one, and the last that a request passes; or kNone.
  QUIRE_DEVICE int outer(int fork) const { return outer_[fork]; }
  QUIRE_DEVICE int last_fork(int request) const { return inner_[request]; }

  QUIRE_DEVICE int request_at(int rank) const { return order_[rank]; }

 private:
  static constexpr int kIndexBits = 10, kRequestBits = 11, kRequestMask = (1 << kRequestBits) - 1;
  static_assert(kMaxSharers == 1 << kIndexBits);

  // Tokens and requests are counted in one word.
  QUIRE_DEVICE int weight(int i) const { return own_[i] << kRequestBits | 1; }

  // Keys put those that leave later first, and then go by the batch. Any fork's key is above 1023.
  static QUIRE_DEVICE int named_by(int key) {
    return key >> kIndexBits ? kMaxSharers - 1 - key % kMaxSharers : kNone;
  }

  // Looks through all requests for siblings and children. Roots are siblings of each other.
  QUIRE_DEVICE void meet_family(int i, int count) {
    const int parent = parent_[i], key = key_[i], level = key & -kMaxSharers;
    int ahead = 0, passing = 0, fork = 0, outer = 0, inner = 0;
#pragma unroll 4
    for (int other = 0; other < count; ++other) {
      const int their_parent = parent_[other], theirs = key_[other], subtree = subtree_[other];
      if (their_parent == i) inner = most(inner, theirs);
      if (their_parent != parent) continue;
      if (theirs > key) ahead += subtree;
      if (theirs >= level) passing += subtree;
      if (theirs < level + kMaxSharers) fork = most(fork, theirs);
      if (theirs < level) outer = most(outer, theirs);
    }
    ahead_[i] = (ahead & kRequestMask) + (parent != kNone);
    passing_[i] = parent == kNone ? 0 : passing + weight(parent);
    fork_[i] = named_by(fork), outer_[i] = named_by(outer);
    inner_[i] = named_by(inner ? inner : fork);
  }

  int key_[kMaxSharers], subtree_[kMaxSharers], passing_[kMaxSharers];
  int16_t parent_[kMaxSharers], fork_[kMaxSharers], outer_[kMaxSharers], inner_[kMaxSharers];
  int16_t ahead_[kMaxSharers];  // The requests from a parent up to this child, in the tree's order.
  int16_t order_[kMaxSharers];
  uint8_t own_[kMaxSharers];
};

}  // namespace quire
