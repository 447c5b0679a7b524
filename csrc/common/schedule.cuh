// The schedule that the plan kernel writes once a step and every layer follows.
//
// A unit is one tile of query rows against all the keys that they see. A piece is a run of a
// unit's key tiles. A piece that is not the whole unit leaves its sums in a slot, and the merge
// kernel adds up the slots of a unit, which are consecutive.
#pragma once

#include "common/math.cuh"

namespace quire {

// The plan kernel spends one thread on each block of the kernels that it plans for.
constexpr int kMaxBlocks = 512;

struct alignas(16) Request {
  int index;  // In the batch.
  int q_start, q_len, k_start, kv_len;
  int splits, first_slot;  // Prefill only: the pieces of each unit, and where their sums go.
  Range widened;           // Prefill only: the key tiles that are in scratch memory,
  int first_widened;       // and how many of earlier requests' are.
  int64_t start;           // The work of all requests before it: decode cost, or prefill pieces.
};

// A point in the decode work: a tile of a unit of the request at `place` in the list.
struct Cut {
  int place, unit, tile;

  QUIRE_ANYWHERE bool same_unit(const Cut& other) const {
    return place == other.place && unit == other.unit;
  }
  QUIRE_ANYWHERE bool same_tile(const Cut& other) const {
    return same_unit(other) && tile == other.tile;
  }
};

// The work of one decode block. Only its first and last pieces can be parts of a unit.
struct Run {
  Request request;  // The one at `begin`, which saves a dependent load before the first key.
  Cut begin, end;
  int first_slot;
  int teams;  // A power of two. It is the step from one of its units to the next; see `team_count`.
};

// What the merge kernel needs to know about a slot.
struct Share {
  Request request;
  int unit, first_slot, slots;
};

struct alignas(16) Header {
  int signature, requests;
  int tokens;  // Rows of q from here on are padding.
  int decode_requests, decode_slots;
  int prefill_requests, prefill_slots, prefill_blocks;
  int widened_tiles;
  unsigned prefill_pieces;
  unsigned claimed;  // Prefill's queue; wraps to 0 with the last claim of each launch.
};

QUIRE_ANYWHERE int first_prefill_slot(const Layer& layer) { return 2 * layer.decode.blocks; }
QUIRE_ANYWHERE int slot_count(const Layer& layer) {
  return first_prefill_slot(layer) + (layer.invariant ? kMaxBlocks : layer.prefill.blocks);
}

// No offset depends on the batch, so a captured launch can follow any later plan.
struct Schedule {
  Header* header;
  Run* runs;
  Share* shares;
  Request* requests;  // Decode's in batch order, then prefill's.

  QUIRE_DEVICE Schedule(char* memory, const Layer& layer)
      : header(reinterpret_cast<Header*>(memory)),
        runs(reinterpret_cast<Run*>(header + 1)),
        shares(reinterpret_cast<Share*>(runs + layer.decode.blocks)),
        requests(reinterpret_cast<Request*>(shares + slot_count(layer))) {}

  static int64_t bytes(const Layer& layer, int requests) {
    return sizeof(Header) + sizeof(Run) * layer.decode.blocks + sizeof(Share) * slot_count(layer) +
           sizeof(Request) * requests;
  }
};

// A row of a slot holds the value columns, the maximum, the sum, and padding to 16 bytes.
QUIRE_ANYWHERE constexpr int partial_row_floats(int columns) { return columns + 4; }

QUIRE_ANYWHERE int slot_floats(const Tiling& tiling) {
  return tiling.rows * partial_row_floats(tiling.columns);
}

QUIRE_ANYWHERE int slot_offset(const Layer& layer, int slot) {
  const int decode = least(slot, first_prefill_slot(layer));
  return decode * slot_floats(layer.decode) + (slot - decode) * slot_floats(layer.prefill);
}

// After the slots, each block has room for a row's values, and for four lanes' maximum and sum.
QUIRE_ANYWHERE int carry_offset(const Layer& layer, int block, int row = 0) {
  const Tiling& tiling = layer.prefill;
  return slot_offset(layer, slot_count(layer)) + (block * tiling.rows + row) * (tiling.columns + 8);
}

QUIRE_ANYWHERE int partial_floats(const Layer& layer) {
  return carry_offset(layer, layer.invariant ? layer.prefill.blocks : 0);
}

// The scratch of sm90/widen.cuh comes after all sums, at the next such boundary.
constexpr uintptr_t kScratchAlignment = 1024;

inline int64_t partial_bytes(const Layer& layer) {
  const int64_t scratch =
      int64_t(layer.scratch_tiles) * layer.kv_heads * layer.prefill.widened_bytes;
  return sizeof(float) * partial_floats(layer) + (scratch ? kScratchAlignment + scratch : 0);
}

// The last of `count` requests whose `field` is at most `value`. The first one's is.
template <class Int>
QUIRE_DEVICE int find_request(const Request* requests, int count, Int Request::* field, Int value) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (requests[middle].*field <= value ? low : high) = middle;
  }
  return low;
}

}  // namespace quire
