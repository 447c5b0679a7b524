// Integers and ranges of them, with helpers that work at compile time, on the host and on the
// device.
#pragma once

#include "base/divisor.cuh"

namespace quire {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

template <class Int>
QUIRE_ANYWHERE constexpr Int least(Int a, Int b) {
  return a < b ? a : b;
}

template <class Int>
QUIRE_ANYWHERE constexpr Int most(Int a, Int b) {
  return a < b ? b : a;
}

QUIRE_ANYWHERE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
QUIRE_ANYWHERE int ceil_div(int a, const Divisor& b) { return b.quotient(a + b - 1); }
QUIRE_ANYWHERE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// The largest power of two that divides n, up to `limit`.
QUIRE_ANYWHERE constexpr int even_factor(int n, int limit) { return least(n & -n, limit); }

struct Range {
  int begin, end;

  QUIRE_ANYWHERE int size() const { return end - begin; }
  QUIRE_ANYWHERE bool overlaps(int first, int count) const {
    return most(first, begin) < least(first + count, end);
  }
  QUIRE_ANYWHERE bool holds(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

// Part `index` of `count` near-equal parts.
QUIRE_ANYWHERE Range part_of(Range range, int index, int count) {
  return {range.begin + range.size() * index / count,
          range.begin + range.size() * (index + 1) / count};
}

}  // namespace quire
