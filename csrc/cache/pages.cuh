// Where a key is in the cache. Every page id that is used comes through here.
#pragma once

#include "schedule/source.cuh"

namespace quire {

// A piece's count of keys as the caller has it now. If that is not what was planned, the table's
// entries may be anyone's.
QUIRE_DEVICE int live_length(const Piece& piece) {
  return piece.keys.length ? load_global(piece.keys.length) : piece.keys.live.end;
}

// The page of a few consecutive keys that do not cross a page boundary. Making one starts the
// table read and `checked` awaits it, so a loader can look a tile ahead.
template <bool kPaged>
struct PageLookup {
  int id;
  int token;  // Of the first key, in the page; -1 if none of the keys is live.

  PageLookup() = default;

  QUIRE_DEVICE PageLookup(const AttentionParams& params, const Piece& piece, int first, int count)
      : id(0), token(-1) {
    if (!piece.keys.live.overlaps(first, count)) return;
    if constexpr (kPaged) {
      const unsigned column = params.layer.block_size.quotient(first);
      id = load_global(piece.pages + column);
      token = first - column * params.layer.block_size;
    } else {
      token = piece.keys.origin + first;
    }
  }

  // Enough for a hint.
  QUIRE_DEVICE bool in_cache(const Piece& piece) const {
    return token >= 0 && (!kPaged || unsigned(id) < piece.keys.page_limit);
  }

  // Whether the keys may be read, given the `live_length`. If live ones may not, that is reported,
  // and they read as zeros.
  QUIRE_DEVICE bool checked(const AttentionParams& params, const Piece& piece, int first,
                            int length) const {
    const bool stale = kPaged && length != piece.keys.live.end;
    if (in_cache(piece) && !stale) [[likely]]
      return true;
    if (token < 0) return false;
    const int request = piece.rows.first.request;
    if (stale) {
      report(params.fault, FaultKind::kPlan, request, -1, 0);
    } else {
      report(params.fault, FaultKind::kBlockId, request, params.layer.block_size.quotient(first),
             id);
    }
    return false;
  }
};

// The same for one key of a sparse layer, whose table has a slot for each key.
struct SlotLookup {
  int id, token;

  SlotLookup() = default;

  QUIRE_DEVICE SlotLookup(const AttentionParams&, const Piece& piece, int key, int count)
      : id(piece.keys.live.overlaps(key, count) ? load_global(piece.pages + key) : kNone),
        token(0) {}

  // Until now, `id` was the slot.
  QUIRE_DEVICE bool checked(const AttentionParams& params, const Piece& piece, int key,
                            int length) {
    const int slot = id, request = piece.rows.first.request;
    const bool stale = length != piece.keys.live.end;
    id = unsigned(slot) / params.cache.page_size, token = unsigned(slot) % params.cache.page_size;
    if (slot >= 0 && unsigned(id) < piece.keys.page_limit && !stale) [[likely]]
      return true;
    if (slot == kNone) return false;
    if (stale) {
      report(params.fault, FaultKind::kPlan, request, -1, 0);
    } else {
      report(params.fault, FaultKind::kSlot, request, key, slot);
    }
    return false;
  }
};

}  // namespace quire
