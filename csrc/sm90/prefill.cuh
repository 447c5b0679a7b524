// Prefill for sm_90a: warpgroups in the roles of producer and consumer. See docs/prefill.md.
#pragma once

#include "registration.cuh"
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"

namespace quire::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    prefill(const __grid_constant__ MappedParams params) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  if (threadIdx.x == 0) {
    constexpr int kWriters = Config::kStaged ? 4 * Config::kProducers : 1,
                  kReaders = 4 * Config::kConsumers;
    shared.q_ring.init(1, kReaders);
    shared.k_ring.init(kWriters, kReaders);
    shared.v_ring.init(kWriters, kReaders);
    shared.piece_ring.init(1, Config::kThreads / 32);
    shared.v_landed.init(1);
    shared.claim_due.init(1);
    ptx::fence_async_proxy();
    ptx::prefetch_map(params.q);
    if (!Config::kStaged) ptx::prefetch_map(params.k), ptx::prefetch_map(params.v);
  }
  __syncthreads();
  ptx::forget_stale_reads();
  if (!PrefillQueue::has_work(params.attention)) {
    if (blockIdx.x == 0) ptx::await_predecessor();
    return;
  }

  if (warp_id() < 4 * Config::kProducers) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    Producer<Config>(params, shared).run();
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    ptx::await_and_release();  // In this order, which decode relies on.
    Consumer<Config>(params.attention, shared).run();
  }
}

template <class Variant, class T, class Format>
struct Prefill : Config<Variant, T, Format> {
  using Base = Config<Variant, T, Format>;
  static constexpr const char* kTier = "hopper";

  static const void* function() { return reinterpret_cast<const void*>(prefill<Base>); }

  static void launch(const Context& context, Grid grid, const AttentionParams& attention) {
    const Layer& layer = attention.layer;
    MappedParams params = {};
    params.attention = attention;
    params.q = make_tensor_map(attention.q, {layer.head_size, layer.heads, attention.tokens, 1},
                               layer.prefill.heads, layer.prefill.tokens);
    if constexpr (!Base::kStaged) {
      params.map_cache(layer.head_size, layer.head_size_v, Base::Policy::box_keys(layer));
    }
    if constexpr (Base::kWidens) {
      using First = Widen<Base>;
      const Grid all = {First::kBlocksPerSm * grid.blocks, First::kThreads,
                        sizeof(typename First::Shared)};
      if (layer.scratch_tiles) context.launch(widen<Base>, all, attention);
    }
    context.launch(prefill<Base>, grid, params);
  }
};

}  // namespace quire::sm90
