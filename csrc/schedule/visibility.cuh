// Which keys a query sees. The planner, the loaders and the masks all ask here.
#pragma once

#include "base/layer.h"
#include "base/math.cuh"

namespace quire {

struct Visibility {
  Range live;       // The keys that may be read. All others may hold anything.
  int left, right;  // How far a query sees.

  // Of a request with `keys` keys, whose first query is at `position`.
  static QUIRE_ANYWHERE Range live_keys(const Layer& layer, int position, int keys) {
    return Visibility{{0, keys}, layer.left, layer.right}.to_any({position, keys});
  }

  // What the variant rules out folds away at compile time.
  template <class Variant>
  static QUIRE_DEVICE Visibility under(const Layer& layer, Range live) {
    return {live, Variant::kLocal ? layer.left : kMaxLength, Variant::kCausal ? 0 : layer.right};
  }

  QUIRE_ANYWHERE Range to(int position) const {
    return {most(live.begin, position - left), least(live.end, position + 1 + right)};
  }

  // The keys that some query at these positions sees, and those that every one does.
  QUIRE_ANYWHERE Range to_any(Range positions) const {
    return {to(positions.begin).begin, to(positions.end - 1).end};
  }
  QUIRE_ANYWHERE Range to_all(Range positions) const {
    return {to(positions.end - 1).begin, to(positions.begin).end};
  }

  // The tiles that hold a key which some of them see. Rows that see none get one tile, wholly
  // masked, so that every unit takes the same path to its output.
  QUIRE_ANYWHERE Range tiles(Range positions, const Divisor& tile_keys) const {
    const Range keys = to_any(positions);
    const int first = tile_keys.quotient(keys.begin);
    return {first, most(first + 1, ceil_div(most(0, keys.end), tile_keys))};
  }
};

}  // namespace quire
