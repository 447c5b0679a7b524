// From the schedule to the rows and keys of one piece, bounded by the tensors of this call.
#pragma once

#include "common/fault.cuh"
#include "common/split.cuh"

namespace quire {

constexpr int kWholeUnit = -1;

struct Piece {
  int request;
  int first_token, tokens;  // Rows of q.
  int position;             // Of the first token, among the keys.
  int kv_head, first_head, heads;
  int first_column;
  int k_start;
  Range live;   // Keys that some query of the request sees. All others may hold anything.
  Range tiles;  // Empty once a block's work is done.
  int slot;

  QUIRE_DEVICE bool exists() const { return tiles.size() > 0; }
};

// Row `row` of a piece's tile.
struct QueryRow {
  int token, head;
  bool exists;

  QUIRE_DEVICE QueryRow(const Tiling& tiling, const Piece& piece, int row) {
    const int down = unsigned(row) / tiling.heads, across = row - down * tiling.heads;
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
  if (q_end > params.tokens) {
    report(params.fault, FaultKind::kQueryOffset, index, index + 1, q_end);
  } else if (params.layer.block_size == 0 && k_end > params.cache.page_size) {
    report(params.fault, FaultKind::kKeyOffset, index, index + 1, k_end);
  } else if (params.layer.block_size != 0 &&
             k_end > int64_t(params.table_width) * params.layer.block_size) {
    report(params.fault, FaultKind::kKvLength, index, -1, k_end);
  } else {
    return true;
  }
  return false;
}

// A whole unit. That of a request that does not fit keeps its tiles, but has no live key.
QUIRE_DEVICE Piece make_unit(const AttentionParams& params, const Tiling& tiling,
                             const Request& request, unsigned unit) {
  const Layer& layer = params.layer;
  const int group = unsigned(layer.heads) / layer.kv_heads;
  const auto take_digit = [&unit](unsigned base) {
    const int digit = unit % base;
    unit /= base;
    return digit;
  };
  Piece piece;
  piece.first_column = take_digit(tiling.parts) * tiling.columns;
  const int head = take_digit(tiling.head_tiles) * tiling.heads;
  piece.kv_head = take_digit(layer.kv_heads);
  piece.first_head = piece.kv_head * group + head;
  piece.heads = least(tiling.heads, group - head);

  const int token = unit * tiling.tokens, context = request.kv_len - request.q_len;
  piece.request = request.index;
  piece.first_token = request.q_start + token;
  piece.tokens = least(tiling.tokens, request.q_len - token);
  piece.tokens = most(0, least(piece.tokens, params.tokens - piece.first_token));
  piece.position = context + token;
  piece.k_start = request.k_start;
  piece.live = {most(0, context - layer.left), request.kv_len};
  if (!request_fits(params, request)) piece.live = {0, 0};
  piece.tiles = key_tiles(layer, tiling, request, unit);
  piece.slot = kWholeUnit;
  return piece;
}

// Hands out prefill's pieces, each request's longest first. One thread of a block uses it.
class PrefillQueue {
 public:
  QUIRE_DEVICE Piece next(const AttentionParams& params) {
    const Schedule schedule(params.schedule, params.layer);
    Header& header = *schedule.header;
    unsigned number = blockIdx.x;
    if (started_) {
      number = header.prefill_blocks + atomicInc(&header.claimed, header.prefill_pieces - 1);
    }
    started_ = true;
    if (number >= header.prefill_pieces) return {};

    const Request* list = schedule.requests + header.decode_requests;
    const Request& request =
        list[find_request(list, header.prefill_requests, &Request::start, int64_t(number))];
    const Tiling& tiling = params.layer.prefill;
    const unsigned index = number - unsigned(request.start), split = index % request.splits;
    const unsigned unit = unit_count(params.layer, tiling, request) - 1 - index / request.splits;
    Piece piece = make_unit(params, tiling, request, unit);
    if (request.splits > 1) {
      piece.tiles = part_of(piece.tiles, split, request.splits);
      piece.slot = request.first_slot + unit * request.splits + split;
    }
    return piece;
  }

  static QUIRE_DEVICE bool has_work(const AttentionParams& params) {
    const Header& header = *Schedule(params.schedule, params.layer).header;
    return schedule_fits(params, header) && int(blockIdx.x) < header.prefill_blocks;
  }

 private:
  bool started_ = false;
};

// Steps through the pieces of a decode block's run.
class DecodeWalk {
 public:
  explicit QUIRE_DEVICE DecodeWalk(const AttentionParams& params) : at_(run(params).begin) {}

  QUIRE_DEVICE Piece next(const AttentionParams& params) {
    const Run& mine = run(params);
    if (at_.same_tile(mine.end)) return {};
    const Request& request = at_.place == mine.begin.place
                                 ? mine.request
                                 : Schedule(params.schedule, params.layer).requests[at_.place];
    Piece piece = make_unit(params, params.layer.decode, request, at_.unit);
    const bool last = at_.same_unit(mine.end);
    if (last) piece.tiles.end = piece.tiles.begin + mine.end.tile;
    piece.tiles.begin += at_.tile;
    if (at_.tile > 0) {
      piece.slot = mine.first_slot;
    } else if (last) {
      piece.slot = mine.first_slot + (mine.begin.tile > 0);
    }

    if (last) {
      at_ = mine.end;
    } else if (at_.unit + 1 < unit_count(params.layer, params.layer.decode, request)) {
      at_ = {at_.place, at_.unit + 1, 0};
    } else {
      at_ = {at_.place + 1, 0, 0};
    }
    return piece;
  }

 private:
  static QUIRE_DEVICE const Run& run(const AttentionParams& params) {
    return Schedule(params.schedule, params.layer).runs[blockIdx.x];
  }

  Cut at_;
};

}  // namespace quire
