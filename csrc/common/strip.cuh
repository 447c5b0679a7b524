// A strip is the K or V rows of 16 consecutive keys of one head: what a warp copies at a time.
// Pages are multiples of 16 keys, so a strip lies in one page.
#pragma once

#include "common/formats.cuh"
#include "common/pages.cuh"
#include "common/warp.cuh"
#include "ptx/copy.cuh"

namespace quire {

constexpr int kStripKeys = 16;

// A 16-bit tile as tensor cores and TMA want it: slabs 64 columns wide, whose 128-byte rows have
// their 16-byte chunks swizzled by the row number.
template <int Rows, int Columns>
struct alignas(1024) Tile {
  static constexpr int kRows = Rows, kSlabs = ceil_div(Columns, 64);

  uint4 slabs[kSlabs][Rows][8];

  QUIRE_DEVICE uint4* chunk(int row, int chunk) {
    return &slabs[chunk >> 3][row][(chunk ^ row) & 7];
  }
};

// Where a strip comes from. Rows and columns that are not live arrive as zeros: a weight of zero
// would not stop a stale NaN.
struct StripSource {
  const char *data, *scales;
  int stride, scale_stride;
  Range rows;
  int columns;
};

// The strips of K and V for the keys from `key` on. `lookup` was made for key `key - skip`.
template <class Format>
struct StripSources {
  const AttentionParams& params;
  int page = 0, token = 0, head = 0, first_column = 0;
  Range rows = {0, 0};

  template <bool kPaged>
  QUIRE_DEVICE StripSources(const AttentionParams& params, const Piece& piece,
                            const PageLookup<kPaged>& lookup, int key, int skip = 0)
      : params(params) {
    if (!lookup.checked(params, piece, key)) return;
    page = lookup.id;
    token = lookup.token + skip;
    head = piece.kv_head;
    first_column = piece.first_column;
    rows = {piece.live.begin - key, piece.live.end - key};
  }

  QUIRE_DEVICE StripSource k() const {
    return of(params.cache.k, params.cache.k_scales, 0, params.layer.head_size);
  }
  QUIRE_DEVICE StripSource v() const {
    return of(params.cache.v, params.cache.v_scales, first_column, params.layer.head_size_v);
  }

 private:
  QUIRE_DEVICE StripSource of(const View& data, const View& scales, int column, int size) const {
    return {data.row(page, token, head) + stored_bytes<Format>(column),
            Format::kBlockScaled ? scales.row(page, token, head) + column / 16 : nullptr,
            int(data.token_stride),
            int(scales.token_stride),
            rows,
            size - column};
  }
};

// Starts copying a strip's values to `target(row, chunk)`. Up to eight lanes read a row together.
template <class Format, int kColumns, class Target>
QUIRE_DEVICE void copy_strip(const StripSource& source, int lane, Target target) {
  constexpr int kChunks = stored_bytes<Format>(kColumns) / 16;
  constexpr int kAcross = even_factor(kChunks, 8), kDown = 32 / kAcross;
  static_assert(kDown <= kStripKeys);
  const int live_chunks = stored_bytes<Format>(source.columns) >> 4;
  QUIRE_UNROLL
  for (int down = 0; down < kStripKeys; down += kDown) {
    const int row = down + lane / kAcross;
    const char* from = source.data + int64_t(row) * source.stride + lane % kAcross * 16;
    const bool live = row >= source.rows.begin && row < source.rows.end;
    QUIRE_UNROLL
    for (int across = 0; across < kChunks; across += kAcross) {
      const int chunk = across + lane % kAcross;
      ptx::copy_async<16>(target(row, chunk), from + across * 16, live && chunk < live_chunks);
    }
  }
}

// A strip in shared memory, in the cache's own format.
template <class Format, int kColumns>
struct Strip {
  static constexpr int kChunks = stored_bytes<Format>(kColumns) / 16;
  static constexpr int kScaleWords = Format::kBlockScaled ? kColumns / 64 : 0;
  static_assert(kChunks % 2 == 0, "chunks are read two at a time");

  uint4 memory[kStripKeys * kChunks + kScaleWords * kStripKeys / 4];

  // Swizzled so that a chunk of eight consecutive rows covers all banks.
  QUIRE_DEVICE uint4* chunk(unsigned row, unsigned chunk) {
    constexpr unsigned kSpan = even_factor(kChunks, 8);
    const unsigned low = chunk % kSpan ^ row / (8 / kSpan) % kSpan;
    return memory + row * kChunks + chunk / kSpan * kSpan + low;
  }

  // The word that holds the two scales of a chunk, and of its neighbour.
  QUIRE_DEVICE uint32_t* scales(int row, int chunk) {
    return reinterpret_cast<uint32_t*>(memory + kStripKeys * kChunks) + chunk / 2 * kStripKeys +
           row;
  }

  QUIRE_DEVICE void fetch(const StripSource& source, int lane) {
    copy_strip<Format, kColumns>(source, lane, [this](int row, int at) { return chunk(row, at); });
    const int row = lane % kStripKeys;
    const bool live = row >= source.rows.begin && row < source.rows.end;
    QUIRE_UNROLL
    for (int pair = 0; pair < kScaleWords; pair += 2) {
      const int word = pair + lane / kStripKeys;
      if (word >= kScaleWords) continue;
      ptx::copy_async<4>(scales(row, 2 * word),
                         source.scales + int64_t(row) * source.scale_stride + 4 * word,
                         live && 64 * word < source.columns);
    }
  }

  // Converts the strip into 16 rows of a tile, once for all the queries of a prefill block.
  template <class T, class Target>
  QUIRE_DEVICE void expand(Target& tile, int first_row) {
    constexpr int kPairs = Format::kPairs;
    const int lane = fresh_lane_id(), row = lane % kStripKeys;
    QUIRE_UNROLL
    for (int pair = 0; pair < kChunks; pair += 2) {
      const int at = pair + lane / kStripKeys;
      const uint4 stored = *chunk(row, at);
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
          const uint32_t word = *scales(row, pair);
          const uint32_t scale = Format::template scales<T>(word, word, at % 2 * 2 + part / 2);
          QUIRE_UNROLL
          for (uint32_t& values : out) values = ptx::multiply<T>(values, scale);
        }
        *tile.chunk(first_row + row, at * kPairs + part) = {out[0], out[1], out[2], out[3]};
      }
    }
  }
};

}  // namespace quire
