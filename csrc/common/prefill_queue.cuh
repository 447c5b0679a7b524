// Hands out prefill's pieces to the blocks as they ask, each request's longest first.
#pragma once

#include "common/piece.cuh"

namespace quire {

class PrefillQueue {
 public:
  static QUIRE_DEVICE bool has_work(const AttentionParams& params) {
    return schedule_fits(params, header(params)) && int(blockIdx.x) < header(params).prefill_blocks;
  }

  // For one thread of a block. `last` is the block's previous piece, or null.
  static QUIRE_DEVICE Piece next(const AttentionParams& params, const Piece* last) {
    const Tiling& tiling = params.layer.prefill;
    const bool goes_on = last && last->tiles.end < last->chain.end;
    Piece piece = goes_on ? *last : numbered(params, last ? claim(params) : blockIdx.x);
    if (params.layer.invariant && piece.exists()) {
      const int tile = goes_on ? piece.tiles.end : piece.chain.begin;
      piece.tiles = in_segment(tiling, piece.chain, tile / segment_tiles(tiling));
    }
    return piece;
  }

 private:
  static QUIRE_DEVICE Header& header(const AttentionParams& params) {
    return *Schedule(params.schedule, params.layer).header;
  }

  static QUIRE_DEVICE unsigned claim(const AttentionParams& params) {
    Header& queue = header(params);
    return queue.prefill_blocks + atomicInc(&queue.claimed, queue.prefill_pieces - 1);
  }

  static QUIRE_DEVICE Piece numbered(const AttentionParams& params, unsigned number) {
    const Layer& layer = params.layer;
    const Header& queue = header(params);
    if (number >= queue.prefill_pieces) return {};
    const Request* list = Schedule(params.schedule, layer).requests + queue.decode_requests;
    const int place = find_request(list, queue.prefill_requests, &Request::start, int64_t(number));
    const Request& request = list[place];
    const unsigned index = number - unsigned(request.start), split = index % request.splits;
    const unsigned unit = unit_count(layer, layer.prefill, request) - 1 - index / request.splits;
    Piece piece = make_unit(params, layer.prefill, request, unit);
    piece.place = queue.decode_requests + place;
    if (request.splits > 1) {
      piece.tiles = piece.chain =
          layer.invariant
              ? in_segment(layer.prefill, piece.tiles, segments_of(layer, request).begin + split)
              : part_of(piece.tiles, split, request.splits);
      piece.slot = request.first_slot + unit * request.splits + split;
    }
    return piece;
  }
};

}  // namespace quire
