// Finds a tile's query rows in the caller's tensor, and gathers them into shared memory.
#pragma once

#include "base/warp.cuh"
#include "ptx/copy.cuh"
#include "schedule/piece.cuh"

namespace quire {

// The row of q that holds a query. If there is none, it is past the end.
template <bool kMayGroup>
QUIRE_DEVICE int query_token(const AttentionParams& params, const Piece& piece,
                             const QueryRow& query) {
  return query.exists ? token_of<kMayGroup>(params, piece, query.down).row : params.tokens;
}

// Eight neighbouring lanes start copying one query to a row of these slabs of a tile. What lies
// past its `size`, or past the tensor, arrives as zeros.
template <class Target>
QUIRE_DEVICE void gather_query(Target& tile, int row, Range slabs, const AttentionParams& params,
                               const View& queries, int token, int head, int size) {
  const int own = fresh_lane_id() % 8, left = token < params.tokens ? size - 8 * own : 0;
  const char* from = queries.row(0, token, head) + 16 * own;
#pragma unroll(Target::kSlabs < 8 ? 2 : 8)
  for (int slab = 0; slab < slabs.size(); ++slab) {
    ptx::copy_async<16>(tile.chunk(row, 8 * (slabs.begin + slab) + own), from + 128 * slab,
                        64 * slab < left);
  }
}

}  // namespace quire
