// The shape of a latent block. Four warps make a warpgroup, and each has a slice of the value
// columns: its part of the queries and of the sums then fits its registers, and no other warp has a
// copy.
#pragma once

#include "cache/strip.cuh"
#include "formats/fp8.cuh"
#include "ptx/block.cuh"

namespace quire::portable {

constexpr int kSlices = 4, kSliceColumns = 128, kRotaryColumns = 64;

// The rows of 16 keys, as they are stored.
template <class Format>
struct LatentStrip {
  static constexpr bool kScaled = std::is_same_v<Format, DsMla>;
  using Rotary = std::conditional_t<kScaled, Native, Format>;
  static constexpr int kRowBytes =
      stored_bytes<Format>(kSlices * kSliceColumns) + stored_bytes<Rotary>(kRotaryColumns);

  Strip<Format, kSliceColumns> slices[kSlices];
  Strip<Rotary, kRotaryColumns> rotary;
  float scales[kStripKeys][kSlices];  // If kScaled.
  uint8_t absent[kStripKeys];         // Of a sparse layer: whether the list has no key here.
  uint8_t padding[112];               // The next strip starts in bank 0 too.
};

template <class Variant, class Format>
struct LatentPolicy {
  // A warp has registers for 24 rows. More take a second warpgroup, which shares the keys.
  static constexpr int kWarpgroups = Variant::kRows <= 24 ? 1 : 2;
  static constexpr int kQueryTiles = Variant::kRows / kWarpgroups / 8;
  static constexpr int kThreads = 32 * kSlices * kWarpgroups;

  // A stage is about 18 KiB, if the sums leave registers for a second strip's scores.
  static constexpr int kStrips = kQueryTiles < 3 ? Format::kPairs : 1, kKeys = kStrips * kStripKeys;
  using Stage = LatentStrip<Format>[kStrips];

  // What each slice adds to a warpgroup's scores, and then what the rotary columns add.
  using Addends = float4[kSlices + 1][kStrips][kQueryTiles][32];

  static constexpr int kStages = least<int>(
      4 * Format::kPairs / kStrips,
      (ptx::kPortableSharedBytes - 1024 - kWarpgroups * sizeof(Addends)) / sizeof(Stage));
};

}  // namespace quire::portable
