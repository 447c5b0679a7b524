// From the schedule to the rows and keys of one piece, bounded by the tensors of this call.
#pragma once

#include "common/fault.cuh"
#include "common/split.cuh"

namespace quire {

constexpr int kWholeUnit = -1;

struct Piece {
  int request;
  int place;                // Prefill only: of the request in the schedule's list.
  int first_token, tokens;  // Rows of q.
  int position;             // Of the first token, among the keys.
  int kv_head, first_head, heads;
  int first_column;
  int k_start;
  Range live;   // Keys that some query of the request sees. All others may hold anything.
  Range tiles;  // Empty once a block's work is done.
  Range chain;  // The tiles of this piece, and of those before and after it that carry its sums.
  int slot;
  bool read_once;  // No other unit has the same keys.

  QUIRE_DEVICE bool exists() const { return tiles.size() > 0; }
};

// Row `row` of a piece's tile.
struct QueryRow {
  int token, head;
  bool exists;

  QUIRE_DEVICE QueryRow(const Tiling& tiling, const Piece& piece, int row) {
    const int down = tiling.heads.quotient(row), across = row - down * tiling.heads;
    token = piece.first_token + down;
    head = piece.first_head + across;
    exists = down < piece.tokens && across < piece.heads;
  }
};

// False for a schedule that was made for other tiles, or for more requests than the call has.
QUIRE_DEVICE bool schedule_fits(const AttentionParams& params, const Header& header) {
  if (header.signature == params.layer.signature && header.requests <= params.requests) return true;
  report(params.fault, FaultKind::kPlan, -1, -1, header.requests);
  return false;
}

// The plan saw only lengths. A request that outgrows this call's tensors is reported here.
QUIRE_DEVICE bool request_fits(const AttentionParams& params, const Request& request) {
  const int index = request.index;
  const int q_end = request.q_start + request.q_len, k_end = request.k_start + request.kv_len;
  const int block_size = params.layer.block_size;
  const int64_t room =
      block_size ? int64_t(params.table_width) * block_size : params.cache.page_size;
  if (q_end <= params.tokens && k_end <= room) [[likely]]
    return true;
  const FaultKind kind = q_end > params.tokens ? FaultKind::kQueryOffset
                         : block_size          ? FaultKind::kKvLength
                                               : FaultKind::kKeyOffset;
  report(params.fault, kind, index, kind == FaultKind::kKvLength ? -1 : index + 1,
         kind == FaultKind::kQueryOffset ? q_end : k_end);
  return false;
}

// A whole unit. That of a request that does not fit keeps its tiles, but has no live key.
QUIRE_DEVICE Piece make_unit(const AttentionParams& params, const Tiling& tiling,
                             const Request& request, unsigned unit) {
  const Layer& layer = params.layer;
  const bool fits = request_fits(params, request);  // First, or a 32-register producer spills.
  const int group = layer.kv_heads.quotient(layer.heads);
  const auto take_digit = [&unit](const Divisor& base) {
    const unsigned whole = unit;
    unit = base.quotient(whole);
    return int(whole - unit * base);
  };
  Piece piece;
  piece.first_column = take_digit(tiling.parts) * tiling.columns;
  const int head = take_digit(tiling.head_tiles) * tiling.heads;
  piece.kv_head = take_digit(layer.kv_heads);
  piece.first_head = piece.kv_head * group + head;
  piece.heads = least<int>(tiling.heads, group - head);

  const int token = unit * tiling.tokens, context = request.kv_len - request.q_len;
  piece.request = request.index;
  piece.first_token = request.q_start + token;
  piece.tokens = least<int>(tiling.tokens, request.q_len - token);
  piece.tokens = most(0, least(piece.tokens, params.tokens - piece.first_token));
  piece.position = context + token;
  piece.k_start = request.k_start;
  piece.live = {most(0, context - layer.left), request.kv_len};
  if (!fits) piece.live = {0, 0};
  piece.tiles = piece.chain = key_tiles(layer, tiling, request, unit);
  piece.slot = kWholeUnit;
  piece.read_once = request.q_len <= tiling.tokens && tiling.head_tiles * tiling.parts == 1;
  return piece;
}

}  // namespace quire
