// Prefill for sm_90a, with producer and consumer warpgroups. See docs/internals/prefill.md.
#pragma once

#include "prefill/hopper/consumer.cuh"
#include "prefill/hopper/estimate.cuh"
#include "prefill/hopper/producer.cuh"

namespace quire::hopper {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    prefill(const __grid_constant__ MappedParams params) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  const auto set_up = [&] {
    if (threadIdx.x != 0) return;
    constexpr int kWriters = Config::kStaged ? 4 * Config::kProducers : 1,
                  kReaders = 4 * Config::kConsumers;
    shared.q_ring.init(32, kReaders);
    shared.k_ring.init(kWriters, kReaders);
    shared.v_ring.init(kWriters, kReaders);
    shared.piece_ring.init(1, Config::kThreads / 32);
    shared.v_landed.init(1);
    shared.claim_due.init(1);
    ptx::fence_async_proxy();
  };
  if (!Config::Queue::enter(params.attention, set_up)) return;
  __syncthreads();

  if (warp_id() < 4 * Config::kProducers) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    Producer<Config>(params, shared).run();
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    if (threadIdx.x == Config::kThreads - 1) {
      ptx::prefetch_map(params.q);
      if (!Config::kStaged) ptx::prefetch_map(params.k), ptx::prefetch_map(params.v);
    }
    ptx::await_and_release();  // In this order, which decode relies on.
    if (params.attention.plain) {
      Consumer<Plain<Config>>(params.attention, shared).run();
    } else {
      Consumer<Config>(params.attention, shared).run();
    }
  }
}

template <class Variant, class T, class Format, int kWidest = kMaxColumns>
struct Prefill : Config<Variant, T, Format, kWidest> {
  using Base = Config<Variant, T, Format, kWidest>;
  static constexpr const char* kTier = "hopper";
  static constexpr bool kConfined = true;
  using Dequantising = Dequantise<Base>;
  using Estimate = portable::PromptEstimate<Prefill, EstimatePolicy<Base::kDepth>>;

  static auto entry() { return prefill<Base>; }

  static Boxes boxes(const AttentionParams& params) {
    const Layer& layer = params.layer;
    Boxes boxes = {layer.prefill().heads, layer.prefill().tokens, layer.head_size,
                   layer.head_size_v, 0};
    if constexpr (!Base::kStaged) boxes.keys = Base::box_keys(layer);
    return boxes;
  }
};

// A latent model's prompts have keys of 192 and values of 128, whose sums leave room for a tile of
// twice the keys.
template <class Variant, class T, class Format>
using NarrowPrefill = Prefill<Variant, T, Format, 128>;

}  // namespace quire::hopper
