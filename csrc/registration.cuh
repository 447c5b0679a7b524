// A generated translation unit adds its kernels to the module's list by defining one of these.
#pragma once

#include "common/formats.cuh"
#include "kernels.h"

namespace quire {

template <class... Kernels>
struct Registration {
  Registration() { (compiled_kernels().push_back(describe<Kernels>()), ...); }

 private:
  template <class K>
  static Kernel describe() {
    std::string dtypes = K::T::kName;
    if constexpr (kQuantised<typename K::Format>) dtypes += std::string(":") + K::Format::kName;
    return {.prefill = K::Variant::kPrefill,
            .tier = K::kTier,
            .fields = K::Variant::fields(),
            .dtypes = dtypes,
            .rows = K::kRows,
            .keys = K::kKeys,
            .columns = K::kColumns,
            .tile_cycles = K::kTileCycles,
            .widened_bytes = K::kWidenedBytes,
            .threads = K::kThreads,
            .shared_bytes = K::kSharedBytes,
            .function = K::function(),
            .launch = K::launch};
  }
};

}  // namespace quire
