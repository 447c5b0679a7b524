// Where a piece's tiles take their keys from: a span of its request's keys, or a list of chosen
// strips laid end to end.
#pragma once

#include "schedule/piece.cuh"

namespace quire {

// The compiler cannot tell where a pointer leads that it read from shared memory.
QUIRE_DEVICE int load_global(const int* at) {
  __builtin_assume(__isGlobal(at));
  return *at;
}

// Consecutive keys, and what is added to their scores, in base 2.
struct StripKeys {
  int first;
  float bias;
};

template <int kStrips>
struct TileKeys {
  StripKeys strips[kStrips];
};

// Lists have strips of kStrip keys. With 0, a kernel takes only spans.
template <int kStrip>
struct KeySource {
  static constexpr bool kMaySkim = kStrip > 0;

  // The keys from place `at` on, to the end of their strip. Past a list's end, none is live. A
  // strip that was read by chance is weighed up by as much, which leaves the sums without bias.
  static QUIRE_DEVICE StripKeys strip(const Piece& piece, unsigned at, Chosen entry) {
    if constexpr (kMaySkim) {
      if (piece.chosen) {
        if (int(at / kStrip) >= piece.chosen_count) return {kMaxLength, 0};
        return {entry.strip() * kStrip + int(at % kStrip),
                -ptx::log2(entry.chance() * (1.f / kCertain))};
      }
    }
    return {int(at), 0};
  }

  // What that needs of a list. A loader may ask for it early.
  static QUIRE_DEVICE Chosen entry(const Piece& piece, unsigned at) {
    if constexpr (kMaySkim) {
      if (piece.chosen && int(at / kStrip) < piece.chosen_count)
        return {load_global(&piece.chosen[at / kStrip].bits)};
    }
    return {};
  }

  static QUIRE_DEVICE StripKeys strip(const Piece& piece, unsigned at) {
    return strip(piece, at, entry(piece, at));
  }

  template <int kKeys>
  static QUIRE_DEVICE auto tile(const Piece& piece, int at) {
    constexpr int kStrips = kMaySkim ? ceil_div(kKeys, most(kStrip, 1)) : 1;
    TileKeys<kStrips> keys;
    QUIRE_UNROLL
    for (int s = 0; s < kStrips; ++s) keys.strips[s] = strip(piece, at + s * kStrip);
    return keys;
  }
};

using SpanSource = KeySource<0>;

}  // namespace quire
