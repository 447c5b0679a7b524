// A piece's queries as the 8-column operand of decode's first product.
#pragma once

#include "attention/fragments.cuh"
#include "cache/operands.cuh"
#include "cache/rotation.cuh"

namespace quire::portable {

// In registers or, if kInShared, in one copy for the block.
template <class T, class Format, int kColumns, int kQueryTiles, bool kInShared>
class DecodeQueries {
 public:
  static constexpr int kTiles = kQueryTiles;
  static constexpr bool kShared = kInShared;

  using Fragment = QueriesAcross<kTiles>;

  // Each lane's operands, and each row's gain.
  struct Copy {
    uint2 operands[kTiles][kColumns / 16][32];
    float gains[8 * kTiles];
  };
  using Shared = std::conditional_t<kShared, Copy, char>;

  // If kShared, all warps come here together, after the last piece's final barrier.
  QUIRE_DEVICE DecodeQueries(const AttentionParams& params, const Piece& piece, int first_row,
                             Shared* shared)
      : shared_(shared) {
    if (!kShared || warp_id() == 0) {
      QUIRE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) load(params, piece, first_row, tile);
    }
    if constexpr (kShared) __syncthreads();
  }

  // For 16 columns of eight rows.
  QUIRE_DEVICE uint2 operand(int tile, int step) const {
    if constexpr (kShared) {
      return shared_->operands[tile][step][lane_id()];
    } else {
      return {words_[tile][2 * step], words_[tile][2 * step + 1]};
    }
  }

  // A value that each lane has for the row of its operand, for one of the rows whose scores it
  // holds.
  static QUIRE_DEVICE float of_row(float value, int r) {
    return __shfl_sync(~0u, value, Fragment::warp_row(r) % 8 * 4);
  }

  // The `QueryGain` of one of the rows whose scores the lane holds, if queries are rotated.
  QUIRE_DEVICE float gain(int r) const {
    if constexpr (kShared) {
      return shared_->gains[Fragment::warp_row(r)];
    } else {
      return gains_[r];
    }
  }

 private:
  QUIRE_DEVICE void load(const AttentionParams& params, const Piece& piece, int first_row,
                         int tile) {
    const QueryRow row(params.layer.decode(), piece, first_row + tile * 8 + lane_id() / 4);
    const char* from = params.q.row(0, piece.rows.first.row + row.down, row.head);
    const auto live = [&](int column) { return row.exists && column < params.layer.head_size; };
    if constexpr (kAnchored<Format>) {
      QUIRE_UNROLL
      for (int step = 0; step < kColumns / 16; ++step) {
        uint2 words = {};
        if (live(16 * step)) words = reinterpret_cast<const uint2*>(from)[4 * step + lane_id() % 4];
        words_[tile][2 * step] = words.x, words_[tile][2 * step + 1] = words.y;
      }
      rotate(tile);
    } else {
      StripOperands<T, Format, kColumns>::load_query(words_[tile], from, live);
    }
    if constexpr (kShared) {
      QUIRE_UNROLL
      for (int step = 0; step < kColumns / 16; ++step) {
        shared_->operands[tile][step][lane_id()] = {words_[tile][2 * step],
                                                    words_[tile][2 * step + 1]};
      }
    }
  }

  QUIRE_DEVICE void rotate(int tile) {
    uint32_t magnitudes = 0;
    QUIRE_UNROLL
    for (int i = 0; i < kColumns / 8; ++i)
      magnitudes = ptx::larger_magnitude<T>(magnitudes, words_[tile][i]);
    const QueryGain gain = QueryGain::of<T>(magnitudes);
    if constexpr (kShared) {
      if (lane_id() % 4 == 0) shared_->gains[8 * tile + lane_id() / 4] = gain.value;
    } else {
      QUIRE_UNROLL
      for (int r = 2 * tile; r < 2 * tile + 2; ++r) gains_[r] = of_row(gain.value, r);
    }
    QUIRE_UNROLL
    for (int step = 0; step < kColumns / 16; step += 4) {
      uint32_t* words = words_[tile] + 2 * step;
      Channels block =
          Channels::of<T>([&](int i) { return uint2{words[2 * i], words[2 * i + 1]}; });
      block.rotate(gain.inverse / kKeyBlock);
      QUIRE_UNROLL
      for (int i = 0; i < 4; ++i)
        words[2 * i] = block.halves(i).x, words[2 * i + 1] = block.halves(i).y;
    }
  }

  uint32_t words_[kTiles][kColumns / 8];
  float gains_[2 * kTiles];
  Shared* shared_;
};

}  // namespace quire::portable
