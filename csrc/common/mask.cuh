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

  // False if every query of the piece sees all of these keys.
  QUIRE_DEVICE bool cuts(int first_key, int keys) const {
    return first_key + keys > visible(piece.position).end ||
           first_key < visible(piece.position + piece.tokens - 1).begin;
  }
};

}  // namespace quire
