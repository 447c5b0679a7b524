// Hands out prefill's pieces to the blocks as they ask, each job's longest first.
#pragma once

#include "base/warp.cuh"
#include "ptx/block.cuh"
#include "schedule/piece.cuh"

namespace quire {

template <class Variant>
class PrefillQueue {
 public:
  // Whether this block has any piece. In most steps that could share prefixes none has, and decode
  // starts only once all blocks have left. So this overlaps with `set_up`, and waits for nothing
  // else.
  template <class SetUp>
  static QUIRE_DEVICE bool enter(const AttentionParams& params, SetUp set_up) {
    const Header& header = *Schedule(params).header;
    const int blocks = ptx::load_fresh(header.prefill_blocks);
    set_up();
    if (int(blockIdx.x) < __shfl_sync(~0u, blocks, 0)) {
      ptx::forget_stale_reads();
      if (schedule_fits(params, header)) return true;
    }
    if (blockIdx.x == 0) ptx::release_successor(), ptx::await_predecessor();
    return false;
  }

  // For one thread of a block. `last` is the block's previous piece, which may be `piece`, or null.
  static QUIRE_DEVICE void next(Piece& piece, const AttentionParams& params, const Piece* last) {
    const Tiling& tiling = params.layer.prefill();
    const bool goes_on = last && last->tiles.end < last->chain.end;
    if (goes_on) {
      copy_by_words(piece, *last);
    } else {
      take(piece, params, last ? claim(params) : blockIdx.x);
    }
    if (params.layer.invariant && piece.exists()) {
      const int tile = goes_on ? piece.tiles.end : piece.chain.begin;
      piece.tiles = in_segment(tiling, piece.chain, tile / segment_tiles(tiling));
    }
  }

 private:
  static QUIRE_DEVICE unsigned claim(const AttentionParams& params) {
    Header& header = *Schedule(params).header;
    return header.prefill_blocks + atomicInc(&header.claimed, header.prefill_pieces - 1);
  }

  static QUIRE_DEVICE void take(Piece& piece, const AttentionParams& params, unsigned number) {
    const Layer& layer = params.layer;
    const Tiling& tiling = layer.prefill();
    const Schedule schedule(params);
    const Header& header = *schedule.header;
    if (number >= header.prefill_pieces) {
      piece = {};
      return;
    }
    const int first = header.jobs[kDecode];
    const int place = first + find_job(schedule.jobs + first, header.jobs[kPrefill], &Job::start,
                                       int64_t(number));
    const Job& job = schedule.jobs[place];
    piece.place = place;
    make_unit<Variant::kMayGroup>(piece, params, tiling, job, unit_of(layer, job, number));
    hold_loads();
    narrow(piece, layer, schedule.jobs[piece.place], number);
  }

  // A job's pieces are numbered from its last unit back.
  static QUIRE_DEVICE unsigned unit_of(const Layer& layer, const Job& job, unsigned number) {
    const unsigned units = unit_count(layer, layer.prefill(), job);
    return units - 1 - (number - unsigned(job.start)) / job.splits;
  }

  // From a whole unit to the piece of this number.
  static QUIRE_DEVICE void narrow(Piece& piece, const Layer& layer, const Job& job,
                                  unsigned number) {
    int split = 0;
    if (job.splits > 1) {
      split = (number - unsigned(job.start)) % job.splits;
      const Range slots = prefill_slots(layer, job, unit_of(layer, job, number));
      piece.to = {Destination::kSlot, slots.begin + split};
      piece.tiles = piece.chain =
          layer.invariant
              ? in_segment(layer.prefill(), piece.tiles, segments_of(layer, job).begin + split)
              : part_of(piece.tiles, split, job.splits);
    }
    if (job.rows.grouped()) piece.to = {Destination::kPool, job.target + split};
  }
};

}  // namespace quire
