// The latent kernel's loads. A few threads copy each key's row, so it may lie anywhere in the
// cache.
#pragma once

#include "latent/policy.cuh"

namespace quire::portable {

// Fills a ring of stages with one piece's tiles. The whole block calls it together.
template <class Variant, class Format>
class LatentLoader {
  using Policy = LatentPolicy<Variant, Format>;
  using Rows = LatentStrip<Format>;
  static constexpr int kRowThreads = Policy::kThreads / kStripKeys;

 public:
  QUIRE_DEVICE LatentLoader(const AttentionParams& params, const Piece& piece,
                            typename Policy::Stage* stages)
      : params_(params),
        piece_(piece),
        stages_(stages),
        length_(live_length(piece)),
        tile_(piece.tiles.begin) {
    look_up();
#pragma unroll 1
    for (int i = 1; i < Policy::kStages; ++i) fetch();
  }

  // Waits for the next tile, and for all warps to be done with the last, whose stage it refills.
  QUIRE_DEVICE typename Policy::Stage& advance() {
    ptx::await_copies<Policy::kStages - 2>();
    __syncthreads();
    fetch();
    return stages_[stage_];
  }

 private:
  QUIRE_DEVICE int key(int strip) const {
    return tile_ * Policy::kKeys + strip * kStripKeys + threadIdx.x / kRowThreads;
  }

  // A step ahead of the copies, so that they never wait for the table.
  QUIRE_DEVICE void look_up() {
    QUIRE_UNROLL
    for (int s = 0; s < Policy::kStrips; ++s) {
      lookups_[s] = {params_, piece_, key(s), tile_ < piece_.tiles.end};
    }
  }

  QUIRE_DEVICE void fetch() {
    if (tile_ < piece_.tiles.end) {
      QUIRE_UNROLL
      for (int s = 0; s < Policy::kStrips; ++s) fetch_row(stages_[stage_][s], s);
      ++tile_;
      look_up();
    }
    ptx::commit_copies();
    stage_ = stage_ + 1 == Policy::kStages ? 0 : stage_ + 1;
  }

  // A key that is not live arrives as zeros, and so do the columns that the layer lacks.
  QUIRE_DEVICE void fetch_row(Rows& rows, int strip) {
    constexpr int kSliceChunks = Strip<Format, kSliceColumns>::kChunks;
    constexpr int kRotaryChunks = stored_bytes<typename Rows::Rotary>(kRotaryColumns) / 16;
    const unsigned thread = opaque(threadIdx.x);
    const unsigned row = thread / kRowThreads, own = thread % kRowThreads;
    auto& at = lookups_[strip];
    const bool live = at.checked(params_, piece_, key(strip), length_);
    const int page = live ? at.id : 0, token = live ? at.token : 0;
    const char* k = params_.cache.k.row(page, token, piece_.kv_head) + 16 * own;
    const char* v = params_.cache.v.row(page, token, piece_.kv_head) + 16 * own;
    const int k_bytes = live * stored_bytes<typename Rows::Rotary>(params_.layer.head_size);
    const int v_bytes = live * stored_bytes<Format>(params_.layer.head_size_v);

    QUIRE_UNROLL
    for (unsigned first = 0; first < kSlices * kSliceChunks; first += kRowThreads) {
      const unsigned chunk = first | own;
      ptx::copy_async<16>(rows.slices[chunk / kSliceChunks].chunk(row, chunk % kSliceChunks),
                          v + 16 * first, int(16 * chunk) < v_bytes);
    }
    if (own < kRotaryChunks)
      ptx::copy_async<16>(rows.rotary.chunk(row, own), k, int(16 * own) < k_bytes);
    if (own != 0) return;
    if constexpr (Rows::kScaled)
      ptx::copy_async<16>(rows.scales[row], v + kSlices * kSliceColumns, live);
    if constexpr (Variant::kSparse) rows.absent[row] = !live;
  }

  const AttentionParams& params_;
  const Piece& piece_;
  typename Policy::Stage* const stages_;
  const int length_;
  int tile_, stage_ = 0;
  std::conditional_t<Variant::kSparse, SlotLookup, PageLookup<true>> lookups_[Policy::kStrips];
};

}  // namespace quire::portable
