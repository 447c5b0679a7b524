// Attention over 512 value columns for sm_90a: latent layers, and prefill at head size 512. Their
// sums fill two warpgroups' registers, so a third scores for both. See docs/internals/split-d.md.
#pragma once

#include "split_d/across/score_consumer.cuh"
#include "split_d/across/value_consumer.cuh"
#include "split_d/down/score_consumer.cuh"
#include "split_d/down/value_consumer.cuh"
#include "split_d/list_producer.cuh"
#include "split_d/span_producer.cuh"

namespace quire::hopper {

template <class Config, int kShare>
QUIRE_DEVICE void take_registers() {
  if constexpr (Config::kLarge && kShare < Config::kRegisters) ptx::shrink_registers<kShare>();
  if constexpr (Config::kLarge && kShare > Config::kRegisters) ptx::grow_registers<kShare>();
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    split_d(const __grid_constant__ MappedParams mapped) {
  const AttentionParams& params = mapped.attention;
  auto& shared = ptx::shared_memory<typename Config::Shared>();
  using Producer = std::conditional_t<Config::kBoxed, SpanProducer<Config>, ListProducer<Config>>;
  const auto set_up = [&] {
    if (threadIdx.x != 32) return;
    if (Config::kBoxed) ptx::prefetch_map(mapped.k), ptx::prefetch_map(mapped.v);
    for (auto& ring : shared.parts) ring.init(Producer::kArrivals, 4 << Config::kPaired);
    for (auto& barrier : shared.landed) barrier.init(1);
    shared.piece_ring.init(1, Config::kThreads / 32);
    shared.buffer_barriers.init();
    ptx::fence_async_proxy();
  };
  if (!shared.queue.enter(params, set_up)) return;
  Config::kPaired ? ptx::sync_pair() : __syncthreads();

  const auto attend_all = [&](auto role) {
    shared.queue.begin();
    each_piece<false>(shared, shared.queue, params, false,
                      [&](const Piece& piece, auto) { role.attend(piece); });
  };
  constexpr bool kAcross = Config::kAcross;
  const int group = warp_id() / 4;
  if (group == 0) {
    take_registers<Config, Config::kProducerRegisters>();
    Producer producer(mapped, shared);
    each_piece<false>(shared, shared.queue, params, warp_id() == 0, [&](const Piece& piece, auto) {
      shared.queue.await_inputs();
      producer.load(piece);
    });
  } else if (group == 1) {
    take_registers<Config, Config::kScoreRegisters>();
    attend_all(
        std::conditional_t<kAcross, across::ScoreConsumer<Config>, down::ScoreConsumer<Config>>(
            params, shared));
    shared.queue.end();
  } else {
    take_registers<Config, Config::kValueRegisters>();
    attend_all(
        std::conditional_t<kAcross, across::ValueConsumer<Config>, down::ValueConsumer<Config>>(
            params, shared));
  }
  if constexpr (Config::kPaired) ptx::sync_pair();  // The other block may still be arriving here.
}

template <class Variant, class T, class Format>
struct SplitD : SplitDConfig<Variant, T, Format> {
  using Base = SplitDConfig<Variant, T, Format>;
  static constexpr const char* kTier = "hopper";
  static constexpr bool kConfined = true;
  static constexpr int kDequantisedBytes = 0;

  static auto entry() { return split_d<Base>; }

  static Boxes boxes(const AttentionParams& params) {
    if (!Base::kBoxed) return {};
    return {0, 0, params.layer.head_size / Format::kPairs,
            params.layer.head_size_v / Format::kPairs, box_keys(params.layer, Base::kMostBoxKeys)};
  }
};

}  // namespace quire::hopper
