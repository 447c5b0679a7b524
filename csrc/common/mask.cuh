// Which keys a query sees.
#pragma once

#include "common/piece.cuh"

namespace quire {

template <class Variant>
struct Mask {
  const Layer& layer;
  const Piece& piece;

  // What the variant rules out folds away at compile time.
  QUIRE_DEVICE Range visible(int position) const {
    const int begin = Variant::kLocal ? position - layer.left : 0;
    if (!Variant::kCausal && !Variant::kLocal) return {begin, piece.live.end};
    return {begin, least(piece.live.end, position + 1 + (Variant::kCausal ? 0 : layer.right))};
  }

  // The keys that every query of the piece sees.
  QUIRE_DEVICE Range unmasked() const {
    return {visible(piece.position + piece.tokens - 1).begin, visible(piece.position).end};
  }
};

}  // namespace quire
