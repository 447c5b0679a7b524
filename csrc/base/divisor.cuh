// An int that kernels divide by. The GPU has no integer division, and its stand-in takes about 30
// instructions in a chain; a multiplier that the host has worked out takes three.
#pragma once

#include <bit>
#include <cstdint>

#include "base/qualifiers.h"

namespace quire {

class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int value) : value_(value) {
    if (value <= 0) return;
    shift_ = std::bit_width(unsigned(value - 1));
    multiplier_ = uint32_t((((uint64_t(1) << shift_) - value) << 32) / value + 1);
  }

  QUIRE_ANYWHERE operator int() const { return value_; }

  // Exact for every n.
  QUIRE_ANYWHERE unsigned quotient(unsigned n) const {
    return unsigned(((uint64_t(n) * multiplier_ >> 32) + n) >> shift_);
  }

 private:
  int value_ = 0, shift_ = 0;
  uint32_t multiplier_ = 0;
};

}  // namespace quire
