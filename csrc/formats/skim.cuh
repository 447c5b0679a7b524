// The skim cache; docs/internals/layouts.md gives its layout. It holds the anchored cache's
// numbers, with the keys' codes in planes of 2, 1, 1 and 2 bits. The first two planes lie apart
// from the others, and are all that an estimate reads.
#pragma once

#include "formats/anchored.cuh"

namespace quire {

struct Skim : Anchored {
  static constexpr const char* kName = "skim";
  static constexpr bool kSkims = true;

  // One block of a strip's keys, as a page and shared memory both hold it. Four lanes share a key.
  // A lane's code n is bit n of a narrow plane. In a wide one it is field n / 2 of half n % 2, so
  // that one mask takes a pair.
  struct alignas(16) Coarse {
    uint32_t factors[kStripKeys];
    uint32_t top[kStripKeys][4];
    uint16_t third[kStripKeys][4];
  };
  struct alignas(16) Fine {
    uint16_t fourth[kStripKeys][4];
    uint32_t low[kStripKeys][4];
  };

  // The three high bits of a lane's 16 codes, each at the top of a byte.
  struct CoarseCodes {
    static constexpr int kLevel = 4;  // What one level counts for there.
    static constexpr int kZero =
        kLevel * (kZeroCode - 3.5f);  // The low bits are taken to be halfway.

    uint32_t words[4];

    // Shifts to the left where it can: those go to the multiplier, and the logic unit is the busy
    // one.
    QUIRE_DEVICE CoarseCodes(uint32_t top, uint32_t third) {
      const uint32_t nibbles[] = {ptx::select_bits(0xCCCCCCCC, top << 2, by_pairs(third) << 1),
                                  ptx::select_bits(0xCCCCCCCC, top, by_pairs(third) >> 1)};
      QUIRE_UNROLL
      for (int word = 0; word < 4; ++word)
        words[word] = nibbles[word % 2] << (word < 2 ? 4 : 0) & 0xE0E0E0E0;
    }

    // Which code a byte has.
    static QUIRE_DEVICE constexpr int code_in(int word, int byte) {
      return 2 * (byte % 2 * 4 + word) + byte / 2;
    }
  };

  struct Codes {
    uint32_t top, third, fourth, low;

    // Once the planes are turned so that a code's bits lie side by side, two selections serve two
    // pairs.
    template <uint32_t kHighByte>
    QUIRE_DEVICE uint2 of(int quarter) const {
      const uint32_t middle =
          ptx::select_bits(0xAAAAAAAA, ptx::permute(third << 1, third, 0x5410), by_pairs(fourth));
      const auto pair = [&](int p) {
        const auto fields = [&](int later) { return 0x03030303u << 2 * ((p + later) % 4); };
        const uint32_t four = ptx::select_bits(fields(1), ptx::rotate_left(middle, 2), low);
        const uint32_t six = ptx::select_bits(fields(2), ptx::rotate_left(top, 4), four);
        return ptx::rotate_left(six, -2 * p) & 0x003F003F | kHighByte * 0x01000100;
      };
      return {pair(2 * quarter), pair(2 * quarter + 1)};
    }
  };

  template <int kBlocks>
  struct CoarseStrip {
    Coarse coarse[kBlocks];

    template <class Source>
    QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
      copy_blocks(coarse, source.data, source, lane);
    }

    QUIRE_DEVICE uint32_t factors(int row, int block) { return coarse[block].factors[row]; }

    QUIRE_DEVICE CoarseCodes coarse_codes(int row, int block, int part) {
      return {coarse[block].top[row][part], coarse[block].third[row][part]};
    }
  };

  template <int kBlocks>
  struct KeyStrip : CoarseStrip<kBlocks> {
    Fine fine[kBlocks];

    template <class Source>
    QUIRE_DEVICE void fetch(const Source& source, unsigned lane) {
      CoarseStrip<kBlocks>::fetch(source, lane);
      copy_blocks(fine, source.extras, source, lane);
    }

    QUIRE_DEVICE Codes codes(int row, int block, int part) {
      const Coarse& high = this->coarse[block];
      return {high.top[row][part], high.third[row][part], fine[block].fourth[row][part],
              fine[block].low[row][part]};
    }

    QUIRE_DEVICE void load(Codes (&rows)[2], int block, int lane) {
      rows[0] = codes(lane / 4, block, lane % 4), rows[1] = codes(lane / 4 + 8, block, lane % 4);
    }
  };

  static QUIRE_DEVICE const View& key_extras(const Cache& cache) { return cache.k_fine; }

  static QUIRE_DEVICE void store_key(const Cache& cache, Place at, int block,
                                     const uint32_t (&codes)[16], uint32_t factors) {
    const int row = at.token % kStripKeys, part = lane_id() % 4;
    Coarse& coarse =
        reinterpret_cast<Coarse*>(cache.k.row(at.page, at.token - row, at.head))[block];
    Fine& fine = reinterpret_cast<Fine*>(cache.k_fine.row(at.page, at.token - row, at.head))[block];
    Codes planes = {};
    QUIRE_UNROLL
    for (int n = 0; n < 16; ++n) {
      const int field = n % 2 * 16 + n / 2 * 2;
      planes.top |= codes[n] >> 4 << field, planes.low |= (codes[n] & 3) << field;
      planes.third |= (codes[n] >> 3 & 1) << n, planes.fourth |= (codes[n] >> 2 & 1) << n;
    }
    coarse.top[row][part] = planes.top, coarse.third[row][part] = planes.third;
    fine.fourth[row][part] = planes.fourth, fine.low[row][part] = planes.low;
    if (part == 0) coarse.factors[row] = factors;
  }

 private:
  // A narrow plane's bits, at the bottom of their fields in a wide one.
  static QUIRE_DEVICE uint32_t by_pairs(uint32_t plane) {
    return ptx::permute(plane, plane >> 1, 0x5410);
  }

  // A strip's dead keys come with its live ones. They may hold anything, since their scores are
  // masked.
  template <class Block, int kBlocks, class Source>
  static QUIRE_DEVICE void copy_blocks(Block (&to)[kBlocks], const char* from, const Source& source,
                                       unsigned lane) {
    constexpr unsigned kChunks = sizeof(Block) / 16;
    QUIRE_UNROLL
    for (unsigned first = 0; first < kBlocks * kChunks; first += 32) {
      const unsigned at = first + lane;
      if (at >= kBlocks * kChunks) continue;
      ptx::copy_async<16>(reinterpret_cast<uint4*>(to) + at, from + 16 * at,
                          source.any_live(kStripKeys, at / kChunks * kKeyBlock));
    }
  }
};

}  // namespace quire
