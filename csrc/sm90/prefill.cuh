// Prefill for sm_90a: one producer warpgroup and two or three consumers. See docs/prefill.md.
#pragma once

#include "registration.cuh"
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"

namespace quire::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    prefill(const __grid_constant__ Params params) {
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  if (threadIdx.x == 0) {
    constexpr int kWriters = Config::kStaged ? kCopyWarps : 1, kReaders = 4 * Config::kConsumers;
    shared.q_ring.init(1, kReaders);
    shared.k_ring.init(kWriters, kReaders);
    shared.v_ring.init(kWriters, kReaders);
    shared.piece_ring.init(1, Config::kThreads / 32);
    shared.v_landed.init(1);
    ptx::fence_async_proxy();
    ptx::prefetch_map(params.q);
    if (!Config::kStaged) ptx::prefetch_map(params.k), ptx::prefetch_map(params.v);
  }
  __syncthreads();
  ptx::await_predecessor();
  if (!PrefillQueue::has_work(params.attention)) return;

  if (warp_id() < 4) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    Producer<Config>(params, shared).run();
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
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
    Params params = {};
    params.attention = attention;
    params.q = make_tensor_map(attention.q, {layer.head_size, layer.heads, attention.tokens, 1},
                               layer.prefill.heads, layer.prefill.tokens);
    if constexpr (!Base::kStaged) {
      const Cache& cache = attention.cache;
      const auto map = [&](const View& view, int columns) {
        return make_tensor_map(view, {columns, layer.kv_heads, cache.page_size, cache.pages}, 1,
                               Base::Policy::box_keys(layer));
      };
      params.k = map(cache.k, layer.head_size);
      params.v = map(cache.v, layer.head_size_v);
    }
    context.launch(prefill<Base>, grid, params);
  }
};

}  // namespace quire::sm90
