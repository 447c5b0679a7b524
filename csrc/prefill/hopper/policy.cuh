// The tile policies of Hopper prefill, and the shared memory that follows from one.
#pragma once

#include "cache/tile_copy.cuh"
#include "prefill/hopper/boxes.cuh"
#include "prefill/hopper/ring.cuh"
#include "schedule/cost.cuh"
#include "schedule/queue.cuh"

namespace quire::hopper {

// A block's warpgroups, and the registers of a thread of each.
struct Roles {
  int producers, producer_registers, consumers, consumer_registers;
  bool hold_queries;  // Whether the consumers' registers have room for Q.
};

// Over a 16-bit cache. At head size 64 a softmax takes longer than its two products, so three
// consumers take turns.
constexpr Roles tma_roles(int depth) {
  return depth == 64 ? Roles{1, 32, 3, 160, false} : Roles{1, 40, 2, 232, depth <= 128};
}

// Tiles of a power of two keys, so that a page of 32 or more is a few large TMA boxes.
template <int kDepth, int kColumns>
struct StandardPolicy {
  static constexpr int kKeys = kColumns <= 128 ? 128 : 64;
  static constexpr int kStages = kDepth <= 64 ? 3 : 2;
  static constexpr Roles kRoles = tma_roles(kDepth);
};

// Every box is one 16-token page, so a tile may be any multiple of 16: the widest that fits. A
// third stage, where there is room, covers the time that its many boxes take to issue.
template <int kDepth>
struct B16Policy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 192 ? 112 : 80;
  static constexpr int kStages = kDepth <= 128 ? 3 : 2;
  static constexpr Roles kRoles = tma_roles(kDepth);
};

// A quantised cache is not read by TMA, and its staging needs the room of a stage or of some keys.
template <int kDepth>
struct StagedPolicy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 256 ? 64 : 16;
  static constexpr int kStages = 2;
  // Dequantising is slower than multiplying, so it gets two groups where the sums leave registers.
  static constexpr Roles kRoles =
      kDepth <= 128 ? Roles{2, 56, 2, 200, kDepth == 64} : Roles{1, 72, 2, 216, false};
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

  static constexpr Roles kRoles = Policy::kRoles;
  static constexpr int kProducers = kRoles.producers, kConsumers = kRoles.consumers;
  static constexpr int kGroups = kProducers + kConsumers, kThreads = 128 * kGroups;
  static constexpr int kRows = 64 * kConsumers, kKeys = Policy::kKeys;

  static constexpr int kTileCycles = cost::hopper_tile(kRows, kKeys, kDepth + kColumns, kStaged);
  static constexpr float kGain = Format::template kGain<T>;

  static constexpr int kProducerRegisters = kRoles.producer_registers;
  static constexpr int kConsumerRegisters = kRoles.consumer_registers;
  static_assert(kProducers * kProducerRegisters + kConsumers * kConsumerRegisters ==
                    512 / kGroups / 8 * 8 * kGroups,
                "the roles share out exactly what the block starts with");

  // The type of the second product. FP8 dequantises to fp16 in one instruction a pair, and to bf16
  // in four.
  using Weight = std::conditional_t<kStaged && !Format::kBlockScaled, Fp16, T>;

  using Key = KeyType<T, Format>;  // And that of the first.

  using Source = KeySource<kChosenKeys<Variant, Format>>;
  using Queue = PrefillQueue<Variant, false, Source::kMaySkim>;
  using KeyCopy =
      TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, 4 * kProducers, Operand::kKeys, Source>;
  using ValueCopy = TileCopy<Weight, Format, Variant::kPaged, kKeys, round_up(kDepth, 64),
                             4 * kProducers, Operand::kValues, Source>;

  // Queries that are not held in registers keep their tile busy until the end of a piece.
  static constexpr bool kHoldsQueries = kRoles.hold_queries;
  static constexpr int kQueryStages = kDepth <= 128 && !kHoldsQueries ? 2 : 1;
  static constexpr int kPieces = 4;  // Consumers hold two, and producers run ahead.

  using QueryTile = Tile<kRows, kDepth>;
  using QueryRing = Ring<kQueryStages, Leaves::kEveryLane>;
  using KvRing = Ring<Policy::kStages>;
  using PieceRing = Ring<kPieces, Leaves::kEveryLane>;

  // Whether tiles may come dequantised already; see dequantise.cuh. Value columns must be in one
  // part.
  static constexpr bool kDequantises = kStaged && kDepth <= kMaxColumns;
  struct DequantisedTile {
    Tile<kKeys, kColumns> k, v;
  };
  static constexpr int kDequantisedBytes = kDequantises ? sizeof(DequantisedTile) : 0;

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

  static QUIRE_ANYWHERE int box_keys(const Layer& layer) {
    return Variant::kB16 ? 16 : hopper::box_keys(layer, kKeys);
  }
};

}  // namespace quire::hopper
