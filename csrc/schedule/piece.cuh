// From the schedule to the rows, keys and destination of one piece, bounded by this call's tensors.
#pragma once

#include "base/report.cuh"
#include "ptx/arithmetic.cuh"
#include "schedule/skim.cuh"
#include "schedule/sums.cuh"

namespace quire {

struct Destination {
  enum Kind {
    kOutput,  // The piece is all there is to its rows.
    kSlot,    // It is one of a unit's pieces, and has slot `index`.
    kPool,    // Its rows are members', and it is their part `index`.
  } kind;
  int index;
};

struct Piece {
  Rows rows;
  int kv_head, first_head, heads;
  int first_column;
  bool read_once;  // No other unit has the same keys.

  Span keys;
  const int* pages;      // Its row of the block table, or a group's copy.
  const Chosen* chosen;  // In a kernel that skims: the list that it follows, or null.
  int chosen_count;
  Range tiles;  // Empty once a block's work is done.
  Range chain;  // The tiles of this piece, and of those before and after it that carry its sums.

  Destination to;
  int place;        // Prefill only: of its job in the schedule's list,
  unsigned number;  // and for a pair, its own in the queue.

  QUIRE_DEVICE bool exists() const { return tiles.size() > 0; }
};

// Row `row` of a piece's tile.
struct QueryRow {
  int down, head;
  bool exists;

  QueryRow() = default;

  QUIRE_DEVICE QueryRow(const Tiling& tiling, const Piece& piece, int row)
      : down(tiling.heads.quotient(row)) {
    const int across = row - down * tiling.heads;
    head = piece.first_head + across;
    exists = down < piece.rows.tokens && across < piece.heads;
  }
};

// A piece's `down`th token, which must exist. A member's row may lie past this call's q.
template <bool kMayGroup>
QUIRE_DEVICE Token token_of(const AttentionParams& params, const Piece& piece, int down) {
  if (kMayGroup && piece.rows.grouped()) {
    return Schedule(params).members[piece.rows.listed + down].token;
  }
  return later_token(params.layer, piece.rows.first, down);
}

// False for a schedule that was made for other kernels, or for more requests than the call has.
QUIRE_DEVICE bool schedule_fits(const AttentionParams& params, const Header& header) {
  if (header.signature == params.layer.signature && header.requests <= params.requests &&
      !(header.needed & ~params.launched)) [[likely]]
    return true;
  report(params.fault, FaultKind::kPlan, -1, -1, header.requests);
  return false;
}

// The plan saw only lengths. A request that outgrows this call's tensors is reported here.
QUIRE_DEVICE bool request_fits(const AttentionParams& params, const Job& job) {
  const int request = job.rows.first.request, block_size = params.layer.block_size;
  const int q_end = job.rows.first.row + job.rows.tokens,
            k_end = job.keys.origin + job.keys.live.end;
  const int64_t room =
      block_size ? int64_t(params.table.width) * block_size : params.cache.page_size;
  if (q_end <= params.tokens && k_end <= room) [[likely]]
    return true;
  const FaultKind kind = q_end > params.tokens ? FaultKind::kQueryOffset
                         : block_size          ? FaultKind::kKvLength
                                               : FaultKind::kKeyOffset;
  report(params.fault, kind, request, kind == FaultKind::kKvLength ? -1 : request + 1,
         kind == FaultKind::kQueryOffset ? q_end : k_end);
  return false;
}

// A piece is filled in place, in two steps, since a 32-register producer could not hold it. That of
// a request that does not fit keeps its tiles, but has no live key.
template <bool kMayGroup>
QUIRE_DEVICE void fill_keys(Piece& piece, const AttentionParams& params, const Job& job) {
  const bool grouped = kMayGroup && job.rows.grouped();
  const bool fits = grouped || request_fits(params, job);
  piece.keys = {fits ? job.keys.live : Range{0, 0}, job.keys.origin,
                least<unsigned>(job.keys.page_limit, params.cache.pages), false, job.keys.length};
  piece.pages =
      grouped ? Schedule(params).pages + job.keys.origin : params.table.row(job.rows.first.request);
}

template <bool kMayGroup, bool kMaySkim>
QUIRE_DEVICE void fill_rows(Piece& piece, const AttentionParams& params, const Tiling& tiling,
                            const Job& job, unsigned unit) {
  const Layer& layer = params.layer;
  const bool grouped = kMayGroup && job.rows.grouped();
  const UnitDigits digits = UnitDigits::of(layer, tiling, unit);
  const int group = layer.kv_heads.quotient(layer.heads), head = digits.head_tile * tiling.heads;
  piece.first_column = digits.part * tiling.columns;
  piece.kv_head = digits.kv_head;
  piece.first_head = digits.kv_head * group + head;
  piece.heads = least<int>(tiling.heads, group - head);
  piece.read_once =
      job.rows.tokens <= tiling.tokens && tiling.head_tiles * tiling.parts == 1 && !job.keys.reread;
  piece.tiles = piece.chain = key_tiles<kMaySkim>(layer, tiling, job, digits.token_tile);
  if constexpr (kMaySkim) piece.chosen = nullptr;

  const Range own = tile_tokens<kMaySkim>(tiling, job, digits.token_tile);
  const int down = own.begin;
  const Token first = later_token(layer, job.rows.first, grouped ? 0 : down);
  const int tokens = least(own.size(), job.rows.tokens - down);
  piece.rows = {first, grouped ? tokens : most(0, least(tokens, params.tokens - first.row)),
                grouped ? job.rows.listed + down : kNone};
  piece.to = {grouped || first.parts ? Destination::kPool : Destination::kOutput, 0};
}

// A whole unit.
template <bool kMayGroup, bool kMaySkim = false>
QUIRE_DEVICE void make_unit(Piece& piece, const AttentionParams& params, const Tiling& tiling,
                            const Job& job, unsigned unit) {
  fill_keys<kMayGroup>(piece, params, job);
  fill_rows<kMayGroup, kMaySkim>(piece, params, tiling, job, unit);
}

// The plan cut a skimmed unit as if it had `planned` tiles. The piece takes the same part of those
// that were chosen, or one that is wholly masked. The choice must have been awaited.
QUIRE_DEVICE void follow_choice(Piece& piece, const AttentionParams& params, Phase phase,
                                const Job& job, int unit, int planned) {
  if (piece.keys.live.end == 0) return;  // It does not fit the call, which may have made no choice.
  const int* list =
      reinterpret_cast<const int*>(params.sums) + SkimLayout(params.layer, phase, job).list(unit);
  piece.chosen = reinterpret_cast<const Chosen*>(list + SkimLayout::kListHeader);
  piece.chosen_count = *list;
  const int tiles =
      ceil_div(piece.chosen_count * skimmed_strip_keys(phase), params.layer.phases[phase].keys);
  const float ratio = tiles * ptx::reciprocal(planned);
  const auto scaled = [&](int tile) {
    return tile == planned ? tiles : least(tiles, int(tile * ratio));
  };
  const Range own = {scaled(piece.tiles.begin), scaled(piece.tiles.end)};
  piece.tiles = piece.chain = own.size() > 0 ? own : Range{tiles, tiles + 1};
}

// Takes the first piece off what is left of a decode block's run.
template <bool kMaySkim = false>
QUIRE_DEVICE void take_piece(Piece& piece, const AttentionParams& params, Run& rest) {
  const Cut at = rest.begin, end = rest.end;
  if (at.same_tile(end)) {
    piece.tiles = {}, piece.keys = {}, piece.chosen = nullptr;
    return;
  }
  make_unit<false, kMaySkim>(piece, params, params.layer.decode(), rest.job, at.unit);
  const int planned = piece.tiles.end;
  const bool last = at.same_unit(end);
  if (last) piece.tiles.end = piece.tiles.begin + end.tile;
  piece.tiles.begin += at.tile;
  if (last || at.tile > 0) piece.to = {Destination::kSlot, rest.first_slot++};
  if (kMaySkim && rest.job.skimmed)
    follow_choice(piece, params, kDecode, rest.job, at.unit, planned);

  const bool more =
      at.unit + rest.teams < unit_count<false>(params.layer, params.layer.decode(), rest.job);
  const Cut next = last   ? end
                   : more ? Cut{at.place, at.unit + rest.teams, 0}
                          : Cut{at.place + 1, at.unit & (rest.teams - 1), 0};
  if (!more && !next.same_tile(end)) rest.job = Schedule(params).jobs[next.place];
  rest.begin = next;
}

}  // namespace quire
