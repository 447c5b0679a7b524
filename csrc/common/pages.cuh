// Where a key is in the cache. This is the only reader of the block table.
#pragma once

#include "common/piece.cuh"

namespace quire {

// The page of a few consecutive keys that do not cross a page boundary. Making one starts the
// table read and `checked` awaits it, so a loader can look a tile ahead.
template <bool kPaged>
struct PageLookup {
  int id;
  int token;  // Of the first key, in the page; -1 if none of the keys is live.

  PageLookup() = default;

  QUIRE_DEVICE PageLookup(const AttentionParams& params, const Piece& piece, int first, int count)
      : id(0), token(-1) {
    if (!piece.live.overlaps(first, count)) return;
    if constexpr (kPaged) {
      const unsigned column = params.layer.block_size.quotient(first);
      id = params.block_table[piece.request * params.table_stride + column];
      token = first - column * params.layer.block_size;
    } else {
      token = piece.k_start + first;
    }
  }

  QUIRE_DEVICE bool usable(const AttentionParams& params) const {
    return token >= 0 && (!kPaged || unsigned(id) < unsigned(params.cache.pages));
  }

  // As `usable`, and reports a live id outside the cache. Its keys then read as zeros.
  QUIRE_DEVICE bool checked(const AttentionParams& params, const Piece& piece, int first) const {
    if (usable(params)) [[likely]]
      return true;
    if (token < 0) return false;
    report(params.fault, FaultKind::kBlockId, piece.request,
           params.layer.block_size.quotient(first), id);
    return false;
  }
};

}  // namespace quire
