// The shape of a split-D block: what its roles hold, and the shared memory through which they meet.
#pragma once

#include "latent/policy.cuh"
#include "prefill/hopper/boxes.cuh"
#include "prefill/hopper/ring.cuh"
#include "ptx/pair.cuh"
#include "schedule/cost.cuh"
#include "schedule/queue.cuh"
#include "split_d/weights.cuh"

namespace quire::hopper {

// A tile arrives and leaves in parts, so that products start on the first while the rest load.
constexpr int kPartColumns = 128;

template <class Variant_, class T_, class Format_>
struct SplitDConfig {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  static constexpr bool kLatent = Variant::kLatent;
  static constexpr bool kBoxed = !Variant::kSparse;  // Whether TMA loads.
  static constexpr bool kScaled = std::is_same_v<Format, DsMla>;
  static constexpr float kGain = 1;

  // Whether queries take the short side of the products. Only then can keys be dequantised in
  // registers.
  static constexpr bool kAcross = Variant::kRows < 64;
  static_assert(kAcross || !kQuantised<Format>);

  // With K and V apart, 64 rows multiply faster than L2 brings their keys. So two blocks take the
  // halves of a tile of 128, and each loads half of its keys for both.
  static constexpr bool kPaired = !kLatent && !kAcross;
  static_assert(!kPaired || Variant::kPhase == kPrefill);
  static constexpr int kRows = Variant::kRows << kPaired, kKeys = 64, kColumns = 512;

  // A key's row in a tile is its latent part and its rotary part, or else K and V. Scores take its
  // first kDepth columns, and sums the first or the last 512.
  static constexpr int kWidth = kColumns + (kLatent ? portable::kRotaryColumns : kColumns);
  static constexpr int kDepth = kLatent ? kWidth : kColumns, kFirstValue = kLatent ? 0 : kColumns;
  static constexpr int kParts = ceil_div(kWidth, kPartColumns),
                       kSideParts = kColumns / kPartColumns;
  static constexpr int kStages = kQuantised<Format> ? 3 : kLatent ? 2 : 1;

  // A box that is partly live is read whole, which would show in the time of short decodes.
  static constexpr int kMostBoxKeys = kLatent ? kStripKeys : kKeys;

  // Dequantising keeps the score consumer too busy to wait for each part.
  static constexpr bool kArrivesWhole = kBoxed && kQuantised<Format>;

  // The type of the products. FP8 dequantises to fp16 in under two instructions a pair, and to
  // bf16 in four. But a scale would take the weights out of its range.
  using Operand = std::conditional_t<kQuantised<Format> && !kScaled, Fp16, T>;

  // Rows lie as they are stored, in slabs of 128 bytes.
  static constexpr int kPartSlabs = stored_bytes<Format>(kPartColumns) / 128;
  using Rows = Tile<kKeys, 64 * (kSideParts * kPartSlabs + (kWidth - kColumns) / 64)>;
  using Rotary = typename portable::LatentStrip<Format>::Rotary;
  using Queries = Tile<Variant::kRows, kDepth>;

  static constexpr int kTileCycles =
      cost::split_d_tile(Variant::kRows, kKeys, kDepth + kColumns, kQuantised<Format>) << kPaired;

  // The warpgroups are a producer, a score consumer and two value consumers. A small tile leaves
  // registers for merge blocks to wait beside it. A large one shares out all that there are, by
  // role.
  static constexpr int kThreads = 512;
  static constexpr bool kLarge = !kAcross || (kQuantised<Format> && kRows > 16);
  static constexpr int kRegisters = kLarge ? 128 : kQuantised<Format> && !kBoxed ? 112 : 96;
  static constexpr int kProducerRegisters = 56, kValueRegisters = kAcross ? 144 : 176;
  static constexpr int kScoreRegisters = 512 - kProducerRegisters - 2 * kValueRegisters;

  // An fp8_ds_mla scale covers one part of a key. Its values times it would not fit bfloat16, so it
  // multiplies that part's scores and weights instead.
  static constexpr int kWeightSets = kScaled ? kSideParts : 1;

  static constexpr int kPieces = 4;
  using PieceRing = Ring<kPieces, Leaves::kEveryLane>;
  using PartRing = Ring<kStages, kQuantised<Format> ? Leaves::kEveryLane : Leaves::kOneLane>;

  struct Shared {
    Queries q;
    Rows rows[kStages];
    std::conditional_t<kAcross, AcrossBuffer<kRows, kWeightSets>, DownBuffer> buffer;
    float scales[kScaled ? kStages : 1][kWeightSets][kKeys];
    alignas(8) uint16_t absent[kStages][kKeys / kStripKeys];  // A bit for each gap in a list.
    float gains[Variant::kRows];                              // Of queries that were converted.
    Piece pieces[kPieces];
    Queue<Variant, kPaired> queue;

    PartRing parts[kParts];
    PieceRing piece_ring;
    ptx::Barrier landed[4];  // For each producer warp's parts, if they are to be cleaned.
    BufferBarrier::Barriers buffer_barriers;
  };
  static constexpr int kSharedBytes = sizeof(Shared);
  static_assert(kSharedBytes <= 227 * 1024);

  static QUIRE_DEVICE constexpr Range columns_of(int part) {
    return {part * kPartColumns, least((part + 1) * kPartColumns, kWidth)};
  }

  // Of a warp of the score consumer or a value consumer, with queries down the products.
  static QUIRE_DEVICE int first_row(int warp) {
    return kPaired * (blockIdx.x % 2) * 64 + warp % 4 * 16;
  }

  static QUIRE_DEVICE bool has_rows(const AttentionParams& params, const Piece& piece, int warp) {
    return first_row(warp) < piece.rows.tokens * params.layer.phases[Variant::kPhase].heads;
  }

  static QUIRE_DEVICE ptx::Barrier& full(Shared& shared, int part, typename PartRing::Cursor at) {
    return shared.parts[kArrivesWhole ? 0 : part].full[at.stage];
  }

  // Waits for a part. The producer does not wait for what it gathers from a list, so the fence
  // between those copies and wgmma is the reader's.
  static QUIRE_DEVICE void enter(PartRing& part, typename PartRing::Cursor at) {
    part.await_full(at);
    if constexpr (!kBoxed && !kQuantised<Format>) ptx::fence_async_proxy();
  }

  // Tells the producers that the warp has read a part.
  static QUIRE_DEVICE void leave(PartRing& part, typename PartRing::Cursor at) {
    if constexpr (kPaired) {
      if (lane_id() < 2) ptx::arrive_in(lane_id(), part.empty[at.stage]);
      __syncwarp();
    } else {
      part.leave(at);
    }
  }
};

}  // namespace quire::hopper
