// Brings a K or V tile of any format into shared memory as 16-bit values, with cp.async.
// Several warps take its strips in turn.
#pragma once

#include "cache/anchored_strip.cuh"

namespace quire {

// The pages of one warp's strips of a tile.
template <class Source, bool kPaged, int kKeys, int kWarps>
struct StripPages {
  static constexpr int kTurns = ceil_div(kKeys / kStripKeys, kWarps);

  PageLookup<kPaged> pages[kTurns];
  int keys[Source::kMaySkim ? kTurns : 1];  // The first of each strip, or of a span's tile.

  QUIRE_DEVICE StripPages(const AttentionParams& params, const Piece& piece, int tile, int warp)
      : keys{tile * kKeys} {
    each_strip(warp, [&](int turn, int strip) {
      if constexpr (Source::kMaySkim)
        keys[turn] = Source::strip(piece, tile * kKeys + strip * kStripKeys).first;
      pages[turn] = PageLookup<kPaged>(params, piece, first_key(turn, strip),
                                       tile < piece.tiles.end ? kStripKeys : 0);
    });
  }

  QUIRE_DEVICE int first_key(int turn, int strip) const {
    return Source::kMaySkim ? keys[turn] : keys[0] + strip * kStripKeys;
  }

  // Whether every key is live, in a page of the cache. This has no branch, so the compiler spreads
  // it among the products before it.
  QUIRE_DEVICE bool whole(const Piece& piece, int warp) const {
    bool all = true;
    each_strip(warp, [&](int turn, int strip) {
      const int first = first_key(turn, strip);
      all &= (first >= piece.keys.live.begin) & (first + kStripKeys <= piece.keys.live.end) &
             (unsigned(pages[turn].id) < piece.keys.page_limit);
    });
    return all;
  }

  template <class Visit>
  static QUIRE_DEVICE void each_strip(int warp, Visit visit) {
    QUIRE_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int strip = turn * kWarps + warp;
      if (kKeys % (kStripKeys * kWarps) == 0 || strip < kKeys / kStripKeys) visit(turn, strip);
    }
  }
};

// A prefill block sums at most this many value columns; longer rows are cut into parts.
constexpr int kMaxColumns = 256;

enum class Operand { kKeys, kValues };

// Quantised strips wait here between `fetch` and `land`. Native ones go straight to the tile.
template <class T, class Format, bool kPaged, int kKeys, int kDepth, int kWarps, Operand kOperand,
          class Source = SpanSource>
struct TileCopy {
  static constexpr int kColumns = kOperand == Operand::kKeys ? kDepth : least(kDepth, kMaxColumns);
  using Pages = StripPages<Source, kPaged, kKeys, kWarps>;
  using Target = Tile<kKeys, kColumns>;
  static constexpr int kStrips = kKeys / kStripKeys;

  using Stored = std::conditional_t<kOperand == Operand::kKeys, KeyStrip<Format, kColumns>,
                                    Strip<Format, kColumns>>;
  std::conditional_t<kQuantised<Format>, Stored, char> staged[kStrips];

  // `tile` is used only if the format is native.
  QUIRE_DEVICE void fetch(const AttentionParams& params, const Piece& piece, const Pages& pages,
                          int warp, Target* tile = nullptr) {
    const int length = live_length(piece);
    Pages::each_strip(warp, [&](int turn, int strip) {
      const StripSources<Format> both(params, piece, pages.pages[turn],
                                      pages.first_key(turn, strip), length);
      both.template read<kStripKeys, kDepth>([&](const auto& k, const auto& v) {
        const auto& source = kOperand == Operand::kKeys ? k : v;
        if constexpr (kQuantised<Format>) {
          staged[strip].fetch(source, fresh_lane_id());
        } else {
          copy_rows(source, *tile, strip);
        }
      });
    });
  }

  // The same for a native format, if the pages are `whole` and the tile is as wide as a head.
  static QUIRE_DEVICE void fetch_whole(const AttentionParams& params, const Piece& piece,
                                       const Pages& pages, int warp, Target& tile) {
    const View& view = kOperand == Operand::kKeys ? params.cache.k : params.cache.v;
    const int first_column = kColumns < kDepth ? piece.first_column : 0;
    Pages::each_strip(warp, [&](int turn, int strip) {
      const auto [id, token] = pages.pages[turn];
      const char* row = view.row(id, token, piece.kv_head) + stored_bytes<Format>(first_column);
      copy_rows(StripSource<true>{.data = row, .stride = unsigned(view.token_stride)}, tile, strip);
    });
  }

  // Completes the warp's strips of the tile. Every lane has waited for its copies.
  template <class Wide>
  QUIRE_DEVICE void land(Wide& tile, int warp) {
    if constexpr (kQuantised<Format>) {
      __syncwarp();
      Pages::each_strip(warp, [&](int, int strip) {
        staged[strip].template expand<T>(tile, strip * kStripKeys);
      });
      __syncwarp();
    }
  }

 private:
  // The swizzle repeats after eight rows and chunks. Spelled out, most addresses are constants.
  template <class From>
  static QUIRE_DEVICE void copy_rows(const From& source, Target& tile, int strip) {
    const int lane = kPaged ? lane_id() : fresh_lane_id();  // Without pages, registers are short.
    copy_strip<Format, kColumns>(source, lane, [&](unsigned row, unsigned chunk) {
      return tile.chunk(row % 8, chunk % 8) +
             8 * (chunk / 8 * kKeys + row / 8 * 8 + strip * kStripKeys);
    });
  }
};

}  // namespace quire
