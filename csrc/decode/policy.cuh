// The shape of a decode block: its warps, and the ring of stages that each of them fills.
#pragma once

#include "cache/anchored_strip.cuh"
#include "ptx/barrier.cuh"

namespace quire::portable {

// The K strip and the V strip of the same keys.
template <class Format, int kColumns>
struct StripPair {
  static constexpr int kChunks = Strip<Format, kColumns>::kChunks;

  // L2 serves only so many requests a cycle, however small. Rows of half a line are therefore
  // joined: in vLLM's layout, a key and its value then make one request.
  static constexpr bool kJoined = kChunks == 4 && !Format::kBlockScaled;
  using Side = Strip<Format, kJoined ? 2 * kColumns : kColumns>;

  Side sides[kJoined ? 1 : 2];

  QUIRE_DEVICE Side& side(bool values) { return sides[values]; }

  QUIRE_DEVICE uint4* chunk(bool values, unsigned row, unsigned at) {
    return kJoined ? sides[0].chunk(row, values * kChunks | at) : sides[values].chunk(row, at);
  }

  template <class Source>
  QUIRE_DEVICE void fetch(const Source& k, const Source& v, unsigned lane) {
    if constexpr (kJoined) {
      const bool values = lane / kChunks % 2;
      Source source = k;
      if (values) source = v;
      copy_strip<Format, kColumns, 16>(source, lane / 8 * kChunks + lane % kChunks,
                                       [&](int row, int at) { return chunk(values, row, at); });
    } else {
      sides[0].fetch(k, lane);
      sides[1].fetch(v, lane);
    }
  }
};

// Anchored keys are a strip of another kind, so only the values are a `Side`.
template <class Format, int kColumns>
  requires kAnchored<Format>
struct StripPair<Format, kColumns> {
  using Side = Strip<Format, kColumns>;
  static constexpr int kChunks = Side::kChunks;
  static constexpr bool kJoined = false;

  AnchoredStrip<Format, kColumns> keys;
  Side values;

  QUIRE_DEVICE Side& side(bool) { return values; }
  QUIRE_DEVICE uint4* chunk(bool, unsigned row, unsigned at) { return values.chunk(row, at); }

  template <class Source>
  QUIRE_DEVICE void fetch(const Source& k, const Source& v, unsigned lane) {
    keys.stored.fetch(k, lane);
    values.fetch(v, lane);
  }
};

template <class Variant, class Format>
struct DecodePolicy {
  static constexpr int kColumns = Variant::kHeadSize;
  using Pair = StripPair<Format, kColumns>;
  using Source = KeySource<kChosenKeys<Variant, Format>>;

  // TMA wants rows of whole lines, and cannot copy a row's few bytes of block scales.
  static constexpr bool kBoxed = Pair::Side::kChunks % 8 == 0 && !Format::kBlockScaled;

  // A stage is about 8 KiB, if the sums leave registers for a second strip's scores.
  static constexpr bool kCrowded = Variant::kQGroup * kColumns >= 128 * 32;
  // Chosen strips are each looked up alone, which twice the warps hide better than two strips do.
  static constexpr bool kScattered = Source::kMaySkim && kColumns == 128 && Variant::kQGroup == 8;
  static constexpr int kStrips = sizeof(Pair) <= 5120 && !kCrowded && !kScattered ? 2 : 1;
  static constexpr int kWarpKeys = kStrips * kStripKeys;
  // Those that are sure to share a page.
  static constexpr int kPageStrips =
      Source::kMaySkim ? 1 : least(kStrips, Variant::kPageSize / kStripKeys);

  // Once read, a stage carries eight rows of the warp's sums to the other warps.
  union alignas(kBoxed ? 1024 : 16) Stage {
    Pair pairs[kStrips];
    float sums[8][kColumns];
  };

  // Beside the sums and softmax of 32 long rows, their queries would spill. Anchored scores take
  // registers of their own.
  static constexpr bool kSharedQueries = kCrowded && (kAnchored<Format> || Variant::kQGroup == 32);

  // More bytes in flight than fill the bus only lengthen every other read. Small stages take the
  // most instructions a byte, and more warps help to issue them, where registers allow.
  static constexpr bool kSmall = sizeof(Stage) < 6144;
  static constexpr bool kLean = kSmall && Variant::kQGroup == 8;
  static constexpr int kLeanWarps = kAnchored<Format> ? 8 : 6;
  static constexpr int kWarps =
      kLean ? kLeanWarps : least<int>(4, (kSharedQueries ? 44 : 48) * 1024 / sizeof(Stage));

  // An anchored stage takes so long to unpack that the bus idles unless two more are in flight.
  static constexpr bool kSlowToUnpack =
      kAnchored<Format> && Variant::kQGroup == 8 && sizeof(Stage) <= 8192;
  static constexpr int kStages = (kSmall || kSlowToUnpack) && !kScattered ? 3 : 2;
  static constexpr int kKeys = kWarps * kWarpKeys;

  // The stream is at most kStages pieces ahead of the arithmetic.
  static constexpr int kPieces = 4;
  static_assert(kPieces > kStages);

  // What a warp keeps beside its stages.
  struct WarpState {
    Run run;
    Piece pieces[kPieces];
    ptx::Barrier landed[kStages];  // For TMA.
    float2 totals[8];              // The maximum and the sum of each row of `Stage::sums`.
  };
};

}  // namespace quire::portable
