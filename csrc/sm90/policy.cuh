// The two tile policies of Hopper prefill, and the shared memory that follows from one.
#pragma once

#include "common/tile_copy.cuh"
#include "sm90/ring.cuh"

namespace quire::sm90 {

// Tiles of a power of two keys, so that a page of 32 or more is a few large TMA boxes.
template <int kDepth>
struct StandardPolicy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 256 ? 64 : 32;
  static constexpr int kStages = kDepth <= 64 ? 3 : 2;

  static QUIRE_ANYWHERE int box_keys(const Layer& layer) {
    return layer.block_size ? even_factor(layer.block_size, kKeys) : kKeys;
  }
};

// Every box is one 16-token page, so a tile may be any multiple of 16: the widest that fits. A
// third stage, where there is room, covers the time that its many boxes take to issue.
template <int kDepth>
struct B16Policy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 192 ? 112 : kDepth <= 256 ? 80 : 32;
  static constexpr int kStages = kDepth <= 128 ? 3 : 2;

  static QUIRE_ANYWHERE int box_keys(const Layer&) { return 16; }
};

// A quantised cache is not read by TMA, and its staging needs the room of a stage or of some keys.
template <int kDepth>
struct StagedPolicy {
  static constexpr int kKeys = kDepth <= 128 ? 128 : kDepth <= 256 ? 64 : 16;
  static constexpr int kStages = 2;
};

template <class Variant_, class T_, class Format_>
struct Config {
  using Variant = Variant_;
  using T = T_;
  using Format = Format_;
  static constexpr bool kStaged = kQuantised<Format>;
  static constexpr int kDepth = Variant::kHeadSize;
  using Policy = std::conditional_t<
      kStaged, StagedPolicy<kDepth>,
      std::conditional_t<Variant::kB16, B16Policy<kDepth>, StandardPolicy<kDepth>>>;

  // At head size 64 a softmax takes longer than its two products, so three consumers take turns.
  static constexpr int kConsumers = kDepth == 64 && !kStaged ? 3 : 2;
  static constexpr int kThreads = 128 * (1 + kConsumers);
  static constexpr int kRows = 64 * kConsumers, kKeys = Policy::kKeys;
  static constexpr int kColumns = least(round_up(kDepth, 64), 256);

  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kStaged ? 72 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kStaged ? 216 : 232;
  static_assert(kProducerRegisters + kConsumers * kConsumerRegisters ==
                    512 / (1 + kConsumers) / 8 * 8 * (1 + kConsumers),
                "the roles share out exactly what the block starts with");

  using KeyCopy = TileCopy<T, Format, Variant::kPaged, kKeys, kDepth, Operand::kKeys>;
  using ValueCopy = TileCopy<T, Format, Variant::kPaged, kKeys, kColumns, Operand::kValues>;

  struct Shared {
    Tile<kRows, kDepth> q;
    Tile<kKeys, kDepth> k[Policy::kStages];
    Tile<kKeys, kColumns> v[Policy::kStages];
    KeyCopy k_copy;
    ValueCopy v_copy;
    Piece pieces[2];

    Ring<1> q_ring;
    Ring<Policy::kStages> k_ring, v_ring;
    Ring<2> piece_ring;
    ptx::Barrier v_landed;  // For a V tile that is to be cleaned before it is used.
  };
  static_assert(sizeof(Shared) <= 227 * 1024);
};

}  // namespace quire::sm90
