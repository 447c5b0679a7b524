// The tile policies of Hopper prefill, and the shared memory that follows from one.
#pragma once

#include "cache/tile_copy.cuh"
#include "prefill/hopper/ring.cuh"
#include "schedule/cost.cuh"

namespace quire::hopper {

// Tiles of a power of two keys, so that a page of 32 or more is a few large TMA boxes.
template <int kDepth, int kColumns>
struct StandardPolicy {
  static constexpr int kKeys = kColumns <= 128 ? 128 : 64;
  static constexpr int kStages = kDepth <= 64 ? 3 : 2;

  static QUIRE_ANYWHERE int box_keys(const Layer& layer) {
    return layer.block_size ? even_factor(layer.block_size, kKeys) : kKeys;
  }
};

// Every box is one 16-token page, so a tile may be any multiple of 16: the widest that fits. A
// third stage, where there is room, covers the time that its many boxes take to issue.
template <int kDepth>
struct B16Policy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 192 ? 112 : 80;
  static constexpr int kStages = kDepth <= 128 ? 3 : 2;

  static QUIRE_ANYWHERE int box_keys(const Layer&) { return 16; }
};

// A quantised cache is not read by TMA, and its staging needs the room of a stage or of some keys.
template <int kDepth>
struct StagedPolicy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 256 ? 64 : 16;
  static constexpr int kStages = 2;
};

// A block sums up to `kWidest` value columns.
template <class Variant_, class T_, class Format_, int kWidest>
struct Config {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  static constexpr bool kStaged = kQuantised<Format>;
  static constexpr bool kPaired = false;
  static constexpr int kDepth = Variant::kHeadSize;
  static constexpr int kColumns = least(round_up(kDepth, 64), kWidest);
  using Policy = std::conditional_t<
      kStaged, StagedPolicy<kDepth>,
      std::conditional_t<Variant::kB16, B16Policy<kDepth>, StandardPolicy<kDepth, kColumns>>>;

  // At head size 64 a softmax takes longer than its two products, so three consumers take turns.
  static constexpr int kConsumers = kDepth == 64 && !kStaged ? 3 : 2;
  // Converting is slower than multiplying, so it gets two groups where the sums leave registers.
  static constexpr int kProducers = kStaged && kDepth <= 128 ? 2 : 1;
  static constexpr int kGroups = kProducers + kConsumers, kThreads = 128 * kGroups;
  static constexpr int kRows = 64 * kConsumers, kKeys = Policy::kKeys;

  static constexpr int kTileCycles = cost::hopper_tile(kRows, kKeys, kDepth + kColumns, kStaged);
  static constexpr float kGain = Format::template kGain<T>;

  static constexpr int kProducerRegisters = kConsumers == 3   ? 32
                                            : kProducers == 2 ? 56
                                            : kStaged         ? 72
                                                              : 40;
  static constexpr int kRegisters =
      512 / kGroups / 8 * 8 * kGroups;  // Of one thread of each group.
  static constexpr int kConsumerRegisters =
      (kRegisters - kProducers * kProducerRegisters) / kConsumers / 8 * 8;
  static_assert(kProducers * kProducerRegisters + kConsumers * kConsumerRegisters == kRegisters,
                "the roles share out exactly what the block starts with");

  // The type of the second product. FP8 widens to fp16 in one instruction a pair, and to bf16 in
  // four.
  using Weight = std::conditional_t<kStaged && !Format::kBlockScaled, Fp16, T>;

  using Key = KeyType<T, Format>;  // And that of the first.

  using KeyCopy =
      TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, 4 * kProducers, Operand::kKeys>;
  using ValueCopy = TileCopy<Weight, Format, Variant::kPaged, kKeys, round_up(kDepth, 64),
                             4 * kProducers, Operand::kValues>;

  // Queries that are not held in registers keep their tile busy until the end of a piece.
  static constexpr bool kHoldsQueries =
      kDepth <= 128 && kConsumers == 2 && (kDepth == 64 || kConsumerRegisters >= 232);
  static constexpr int kQueryStages = kDepth == 64 && !kHoldsQueries ? 2 : 1;
  static constexpr int kPieces = 4;  // Consumers hold two, and producers run ahead.

  using QueryTile = Tile<kRows, kDepth>;
  using QueryRing = Ring<kQueryStages, Leaves::kEveryLane>;
  using KvRing = Ring<Policy::kStages>;
  using PieceRing = Ring<kPieces, Leaves::kEveryLane>;

  // Whether tiles may come widened already; see widen.cuh. Value columns must be in one part.
  static constexpr bool kWidens = kStaged && kDepth <= kMaxColumns;
  struct WidenedTile {
    Tile<kKeys, kDepth> k;
    Tile<kKeys, kColumns> v;
  };
  static constexpr int kWidenedBytes = kWidens ? sizeof(WidenedTile) : 0;

  struct Shared {
    QueryTile q[kQueryStages];
    Tile<kKeys, kDepth> k[Policy::kStages];
    Tile<kKeys, kColumns> v[Policy::kStages];
    KeyCopy k_copy;
    ValueCopy v_copy;
    Piece pieces[kPieces];

    QueryRing q_ring;
    KvRing k_ring, v_ring;
    PieceRing piece_ring;
    ptx::Barrier claim_due;  // The K loader nears the end of its piece.
    ptx::Barrier v_landed;   // For a V tile that is to be cleaned before it is used.
  };
  static constexpr int kSharedBytes = sizeof(Shared);
  static_assert(kSharedBytes <= 227 * 1024);
};

}  // namespace quire::hopper
