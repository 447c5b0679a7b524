// Where a piece's tiles take their keys from.
#pragma once

#include "schedule/piece.cuh"

namespace quire {

// Consecutive keys, and what is added to their scores, in base 2.
struct StripKeys {
  int first;
  float bias;
};

template <int kStrips>
struct TileKeys {
  StripKeys strips[kStrips];
};

QUIRE_DEVICE TileKeys<1> keys_from(int first) { return {{{first, 0}}}; }

}  // namespace quire
