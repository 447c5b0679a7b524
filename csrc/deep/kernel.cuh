// Attention over 512 value columns for sm_90a: latent layers, and prefill at head size 512. Their
// sums fill two warpgroups' registers, so a third scores for both. See docs/deep.md.
#pragma once

#include "deep/across/scorer.cuh"
#include "deep/across/summer.cuh"
#include "deep/down/scorer.cuh"
#include "deep/down/summer.cuh"
#include "deep/loader.cuh"

namespace quire::hopper {

template <class Config, int kShare>
QUIRE_DEVICE void take_registers() {
  if constexpr (Config::kLarge && kShare < Config::kRegisters) ptx::shrink_registers<kShare>();
  if constexpr (Config::kLarge && kShare > Config::kRegisters) ptx::grow_registers<kShare>();
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters) deep(const __grid_constant__ MappedParams mapped) {
  const AttentionParams& params = mapped.attention;
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  const auto set_up = [&] {
    if (threadIdx.x != 32) return;
    if (Config::kBoxed) ptx::prefetch_map(mapped.k), ptx::prefetch_map(mapped.v);
    for (auto& ring : shared.parts) ring.init(DeepLoader<Config>::kArrivals, 4 << Config::kPaired);
    shared.piece_ring.init(1, Config::kThreads / 32);
    shared.relay.init();
    ptx::fence_async_proxy();
  };
  if (!shared.queue.enter(params, set_up)) return;
  Config::kPaired ? ptx::sync_pair() : __syncthreads();

  const auto attend_all = [&](auto role) {
    shared.queue.begin();
    each_piece(shared, [&](const Piece& piece) { role.attend(piece); }, [](auto...) {});
  };
  constexpr bool kAcross = Config::kAcross;
  const int group = warp_id() / 4;
  if (group == 0) {
    take_registers<Config, Config::kLoaderRegisters>();
    DeepLoader<Config>(mapped, shared).run();
  } else if (group == 1) {
    take_registers<Config, Config::kScorerRegisters>();
    attend_all(
        std::conditional_t<kAcross, across::Scorer<Config>, down::Scorer<Config>>(params, shared));
    shared.queue.end();
  } else {
    take_registers<Config, Config::kSummerRegisters>();
    attend_all(
        std::conditional_t<kAcross, across::Summer<Config>, down::Summer<Config>>(params, shared));
  }
  if constexpr (Config::kPaired) ptx::sync_pair();  // The other block may still be arriving here.
}

template <class Variant, class T, class Format>
struct Deep : DeepConfig<Variant, T, Format> {
  using Base = DeepConfig<Variant, T, Format>;
  static constexpr const char* kTier = "hopper";
  static constexpr bool kConfined = true;
  static constexpr int kWidenedBytes = 0;

  static auto entry() { return deep<Base>; }

  static Boxes boxes(const AttentionParams& params) {
    if (!Base::kBoxed) return {};
    return {0, 0, params.layer.head_size / Format::kPairs,
            params.layer.head_size_v / Format::kPairs, kStripKeys};
  }
};

}  // namespace quire::hopper
