// Where a block gets its pieces, and when it may touch the step's tensors.
#pragma once

#include <type_traits>

#include "base/warp.cuh"
#include "ptx/block.cuh"
#include "schedule/piece.cuh"

namespace quire {

// Hands out prefill's pieces to the blocks as they ask, each job's longest first.
template <class Variant, bool kPaired = false, bool kMaySkim = false>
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
    if (int(blockIdx.x >> kPaired) < __shfl_sync(~0u, blocks, 0)) {
      ptx::forget_stale_reads();
      if (schedule_fits(params, header)) return true;
    }
    if (blockIdx.x == 0) ptx::release_successor(), ptx::await_predecessor();
    return false;
  }

  // A thread calls one of these two before it touches a tensor, and some thread calls the second.
  static QUIRE_DEVICE void await_inputs() { ptx::await_predecessor(); }
  static QUIRE_DEVICE void begin() { ptx::await_and_release(); }
  static QUIRE_DEVICE void end() {}

  // For one thread of a block. `last` is the block's previous piece, which may be `piece`, or null.
  static QUIRE_DEVICE void next(Piece& piece, const AttentionParams& params, const Piece* last) {
    const Tiling& tiling = params.layer.prefill();
    const bool goes_on = last && last->tiles.end < last->chain.end;
    if (goes_on) {
      copy_by_words(piece, *last);
    } else {
      take(piece, params, last ? claim(params, *last) : blockIdx.x >> kPaired);
    }
    if (params.layer.invariant && piece.exists()) {
      const int tile = goes_on ? piece.tiles.end : piece.chain.begin;
      piece.tiles = in_segment(tiling, piece.chain, tile / segment_tiles(tiling));
    }
  }

 private:
  // The halves of a pair must agree without a word, so they take their turn in each round of
  // pieces, with every other round backwards.
  static QUIRE_DEVICE unsigned claim(const AttentionParams& params, const Piece& last) {
    Header& header = *Schedule(params).header;
    const unsigned blocks = header.prefill_blocks;
    if constexpr (kPaired) return last.number + 2 * (blocks - last.number % blocks) - 1;
    return blocks + atomicInc(&header.claimed, header.prefill_pieces - 1);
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
    if constexpr (kPaired) piece.number = number;
    fill_keys<Variant::kMayGroup>(piece, params, job);
    hold_loads();
    fill_rows<Variant::kMayGroup, kMaySkim>(piece, params, tiling, job,
                                            unit_of(layer, job, number));
    hold_loads();
    const int planned = piece.tiles.end;
    narrow(piece, layer, schedule.jobs[piece.place], number);
    if (kMaySkim && job.skimmed) {
      await_inputs();
      follow_choice(piece, params, kPrefill, job, unit_of(layer, job, number), planned);
    }
  }

  // A job's pieces are numbered from its last unit back.
  static QUIRE_DEVICE unsigned unit_of(const Layer& layer, const Job& job, unsigned number) {
    const unsigned units = unit_count<kMaySkim>(layer, layer.prefill(), job);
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

// How a kernel starts and ends that one of Quire's own follows. That one may start at once.
class EarlyStart {
 public:
  Header header;

  explicit QUIRE_DEVICE EarlyStart(const AttentionParams& params) {
    ptx::release_successor();
    ptx::forget_stale_reads();
    header = *Schedule(params).header;
  }

  QUIRE_DEVICE bool fits(const AttentionParams& params) const {
    return schedule_fits(params, header);
  }

  static QUIRE_DEVICE void end() {
    if (blockIdx.x == 0) ptx::await_predecessor();
  }
};

// Prefill, if it has work, was launched just before decode. It has waited for the inputs and writes
// other rows, so decode runs beside it, and waits only at its `end`, to pass prefill's on to the
// merge.
struct DecodeStart : EarlyStart {
  explicit QUIRE_DEVICE DecodeStart(const AttentionParams& params) : EarlyStart(params) {}

  static QUIRE_DEVICE const Run& run(const AttentionParams& params) {
    return Schedule(params).runs[blockIdx.x];
  }
  QUIRE_DEVICE bool beside_prefill() const { return header.prefill_blocks > 0; }
};

// Hands a decode block the pieces of its run. It lies in shared memory.
class DecodeQueue {
 public:
  template <class SetUp>
  QUIRE_DEVICE bool enter(const AttentionParams& params, SetUp set_up) {
    const DecodeStart start(params);
    if (threadIdx.x < 32) copy_by_lanes(rest_, start.run(params));
    if (threadIdx.x == 0) beside_prefill_ = start.beside_prefill();
    set_up();
    if (start.fits(params)) return true;
    end();
    return false;
  }

  QUIRE_DEVICE void await_inputs() const {
    if (!beside_prefill_) ptx::await_predecessor();
  }
  QUIRE_DEVICE void begin() const { await_inputs(); }
  static QUIRE_DEVICE void end() { DecodeStart::end(); }

  QUIRE_DEVICE void next(Piece& piece, const AttentionParams& params, const Piece*) {
    take_piece(piece, params, rest_);
  }

 private:
  Run rest_;
  bool beside_prefill_;
};

// The whole block enters it, and meets before it takes the first piece.
template <class Variant, bool kPaired = false>
using Queue =
    std::conditional_t<Variant::kPhase == kPrefill, PrefillQueue<Variant, kPaired>, DecodeQueue>;

// For a block whose warps all have one role: calls `use()` with each of its pieces in `piece`.
template <class Queue, class Use>
QUIRE_DEVICE void each_piece(Queue&& queue, const AttentionParams& params, Piece& piece, Use use) {
  if (!queue.enter(params, [] {})) return;
  for (const Piece* last = nullptr;; last = &piece) {
    __syncthreads();
    if (threadIdx.x == 0) queue.next(piece, params, last);
    __syncthreads();
    if (!last) queue.begin();
    if (!piece.exists()) return queue.end();
    use();
  }
}

}  // namespace quire
