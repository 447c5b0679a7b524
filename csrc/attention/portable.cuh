// What the kernels for every architecture have in common.
#pragma once

#include "base/params.h"
#include "ptx/block.cuh"

namespace quire::portable {

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    attend(const __grid_constant__ MappedParams params) {
  static_assert(Kernel::kSharedBytes <= ptx::kPortableSharedBytes);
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

  static auto entry() { return attend<Kernel>; }
};

}  // namespace quire::portable
