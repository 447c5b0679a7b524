// What the kernels for every architecture have in common.
#pragma once

#include "base/params.h"
#include "ptx/block.cuh"

namespace quire::portable {

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    attend(const __grid_constant__ MappedParams params) {
  Kernel::run(params, ptx::shared_memory<typename Kernel::Shared>());
}

// For one that may take all registers. Told of their limit, ptxas lifts values into a few too many.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads)
    attend_unlimited(const __grid_constant__ MappedParams params) {
  Kernel::run(params, ptx::shared_memory<typename Kernel::Shared>());
}

// A kernel that prepares for attention.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    prepare(const __grid_constant__ AttentionParams params) {
  Kernel::run(params, ptx::shared_memory<typename Kernel::Shared>());
}

template <class Kernel>
struct Portable {
  static constexpr const char* kTier = "portable";
  static constexpr bool kConfined = false;  // Its blocks are small, and spread over every SM.
  static constexpr bool kPaired = false;
  static constexpr int kDequantisedBytes = 0;

  static auto entry() {
    static_assert(Kernel::kSharedBytes <= ptx::kPortableSharedBytes);
    if constexpr (requires { Kernel::kRegisters; }) {
      return attend<Kernel>;
    } else {
      return attend_unlimited<Kernel>;
    }
  }
};

}  // namespace quire::portable
