// A strip is the K or V rows of 16 consecutive keys of one head: what a warp copies at a time.
// Pages are multiples of 16 keys, so a strip lies in one page.
#pragma once

#include "base/warp.cuh"
#include "cache/format.cuh"
#include "cache/pages.cuh"
#include "ptx/copy.cuh"

namespace quire {

constexpr int kStripKeys = 16;

// A 16-bit tile as tensor cores and TMA want it: slabs 64 columns wide, whose 128-byte rows have
// their 16-byte chunks swizzled by the row number.
template <int Rows, int Columns>
struct alignas(1024) Tile {
  static constexpr int kRows = Rows, kSlabs = ceil_div(Columns, 64);

  uint4 slabs[kSlabs][Rows][8];

  QUIRE_DEVICE uint4* chunk(unsigned row, unsigned chunk) {
    return &slabs[chunk >> 3][row][(chunk ^ row) & 7];
  }
};

// Where a strip comes from. Rows and columns that are not live arrive as zeros: a weight of zero
// would not stop a stale NaN.
template <bool kWhole>
struct StripSource {
  static constexpr bool kIsWhole = kWhole;

  const char *data, *extras, *anchor;  // The extras are block scales, in most formats.
  unsigned stride, extras_stride;
  Range rows;
  int columns;

  QUIRE_DEVICE bool live(int row, int column) const {
    return kWhole || (rows.holds(row, 1) && column < columns);
  }

  QUIRE_DEVICE bool any_live(int keys, int column) const {
    return kWhole || (rows.overlaps(0, keys) && column < columns);
  }

  // A later strip of the same page.
  QUIRE_DEVICE StripSource from(unsigned row) const {
    return {data + uint64_t(row) * stride,
            extras + uint64_t(row) * extras_stride,
            anchor,
            stride,
            extras_stride,
            {rows.begin - int(row), rows.end - int(row)},
            columns};
  }
};

// The strips of K and V for the keys from `key` on, for which `lookup` was made.
template <class Format>
class StripSources {
 public:
  template <bool kPaged>
  QUIRE_DEVICE StripSources(const AttentionParams& params, const Piece& piece,
                            const PageLookup<kPaged>& lookup, int key, int length)
      : params_(params), head_(piece.kv_head), first_column_(piece.first_column) {
    if (!lookup.checked(params, piece, key, length)) return;
    page_ = lookup.id;
    token_ = lookup.token;
    rows_ = {piece.keys.live.begin - key, piece.keys.live.end - key};
  }

  QUIRE_DEVICE bool whole(int keys, int columns) const {
    const Layer& layer = params_.layer;
    return rows_.holds(0, keys) && least(layer.head_size, layer.head_size_v) >= columns;
  }

  // Calls `use(k, v)`. Most strips are wholly live, and their copies then test nothing.
  template <int kKeys, int kColumns, class Use>
  QUIRE_DEVICE void read(Use use) const {
    if (whole(kKeys, kColumns)) [[likely]] {
      use(k<true>(), v<true>());
    } else {
      use(k<false>(), v<false>());
    }
  }

 private:
  template <bool kWhole>
  QUIRE_DEVICE StripSource<kWhole> k() const {
    return of<kWhole>(params_.cache.k, Format::key_extras(params_.cache), 0,
                      params_.layer.head_size);
  }

  template <bool kWhole>
  QUIRE_DEVICE StripSource<kWhole> v() const {
    return of<kWhole>(params_.cache.v, params_.cache.v_scales, first_column_,
                      params_.layer.head_size_v);
  }

  template <bool kWhole>
  QUIRE_DEVICE StripSource<kWhole> of(const View& data, const View& extras, unsigned column,
                                      int size) const {
    return {data.row(page_, token_, head_) + stored_bytes<Format>(column),
            Format::kBlockScaled ? extras.row(page_, token_, head_) + column / 16 : nullptr,
            kAnchored<Format> ? params_.cache.anchors.row(page_, 0, head_) : nullptr,
            unsigned(data.token_stride),
            unsigned(extras.token_stride),
            rows_,
            size - int(column)};
  }

  const AttentionParams& params_;
  int head_, first_column_, page_ = 0, token_ = 0;
  Range rows_ = {0, 0};
};

// Asks L2 for a K strip and its V strip, a row to each lane.
template <class Format>
QUIRE_DEVICE void prefetch_strips(const AttentionParams& params, int page, int token, int head) {
  const Cache& cache = params.cache;
  const bool keys = lane_id() < kStripKeys;
  token += lane_id() % kStripKeys;
  const char* row = (keys ? cache.k : cache.v).row(page, token, head);
  const int bytes = stored_bytes<Format>(keys ? params.layer.head_size : params.layer.head_size_v);
#pragma unroll 1
  for (int at = 0; at < bytes; at += 128) ptx::prefetch_line(row + at);
  if constexpr (Format::kBlockScaled) {
    ptx::prefetch_line((keys ? Format::key_extras(cache) : cache.v_scales).row(page, token, head));
  }
  if constexpr (kAnchored<Format>) {
    const int at = 64 * lane_id();
    if (at < params.layer.head_size) ptx::prefetch_line(cache.anchors.row(page, 0, head) + 2 * at);
  }
}

// Starts copying a strip's values to `target(row, chunk)`. Up to eight lanes read a row together.
template <class Format, int kColumns, int kLanes = 32, class Source, class Target>
QUIRE_DEVICE void copy_strip(const Source& source, unsigned lane, Target target) {
  constexpr int kChunks = stored_bytes<Format>(kColumns) / 16;
  constexpr int kAcross = even_factor(kChunks, 8), kDown = kLanes / kAcross;
  static_assert(kDown <= kStripKeys);
  const char* from = source.data + uint64_t(lane / kAcross) * source.stride + lane % kAcross * 16;
  QUIRE_UNROLL
  for (int down = 0; down < kStripKeys; down += kDown) {
    const int row = down + lane / kAcross;
    QUIRE_UNROLL
    for (int across = 0; across < kChunks; across += kAcross) {
      const int chunk = across + lane % kAcross;
      ptx::copy_async<16>(target(row, chunk), from + uint64_t(down) * source.stride + across * 16,
                          source.live(row, chunk * 8 * Format::kPairs));
    }
  }
}

// Starts copying a strip's scales to `target(row, word)`. A word is for 64 columns.
template <int kWords, class Source, class Target>
QUIRE_DEVICE void copy_scales(const Source& source, unsigned lane, Target target) {
  const unsigned row = lane % kStripKeys;
  QUIRE_UNROLL
  for (int pair = 0; pair < kWords; pair += 2) {
    const unsigned word = pair + lane / kStripKeys;
    if (int(word) >= kWords) continue;
    ptx::copy_async<4>(target(row, word),
                       source.extras + uint64_t(row) * source.extras_stride + 4 * word,
                       source.live(row, 64 * word));
  }
}

// A strip in shared memory, in the cache's own format.
template <class Format, int kColumns>
struct Strip {
  static constexpr int kChunks = stored_bytes<Format>(kColumns) / 16;
  static constexpr int kScaleWords = Format::kBlockScaled ? kColumns / 64 : 0;
  static_assert(kChunks % 2 == 0, "chunks are read two at a time");

  uint4 memory[kStripKeys * kChunks + kScaleWords * kStripKeys / 4];

  // Slabs as in a Tile, but narrower if need be. A chunk of eight consecutive rows covers all
  // banks.
  QUIRE_DEVICE uint4* chunk(unsigned row, unsigned chunk) {
    constexpr unsigned kSpan = even_factor(kChunks, 8);
    const unsigned low = chunk % kSpan ^ row / (8 / kSpan) % kSpan;
    return memory + (chunk / kSpan * kStripKeys + row) * kSpan + low;
  }

  // The word that holds the two scales of a chunk, and of its neighbour.
  QUIRE_DEVICE uint32_t* scales(int row, int chunk) {
    return reinterpret_cast<uint32_t*>(memory + kStripKeys * kChunks) + chunk / 2 * kStripKeys +
           row;
  }

  template <class Source>
  QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
    copy_strip<Format, kColumns>(source, lane, [this](int row, int at) { return chunk(row, at); });
    copy_scales<kScaleWords>(source, lane,
                             [this](unsigned row, unsigned word) { return scales(row, 2 * word); });
  }

  // Converts the strip into 16 rows of a tile, once for all the queries of a prefill block.
  template <class T, class Target>
  QUIRE_DEVICE void expand(Target& tile, int first_row) {
    constexpr int kPairs = Format::kPairs;
    const unsigned lane = fresh_lane_id(), row = lane % kStripKeys, half = lane / kStripKeys;
    uint4 ahead = *chunk(row, half);  // The compiler cannot lift a load above the stores itself.
    QUIRE_UNROLL
    for (unsigned pair = 0; pair < kChunks; pair += 2) {
      const unsigned at = pair | half;
      const uint4 stored = ahead;
      if (pair + 2 < kChunks) ahead = *chunk(row, pair + 2 | half);
      const uint32_t word = Format::kBlockScaled ? *scales(row, pair) : 0;
      const uint32_t words[] = {stored.x, stored.y, stored.z, stored.w};
      QUIRE_UNROLL
      for (int part = 0; part < kPairs; ++part) {
        uint32_t out[4];
        QUIRE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int n = 4 * part + i;
          out[i] = Format::template in_order<T>(words[n / kPairs], n % kPairs);
        }
        if constexpr (Format::kBlockScaled) {
          const uint32_t scale = Format::template scales<T>(word, word, at % 2 * 2 + part / 2);
          QUIRE_UNROLL
          for (uint32_t& values : out) values = ptx::multiply<T>(values, scale);
        }
        tile.chunk(row, at * kPairs | part)[8 * first_row] = {out[0], out[1], out[2], out[3]};
      }
    }
  }
};

}  // namespace quire
