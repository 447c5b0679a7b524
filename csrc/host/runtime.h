// The host's side of a launch: the device, the stream, and errors as exceptions.
#pragma once

#include <optional>

#include "base/params.h"

namespace quire {

void check(cudaError_t status, const char* action);

bool has_code_for(int device);

// The first fault since the last call, if a kernel has finished writing one.
std::optional<FaultRecord> take_fault(int device);

// Kernels launched by this process, or captured for launch.
int64_t launch_count();

struct Grid {
  int blocks, threads, shared_bytes;
  bool paired = false;  // Whether each block is a cluster of two.
};

// Makes a device current for as long as it lives.
class Context {
 public:
  Context(int device, uintptr_t stream);
  ~Context();
  Context(const Context&) = delete;

  FaultRecord* fault_record() const;

  // Lets the kernel use that much shared memory, and counts the blocks that then fit an SM.
  int prepare(const void* kernel, int threads, int shared_bytes) const;

  template <class Params>
  void launch(void (*kernel)(Params), Grid grid, const Params& params) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(grid, attributes);
    check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
  }

 private:
  cudaLaunchConfig_t configure(Grid grid, cudaLaunchAttribute* attributes) const;

  int device_, previous_;
  cudaStream_t stream_;
};

}  // namespace quire
