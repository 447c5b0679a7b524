// A generated translation unit adds its kernels to the module's list by defining one of these.
#pragma once

#include <string_view>

#include "attention/portable.cuh"
#include "formats/list.cuh"
#include "host/registry.h"
#include "host/tensor_map.h"

namespace quire {

template <class... Kernels>
struct Registration {
  Registration() { (compiled_kernels().push_back(describe<Kernels>()), ...); }

 private:
  template <class K>
  static Kernel describe() {
    std::string dtypes = K::T::kName;
    if constexpr (kQuantised<typename K::Format>) dtypes += std::string(":") + K::Format::kName;
    Kernel kernel = {.phase = K::Variant::kPhase,
                     .kind = K::Variant::kKind,
                     .tier = K::kTier,
                     .fields = K::Variant::fields(),
                     .dtypes = dtypes,
                     .tiling = {.rows = K::kRows,
                                .columns = Divisor(K::kColumns),
                                .keys = Divisor(K::kKeys),
                                .tile_cycles = K::kTileCycles,
                                .confined = K::kConfined,
                                .paired = K::kPaired,
                                .dequantised_bytes = K::kDequantisedBytes},
                     .threads = K::kThreads,
                     .shared_bytes = K::kSharedBytes,
                     .function = reinterpret_cast<const void*>(K::entry()),
                     .launch = launch<K>};
    if constexpr (kChosenKeys<typename K::Variant, typename K::Format> > 0)
      kernel.estimate = preparation<K, typename K::Estimate>(K::Estimate::kRows);
    if constexpr (K::kDequantisedBytes > 0)
      kernel.dequantise = preparation<K, typename K::Dequantising>(0);
    return kernel;
  }

  template <class K, class First>
  static Kernel::Preparation preparation(int rows) {
    constexpr int kBytes = sizeof(typename First::Shared);
    static_assert(kBytes <= ptx::kPortableSharedBytes || std::string_view(K::kTier) == "hopper");
    return {rows, First::kThreads, kBytes, First::kBlocksPerSm, portable::prepare<First>};
  }

  template <class K>
  static void launch(const Context& context, const AttentionParams& params) {
    const int blocks = params.layer.phases[K::Variant::kPhase].blocks;
    context.launch(K::entry(), {blocks, K::kThreads, K::kSharedBytes, K::kPaired},
                   with_maps(params, K::boxes(params)));
  }
};

}  // namespace quire
