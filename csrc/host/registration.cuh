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
    return {.phase = K::Variant::kPhase,
            .kind = K::Variant::kKind,
            .tier = K::kTier,
            .fields = K::Variant::fields(),
            .dtypes = dtypes,
            .rows = K::kRows,
            .keys = K::kKeys,
            .columns = K::kColumns,
            .tile_cycles = K::kTileCycles,
            .confined = K::kConfined,
            .paired = K::kPaired,
            .dequantised_bytes = K::kDequantisedBytes,
            .threads = K::kThreads,
            .shared_bytes = K::kSharedBytes,
            .function = reinterpret_cast<const void*>(K::entry()),
            .launch = launch<K>,
            .estimate = estimate<K>()};
  }

  template <class K>
  static Kernel::Estimate estimate() {
    if constexpr (kChosenKeys<typename K::Variant, typename K::Format> > 0) {
      using E = typename K::Estimate;
      static_assert(sizeof(typename E::Shared) <= ptx::kPortableSharedBytes ||
                    std::string_view(K::kTier) == "hopper");
      return {E::kRows, E::kThreads, sizeof(typename E::Shared), portable::prepare<E>};
    } else {
      return {};
    }
  }

  template <class K>
  static void launch(const Context& context, const AttentionParams& params) {
    const int blocks = params.layer.phases[K::Variant::kPhase].blocks;
    if constexpr (K::kDequantisedBytes > 0) {
      using First = typename K::Dequantising;
      const Grid grid = {First::kBlocksPerSm * blocks, First::kThreads,
                         sizeof(typename First::Shared)};
      if (params.layer.dequantises) context.launch(portable::prepare<First>, grid, params);
    }
    context.launch(K::entry(), {blocks, K::kThreads, K::kSharedBytes, K::kPaired},
                   with_maps(params, K::boxes(params)));
  }
};

}  // namespace quire
