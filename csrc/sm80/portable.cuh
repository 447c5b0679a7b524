// What the portable kernels have in common on the host.
#pragma once

#include "ptx/block.cuh"
#include "registration.cuh"

namespace quire::sm80 {

// The least that any GPU from sm_80 on gives a block.
constexpr int kMaxSharedBytes = 99 * 1024;

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    attend(const __grid_constant__ typename Kernel::Params params) {
  static_assert(Kernel::kSharedBytes <= kMaxSharedBytes);
  Kernel::run(params, ptx::shared_memory<typename Kernel::Shared>());
}

template <class Kernel>
struct Portable {
  static constexpr const char* kTier = "portable";
  static constexpr int kWidenedBytes = 0;

  static const void* function() { return reinterpret_cast<const void*>(attend<Kernel>); }

  static void launch(const Context& context, Grid grid, const AttentionParams& params) {
    context.launch(attend<Kernel>, grid, Kernel::prepare(params));
  }
};

}  // namespace quire::sm80
